"""Finding and signalling everything that a process has started."""

import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Iterable
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36  # linux/prctl.h


class Process(NamedTuple):
    """A process, and the ids that relate it to others."""

    pid: int
    parent: int
    group: int
    session: int


class KillOnExit:
    """Has the kernel kill a process group when this process dies, even if nobody else is left to do it.

    Closing one end of a pipe signals the owner of the other end, and a process that dies closes both, in some order.
    """

    def __init__(self) -> None:
        self._ends = os.pipe()
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def tie(self, group: int) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent exits, so that none slips away."""
    if sys.platform == "linux":
        import ctypes  # the agent imports this module too, and has no use for it

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def living_processes() -> list[Process]:
    """This reads all of /proc, so it is kept for tasks that do not end by themselves."""
    processes = []
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        if name.isdigit():
            with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                state, parent, group, session, *rest = file.read().rpartition(b")")[2].split()
                threads = rest[13]  # a process whose first thread has exited shows as a zombie too
                if state != b"Z" or threads != b"1":
                    processes.append(Process(int(name), int(parent), int(group), int(session)))
    return processes


def with_descendants(roots: Iterable[Process], processes: Iterable[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process)
    family = list(roots)
    for member in family:
        family += children.pop(member.pid, ())
    return family


def own_descendants(spared_children: Iterable[int] = ()) -> list[Process]:
    processes, me, spared = living_processes(), os.getpid(), set(spared_children)
    return with_descendants((each for each in processes if each.parent == me and each.pid not in spared), processes)


def prints_to(pid: int, pipe_inodes: Iterable[int]) -> bool:
    pipes = {f"pipe:[{inode}]" for inode in pipe_inodes}
    with contextlib.suppress(OSError):
        return any(os.readlink(f"/proc/{pid}/fd/{descriptor}") in pipes for descriptor in (1, 2))
    return False


def send_signal(pid: int, number: int) -> None:
    """A negative pid names a process group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
