"""The part of the home that a mirror shows so far. A path appears when a task first looks it up."""

import enum
import os
import time
from collections.abc import Container, Iterator

from bagflow_agent.execution.mirror.messages import DIRECTORY, MISSING, NOTHING, REGULAR, SPECIAL, Entry
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder, entry_of, status_of
from bagflow_agent.execution.mirror.supervisor.view.listings import CallAnswered, Listings
from bagflow_agent.execution.mirror.supervisor.view.ownership import Ownership
from bagflow_common.files.paths import TEMPORARY, is_system, parent_of

KEPT_BYTES = 256 * 2**20  # of content that the last task did not use


class Owner(enum.Enum):
    """Whose files a path shows."""

    HOME = enum.auto()
    AGENT = enum.auto()
    BOTH = enum.auto()  # one directory that both machines see
    BORROWED = enum.auto()  # the agent's, in a place where the home has nothing; fit for reading only


class PathNode:
    """What is at a path before a task changes it. Only the home's directories have children."""

    def __init__(self, parent: "PathNode | None", path: bytes, entry: Entry, owner: Owner = Owner.HOME) -> None:
        self.parent = parent
        self.path = path
        self.name = path.rpartition(b"/")[2]
        self.entry = entry
        self.owner = owner
        self.source = b""  # the agent's path, unless it is the home's
        self.inode = 0
        self.is_stub = False
        self.digest = b""
        self.children: dict[bytes, PathNode] = {}
        self.populated_from: object = None  # the listing of which all is there
        self.changed_names: set[bytes] = set()  # the exceptions to that, since tasks inherit different files
        self.is_fixed = False  # a directory that is there whatever the home says
        self.as_of = -1  # the last task for which it is known to be right, with the way to it
        self.made_by = 0  # the turn of the call whose change this is, until the home has it

    def with_descendants(self) -> Iterator["PathNode"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.children.values()


class MirrorTree:
    """The paths that the mirror shows so far, kept in step with its folder on disk."""

    def __init__(self, folder: MirrorFolder, ownership: Ownership, listings: Listings, is_live: bool) -> None:
        self._folder = folder
        self._ownership = ownership
        self._listings = listings
        self.is_live = is_live
        self._plain_directory = Entry(DIRECTORY, 0o755, 0, time.time_ns())
        self.root = PathNode(None, b"", self._plain_directory)
        self.root.is_fixed = True
        self.nodes = {b"": self.root}
        self.files: dict[int, PathNode] = {}  # by inode, which stays with a file when it is renamed
        self.temporary_grafts: set[PathNode] = set()  # grafts that may be gone from the agent by the next task
        self._filled: dict[PathNode, None] = {}  # the longest unused first
        self._filled_bytes = 0
        self.generation = 0  # rises when a path that was the agent's may be so no longer
        self._used: set[PathNode] = set()

    def child(self, parent: PathNode, name: bytes) -> PathNode | None:
        node = parent.children.get(name)
        if node is not None:
            if self._is_known(node) or self._is_current(parent, node):
                return node
            self.remove(node)
        ownership, path = self._ownership, parent.path + b"/" + name
        if path in ownership.directory_ways:
            return self._show_fixed(parent, path, self._plain_directory)
        if path in ownership.named_ways:
            entry = self._home_entry(parent, name)
            return self._show_fixed(parent, path, entry if entry.kind == DIRECTORY else self._plain_directory)
        if path in ownership.shared:
            return self._graft(parent, path, Owner.BOTH)
        if ownership.is_agents(path):
            return self._graft(parent, path, Owner.AGENT)
        if path in ownership.agent_ways:
            if os.path.islink(path):
                return self._graft(parent, path, Owner.AGENT)
            return self._show_fixed(parent, path, self._plain_directory)
        entry = self._home_entry(parent, name)
        if ownership.is_inside(path):
            if entry.kind != MISSING:
                return self._show(parent, path, entry)
            return self._graft(parent, path, Owner.AGENT) if path in ownership.software_ways else None
        if entry.kind in (MISSING, SPECIAL):
            return self._borrow(parent, path)
        if entry.kind == DIRECTORY and os.path.isdir(path) and not (os.path.islink(path) or path in ownership.unshared):
            try:
                if self._listings.is_shared(path):
                    return self._graft(parent, path, Owner.BOTH)
            except CallAnswered:  # somebody else's at home
                return self._graft(parent, path, Owner.AGENT)
        return self._show(parent, path, entry)

    def is_known_directory(self, node: PathNode) -> bool:
        """Whether a path may be followed from here, with no new look at the way."""
        return node.owner is Owner.HOME and node.entry.kind == DIRECTORY and self._is_known(node)

    def reconsider(self, path: bytes) -> None:
        """A task has named something at or below the path, so remove what the agent had put there."""
        self._listings.forget(path)
        if node := self.nodes.get(path):
            node.populated_from = None
            if node.owner is not Owner.HOME and (
                path in self._ownership.named_ways or not self._ownership.is_agents(path)
            ):
                self.remove(node)
                self.generation += 1

    def renew(self, paths: list[bytes], *, is_all_stale: bool) -> None:
        """Between tasks, remove what the next may find different. The cost follows the paths, not the listings."""
        for each in self.nodes.values() if is_all_stale else ():
            each.as_of = -1
        for path in paths:
            node, parent = self.nodes.get(path), self.nodes.get(parent_of(path))
            listing = parent.populated_from if parent else None
            if node is None or node.owner is Owner.HOME:
                is_directory = node is not None and node.entry.kind == DIRECTORY
                if node and not (node.is_fixed or (is_directory and self._listings.inherits_directory(path))):
                    self.remove(node)
                elif node:
                    node.as_of = -1
            elif path in self._ownership.unshared and not self._ownership.is_agents(path):
                self.remove(node)
                self.generation += 1
            if parent and listing is not None:
                parent.populated_from = listing
                parent.changed_names.add(path.rpartition(b"/")[2])

    def _names(self, directory: PathNode) -> list[bytes]:
        """All that belongs in a directory."""
        is_at_home = self.is_at_home(directory)
        names = self.home_names(directory) if is_at_home else []
        source = self._ownership.on_agent(directory.path) or b"/"
        if directory.is_fixed and not self._ownership.is_inside(directory.path) and os.access(source, os.R_OK):
            own = os.listdir(source)
            names += [name for name in own if not is_at_home or is_system(directory.path + b"/" + name)]
        return names

    def populate(self, directory: PathNode, touched: Container[bytes]) -> None:
        listing = self._listings.version(directory.path) if self.is_at_home(directory) else directory
        if directory.populated_from is not listing:
            for name in dict.fromkeys([*self._names(directory), *directory.children]):
                if directory.path + b"/" + name not in touched:
                    self.child(directory, name)
            directory.populated_from = listing
        elif directory.changed_names:
            for name in directory.changed_names:
                if directory.path + b"/" + name not in touched:
                    self.child(directory, name)
            directory.populated_from = listing
        directory.changed_names.clear()

    def home_names(self, directory: PathNode) -> list[bytes]:
        return self._listings.names(directory.path)

    def is_homes_to_tell(self, path: bytes) -> bool:
        """Whether the home was asked about a path that is missing."""
        parent = self.nodes.get(parent_of(path))
        return parent is not None and not self._ownership.is_agents(path) and self.is_at_home(parent)

    def is_at_home(self, directory: PathNode) -> bool:
        ownership = self._ownership
        if (
            directory.parent is None
            or directory.path in ownership.directory_ways
            or directory.path in ownership.named_ways
        ):
            return True
        if directory.is_fixed or directory.made_by:
            return self._home_entry(directory.parent, directory.name).kind == DIRECTORY
        return True

    def fill(self, file: PathNode, path: bytes) -> None:
        """Give a file its content. `path` is where it is now."""
        if file.is_stub:
            entry, digest, data = self._listings.take_content(file.path)
            is_untouched = os.lstat(self._folder.root + path).st_mtime_ns == file.entry.mtime_ns
            self._folder.fill(path, file.entry.size_bytes, data)
            if is_untouched and entry != file.entry:
                self._folder.set_attributes(path, entry)
            file.entry, file.digest, file.is_stub = entry, digest, False
            self._filled_bytes += entry.size_bytes
        elif self._filled.pop(file, True):  # empty, or a call's own work
            return
        self._filled[file] = None
        self._used.add(file)

    def trim(self) -> None:
        """Between tasks, make stubs again of files that have not been used lately."""
        spare_bytes = self._filled_bytes - sum(file.entry.size_bytes for file in self._used)
        while spare_bytes > KEPT_BYTES:
            file = next(iter(self._filled))
            spare_bytes -= file.entry.size_bytes
            # A new stub, since a worker may have the old file open.
            self.put_back(file.path, file)
        self._used.clear()

    def put_back(self, path: bytes, node: PathNode | None) -> None:
        """Undo whatever a task did at a path."""
        parent = self.nodes.get(parent_of(path))
        with self._folder.beside(path, parent.entry.mtime_ns if parent else None):
            if node is not None:
                self.forget(node)
            self._folder.delete(path)
        if parent and node and parent.populated_from is not None and not node.made_by:
            again = self._show(parent, path, node.entry)
            again.is_fixed, again.as_of = node.is_fixed, node.as_of

    def remove(self, node: PathNode) -> None:
        if node.parent is not None:
            node.parent.populated_from = None
        with self._folder.beside(node.path):
            self.forget(node)
            self._folder.delete(node.path)

    def forget(self, top: PathNode) -> None:
        """The home's files stay on the disk."""
        for node in top.with_descendants():
            if self.nodes.get(node.path) is node:
                del self.nodes[node.path]
                if node.owner is not Owner.HOME:
                    self._folder.ungraft(node.path)
                    self.temporary_grafts.discard(node)
            if self.files.get(node.inode) is node:
                del self.files[node.inode]
            if not self._filled.pop(node, True):
                self._filled_bytes -= node.entry.size_bytes
                self._used.discard(node)
        if top.parent is not None and top.parent.children.get(top.name) is top:
            del top.parent.children[top.name]

    def add(self, parent: PathNode, node: PathNode, inode: int) -> PathNode:
        """Take note of something that is on the disk."""
        node.inode = inode
        parent.children[node.name] = self.nodes[node.path] = node
        if node.entry.kind == REGULAR and node.owner is Owner.HOME:
            self.files[inode] = node
        return node

    def _is_known(self, node: PathNode) -> bool:
        return node.is_fixed or node.owner is not Owner.HOME or (node.as_of >= self._listings.task and not node.made_by)

    def _date(self, parent: PathNode, node: PathNode) -> None:
        as_of = self._listings.as_of(parent.path, node.name)
        node.as_of = as_of if parent.is_fixed else min(as_of, parent.as_of)

    def _is_current(self, parent: PathNode, node: PathNode) -> bool:
        if node.made_by:
            if not (self.is_at_home(parent) and self._listings.has_applied(node.made_by, parent.path, node.name)):
                return True
            node.made_by = 0
        entry = self._home_entry(parent, node.name)
        self._date(parent, node)
        if entry.kind == node.entry.kind == DIRECTORY and entry != node.entry:
            node.entry = entry
            self._folder.set_attributes(node.path, entry)
        return entry == node.entry and entry.kind != MISSING

    def _home_entry(self, parent: PathNode, name: bytes) -> Entry:
        try:
            return self._listings.entry(parent.path, name) if self.is_at_home(parent) else NOTHING
        except CallAnswered:
            if parent.is_fixed and not self._ownership.is_inside(parent.path):
                return NOTHING  # such as the agent's /root, which the user may not enter at home
            raise

    def _show(self, parent: PathNode, path: bytes, entry: Entry) -> PathNode:
        node = PathNode(parent, path, entry)
        node.is_stub = entry.kind == REGULAR and entry.size_bytes > 0
        self._date(parent, node)
        with self._folder.beside(path):
            return self.add(parent, node, self._folder.create(path, entry))

    def _show_fixed(self, parent: PathNode, path: bytes, entry: Entry) -> PathNode:
        node = self._show(parent, path, entry)
        node.is_fixed = True
        return node

    def _borrow(self, parent: PathNode, path: bytes) -> PathNode | None:
        """The home has nothing here, but the agent may have software or data of its own."""
        source = self._ownership.on_agent(path)
        entry = entry_of(source, status_of(source))
        if entry.kind == MISSING:
            return None
        is_near_root = path.count(b"/") <= 2
        if not self.is_at_home(parent) or b"/." in path or is_system(path) or entry.kind == SPECIAL:
            owner = Owner.AGENT
        elif entry.kind != REGULAR:
            owner = Owner.AGENT if is_near_root else Owner.BORROWED
        elif is_near_root or entry.mode & 0o111:
            owner = Owner.BORROWED
        else:
            return None  # more likely a stale copy of one of the user's files
        return self._graft(parent, path, owner)

    def _graft(self, parent: PathNode, path: bytes, owner: Owner) -> PathNode | None:
        source = path if owner is Owner.BOTH else self._ownership.on_agent(path)
        entry = entry_of(source, status_of(source))
        if entry.kind == MISSING:
            return None
        node = PathNode(parent, path, entry, owner)
        node.source = source
        with self._folder.beside(path):
            self._folder.graft(path, source, entry)
        if parent.path in TEMPORARY and not self._ownership.is_agents(path) and owner is not Owner.BOTH:
            self.temporary_grafts.add(node)
        return self.add(parent, node, 0)
