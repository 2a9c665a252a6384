"""Follows the trapped calls of the tasks in a batch."""

import contextlib
import functools
import os
import re
from collections import deque

from bagflow_agent.execution.footprints.messages import Trace
from bagflow_agent.execution.footprints.privileges import needs_privileges, would_lose_privileges
from bagflow_agent.execution.footprints.recorder import FootprintRecorder
from bagflow_agent.execution.trapping import syscalls, tracee
from bagflow_agent.execution.trapping.seccomp import Trap

# The footprint of a task that touches more would not fit into a message.
MAX_PATHS = 200_000
# These have the work done by processes that are not the task's own.
_DELEGATES = frozenset([b"docker", b"podman", b"ssh", b"srun", b"sbatch", b"qsub", b"bsub"])
_NAME_SERVICES = re.compile(rb"(?:/var)?/run/(?:nscd|systemd/userdb)/|/var/lib/sss/")
_INTERPRETER = re.compile(rb"#![ \t]*(/\S+)")
_FIRST_LINE_BYTES = 256


class TracedBatch:
    """The jobs that one shepherd runs one after another. Each begins as the shepherd enters the directory."""

    def __init__(self, work_dir: bytes, shepherd: int, directory: bytes, python_path: bytes) -> None:
        self._shepherd = shepherd
        self._directory = os.path.normpath(directory)
        self._make_recorder = functools.partial(
            FootprintRecorder, os.path.realpath(directory), work_dir, python_path.split(b":")
        )
        self._ended: deque[Trace] = deque()
        self._job: TracedJob | None = None
        self._privileged = b""

    def admits(self, trap: Trap) -> bool:
        """Whether the call may go on. Once a job has needed privileges, no later call of the batch may."""
        if trap.pid == self._shepherd:
            self._note_shepherd(trap)
            return True
        if self._job is None:
            return True
        if not self._job.privileged:
            self._job.note(trap)
        self._privileged = self._job.privileged
        return not self._privileged

    def take(self) -> Trace:
        """The trace of the next job, which must have ended."""
        if not self._ended:
            self._end_job()
        return self._ended.popleft() if self._ended else Trace(None)

    def _note_shepherd(self, trap: Trap) -> None:
        if trap.operation not in (syscalls.ACCESS, syscalls.STAT):
            return
        with contextlib.suppress(OSError):
            path = resolve_path(trap.pid, *trap.arguments[:2])
            if path == self._directory and trap.operation == syscalls.ACCESS:
                self._end_job()
                self._job = TracedJob(self._make_recorder(), self._privileged)
            elif path and self._job:
                self._job.recorder.probe(path)  # the shepherd looks for the task's program

    def _end_job(self) -> None:
        if self._job:
            self._ended.append(self._job.trace())
        self._job = None


class TracedJob:
    """Turns one job's trapped system calls into the accesses that its recorder notes."""

    def __init__(self, recorder: FootprintRecorder, privileged: bytes) -> None:
        self.privileged = privileged  # the program that needed privileges, after which no call may go on
        self.recorder = recorder
        self._is_complete = True
        self._has_connected = False

    @property
    def is_empty(self) -> bool:
        return self._is_complete and not self.privileged and not self.recorder.path_count

    def trace(self) -> Trace:
        if self.privileged:
            return Trace(None, self.privileged, self.recorder.has_written or self._has_connected)
        return Trace(self.recorder.footprint() if self._is_complete else None)

    def note(self, trap: Trap) -> None:
        try:
            self._note(trap)
        except PermissionError:  # the process may not be inspected
            self._mark_incomplete()
        except OSError:
            pass  # the kernel refuses the call too, or the caller is gone
        if self.recorder.path_count > MAX_PATHS:
            self._mark_incomplete()

    def _mark_incomplete(self) -> None:
        self._is_complete, self.recorder.has_written = False, True

    def _note(self, trap: Trap) -> None:
        operation, recorder = trap.operation, self.recorder
        descriptor, address, flags, *more = trap.arguments
        if operation == syscalls.ESCAPE:
            self._mark_incomplete()
        elif not (self._is_complete or operation == syscalls.EXECUTE):
            return
        elif operation in (syscalls.CONNECT, syscalls.BIND):
            self._has_connected |= not _NAME_SERVICES.match(tracee.read_socket_path(trap.pid, address, flags))
        elif not (path := resolve_path(trap.pid, descriptor, address)):
            return
        elif operation == syscalls.OPEN:
            self._note_open(trap.pid, path, flags)
        elif operation in (syscalls.STAT, syscalls.STATX):
            if not (flags & syscalls.AT_SYMLINK_NOFOLLOW and recorder.inspect_link(path)):
                recorder.inspect(trap.pid, path)
        elif operation in (syscalls.ACCESS, syscalls.READLINK):
            if not (flags & syscalls.AT_SYMLINK_NOFOLLOW and recorder.inspect_link(path)):
                recorder.probe(path)
        elif operation == syscalls.EXECUTE:
            self._note_execute(path)
        elif operation in (syscalls.SET_ATTRIBUTES, syscalls.TRUNCATE):
            recorder.write(path)
        elif operation in (syscalls.CREATE, syscalls.REMOVE):
            recorder.replace(path)
        elif operation == syscalls.RENAME and (target := resolve_path(trap.pid, *more)):
            recorder.move(path, target)
        elif operation == syscalls.LINK and (target := resolve_path(trap.pid, *more)):
            recorder.read(trap.pid, path)
            recorder.replace(target)

    def _note_open(self, thread: int, path: bytes, flags: int) -> None:
        if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE:
            self.recorder.probe(path)
            return
        access = flags & os.O_ACCMODE
        if access != os.O_WRONLY and not flags & os.O_TRUNC:
            self.recorder.read(thread, path)
        if access != os.O_RDONLY or flags & (os.O_CREAT | os.O_TRUNC):
            self.recorder.write(path, appends=flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND)

    def _note_execute(self, path: bytes) -> None:
        self.recorder.execute(path)
        if not os.path.isfile(path):
            return
        if would_lose_privileges() and needs_privileges(path):
            self.privileged = path
        elif os.path.basename(path) in _DELEGATES:
            self._mark_incomplete()
        elif os.access(path, os.R_OK):
            with open(path, "rb", buffering=0) as file:
                if match := _INTERPRETER.match(file.read(_FIRST_LINE_BYTES)):  # the kernel opens it unseen
                    self.recorder.execute(match[1])


def resolve_path(pid: int, descriptor: int, address: int) -> bytes:
    """The absolute path that a call names, or nothing for a pipe or a deleted file. Raises OSError."""
    path = tracee.read_path(pid, address)
    if not path.startswith(b"/"):
        base = tracee.descriptor_path(pid, descriptor)
        if not base.startswith(b"/") or base.endswith(b" (deleted)"):
            return b""
        path = b"%s/%s" % (base, path)
    # After a link, `..` leads to the parent of its target.
    head, parent, tail = (path + b"/").rpartition(b"/../")
    if parent:
        path = b"%s/%s" % (os.path.dirname(os.path.realpath(head or b"/")), tail)
    return os.path.normpath(b"/" + path.lstrip(b"/"))
