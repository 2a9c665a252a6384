"""A keeper's record of which tasks somebody holds, and of which it has assured."""

from collections import deque

from pyroaring import BitMap

from bagflow_agent.core.timing import BEACON_S, LEASE_S, MAX_RESEND_S, NEVER

# A beacon assures the tasks that were claimed since the last, with a second to spare.
FRESH_S = BEACON_S + 1.0
_GRAIN_S = BEACON_S / 4


class _Lately:
    """The tasks that were added within some time, which is rounded up."""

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
    def __init__(self) -> None:
        self._claimed = _Lately(LEASE_S)
        self._fresh = _Lately(FRESH_S)
        self._leased = _Lately(LEASE_S)
        self._succeeded_elsewhere = _Lately(MAX_RESEND_S + LEASE_S)

    def postpone(self, tasks: BitMap, at: float) -> None:
        """Reissue none of them for a lease, although nobody is known to be entitled to run them."""
        self._claimed.add(tasks, at)

    def hold(self, tasks: BitMap, now: float) -> None:
        for record in (self._claimed, self._fresh, self._leased):
            record.add(tasks, now)

    def assure(self, now: float) -> BitMap:
        tasks = self.fresh(now)
        self._claimed.add(tasks, now)
        self._leased.add(tasks, now)
        return tasks

    def note_successes(self, tasks: BitMap, now: float) -> None:
        """Another ledger has these, and will offer them again until they are merged."""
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
