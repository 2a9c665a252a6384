"""A keeper's record of which tasks some agent holds, and which have leases."""

from collections import deque

from pyroaring import BitMap

from bagflow_agent.core.lifecycle.invariants import ensure_none
from bagflow_agent.core.shared.timing import BEACON_S, LEASE_S, MAX_RESEND_S, NEVER

# A beacon renews the leases of the tasks that were claimed since the last beacon, with a second to spare.
FRESH_S = BEACON_S + 1.0
_GRAIN_S = BEACON_S / 4


class _ExpiringSet:
    """The tasks that were added within the last `memory_s`, or up to _GRAIN_S before that."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self._sets: deque[tuple[float, BitMap]] = deque()

    def add(self, tasks: BitMap, at: float) -> None:
        if not self._sets or self._sets[-1][0] <= at:
            self._expire(at)
            self._sets.append((at + _GRAIN_S, BitMap()))
        self._sets[-1][1].update(tasks)

    def tasks(self, now: float) -> BitMap:
        self._expire(now)
        return BitMap.union(BitMap(), BitMap(), *(tasks for _, tasks in self._sets))

    @property
    def shrinks_at(self) -> float:
        return self._sets[0][0] + self._memory_s if self._sets else NEVER

    def _expire(self, now: float) -> None:
        while self.shrinks_at <= now:
            self._sets.popleft()


class Claims:
    """Says which tasks must not be reissued yet, and which must not start on a further agent."""

    def __init__(self) -> None:
        self._claimed = _ExpiringSet(LEASE_S)
        self._fresh = _ExpiringSet(FRESH_S)
        self._leased = _ExpiringSet(LEASE_S)
        self._succeeded_elsewhere = _ExpiringSet(MAX_RESEND_S + LEASE_S)

    def postpone(self, tasks: BitMap, at: float) -> None:
        """Do not reissue the tasks for the length of a lease, although no agent is known to be entitled to run them."""
        self._claimed.add(tasks, at)

    def hold(self, tasks: BitMap, now: float) -> None:
        """An agent holds the tasks, and may run them."""
        for record in (self._claimed, self._fresh, self._leased):
            record.add(tasks, now)

    def renew(self, now: float) -> BitMap:
        """Returns the tasks whose leases were renewed."""
        tasks = self.fresh(now)
        self._claimed.add(tasks, now)
        self._leased.add(tasks, now)
        return tasks

    def note_successes(self, tasks: BitMap, now: float) -> None:
        """Another ledger has successes for these tasks, and will offer them again until they are merged."""
        self._succeeded_elsewhere.add(tasks, now)

    def fresh(self, now: float) -> BitMap:
        return self._fresh.tasks(now)

    def claimed(self, now: float) -> BitMap:
        return self._claimed.tasks(now) | self._succeeded_elsewhere.tasks(now)

    def taken(self, now: float) -> BitMap:
        """The tasks that no further holder may start."""
        return self._leased.tasks(now) | self._succeeded_elsewhere.tasks(now)

    @property
    def shrinks_at(self) -> float:
        return self._claimed.shrinks_at

    def check_invariants(self, bag: str, now: float) -> None:
        if fresh := self.fresh(now):
            ensure_none(fresh - (self._leased.tasks(now) & self._claimed.tasks(now)), "its claim gave no lease", bag)
