"""Tells a task that the kernel killed for want of memory from one that somebody killed.

Both die of SIGKILL. But the kernel counts its kills before it signals, so each rise of that count explains one death.
"""

import asyncio
import contextlib
import math
import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path

from bagflow_agent.execution.allowance import cgroup_directories
from bagflow_proto.v1.bag_pb2 import Result

OUT_OF_MEMORY = "ran out of memory, and the kernel killed it"
_LOOK_S = 3.0
_LEAST_GAP_S = 0.1
# A large process takes a while to die. A kill that is older than this was of some other process.
_DYING_S = 15.0
_KILLS_KEPT = 1000
_COUNT = re.compile(rb"^oom_kill (\d+)$", re.MULTILINE)


class MemoryKills:
    """Follows the kernel's count for this agent's cgroup, or else for the machine. `root` holds /proc and /sys."""

    def __init__(self, root: Path = Path("/")) -> None:
        files = [it / name for it in cgroup_directories(root) for name in ("memory.events", "memory.oom_control")]
        self._file = next((file for file in files if _count_in(file) is not None), root / "proc/vmstat")
        self._count = _count_in(self._file) or 0
        self._unexplained_unix_s: list[float] = []  # when each was noticed
        self._looked_at = -math.inf
        self._timer: asyncio.TimerHandle | None = None

    def keep_looking(self) -> None:
        self._look()
        self._timer = asyncio.get_running_loop().call_later(_LOOK_S, self.keep_looking)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def before_start(self) -> None:
        """Dates the kills so far before the task that is about to start."""
        if time.monotonic() > self._looked_at + _LEAST_GAP_S:
            self._look()

    def mark(self, failures: Iterable[Result]) -> list[int]:
        """Marks the results that a kill explains, and returns their tasks."""
        marked = []
        for result in failures:
            if result.signal == signal.SIGKILL or result.exit_code == 128 + signal.SIGKILL:
                self._look()
                if self._explain(result):
                    result.is_out_of_memory, result.error = True, OUT_OF_MEMORY
                    marked.append(result.task)
        return marked

    def _explain(self, result: Result) -> bool:
        # A shell may go on for long after a part of its line was killed.
        is_direct = result.signal or not result.started_unix_s
        since_unix_s = max(result.started_unix_s, time.time() - _DYING_S if is_direct else 0.0)
        if is_explained := bool(self._unexplained_unix_s) and self._unexplained_unix_s[-1] > since_unix_s:
            self._unexplained_unix_s.pop()
        return is_explained

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        if (count := _count_in(self._file) or 0) > self._count:
            new = [time.time()] * min(count - self._count, _KILLS_KEPT)
            self._count, self._unexplained_unix_s = count, (self._unexplained_unix_s + new)[-_KILLS_KEPT:]


def _count_in(file: Path) -> int | None:
    with contextlib.suppress(OSError):
        if found := _COUNT.search(file.read_bytes()):
            return int(found[1])
    return None
