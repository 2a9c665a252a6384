"""MBAS, the maximum bandwidth adjacent cluster set, reconstructed after Qin and Bauer.

Every site counts as adjacent to every other. Counting a task's own traffic against the link threshold is our addition.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bagflow_agent.core.gangs.placement.shares import Shares, Space, best_fit, fill, loads
from bagflow_agent.core.gangs.placement.terms import Request


class Thresholds(NamedTuple):
    """The limits within which a task may be split over sites."""

    link: float  # the most that a split task may load an uplink, with the traffic already on it
    split: float  # the least share of the ranks on the first site


def split(request: Request, spaces: Sequence[Space], thresholds: Thresholds) -> Shares | None:
    """The best-fitting site; otherwise the roomiest, and then others in order of spare bandwidth."""
    ranks = request.ranks
    if whole := best_fit(ranks, spaces):
        return whole
    # A task that sends nothing neither suffers from a loaded link nor adds to it.
    link = thresholds.link if request.traffic_bytes_per_s else math.inf
    usable = [site for site, space in enumerate(spaces) if space.room and space.load <= link]
    usable.sort(key=lambda site: (-spaces[site].spare_bytes_per_s, -spaces[site].room))
    # A task larger than every site must still run, so it is not held to what no site could give it.
    largest = max([space.capacity for space in spaces])
    least = min(math.ceil(thresholds.split * ranks - 1e-9), largest)
    while usable:
        first = max(usable, key=lambda site: spaces[site].room)
        shares = fill(ranks, [first, *(site for site in usable if site != first)], spaces)
        if not shares or spaces[first].room < least:
            break
        load, busiest = max(loads(request, shares, spaces))
        if load <= link or ranks > largest:
            return shares
        usable.remove(busiest)
    return None
