"""Spares the mesh the beacons of small bags that end at once on the agent that keeps them."""

from collections.abc import Mapping
from dataclasses import dataclass

from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.reporting.keeper_link import LocalKeeper
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER

# Telling the mesh of a bag costs about as much as waiting this long for a slot here.
QUEUED_S = 0.025
LOCAL_S = 0.5
# After tasks as brief as this, a slot will soon be free, and a start is not worth a letter to the copies.
BRIEF_S = 0.02
# While bags come closer together than this, a result that nobody awaits shares the commit of the next bag.
SERIES_GAP_S = 0.25
RESULT_LINGER_S = 0.1


@dataclass(slots=True)
class _Local:
    """A running bag of which no other agent has had a beacon."""

    since: float
    queued_since: float = NEVER
    is_awaited: bool = False
    lingers_until: float | None = None  # once it has a result


class LocalBags:
    """Decides when a new bag's beacons begin to be flooded. Until then its tasks stay here."""

    def __init__(self, context: Context, routes: Routes, keepers: Mapping[str, LocalKeeper]) -> None:
        self.bags: dict[str, _Local] = {}
        self._context = context
        self._routes = routes
        self._keepers = keepers
        self._newest = ""
        self._task_s = NEVER  # in the bags that have ended lately
        self._created_at = self._ended_at = -NEVER
        self._series_until = -NEVER

    def is_brief(self, bag: str) -> bool:
        """Whether the bag is one of a series whose tasks have been ending at once."""
        return bag in self.bags and self._task_s < BRIEF_S and self._context.now < self._ended_at + SERIES_GAP_S

    def ended(self, holding: Holding) -> None:
        self.bags.pop(holding.bag, None)
        if task_s := min(holding.balancer.task_s() or 0.0, LOCAL_S):
            self._task_s = task_s if self._task_s == NEVER else (3 * self._task_s + task_s) / 4
            self._ended_at = self._context.now

    def created(self, bag: str) -> None:
        now, self._newest = self._context.now, bag
        if now < self._created_at + SERIES_GAP_S:
            self._series_until = now + SERIES_GAP_S
        self._created_at = now
        for local in self.bags.values():
            if local.lingers_until is not None:
                local.lingers_until = now

    def awaited(self, bag: str) -> bool:
        """Returns whether a result of the bag lingers."""
        if bag not in self.bags:
            return False
        self.bags[bag].is_awaited = True
        return self.bags[bag].lingers_until is not None

    def heard(self, bag: str) -> None:
        """A bag that has waited in line, or for its parents, was not watched here until now."""
        if bag in self._routes.unannounced:
            self.bags[bag] = _Local(self._context.now, is_awaited=bag != self._newest)

    def report_at(self, holding: Holding) -> float:
        local, now, due_at = self.bags[holding.bag], self._context.now, holding.report_at
        if now >= self._series_until or local.is_awaited or holding.uplink.is_empty or due_at == NEVER:
            return due_at
        if (keeper := self._keepers.get(holding.bag)) is None or keeper.has_relatives:
            return due_at
        if local.lingers_until is None:
            local.lingers_until = now + RESULT_LINGER_S
        return max(due_at, local.lingers_until)

    def step(self, holdings: Mapping[str, Holding]) -> float:
        """Returns when to step again."""
        now, wake_at = self._context.now, NEVER
        for bag, local in list(self.bags.items()):
            holding, keeper, announce_at = holdings.get(bag), self._keepers.get(bag), now
            if holding and keeper and not holding.has_ranks and keeper.is_small(holding.fitness.slots):
                local.queued_since = min(local.queued_since, now) if holding.queue.tasks else NEVER
                patient_until = self._ended_at + SERIES_GAP_S if self.is_brief(bag) else -NEVER
                announce_at = min(local.since + LOCAL_S, max(local.queued_since + QUEUED_S, patient_until))
            if announce_at > now and bag in self._routes.unannounced:
                wake_at = min(wake_at, announce_at)
                continue
            del self.bags[bag]
            if holding is not None:
                self._routes.publish(bag)
                self._routes.flood()
        return wake_at
