"""Sites as the ways of splitting a task see them: some room behind an uplink."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from bagflow_agent.core.gangs.placement.terms import Request
from bagflow_agent.core.gangs.placement.traffic import bytes_leaving


class Space(NamedTuple):
    """The room for ranks at one site, and the state of its uplink."""

    room: int
    capacity: int
    bandwidth_bytes_per_s: float
    used_bytes_per_s: float = 0.0

    @property
    def spare_bytes_per_s(self) -> float:
        return self.bandwidth_bytes_per_s - self.used_bytes_per_s

    @property
    def load(self) -> float:
        return self.used_bytes_per_s / self.bandwidth_bytes_per_s


# The position of a site and how many ranks it takes, in the order of the ranks.
Shares = list[tuple[int, int]]
Splitter = Callable[[Request, Sequence[Space]], Shares | None]


def best_fit(ranks: int, spaces: Sequence[Space]) -> Shares | None:
    """The one site that the task leaves fullest."""
    fitting = [(space.room, site) for site, space in enumerate(spaces) if space.room >= ranks]
    return [(min(fitting)[1], ranks)] if fitting else None


def fill(ranks: int, order: Iterable[int], spaces: Sequence[Space]) -> Shares | None:
    """Takes all the room of one site after another."""
    shares = []
    for site in order:
        if count := min(ranks, spaces[site].room):
            shares.append((site, count))
            ranks -= count
    return None if ranks else shares


def uplinks(request: Request, shares: Shares) -> Iterator[tuple[int, int, float]]:
    """Each share, with the bytes a second that it adds to its site's uplink."""
    first = 0
    for site, count in shares:
        yield site, count, bytes_leaving(request, first, count)
        first += count


def loads(request: Request, shares: Shares, spaces: Sequence[Space]) -> Iterator[tuple[float, int]]:
    """The load that each of the task's uplinks would have, and its site."""
    for site, _, sent in uplinks(request, shares):
        yield (spaces[site].used_bytes_per_s + sent) / spaces[site].bandwidth_bytes_per_s, site


def after(request: Request, shares: Shares, spaces: Sequence[Space]) -> list[Space]:
    left = list(spaces)
    for site, count, sent in uplinks(request, shares):
        room, capacity, bandwidth, used = left[site]
        left[site] = Space(room - count, capacity, bandwidth, used + sent)
    return left
