"""The supervisor's end of the exchange by which a traced worker gets each call's footprint.

The two share a file in the worker's folder. The supervisor makes its first byte `+` when a call touches one of the
user's files. Only then does the worker ask, by looking the file up, and the supervisor writes `-` and the footprint.
So a call that touches no file costs no trap.
"""

import contextlib
import marshal
import os

from bagflow_agent.execution.footprints.jobs import TracedJob, resolve_path
from bagflow_agent.execution.footprints.messages import EXCHANGE_FILE
from bagflow_agent.execution.footprints.recorder import FootprintRecorder
from bagflow_agent.execution.trapping import syscalls, tracee
from bagflow_agent.execution.trapping.seccomp import Trap


class TracedWorker:
    """Follows the trapped system calls of one worker and of the processes that it starts."""

    def __init__(self, work_dir: bytes) -> None:
        self._work_dir = work_dir
        self._directory = b""
        self._exchange = -1
        self._job: TracedJob | None = None

    def admits(self, trap: Trap) -> bool:
        """Every system call may go on. Recording begins with the worker's first request."""
        with contextlib.suppress(OSError):
            if trap.operation == syscalls.ACCESS:
                path = resolve_path(trap.pid, *trap.arguments[:2])
                if os.path.basename(path) == EXCHANGE_FILE:
                    self._answer(trap.pid, path)
                    return True
        if self._job:
            self._job.note(trap)
            if not self._job.is_empty:
                with contextlib.suppress(OSError):  # the worker has written this byte before, so there is room
                    os.pwrite(self._exchange, b"+", 0)
        return True

    def _answer(self, pid: int, exchange: bytes) -> None:
        if self._job is None:
            self._directory = tracee.descriptor_path(pid, syscalls.AT_FDCWD)
            self._exchange = os.open(exchange, os.O_WRONLY)
        ended, self._job = self._job, TracedJob(FootprintRecorder(self._directory, self._work_dir, ()), b"")
        os.pwrite(self._exchange, b"-" + marshal.dumps(ended.trace().footprint if ended else {}), 0)
