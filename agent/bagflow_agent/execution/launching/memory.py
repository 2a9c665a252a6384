"""How much memory a task holds, and the kernel's preference for killing it when there is too little."""

import contextlib
import math
import os
import time
from collections.abc import Callable

_KIB = 1024
# Smaller tasks are not worth a word, and cannot be told from the process that started them.
LEAST_BYTES = 24 * _KIB * _KIB
# The kernel then counts a task as if it held half of all memory more. A far larger stranger still goes first.
_SCORE_PENALTY = 500
_MAX_SCORE = 1000
_FIRST_LOOK_S = 0.1
_RAREST_LOOK_S = 5.0
_LOOKING_SHARE = 0.002  # of a core
# A guess at the most that a program and its libraries map. More than that is data.
_LIBRARIES_BYTES = 100 * _KIB * _KIB
# After a peak that the looks missed, which may have been a mapped file, the next task gets so many times more looks.
_HASTE_IN_DOUBT = 10


class OomScore:
    """Processes that start within a `with` block inherit a higher oom_score_adj than this one keeps.

    Going back down to the first value needs no privileges.
    """

    def __init__(self) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError, ValueError):  # /proc may be read-only
            file = os.open("/proc/self/oom_score_adj", os.O_RDWR)
            own = int(os.read(file, 16))
            self._own, self._raised = b"%d" % own, b"%d" % min(_MAX_SCORE, max(0, own) + _SCORE_PENALTY)
            self._file = file

    def __enter__(self) -> None:
        if self._file is not None:
            self._set(self._file, self._raised)

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            self._set(self._file, self._own)

    def _set(self, file: int, score: bytes) -> None:
        try:
            os.write(file, score)
        except OSError:
            self._file = None


class MemoryGauge:
    """Estimates the most that a task's processes held together, for one task after another.

    The kernel's peak alone would mislead. It is that of the largest single process, and it counts mapped files, which
    tasks share and the kernel can drop. So a task that lasts is also looked at now and then.
    """

    def __init__(self) -> None:
        self.look_at = math.inf
        self._began_at = 0.0
        self._held_bytes = self._mapped_bytes = 0
        self._always_mapped_bytes: int | None = None
        self._haste = 1

    def begin(self, now: float) -> None:
        self._began_at, self.look_at = now, now + _FIRST_LOOK_S / self._haste
        self._held_bytes = self._mapped_bytes = 0
        self._always_mapped_bytes = None

    def look(self, now: float, find_processes: Callable[[], list[int]]) -> None:
        began_s = time.thread_time()
        held_bytes, mapped_bytes = _measure(find_processes())
        self._held_bytes, self._mapped_bytes = max(self._held_bytes, held_bytes), max(self._mapped_bytes, mapped_bytes)
        self._always_mapped_bytes = min(mapped_bytes, self._always_mapped_bytes or mapped_bytes)
        cost_s = time.thread_time() - began_s
        gap_s = max(min((now - self._began_at) / 2, _RAREST_LOOK_S), _FIRST_LOOK_S, cost_s / _LOOKING_SHARE)
        self.look_at = now + gap_s / self._haste

    def end(self, peak_bytes: int) -> int:
        """Takes the kernel's peak, and returns the estimate, or 0 for a small task."""
        self.look_at = math.inf
        passing_bytes = peak_bytes - self._held_bytes - (self._always_mapped_bytes or 0)
        self._haste = _HASTE_IN_DOUBT if passing_bytes > _LIBRARIES_BYTES else 1
        # A task that maps data may have mapped any amount between two looks, so its peak says nothing.
        maps_data = self._mapped_bytes > _LIBRARIES_BYTES
        size_bytes = max(self._held_bytes, 0 if maps_data else peak_bytes - self._mapped_bytes)
        return size_bytes if size_bytes >= LEAST_BYTES else 0


def peak_of_child(max_rss_bytes: int) -> int:
    """0 where `ru_maxrss` is small, or may be this process's own peak, which its children inherit."""
    is_own = max_rss_bytes < LEAST_BYTES or max_rss_bytes <= _sizes(os.getpid(), "status").get(b"VmHWM", 0) + _KIB**2
    return 0 if is_own else max_rss_bytes


def session_members(leader: int) -> list[int]:
    """The other processes in a shepherd's session. That takes one cheap system call for each on the machine."""
    members = []
    with contextlib.suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                if os.getsid(pid) == leader != pid:
                    members.append(pid)
            except OSError:
                continue
    return members


def first_process(shepherd: int) -> int:
    """The process that a shepherd has started, which leads a group. 0 if it has gone."""
    for pid in session_members(shepherd):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == pid:
                return pid
    return 0


def take_peak(pid: int) -> int:
    """The kernel's peak for a long-lived process since the last call."""
    peak_bytes = _sizes(pid, "status").get(b"VmHWM", 0)
    with contextlib.suppress(OSError), open(f"/proc/{pid}/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")
    return peak_bytes


def _measure(pids: list[int]) -> tuple[int, int]:
    """What the processes hold together, and the most that one has mapped."""
    statuses = {pid: _sizes(pid, "status") for pid in pids}
    held = {pid: sizes.get(b"RssAnon", 0) for pid, sizes in statuses.items()}
    if len(large := [pid for pid, size_bytes in held.items() if size_bytes >= LEAST_BYTES]) > 1:
        # Forked processes share pages. Only a walk through them all, which is slow, tells each one's part.
        held |= {pid: _sizes(pid, "smaps_rollup").get(b"Pss_Anon", held[pid]) for pid in large}
    return sum(held.values()), max(map(_mapped_bytes, statuses.values()), default=0)


def _mapped_bytes(status: dict[bytes, int]) -> int:
    return status.get(b"RssFile", 0) + status.get(b"RssShmem", 0)


def _sizes(pid: int, name: str) -> dict[bytes, int]:
    """The lines of a process's file that give a size. Empty if the process has gone."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            rows = [line.split() for line in file.read().splitlines()[1:] if line.endswith(b" kB")]
    except OSError:
        return {}
    return {row[0].rstrip(b":"): int(row[1]) * _KIB for row in rows}
