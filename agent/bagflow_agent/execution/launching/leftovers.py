"""Tells whether what a task has left running is still at work, or only waits for requests that will not come.

Silence does not prove that, since `sleep 60; save` is silent too. A process counts as idle only if it is also seen
to wait for others. Whatever cannot be told counts as work.
"""

import contextlib
import os
import signal
import stat
from collections.abc import Iterator
from typing import NamedTuple

from bagflow_agent.execution.launching import trees

_BUSY_SHARE = 0.05  # of a core; the timers of an idle server take far less
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_WAKE_UP_BYTES = 8  # what an event loop writes to wake itself
# Parts of the names of the kernel functions in which a process waits for another, with no time limit.
_PASSIVE_WAITS = (b"pipe_read", b"pipe_wait", b"wait_for_partner", b"do_wait", b"pause", b"sigsuspend", b"inotify")
_TCP_ESTABLISHED, _TCP_LISTEN = b"01", b"0A"
_UNIX_LISTEN_FLAGS = b"00010000"
_PF_EXITING = 0x4  # linux/sched.h
_CRASHES = frozenset(
    {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}
    | {signal.SIGXCPU, signal.SIGXFSZ}
)
_REQUESTS_TO_END = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM})


class _Sample(NamedTuple):
    """What /proc shows of one process at one moment."""

    process: trees.Process
    name: bytes
    threads: int
    cpu_ticks: int
    is_dying: bool
    caught_signals: int  # a bit for each, from the lowest
    waits_in: bytes
    written_bytes: int
    writes: int
    sockets: frozenset[int]  # their inodes
    files: frozenset[tuple[int, int, int]]  # the inode, size and time of each that is open for writing
    reads_pipe: bool
    is_hidden: bool  # it forbids inspection, as ssh-agent does


class Leftovers:
    """Watches the processes that a task left running, from shortly after its own process has exited."""

    def __init__(self, now: float) -> None:
        self._samples = self._first_samples = _sample_descendants()
        self._looked_at = self.worked_at = self.busy_at = now
        self._readers: set[int] = set()
        self._ended: set[int] = set()

    def look(self, now: float) -> None:
        before, samples = self._samples, _sample_descendants()
        ticks = sum(each.cpu_ticks - (before[pid].cpu_ticks if pid in before else 0) for pid, each in samples.items())
        if ticks > 1 + _BUSY_SHARE * (now - self._looked_at) * _TICKS_PER_S:
            self.busy_at = now
        listening, has_client = _listening_sockets(samples)
        servers = {pid for pid, each in samples.items() if each.sockets & listening or _is_hidden_daemon(each)}
        self._readers = {pid for pid, each in samples.items() if each.reads_pipe and pid not in servers}
        if self.busy_at == now or has_client or not _is_idle(before, samples, servers):
            self.worked_at = now
        self._samples, self._looked_at = samples, now

    def holding_up_readers(self) -> set[int]:
        """Idle processes to end first. A compressor that shares their pipe finishes its file only after that."""
        return self._samples.keys() - self._readers if self._readers else set()

    def end(self, pids: set[int], number: int) -> None:
        self._ended |= pids
        for process in trees.own_descendants():
            if process.pid in pids:
                trees.send_signal(process.pid, number)

    def was_dismissed(self, pid: int, number: int) -> bool:
        """Whether the task itself, or this shepherd, may have sent the signal that killed the process."""
        if pid in self._ended:
            return True
        first = self._first_samples.get(pid)
        return first is not None and (first.is_dying or bool(first.caught_signals >> (number - 1) & 1))


def fatal_signal(pid: int, wait_status: int, leftovers: Leftovers | None) -> int:
    """The signal by which a leftover was killed against the task's will, or 0. A shell passes one on as 128 more."""
    code = os.waitstatus_to_exitcode(wait_status)
    number = -code if code < 0 else code - 128
    if number in _REQUESTS_TO_END:
        return 0 if leftovers is None or leftovers.was_dismissed(pid, number) else number
    return number if number in _CRASHES else 0


def _is_hidden_daemon(sample: _Sample) -> bool:
    return sample.is_hidden and sample.process.session != os.getsid(0)


def _is_idle(before: dict[int, _Sample], samples: dict[int, _Sample], servers: set[int]) -> bool:
    if samples.keys() != before.keys():
        return False
    # A process whose only thread sleeps is no server: it will wake and do more.
    servers = {pid for pid in servers if samples[pid].threads > 1 or b"nanosleep" not in samples[pid].waits_in}
    # The servers' workers, and the wrappers that started the servers, are idle with them.
    processes = [each.process for each in samples.values()]
    kin = {each.pid for each in trees.with_descendants((samples[pid].process for pid in servers), processes)}
    for pid in servers:
        while (pid := samples[pid].process.parent) in samples:
            kin.add(pid)
    others = [each for pid, each in samples.items() if pid not in servers]
    return not (
        any(_has_written(before[pid], each, pid in kin) for pid, each in samples.items())
        or any(_may_go_on(each, each.process.pid in kin, others, bool(servers)) for each in others)
    )


def _has_written(before: _Sample, now: _Sample, is_server: bool) -> bool:
    allowance_bytes = _WAKE_UP_BYTES * (now.writes - before.writes) if is_server else 0
    return now.files != before.files or now.written_bytes - before.written_bytes > allowance_bytes


def _may_go_on(sample: _Sample, is_near_server: bool, others: list[_Sample], has_server: bool) -> bool:
    if sample.name == b"sleep":  # what counts is whether anything follows it
        is_alone = sample.process.parent == os.getpid() and all(each.name in (b"sleep", b"tail") for each in others)
        return not (is_alone or b"\0inf" in _read(f"/proc/{sample.process.pid}/cmdline"))
    if sample.name == b"tail":
        return False
    if b"nanosleep" in sample.waits_in:
        return True
    if has_server and sample.reads_pipe and not sample.sockets:
        return False  # it is left to finish when the server is ended
    return not (is_near_server or (sample.threads == 1 and any(wait in sample.waits_in for wait in _PASSIVE_WAITS)))


def _listening_sockets(samples: dict[int, _Sample]) -> tuple[set[int], bool]:
    """These processes' listening sockets, and whether an outsider is connected to one, as Slurm is to `srun`."""
    ours = {inode for each in samples.values() for inode in each.sockets}
    if not ours:
        return set(), False
    tcp = [row for row in (*_rows("tcp"), *_rows("tcp6")) if int(row[9]) in ours]
    listeners = [row for row in tcp if row[3] == _TCP_LISTEN]
    links = {(_port(row[1]), _port(row[2])) for row in tcp if row[3] == _TCP_ESTABLISHED}
    ports = {_port(row[1]) for row in listeners}
    has_client = any(near in ports and (far, near) not in links for near, far in links)
    unix = {int(row[6]) for row in _rows("unix") if len(row) > 6 and row[3] == _UNIX_LISTEN_FLAGS}
    return {int(row[9]) for row in listeners} | (unix & ours), has_client


def _rows(table: str) -> Iterator[list[bytes]]:
    return map(bytes.split, _read(f"/proc/net/{table}").splitlines()[1:])


def _port(address: bytes) -> bytes:
    return address.rpartition(b":")[2]


def _sample_descendants() -> dict[int, _Sample]:
    samples = {}
    for process in trees.own_descendants():
        with contextlib.suppress(ValueError, IndexError):  # it has just ended
            samples[process.pid] = _sample(process)
    return samples


def _sample(process: trees.Process) -> _Sample:
    folder = f"/proc/{process.pid}"
    head, _, tail = _read(f"{folder}/stat").rpartition(b")")
    fields = [b"", b"", b"", *tail.split()]  # numbered as in proc(5)
    counts = dict(line.split(b": ") for line in _read(f"{folder}/io").splitlines())
    sockets, files = set(), set()
    waits_in = _read(f"{folder}/wchan")
    reads_pipe = b"pipe_read" in waits_in
    with contextlib.suppress(OSError):
        for name in os.listdir(f"{folder}/fd"):
            with contextlib.suppress(OSError):
                target = os.stat(link := f"{folder}/fd/{name}")
                if stat.S_ISSOCK(target.st_mode):
                    sockets.add(target.st_ino)
                elif stat.S_ISFIFO(target.st_mode):
                    reads_pipe |= name == "0"
                elif stat.S_ISREG(target.st_mode) and os.lstat(link).st_mode & stat.S_IWUSR:
                    files.add((target.st_ino, target.st_size, target.st_mtime_ns))
    return _Sample(
        process,
        name=head.partition(b"(")[2],
        threads=int(fields[20]),
        cpu_ticks=sum(map(int, fields[14:18])),
        is_dying=bool(int(fields[9]) & _PF_EXITING or int(fields[31]) >> (signal.SIGKILL - 1) & 1),
        caught_signals=int(fields[34]),
        waits_in=waits_in,
        written_bytes=int(counts.get(b"wchar", 0)),
        writes=int(counts.get(b"syscw", 0)),
        sockets=frozenset(sockets),
        files=frozenset(files),
        reads_pipe=reads_pipe,
        is_hidden=not os.access(f"{folder}/fd", os.R_OK),
    )


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
