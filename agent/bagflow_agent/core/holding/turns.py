"""Whose turn it is among the bags that have tasks queued on one agent."""

from collections.abc import Collection

from bagflow_agent.core.holding.holding import Holding
from bagflow_common.needs import cores_of


def in_turn(ready: list[tuple[Holding, int]], holdings: Collection[Holding]) -> list[tuple[Holding, int]]:
    """Higher priority first. Equals share the cores: whoever has the fewest is next.

    A bag whose one task is more than its share would always have the fewest, so it shares time
    instead: it stands back while it has had more core-seconds than another.
    """
    least_s: dict[int, float] = {}
    rivals: dict[int, int] = {}
    for holding in holdings:
        if holding.queue and holding.slots:
            priority = holding.spec.priority
            least_s[priority] = min(holding.lead_core_s, least_s.get(priority, holding.lead_core_s))
            rivals[priority] = rivals.get(priority, 0) + 1
    # A bag with nothing queued saves up no credit, and one that has just come is level with the last.
    for holding in holdings:
        holding.lead_core_s = max(0.0, holding.lead_core_s - least_s.get(holding.spec.priority, holding.lead_core_s))

    def turn(holding: Holding) -> tuple[int, bool, int, float]:
        stands_back = holding.lead_core_s > 0 and holding.slots < rivals[holding.spec.priority]
        return -holding.spec.priority, stands_back, holding.running * cores_of(holding.spec.needs), holding.started_at

    return sorted(ready, key=lambda pair: turn(pair[0]))
