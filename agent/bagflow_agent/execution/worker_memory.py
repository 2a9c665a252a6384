"""How much memory a worker's calls hold. Its shepherd cannot tell, since it does not know when calls begin and end."""

import asyncio
import math
import time

from bagflow_agent.execution.launching.memory import MemoryGauge, first_process, take_peak

_LEAST_GAP_S = 0.1  # between two estimates, so that tiny calls cost no more than long ones
_LEAST_LOOK_GAP_S = 0.025  # one event loop looks at all workers


class WorkerMemory:
    """Looks at one worker process while it runs calls."""

    def __init__(self, shepherd: int) -> None:
        self._shepherd = shepherd
        self._pid = 0
        self._gauge = MemoryGauge()
        self._timer: asyncio.TimerHandle | None = None
        self._is_busy = False
        self._size_bytes = 0
        self._estimated_at = -math.inf

    def begin(self) -> None:
        self._is_busy = True
        if self._timer is None:
            self._gauge.begin(time.monotonic())
            self._look_later()

    def end(self) -> int:
        """The most that the worker has held lately, or 0 if that is little."""
        self._is_busy = False
        if (now := time.monotonic()) > self._estimated_at + _LEAST_GAP_S:
            self.stop_looking()
            self._gauge.look(now, self._processes)
            self._estimated_at, self._size_bytes = now, self._gauge.end(take_peak(self._pid))
        return self._size_bytes

    def stop_looking(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._is_busy = None, False

    def _look_later(self) -> None:
        wait_s = max(_LEAST_LOOK_GAP_S, self._gauge.look_at - time.monotonic())
        self._timer = asyncio.get_running_loop().call_later(wait_s, self._look)

    def _look(self) -> None:
        self._timer = None
        if self._is_busy:
            self._gauge.look(time.monotonic(), self._processes)
            self._look_later()

    def _processes(self) -> list[int]:
        self._pid = self._pid or first_process(self._shepherd)
        return [self._pid]
