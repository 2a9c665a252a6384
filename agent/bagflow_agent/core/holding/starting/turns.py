"""Whose turn it is among the bags that have tasks queued on one agent."""

from collections import Counter
from collections.abc import Collection

from bagflow_agent.core.holding.holding import Holding

# A bag, and the position in its queue of the task that would start.
Ready = tuple[Holding, int]


def in_turn(ready: list[Ready], holdings: Collection[Holding]) -> list[Ready]:
    """Higher priority first. Equals share the cores: whoever has the fewest is next.

    A bag whose one task is more than its share would always have the fewest, so it shares time
    instead: it stands back while it has had more core-seconds than another.
    """
    least_s: dict[int, float] = {}
    rivals = Counter[int]()
    for holding in holdings:
        if holding.queue.tasks and holding.fitness.slots:
            priority, lead_s = holding.spec.priority, holding.usage.lead_core_s
            least_s[priority] = min(lead_s, least_s.get(priority, lead_s))
            rivals[priority] += 1
    # A bag with nothing queued saves up no credit, and a new bag is level with the least served.
    for holding in holdings:
        holding.usage.shorten_lead(least_s.get(holding.spec.priority))

    def turn(pair: Ready) -> tuple[int, bool, int, float]:
        spec, usage = pair[0].spec, pair[0].usage
        stands_back = usage.lead_core_s > 0 and pair[0].fitness.slots < rivals[spec.priority]
        return -spec.priority, stands_back, usage.running * pair[0].demand.cores, usage.started_at

    return sorted(ready, key=turn)
