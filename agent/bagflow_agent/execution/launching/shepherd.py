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
from bagflow_agent.execution.launching.messages import (
    GLIMPSE,
    PEEK,
    RUN,
    SETUP,
    Batch,
    Decoder,
    Glimpse,
    Outcome,
    Peek,
    Progress,
    Setup,
    encode,
    timeout_error,
)
from bagflow_agent.execution.launching.programs import CannotStart, Programs
from bagflow_agent.execution.launching.signals import SHUTDOWN_SIGNALS, open_signal_pipe
from bagflow_agent.execution.launching.spool import Spool, SpoolError

TERM_GRACE_S = 2.0  # enough to remove temporary files
LINGER_S = 5.0  # for what outlives a task, such as the gzip of `model > >(gzip > log)`
_SWEEP_S = 0.05  # most trees are one process group and are gone by then, without a scan of /proc
_LONGEST_WAIT_S = 3600.0  # poll takes an int of milliseconds
_READ_BYTES = 65536
_GLIMPSE_BYTES = 131072  # fits the socket's buffer, so a slow agent does not hold up the task
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
CHANNEL_DESCRIPTOR = 3


class _AgentGone(Exception):
    pass


class Shepherd:
    def __init__(self, agent: socket.socket, work_dir: str, channel: int | None) -> None:
        self._agent = agent
        self._decoder = Decoder()
        self._signals = open_signal_pipe()
        stdout, stderr = Spool("standard output", work_dir), Spool("standard error", work_dir)
        self._spools = {spool.read_end: spool for spool in (stdout, stderr)}
        self._descriptors = {1: stdout.write_end, 2: stderr.write_end}
        if channel is not None:
            self._descriptors[CHANNEL_DESCRIPTOR] = channel
        self._poll = select.poll()
        for descriptor in (agent.fileno(), self._signals, *self._spools):
            self._poll.register(descriptor, select.POLLIN)
        self._next_batch: Batch | None = None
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

    def serve(self) -> None:
        """Obey the agent until it hangs up or dies, and leave no process behind."""
        trees.adopt_orphans()
        try:
            self._agent.sendall(encode((os.getpid(),)))
            while True:
                while self._next_batch is None:
                    self._wait(math.inf)
                batch, self._next_batch = self._next_batch, None
                self._run_batch(batch)
        except (_AgentGone, ConnectionError):
            pass
        finally:
            self._poll.unregister(self._agent)
            self._report_at = math.inf
            self._kill_tree()

    def _run_batch(self, batch: Batch) -> None:
        self._started = 0
        self._report_at = time.monotonic() + batch.budget_s
        for argv, variables in batch.jobs:
            if self._stopping:
                break
            self._started += 1
            if self._started == len(batch.jobs) == 1:
                self._report_at = math.inf  # there is nothing to report early
            outcome = self._run_job(argv, variables, batch)
            self._outcomes.append(tuple(outcome))
            has_reported = self._report_at == math.inf
            if has_reported or time.monotonic() >= self._report_at or outcome.bad_program or outcome.bad_directory:
                break
        self._report(ended=True)
        _forget_peak_memory()

    def _report(self, ended: bool) -> None:
        self._agent.sendall(encode(Progress(self._outcomes, self._started, ended)))
        self._outcomes = []
        self._report_at = math.inf

    def _run_job(self, argv: list[bytes], variables: dict[bytes, bytes], batch: Batch) -> Outcome:
        try:
            os.chdir(batch.directory)
        except OSError as error:
            shown = batch.directory.decode(errors="backslashreplace")
            return Outcome(error=f"cannot enter the directory {shown}: {error.strerror}", bad_directory=True)
        for spool in self._spools.values():
            spool.begin(self._setup.max_inline_bytes, self._setup.max_output_bytes)
        try:
            if self._setup.first_word:
                self._programs.check_first_word(argv[: argv.index(b"-c")], self._setup.first_word)
            started_unix_s, started_at = time.time(), time.monotonic()
            self._pid = self._programs.start(argv, {b"PWD": batch.directory, **variables})
        except CannotStart as error:
            return Outcome(error.exit_code, error=str(error), bad_program=error.exit_code is not None)
        finally:
            if CHANNEL_DESCRIPTOR in self._descriptors:
                os.close(self._descriptors.pop(CHANNEL_DESCRIPTOR))
        self._exit, self._has_children, self._trouble = None, True, ""
        return self._see_through(started_unix_s, started_at, batch.timeout_s)

    def _see_through(self, started_unix_s: float, started_at: float, timeout_s: float) -> Outcome:
        self._running_since_unix_s = started_unix_s
        deadline = started_at + (timeout_s or math.inf)
        while not (self._exit or self._stopping or self._trouble) and time.monotonic() < deadline:
            self._wait(deadline)
        if not self._exit:
            self._reap()  # it may have ended in time while this process was not scheduled
        interrupted = self._exit is None
        stopped = interrupted and self._stopping
        if interrupted and not (stopped or self._trouble):
            self._trouble = timeout_error(timeout_s)
        note = ""
        if self._has_children and not interrupted:
            deadline = min(deadline, time.monotonic() + LINGER_S)
            while self._has_children and not (self._stopping or self._trouble) and time.monotonic() < deadline:
                self._wait(deadline)
            if self._has_children:
                note = "processes that it left running were ended"
                stopped = self._stopping
        if self._has_children:
            self._end_tree()
        self._running_since_unix_s = None
        stdout, stderr = map(self._drain, self._spools.values())
        assert self._exit is not None
        ended_at, status, max_rss = self._exit
        code = None if self._trouble or stopped else os.waitstatus_to_exitcode(status)
        return Outcome(
            exit_code=code if code is not None and code >= 0 else None,
            signal=-code if code is not None and code < 0 else None,
            error=self._trouble or note,
            started_unix_s=started_unix_s,
            seconds=ended_at - started_at,
            max_rss_bytes=max_rss * _RSS_UNIT_BYTES,
            stdout=stdout,
            stderr=stderr,
            stopped=stopped,
            signalled=self._signalled_at >= started_at,
        )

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
            patience_s = min(2 * patience_s, TERM_GRACE_S)  # one that waits for a dead disk takes its time

    def _is_gone_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._has_children and time.monotonic() < deadline:
            self._wait(deadline)
        return not self._has_children

    def _wait(self, deadline: float) -> None:
        """Handle what happens next, or nothing if the deadline comes first."""
        now = time.monotonic()
        if now >= self._report_at:
            self._report(ended=False)
        wait_s = min(deadline - now, self._report_at - now, _LONGEST_WAIT_S)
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
            else:
                self._hear_agent()

    def _reap(self) -> None:
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                if pid == self._pid:
                    self._exit = time.monotonic(), status, usage.ru_maxrss
        except ChildProcessError:
            self._has_children = False

    def _hear_agent(self) -> None:
        data = self._agent.recv(_READ_BYTES)
        if not data:
            raise _AgentGone
        for kind, *fields in self._decoder.feed(data):
            if kind == SETUP:
                self._setup = Setup(*fields)
                self._programs = Programs(self._setup.environment, self._descriptors)
            elif kind == RUN:
                self._next_batch, self._stopping = Batch(*fields), False
            elif kind == PEEK:
                self._agent.sendall(encode((GLIMPSE, *self._glimpse(Peek(*fields)))))
            else:
                self._stopping = True

    def _glimpse(self, peek: Peek) -> Glimpse:
        if self._running_since_unix_s is None or peek.job != self._started - 1:
            return Glimpse()
        stdout, stderr = self._spools.values()
        return Glimpse(
            self._running_since_unix_s, (stderr if peek.stderr else stdout).read(peek.offset, _GLIMPSE_BYTES)
        )


def _forget_peak_memory() -> None:
    """Linux counts a parent's peak in its child's, so a large batch would show in every later task."""
    with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", buffering=0) as file:
        file.write(b"5")
