"""Takes a trapped call apart, and has the mirror made ready for it."""

import errno
import os
import stat
from collections.abc import Callable

from bagflow_agent.execution.mirror.end_of_task import END_OF_TASK
from bagflow_agent.execution.mirror.messages import DIRECTORY, MISSING, REGULAR, SPECIAL
from bagflow_agent.execution.mirror.supervisor.handlers import stubs
from bagflow_agent.execution.mirror.supervisor.handlers.bypasses import Bypasses
from bagflow_agent.execution.mirror.supervisor.handlers.interpreters import interpreter_of
from bagflow_agent.execution.mirror.supervisor.handlers.operations import Operations, is_writing
from bagflow_agent.execution.mirror.supervisor.handlers.resolver import Resolved, Resolver
from bagflow_agent.execution.mirror.supervisor.tracking.touches import Touches
from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder
from bagflow_agent.execution.mirror.supervisor.view.listings import CallAnswered, WrongView
from bagflow_agent.execution.mirror.supervisor.view.tree import MirrorTree, Owner
from bagflow_agent.execution.trapping import syscalls, tracee
from bagflow_agent.execution.trapping.seccomp import Trap
from bagflow_agent.execution.trapping.syscalls import AT_FDCWD, AT_SYMLINK_NOFOLLOW
from bagflow_common.files.paths import shown

_MAX_SETTLED = 100_000
_MAX_INTERPRETERS = 6  # the kernel follows four scripts, and the last program has a loader
_LOOKING = frozenset([syscalls.STAT, syscalls.STATX, syscalls.ACCESS, syscalls.READLINK, syscalls.CONNECT])
_NULL = b"/dev/null"
_ADVICE = "run such tasks with --input and --output, or where the directory is shared"
# Their servers would look for the task's files on the agent.
_CONTAINER_SOCKETS = (b"/docker.sock", b"/podman.sock", b"/containerd.sock")


class NoPath(Exception):
    """The call names nothing in the file system, or the kernel will refuse it anyway."""


class TrapHandler:
    """Reads a trapped call's paths out of its process, and passes them to the right operation."""

    def __init__(
        self,
        folder: MirrorFolder,
        tree: MirrorTree,
        touches: Touches,
        paths: Resolver,
        bypasses: Bypasses,
        end_task: Callable[[int], bool],
    ) -> None:
        self._folder = folder
        self._tree = tree
        self._touches = touches
        self._paths = paths
        self._bypasses = bypasses
        self._end_task = end_task
        self._operations = Operations(folder, tree, touches)
        self.words = b""  # the current task's
        # Most calls are for the agent's libraries, and the same in every task.
        self.settled: set[bytes] = set()
        self.visible: set[bytes] = set()  # the settled paths, and the directories that are always there
        self._settled_programs: set[bytes] = set()
        self._generation = tree.generation

    def follow_tree(self) -> None:
        """Empty the caches of the agent's paths, if one of those now belongs to the home."""
        if self._generation != self._tree.generation:
            self._generation = self._tree.generation
            self.settled.clear()
            self.visible.clear()
            self._settled_programs.clear()
            self._paths.forget()

    def prepare(self, trap: Trap) -> None:
        """The call may go on unless this raises Pending, CallAnswered, WrongView or OSError."""
        _, pid, operation, arguments = trap
        if operation == syscalls.ESCAPE:
            program = shown(os.readlink(b"/proc/%d/exe" % pid).removeprefix(self._folder.root))
            raise WrongView(f"{program} uses mounts or system calls that hide which files it needs; {_ADVICE}")
        directory, address, flags = arguments[:3]
        text = self._text(pid, address, flags if operation in (syscalls.CONNECT, syscalls.BIND) else None)
        is_plain = operation in _LOOKING or (
            operation == syscalls.OPEN and (not flags & syscalls.WRITE_ACCESS or text == _NULL)
        )
        if is_plain and text in self.settled:
            if self._touches.reads:
                self._touches.reads.imports.note(pid, text, is_stat=operation == syscalls.STAT)
        elif text == END_OF_TASK:
            raise CallAnswered(0 if self._end_task(pid) else errno.EIO)
        elif operation == syscalls.EXECUTE:
            self._execute(pid, directory, text)
        elif operation == syscalls.OPEN:
            self._open(pid, directory, text, flags)
        elif operation in _LOOKING:
            self._look(trap, text)
        else:
            self._change(trap, text)

    def _open(self, pid: int, directory: int, text: bytes, flags: int) -> None:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        place = self._locate(pid, directory, text, not (flags & os.O_NOFOLLOW or is_exclusive), is_writing(flags))
        if self._touches.reads:
            self._touches.reads.imports.note(pid, place.path, is_listing=place.kind == DIRECTORY)
        if self._is_ours(place, is_changing=is_writing(flags), is_opening=not flags & os.O_PATH):
            self._operations.open(place, flags)
        elif is_writing(flags) and not is_exclusive:
            self._operations.note_agent_write(place)

    def _look(self, trap: Trap, text: bytes) -> None:
        _, pid, operation, arguments = trap
        if operation == syscalls.CONNECT and text.endswith(_CONTAINER_SOCKETS):
            raise WrongView(f"it uses {shown(text)}, whose containers would not see the submitter's files; {_ADVICE}")
        follows_link = operation == syscalls.CONNECT or not arguments[2] & AT_SYMLINK_NOFOLLOW
        place = self._locate(pid, arguments[0], text, follows_link)
        is_stat = operation in (syscalls.STAT, syscalls.STATX)
        if self._touches.reads:
            self._touches.reads.imports.note(pid, place.path, is_stat=is_stat)
        if not self._is_ours(place):
            return
        if operation == syscalls.CONNECT and place.kind == SPECIAL:
            self._operations.open(place, os.O_RDONLY)
        self._operations.look(place, sees_version=is_stat)
        if is_stat and place.is_last and place.file is not None and place.file.is_stub and not text.endswith(b"/"):
            location = self._folder.root + place.path
            status = stubs.status_bytes(location, os.lstat(location).st_size, operation == syscalls.STATX)
            try:
                tracee.write_bytes(pid, arguments[3], status)
            except OSError as error:
                raise NoPath from error
            raise CallAnswered(0)

    def _change(self, trap: Trap, text: bytes) -> None:
        _, pid, operation, arguments = trap
        operations = self._operations
        follows_link = operation != syscalls.BIND and not arguments[2] & AT_SYMLINK_NOFOLLOW
        place = self._locate(pid, arguments[0], text, follows_link, is_changing=operation != syscalls.LINK)
        is_ours = self._is_ours(place, is_changing=True)
        if operation in (syscalls.RENAME, syscalls.LINK):
            new = self._locate(pid, arguments[3], self._text(pid, arguments[4]), False, is_changing=True)
            is_new_ours = self._is_ours(new, is_changing=True)
            if is_ours or is_new_ours:
                if not (is_ours and is_new_ours):
                    operations.note_agent_write(new)
                    raise CallAnswered(errno.EXDEV)
                if operation == syscalls.RENAME:
                    operations.rename(place, new, arguments[2])
                else:
                    operations.link(place, new)
        elif is_ours:
            {
                syscalls.SET_ATTRIBUTES: operations.set_attributes,
                syscalls.TRUNCATE: operations.truncate,
                syscalls.CREATE: operations.create,
                syscalls.BIND: operations.create,
                syscalls.REMOVE: operations.remove,
            }[operation](place)
        if place.graft is not None and operation in (syscalls.CREATE, syscalls.RENAME) and place.kind != DIRECTORY:
            self._tree.generation += 1  # a path of the agent's may now be a link that leads home

    def _execute(self, pid: int, directory: int, text: bytes) -> None:
        if text in self._settled_programs:
            return
        first, is_settled = text, text.startswith(b"/")
        for _ in range(_MAX_INTERPRETERS):
            place = self._locate(pid, directory, text, True)
            is_settled &= place.is_settled
            if self._is_ours(place):
                (self._operations.read if place.kind == REGULAR else self._operations.look)(place)
            if place.kind != REGULAR or not place.is_last:
                break
            root = b"" if place.bypasses_mirror else self._folder.root
            location = place.on_agent if place.graft else root + place.path
            if os.stat(location).st_mode & stat.S_ISUID and os.geteuid() != 0:
                raise WrongView(f"{shown(place.path)} is a setuid program, which cannot run in a mirror; {_ADVICE}")
            if not (text := interpreter_of(location)):
                break
            directory = AT_FDCWD
        if is_settled:
            self._settled_programs.add(first)

    def _is_ours(self, place: Resolved, is_changing: bool = False, is_opening: bool = False) -> bool:
        """False where a call goes past the mirror to the agent's own files, and rightly so."""
        if place.bypasses_mirror and place.graft is None:
            self._bypasses.check(place, is_changing, is_opening, self.words)
            return False
        return True

    def _text(self, pid: int, address: int, socket_address_bytes: int | None = None) -> bytes:
        try:
            if socket_address_bytes is None:
                return tracee.read_path(pid, address)
            if text := tracee.read_socket_path(pid, address, socket_address_bytes & 0xFFFFFFFF):
                return text
        except PermissionError as error:
            raise self._opaque(pid) from error
        except OSError:
            pass
        raise NoPath

    def _locate(self, pid: int, directory: int, text: bytes, follows_link: bool, is_changing: bool = False) -> Resolved:
        full = text
        if not text.startswith(b"/"):
            try:
                base = tracee.descriptor_path(pid, directory)
            except PermissionError as error:
                raise self._opaque(pid) from error
            except OSError as error:
                raise NoPath from error
            if not base.startswith(b"/"):
                raise NoPath
            full = base + b"/" + text if text else base
        place = self._paths.resolve(pid, full, follows_link and bool(text))
        graft = place.graft
        if is_changing and graft and graft.owner is Owner.BORROWED and graft.path == place.path:
            # At home this would be a new file or directory, so it is one here.
            if place.bypasses_mirror:
                return place._replace(kind=MISSING, graft=None)
            self._tree.remove(graft)
            self._touches.touch(place.path, None)
            return self._paths.resolve(pid, full, follows_link)
        if full is text and len(self.visible) < _MAX_SETTLED:
            if place.is_settled:
                self.settled.add(text)
            if place.is_settled or (
                place.node and place.node.is_fixed and self._folder.has_namespace and text == place.path
            ):
                self.visible.add(text)
        return place

    def _opaque(self, pid: int) -> WrongView:
        with open(f"/proc/{pid}/comm", errors="replace") as name:
            return WrongView(f"{name.read().strip()} does not let others see which files it opens; {_ADVICE}")
