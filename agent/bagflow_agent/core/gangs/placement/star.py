"""A two-layer star: sites joined by one switch, whose uplinks are never overbooked. Reconstructed after Li."""

import math
from collections.abc import Callable, Sequence

from bagflow_agent.core.gangs.placement.shares import Shares, Space, after, best_fit, uplinks
from bagflow_agent.core.gangs.placement.terms import Request
from bagflow_agent.core.gangs.placement.traffic import share_leaving

MAX_STEPS = 5_000  # beyond them, the best split found so far stands
MAX_SITES = 200  # of one task; the search recurses once for each


def split(request: Request, spaces: Sequence[Space]) -> Shares | None:
    """The fewest sites, then the least traffic between them, within each uplink's bandwidth."""
    if whole := best_fit(request.ranks, spaces):
        return whole
    search = _Search(request, spaces)
    sites = sorted((site for site, space in enumerate(spaces) if space.room), key=lambda site: -spaces[site].room)
    for count in range(2, min(len(sites), MAX_SITES) + 1):
        search.extend([], 0, 0.0, sites, count)
        if search.best:
            break
    return search.best


class _Search:
    """Branch and bound. The largest shares come first, so the first split found is the greedy one."""

    def __init__(self, request: Request, spaces: Sequence[Space]) -> None:
        self._request, self._spaces = request, spaces
        self._steps = 0
        self._cheapest: dict[tuple[int, int, tuple[int, ...]], float] = {}
        self._best_cost = (math.inf, 0)
        self.best: Shares | None = None

    def extend(self, shares: Shares, first: int, traffic: float, sites: list[int], wanted: int) -> None:
        """Spreads the ranks from `first` on over exactly `wanted` of `sites`, which have the roomiest first."""
        request, spaces = self._request, self._spaces
        if not wanted:
            cost = (round(traffic, 6), sum(spaces[site].room for site, _ in shares))
            if cost < self._best_cost:
                self.best, self._best_cost = shares, cost
            return
        state = (first, wanted, tuple(sites))
        if traffic >= min(self._best_cost[0], self._cheapest.get(state, math.inf)):
            return
        self._cheapest[state] = traffic
        left, tried = request.ranks - first, set()
        for site in sites:
            room, spare = spaces[site].room, max(0.0, spaces[site].spare_bytes_per_s)
            if (room, spare) in tried:  # equal sites are interchangeable
                continue
            tried.add((room, spare))
            others = [other for other in sites if other != site]
            least = max(1, left - sum(spaces[other].room for other in others[: wanted - 1]))
            if least > room:
                return
            for count in range(min(room, left - wanted + 1), least - 1, -1):
                self._steps += 1
                if self._steps > MAX_STEPS:
                    return
                share = share_leaving(request, first, count)
                if share * request.traffic_bytes_per_s <= spare:
                    self.extend([*shares, (site, count)], first + count, traffic + share, others, wanted - 1)


_ORDERS: tuple[Callable[[Request], float], ...] = (
    lambda request: 0,
    lambda request: -request.ranks,
    lambda request: -request.ranks * request.traffic_bytes_per_s,
    lambda request: request.ranks,
)


def pack(queue: Sequence[Request], spaces: Sequence[Space]) -> dict[int, Shares]:
    """Several tasks at once: the shares of those accepted, by position, in the order of their placing.

    Of a few orders, the one wins that accepts the oldest task, then the most ranks, then has the least traffic.
    """
    orders = dict.fromkeys(tuple(sorted(range(len(queue)), key=lambda at: key(queue[at]))) for key in _ORDERS)

    def merit(accepted: dict[int, Shares]) -> tuple[bool, int, float]:
        traffic = sum(sent for at, shares in accepted.items() for _, _, sent in uplinks(queue[at], shares))
        return 0 in accepted, sum(queue[at].ranks for at in accepted), -traffic

    return max((_in_order(order, queue, spaces) for order in orders), key=merit)


def _in_order(order: Sequence[int], queue: Sequence[Request], spaces: Sequence[Space]) -> dict[int, Shares]:
    accepted = {}
    for position in order:
        request = queue[position]
        if request.ranks <= sum(space.room for space in spaces) and (shares := split(request, spaces)):
            accepted[position] = shares
            spaces = after(request, shares, spaces)
    return accepted
