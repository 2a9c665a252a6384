"""What must be done at a place before a task's call may go on there."""

import errno
import os
import stat

from bagflow_agent.execution.mirror.messages import DIRECTORY, MISSING, NOTHING, REGULAR, SPECIAL
from bagflow_agent.execution.mirror.supervisor.handlers.resolver import Resolved
from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touch, Touches
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder, entry_of, status_of
from bagflow_agent.execution.mirror.supervisor.view.listings import CallAnswered, WrongView
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree, Owner, PathNode
from bagflow_agent.execution.trapping.syscalls import RENAME_EXCHANGE, RENAME_NOREPLACE
from bagflow_common.files.paths import shown

_ACCESS_MODE = os.O_RDONLY | os.O_WRONLY | os.O_RDWR


def is_writing(open_flags: int) -> bool:
    if open_flags & (os.O_PATH | os.O_DIRECTORY):  # O_TMPFILE too, whose file has no name
        return False
    return bool(open_flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC))


class Operations:
    """Prepares a path for each kind of call. A method that raises Pending is called again from the start."""

    def __init__(self, folder: MirrorFolder, tree: MirrorTree, touches: Touches) -> None:
        self._folder = folder
        self._tree = tree
        self._touches = touches

    def look(self, place: Resolved, sees_version: bool = True) -> None:
        if (reads := self._touches.reads) is None or place.path in self._touches.by_path:
            return
        if place.graft is not None:
            if place.graft.owner is not Owner.BOTH or place.path in self._touches.shared_writes:
                return
            entry = entry_of(place.on_agent, status_of(place.on_agent))
        elif place.node is not None and not place.node.is_fixed:
            entry = place.node.entry
        elif place.kind == MISSING and self._tree.is_homes_to_tell(place.path):
            entry = NOTHING
        else:
            return
        (reads.saw if sees_version else reads.found)(place.path, entry)

    def open(self, place: Resolved, flags: int) -> None:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        if not place.is_last or flags & os.O_PATH or (is_exclusive and place.kind != MISSING):
            self.look(place, sees_version=False)
        elif place.kind == DIRECTORY:
            if not flags & _ACCESS_MODE:
                self._list(place)
        elif flags & os.O_DIRECTORY or (place.kind == MISSING and not flags & os.O_CREAT):
            self.look(place, sees_version=False)
        elif place.kind == SPECIAL and place.node is not None:
            raise WrongView(f"{shown(place.path)} is a pipe, socket or device, which only its own machine can use")
        else:
            if flags & _ACCESS_MODE != os.O_WRONLY and not flags & os.O_TRUNC and place.kind == REGULAR:
                self.read(place)
            if is_writing(flags) and not is_exclusive:
                self.note_agent_write(place)
            if is_writing(flags) and (touch := self._touch(place)):
                touch.is_exclusive |= bool(is_exclusive)
                self._open_for_writing(place, touch, flags)

    def read(self, place: Resolved) -> None:
        if (file := place.file) is None:
            self.look(place)
            return
        self._tree.fill(file, place.path)
        self._touches.opened.add(file)
        if self._touches.reads and (file.digest or not file.entry.size_bytes):
            self._touches.reads.saw(file.path, file.entry, file.digest)

    def note_agent_write(self, place: Resolved) -> None:
        if place.graft is not None and place.graft.owner is not Owner.BOTH:
            self._touches.agent_writes.add(place.on_agent)
        elif place.graft is None and place.bypasses_mirror:
            self._touches.agent_writes.add(place.path)

    def truncate(self, place: Resolved) -> None:
        if place.kind == REGULAR and (touch := self._touch(place)):
            self._open_for_writing(place, touch, os.O_WRONLY)

    def set_attributes(self, place: Resolved) -> None:
        if place.kind == MISSING or not place.is_last:
            self.look(place)
        elif touch := self._touch(place):
            touch.has_set_attributes = True

    def create(self, place: Resolved) -> None:
        if place.kind == MISSING and place.is_last:
            self._touch(place)

    def remove(self, place: Resolved) -> None:
        if place.kind != MISSING and place.is_last:
            if place.kind == DIRECTORY and place.graft is None and (node := self._original(place)):
                self._tree.populate(node, self._touches.by_path)  # so that one that is not empty at home stays
            self._replace(place)

    def rename(self, old: Resolved, new: Resolved, flags: int) -> None:
        if old.kind == MISSING or not (old.is_last and new.is_last):
            self.look(old)
            return
        is_exchange = bool(flags & RENAME_EXCHANGE)
        is_in_the_way = flags & RENAME_NOREPLACE or (new.kind == DIRECTORY) != (old.kind == DIRECTORY)
        if new.kind != MISSING and is_in_the_way and not is_exchange:
            self.look(new, sees_version=False)
            return
        self._keep_in_mirror(old, new)
        moving = [node for place in ((old, new) if is_exchange else (old,)) for node in self._contents(place)]
        self.remove(new)
        self._replace(old)
        for node in moving:
            self._touches.touch(node.path, node).is_replaced = True
        for place in (old, new) if is_exchange else (new,):
            if touch := self._touch(place):
                touch.has_arrived = touch.is_replaced = True
                touch.is_exclusive = old.path in self._touches.by_path and self._touches.by_path[old.path].is_exclusive

    def link(self, old: Resolved, new: Resolved) -> None:
        if new.kind == MISSING and new.is_last:
            if old.kind == REGULAR:
                self._keep_in_mirror(old, new)
                if old.graft is None:
                    self._replace(old, keeps_inode=True)
            if touch := self._touch(new):
                touch.is_replaced = True

    def _touch(self, place: Resolved) -> Touch | None:
        """None for a change that takes effect on the agent."""
        if place.graft is None:
            return self._touches.touch(place.path, place.node)
        if place.graft.owner is Owner.BOTH:
            self._touches.shared_writes.add(place.path)
        elif place.graft.owner is Owner.BORROWED and b"/." not in place.path and b"/__pycache__" not in place.path:
            raise WrongView(
                f"it would write {shown(place.path)} on this agent's folder, "
                f"since {shown(place.graft.path)} exists here and not where the bag was submitted"
            )
        return None

    def _open_for_writing(self, place: Resolved, touch: Touch, flags: int) -> None:
        file, location = place.file, self._folder.root + place.path
        is_appending = bool(flags & os.O_APPEND) and not flags & os.O_TRUNC
        if file is not None and file.is_stub:
            if flags & os.O_TRUNC and os.lstat(location).st_mode & stat.S_IWUSR:
                self._folder.empty(place.path, 0)
                file.is_stub = False
            elif not is_appending or touch.is_replaced:
                self._tree.fill(file, place.path)
        if file is not None:
            if file.digest and self._touches.reads and not (is_appending or flags & os.O_TRUNC):
                self._touches.reads.saw(file.path, file.entry, file.digest)  # what it does not overwrite stays
            self._touches.written.add(file)
        if not is_appending:
            touch.is_rewritten = True
            touch.is_replaced |= bool(flags & os.O_TRUNC)
        else:
            # `touch log` opens it for writing too, and changes nothing.
            if touch.is_rewritten and not touch.is_appended and place.kind == REGULAR:
                is_same = file is not None and self._folder.digest(place.path) == file.digest
                touch.is_rewritten = not (is_same or os.lstat(location).st_size == 0)
            touch.is_appended = True

    def _replace(self, place: Resolved, keeps_inode: bool = False) -> None:
        if place.file is not None:
            if place.file in self._touches.written:
                self._tree.fill(place.file, place.path)  # what was appended is no longer all that counts
            if not keeps_inode:
                self._touches.pin(place.path, place.file)
        if touch := self._touch(place):
            touch.is_replaced = True

    def _keep_in_mirror(self, old: Resolved, new: Resolved) -> None:
        """A stub must not leave. Programs copy where they get this error, as they do between disks."""
        if (old.graft is None and not old.bypasses_mirror) != (new.graft is None and not new.bypasses_mirror):
            self.note_agent_write(new)
            raise CallAnswered(errno.EXDEV)

    def _original(self, place: Resolved) -> PathNode | None:
        """The home's directory that was at this place, and may still be."""
        node = self._tree.nodes.get(place.path)
        return node if node is not None and node.entry.kind == DIRECTORY and node.owner is Owner.HOME else None

    def _list(self, place: Resolved) -> None:
        reads = self._touches.reads
        if place.graft is not None:
            if reads and place.graft.owner is Owner.BOTH and os.access(place.on_agent, os.R_OK):
                reads.listed(place.path, entry_of(place.on_agent, os.lstat(place.on_agent)), os.listdir(place.on_agent))
        elif node := self._original(place):
            self._tree.populate(node, self._touches.by_path)
            if reads and self._tree.is_at_home(node):
                reads.listed(node.path, node.entry, self._tree.home_names(node))

    def _contents(self, place: Resolved) -> list[PathNode]:
        """All that moves with a directory. It must be there, as the home knows it only by its old name."""
        top = self._original(place) if place.kind == DIRECTORY and place.graft is None else None
        contents = []
        for node in top.with_descendants() if top else ():
            contents.append(node)
            if node.owner is not Owner.HOME or node.is_fixed:
                raise WrongView(f"it renames {shown(place.path)}, which cannot be moved on this agent")
            if node.entry.kind == DIRECTORY:
                self._tree.populate(node, self._touches.by_path)
            elif node in self._touches.written and not self._touches.by_path[node.path].is_replaced:
                self._tree.fill(node, node.path)
        if self._touches.reads:
            for node in contents:
                if node.entry.kind == DIRECTORY and self._tree.is_at_home(node):
                    self._touches.reads.listed(node.path, node.entry, self._tree.home_names(node))
        return contents
