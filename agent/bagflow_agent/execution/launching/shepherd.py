"""A process that runs one task at a time, and outlasts everything that the task starts.

It adopts the task's orphans, so having no child means that the task is wholly gone.
That takes one system call to learn, and no `setsid` or `env -i` can hide a process from it.
"""

import contextlib
import math
import os
import select
import signal
import socket
import sys
import time
from typing import Any

from bagflow_agent.execution.launching import trees
from bagflow_agent.execution.launching.feeder import Feeder
from bagflow_agent.execution.launching.leftovers import Leftovers, fatal_signal
from bagflow_agent.execution.launching.memory import MemoryGauge, OomScore, peak_of_child, session_members
from bagflow_agent.execution.launching.messages import (
    LEASE,
    OUTPUT,
    PEEK,
    RUN,
    SETUP,
    BatchProgress,
    Decoder,
    Job,
    JobBatch,
    JobOutcome,
    ParsedLine,
    PartialOutput,
    Peek,
    PipelineWatch,
    ShepherdSetup,
    encode,
    timeout_error,
)
from bagflow_agent.execution.launching.pause import LeaseEnforcer
from bagflow_agent.execution.launching.pipelines import PipelineWatcher
from bagflow_agent.execution.launching.programs import NOT_FOUND, CannotStart, Programs
from bagflow_agent.execution.launching.signals import SHUTDOWN_SIGNALS, open_signal_pipe
from bagflow_agent.execution.launching.spool import Spool, SpoolError

TERM_GRACE_S = 2.0  # enough to remove temporary files
_LOOKS_PER_LINGER = 5
_SWEEP_S = 0.05  # most trees are one process group and are gone by then, without a scan of /proc
_LONGEST_WAIT_S = 3600.0  # poll takes an int of milliseconds
_OUTSIDE_SIGNALS = SHUTDOWN_SIGNALS | {signal.SIGKILL}
_READ_BYTES = 65536
_PEEK_BYTES = 131072  # fits the socket's buffer, so a slow agent does not hold up the task
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
CHANNEL_DESCRIPTOR = 3


class _AgentGone(Exception):
    """The agent has closed its socket or died."""


class Shepherd:
    """Runs the jobs that its agent sends, keeps their output, and enforces their time limits."""

    def __init__(self, agent: socket.socket, work_dir: str, channel: int | None) -> None:
        self._agent = agent
        self._decoder = Decoder()
        self._signals = open_signal_pipe()
        stdout, stderr = Spool("standard output", work_dir), Spool("standard error", work_dir)
        self._spools = {spool.read_end: spool for spool in (stdout, stderr)}
        self._descriptors = {1: stdout.write_end, 2: stderr.write_end}
        self._runs_worker = channel is not None
        if channel is not None:
            self._descriptors[CHANNEL_DESCRIPTOR] = channel
        self._poll = select.poll()
        for descriptor in (agent.fileno(), self._signals, *self._spools):
            self._poll.register(descriptor, select.POLLIN)
        self._feeder = Feeder(self._poll)
        self._lease = LeaseEnforcer(agent, self._hear_agent, lambda: self._stopping)
        self._tether = trees.KillOnExit()
        self._watcher = PipelineWatcher()
        self._oom_score = OomScore()
        self._gauge = MemoryGauge()
        self._agents_umask = os.umask(0o077)
        self._next_batch: JobBatch | None = None
        self._stopping = False
        self._signalled_at = -math.inf
        # Of the current batch
        self._outcomes: list[tuple[Any, ...]] = []
        self._started = 0
        self._report_at = math.inf
        # Of the current task
        self._pid = 0
        self._running_since_unix_s: float | None = None
        self._exit: tuple[float, int, int] | None = None  # when, wait status, peak memory
        self._has_children = False
        self._trouble = ""
        self._leftovers: Leftovers | None = None
        self._leftover_signal = 0

    def serve(self) -> None:
        """Obey the agent until it hangs up or dies, and leave no process behind."""
        trees.adopt_orphans()
        try:
            self._agent.sendall(encode((os.getpid(), [os.fstat(pipe).st_ino for pipe in self._spools])))
            while True:
                while self._next_batch is None:
                    self._wait(math.inf)
                batch, self._next_batch = self._next_batch, None
                self._run_batch(batch)
        except (_AgentGone, ConnectionError):
            pass
        finally:
            self._poll.unregister(self._agent)
            self._report_at = self._lease.until = math.inf
            self._kill_tree()

    def _run_batch(self, batch: JobBatch) -> None:
        self._started = 0
        self._report_at = time.monotonic() + batch.budget_s
        for job in batch.jobs:
            if self._stopping or self._lease.has_lapsed:
                break
            self._started += 1
            if self._started == len(batch.jobs) == 1:
                self._report_at = math.inf  # there is nothing to report early
            outcome = self._run_job(job, batch)
            self._feeder.close()
            self._outcomes.append(tuple(outcome))
            if batch.end_mark and not os.access(batch.end_mark, os.F_OK):
                break
            has_reported = self._report_at == math.inf
            if has_reported or time.monotonic() >= self._report_at or outcome.bad_program or outcome.bad_directory:
                break
        self._report(ended=True)
        _forget_peak_memory()

    def _report(self, ended: bool) -> None:
        self._agent.sendall(encode(BatchProgress(self._outcomes, self._started, ended)))
        self._outcomes = []
        self._report_at = math.inf

    def _run_job(self, job: Job, batch: JobBatch) -> JobOutcome:
        try:
            os.chdir(batch.directory)
        except OSError as error:
            shown = batch.directory.decode(errors="backslashreplace")
            return JobOutcome(error=f"cannot enter the directory {shown}: {error.strerror}", bad_directory=True)
        for spool in self._spools.values():
            spool.begin(self._setup.max_inline_bytes, self._setup.max_output_bytes)
        self._watcher.broken_status = 0
        self._lease.begin_task()
        started_unix_s, started_at = time.time(), self._task_clock()
        try:
            with self._oom_score:
                self._pid = (self._start_piped if batch.stdins else self._start)(job, batch)
        except CannotStart as error:
            return JobOutcome(error.exit_code, error=str(error), bad_program=error.exit_code is not None)
        finally:
            if CHANNEL_DESCRIPTOR in self._descriptors:
                os.close(self._descriptors.pop(CHANNEL_DESCRIPTOR))
        self._tether.tie(self._pid)
        if not self._runs_worker:
            self._gauge.begin(time.monotonic())
        self._exit, self._has_children, self._trouble = None, True, ""
        self._leftovers, self._leftover_signal = None, 0
        return self._see_through(started_unix_s, started_at, batch.timeout_s)

    def _start_piped(self, job: Job, batch: JobBatch) -> int:
        try:
            with self._feeder.as_standard_input(batch.stdins[self._started - 1]):
                return self._start(job, batch)
        except OSError as error:
            raise CannotStart(f"cannot read its block of input: {error.strerror}") from error

    def _start(self, job: Job, batch: JobBatch) -> int:
        argv, variables, known = job
        variables = {b"PWD": batch.directory, **variables}
        plain, watch, redirections = ParsedLine(*known) if known else ParsedLine([], None)
        if plain and (pid := self._programs.try_to_start(plain, variables, redirections)):
            return pid
        if self._setup.first_word:
            self._programs.check_first_word(argv[: argv.index(b"-c")], self._setup.first_word)
        return (
            self._watcher.start(argv, variables, PipelineWatch(*watch))
            if watch
            else self._programs.start(argv, variables)
        )

    def _see_through(self, started_unix_s: float, started_at: float, timeout_s: float) -> JobOutcome:
        self._running_since_unix_s = started_unix_s
        deadline = started_at + (timeout_s or math.inf)
        while not (self._exit or self._stopping or self._trouble) and self._task_clock() < deadline:
            self._wait(deadline)
        if not self._exit:
            self._reap()  # it may have ended in time while this process was not scheduled
        interrupted = self._exit is None
        stopped = interrupted and self._stopping
        if interrupted and not (stopped or self._trouble):
            self._trouble = timeout_error(timeout_s)
        note = ""
        if self._has_children and not interrupted:
            if self._see_leftovers_out(deadline, timeout_s):
                note = "processes that it left running were ended"
            stopped = self._stopping and self._has_children
        broken_status, breakage = self._breakage()
        if self._has_children:
            self._end_tree()
        stopped |= self._lease.is_forfeit
        self._running_since_unix_s = None
        stdout, stderr = map(self._drain, self._spools.values())
        assert self._exit is not None
        ended_at, status, max_rss = self._exit
        code = None if self._trouble or stopped else os.waitstatus_to_exitcode(status)
        if code is not None and broken_status:
            code, note = code or broken_status, breakage
        return JobOutcome(
            exit_code=code if code is not None and code >= 0 else None,
            signal=-code if code is not None and code < 0 else None,
            error=self._trouble or note,
            started_unix_s=started_unix_s,
            seconds=ended_at - started_at,
            max_rss_bytes=max_rss * _RSS_UNIT_BYTES,
            stdout=stdout,
            stderr=stderr,
            stopped=stopped,
            signalled=self._signalled_at >= started_at or broken_status - 128 in _OUTSIDE_SIGNALS,
            forfeit=self._lease.is_forfeit,
            memory_bytes=self._gauge.end(peak_of_child(max_rss * _RSS_UNIT_BYTES)),
        )

    def _breakage(self) -> tuple[int, str]:
        """The shell status of a stage or leftover that broke without failing the task, and a message."""
        if (status := self._watcher.broken_status) > 128:
            return status, f"a stage of its pipeline was killed by {signal.Signals(status - 128).name}"
        if status:
            return status, f"a stage of its pipeline {'was not found' if status == NOT_FOUND else 'is not executable'}"
        if number := self._leftover_signal:
            return 128 + number, f"a process that it left running was killed by {signal.Signals(number).name}"
        return 0, ""

    def _see_leftovers_out(self, deadline: float, timeout_s: float) -> bool:
        """Wait while they work, as the gzip of `model > >(gzip > log)` does. Returns whether any is cut short."""
        assert self._exit is not None
        exited_at, status, _ = self._exit
        linger_s = self._setup.linger_s
        look_s = linger_s / _LOOKS_PER_LINGER
        if status or self._runs_worker or self._watcher.broken_status:
            return not self._finishes_by(min(deadline, exited_at + linger_s))
        if self._finishes_by(min(deadline, exited_at + _SWEEP_S)):
            return False
        self._leftovers = leftovers = Leftovers(now := self._task_clock())
        has_ended_some = False
        while not self._finishes_by(min(deadline, now + min(linger_s, max(look_s, (now - exited_at) / 4)))):
            if self._stopping or self._trouble or self._leftover_signal:
                return True
            leftovers.look(now := self._task_clock())
            idle_s, first = now - leftovers.worked_at, leftovers.holding_up_readers()
            if not first and idle_s >= (linger_s if now < deadline else look_s):
                self._count_until(leftovers.worked_at)
                return True
            if now >= deadline:
                self._trouble = f"{timeout_error(timeout_s)}, while processes that it left running were at work"
            elif idle_s >= linger_s:
                has_ended_some = True
                leftovers.end(first, signal.SIGTERM)
                if not self._finishes_by(min(deadline, now + TERM_GRACE_S)):
                    leftovers.end(first, signal.SIGKILL)
            elif not timeout_s and now - leftovers.busy_at >= self._setup.patience_s:
                self._trouble = (
                    f"processes that it left running had not finished after {self._setup.patience_s:g}s of waiting, "
                    "and were ended; make the command `wait` for them, or `kill` them"
                )
        self._count_until(self._task_clock())
        return has_ended_some

    def _finishes_by(self, deadline: float) -> bool:
        while self._has_children and not (self._stopping or self._trouble) and self._task_clock() < deadline:
            self._wait(deadline)
        return not self._has_children

    def _count_until(self, ended_at: float) -> None:
        assert self._exit is not None
        self._exit = ended_at, *self._exit[1:]

    def _drain(self, spool: Spool) -> bytes | str:
        while True:
            try:
                if not spool.pump():
                    return spool.take()
            except SpoolError as error:
                self._trouble = self._trouble or str(error)

    def _end_tree(self) -> None:
        trees.send_signal(-self._pid, signal.SIGTERM)
        if not self._is_gone_within(_SWEEP_S):
            for process in trees.own_descendants():
                if process.group != self._pid:
                    trees.send_signal(process.pid, signal.SIGTERM)
            self._is_gone_within(TERM_GRACE_S)
        self._kill_tree()

    def _kill_tree(self) -> None:
        if self._has_children:
            trees.send_signal(-self._pid, signal.SIGKILL)
        patience_s = _SWEEP_S
        while self._has_children:
            for process in trees.own_descendants():
                trees.send_signal(process.pid, signal.SIGKILL)
            self._is_gone_within(patience_s)
            patience_s = min(2 * patience_s, TERM_GRACE_S)  # a process that waits for a dead disk dies slowly

    def _is_gone_within(self, seconds: float) -> bool:
        deadline = self._task_clock() + seconds
        while self._has_children and self._task_clock() < deadline:
            self._wait(deadline)
        return not self._has_children

    def _task_clock(self) -> float:
        """A clock that stands still while the task is paused."""
        return time.monotonic() - self._lease.paused_s

    def _wait(self, deadline: float) -> None:
        """Handle what happens next, or nothing if the deadline comes first by the task's clock."""
        lease_s = self._lease.enforce(self._pid) if self._has_children else math.inf
        self._stopping |= self._has_children and self._lease.is_forfeit
        now = time.monotonic()
        if now >= self._report_at:
            self._report(ended=False)
        if now >= self._gauge.look_at:
            self._gauge.look(now, lambda: session_members(os.getpid()))
        wait_s = min(
            deadline - self._task_clock(), min(self._report_at, self._gauge.look_at) - now, lease_s, _LONGEST_WAIT_S
        )
        for descriptor, _ in self._poll.poll(max(0.0, wait_s) * 1000):
            if descriptor == self._signals:
                if not SHUTDOWN_SIGNALS.isdisjoint(os.read(descriptor, _READ_BYTES)):
                    self._signalled_at = time.monotonic()
                self._reap()
            elif descriptor in self._spools:
                try:
                    self._spools[descriptor].pump()
                except SpoolError as error:
                    self._trouble = self._trouble or str(error)
            elif descriptor == self._feeder.write_end:
                try:
                    self._feeder.pump()
                except OSError as error:
                    self._trouble = self._trouble or f"cannot read its block of input: {error.strerror}"
            else:
                self._hear_agent()

    def _reap(self) -> None:
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                if pid == self._pid:
                    self._exit = self._task_clock(), status, usage.ru_maxrss
                elif self._exit:
                    self._exit = *self._exit[:2], max(self._exit[2], usage.ru_maxrss)
                    self._leftover_signal = self._leftover_signal or fatal_signal(pid, status, self._leftovers)
        except ChildProcessError:
            self._has_children = False

    def _hear_agent(self) -> None:
        data = self._agent.recv(_READ_BYTES)
        if not data:
            raise _AgentGone
        for kind, *fields in self._decoder.feed(data):
            if kind == SETUP:
                self._setup = ShepherdSetup(*fields)
                self._programs = Programs(self._setup.environment, self._descriptors)
                self._watcher.set_up(self._setup.environment, self._descriptors)
                os.umask(self._agents_umask if self._setup.umask is None else self._setup.umask)
            elif kind == RUN:
                self._next_batch, self._stopping = JobBatch(*fields), False
            elif kind == LEASE:
                (self._lease.until,) = fields
            elif kind == PEEK:
                self._agent.sendall(encode((OUTPUT, *self._partial_output(Peek(*fields)))))
            else:
                self._stopping = True

    def _partial_output(self, peek: Peek) -> PartialOutput:
        if self._running_since_unix_s is None or peek.job != self._started - 1:
            return PartialOutput()
        stdout, stderr = self._spools.values()
        return PartialOutput(
            self._running_since_unix_s, (stderr if peek.stderr else stdout).read(peek.offset, _PEEK_BYTES)
        )


def _forget_peak_memory() -> None:
    """Linux counts a parent's peak in its child's, so a large batch would show in every later task."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")
