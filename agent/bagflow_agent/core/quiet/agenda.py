"""When to look at quiet bags again: at their own times, or a few at a time after news that concerns them all."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence

from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER

# Repairing a bag's copies costs each holder a millisecond or two, so this pace takes about a fifth of a core.
BAGS_AT_ONCE = 32
PAUSE_S = 0.25
PAUSE_WHILE_LEAVING_S = 0.05


class Agenda:
    """The timers of the bags that are not stepped with every step, and the backlog of those that can wait."""

    def __init__(self, context: Context) -> None:
        self.backlog: OrderedDict[str, None] = OrderedDict()
        self._context = context
        self._timers: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        self._resume_at = -NEVER

    @property
    def wake_at(self) -> float:
        timer_at = self._heap[0][0] if self._heap else NEVER
        return min(timer_at, self._resume_at) if self.backlog else timer_at

    def timer_of(self, bag: str) -> float:
        return self._timers.get(bag, NEVER)

    def set_timer(self, bag: str, at: float) -> None:
        if at == NEVER:
            self._timers.pop(bag, None)
        elif at < self.timer_of(bag):
            self._timers[bag] = at
            heapq.heappush(self._heap, (at, bag))

    def defer(self, bag: str) -> None:
        self.backlog[bag] = None

    def put_first(self, bags: Sequence[str]) -> None:
        for bag in reversed(bags):
            self.backlog[bag] = None
            self.backlog.move_to_end(bag, last=False)

    def drop(self, bag: str) -> None:
        self.backlog.pop(bag, None)

    def take_due(self) -> list[str]:
        now, due = self._context.now, []
        while self._heap and (self._heap[0][0] <= now or self._heap[0][0] != self.timer_of(self._heap[0][1])):
            at, bag = heapq.heappop(self._heap)
            if at == self.timer_of(bag):
                del self._timers[bag]
                due.append(bag)
        if self.backlog and self._resume_at <= now:
            self._resume_at = now + (PAUSE_WHILE_LEAVING_S if self._context.leaving else PAUSE_S)
            due += [self.backlog.popitem(last=False)[0] for _ in range(min(BAGS_AT_ONCE, len(self.backlog)))]
        return due
