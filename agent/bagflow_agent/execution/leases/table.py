"""The agent's side of leases: passes each run's lease on to the shepherd that has its processes."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from bagflow_agent.core.effects import Renew, Start

# A worker's next batch usually comes within this time, under the same lease, and then costs no message.
_IDLE_S = 0.5


class Enforcer(Protocol):
    """Whatever can pause a run's processes, such as a shepherd."""

    def set_lease(self, until: float) -> None: ...


@dataclass(slots=True)
class _Lease:
    """Until when one run may go on, and how long it has been paused."""

    until: float
    paused_s: float = 0.0
    guard: Enforcer | None = None


class RunLeases:
    """The lease of each run on this agent."""

    def __init__(self) -> None:
        self._by_run: dict[int, _Lease] = {}
        self._idle: dict[Enforcer, float] = {}  # since when, for those that still have a finished run's lease
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, start: Start) -> None:
        self._by_run[start.run] = _Lease(start.lease_until)

    def renew(self, renew: Renew) -> None:
        if (lease := self._by_run.get(renew.run)) is None:
            return
        if lease.guard is not None:
            lease.paused_s += max(0.0, min(time.monotonic(), renew.until) - lease.until)
            lease.guard.set_lease(renew.until)
        lease.until = renew.until

    def end(self, run: int) -> None:
        self._by_run.pop(run, None)

    def has_lapsed(self, run: int) -> bool:
        return self._by_run[run].until <= time.monotonic()

    def paused_s(self, run: int) -> float:
        """How long the run's processes have been paused, which must not count toward a time-out."""
        lease = self._by_run[run]
        return lease.paused_s + (max(0.0, time.monotonic() - lease.until) if lease.guard is not None else 0.0)

    @contextlib.contextmanager
    def enforced(self, run: int, guard: Enforcer, is_shared: bool) -> Iterator[None]:
        """Enter this before a shepherd gets the run's work. Only in a shared directory can two runs clash."""
        self._idle.pop(guard, None)
        if not is_shared:
            guard.set_lease(math.inf)
            yield
            return
        lease = self._by_run[run]
        lease.guard = guard
        guard.set_lease(lease.until)
        try:
            yield
        finally:
            lease.guard = None
            self._idle[guard] = time.monotonic()
            if self._timer is None:
                self._free_idle()

    def _free_idle(self) -> None:
        """Nobody renews an idle worker's lease, and it must not be paused for that."""
        self._timer = None
        for guard, since in list(self._idle.items()):
            if since + _IDLE_S > time.monotonic():
                self._timer = asyncio.get_running_loop().call_later(_IDLE_S, self._free_idle)
                return
            del self._idle[guard]
            guard.set_lease(math.inf)
