"""Where among the free points of a torus one task goes. Reconstructed after Li."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from bagflow_agent.core.gangs.placement.grid import Grid, members, set_of, shapes
from bagflow_common.labels import Point

MAX_ORIGINS = 24  # tried for each shape in each bin


class Region(NamedTuple):
    """The points that one task takes."""

    points: int
    walk: tuple[int, ...]  # the same, in the order of the ranks


class Need(NamedTuple):
    """How many points a task takes, and whether they must form a prism."""

    points: int
    convex: bool


def fits(grid: Grid, need: Need, free: int) -> bool:
    if free.bit_count() < need.points:
        return False
    return not need.convex or any(grid.origins(free, shape) for shape in shapes(grid.size, need.points))


def regions(grid: Grid, need: Need, free: int) -> Iterator[Region]:
    """Best first. The target is the smallest bin that holds the task, which keeps large ones for large tasks.

    Prisms are packed from the low end and zigzag runs from the high end, so that runs do not break up
    the space that prisms need.
    """
    if not fits(grid, need, free):
        return
    bins = grid.bins(free)
    if need.convex:
        for target in bins:
            if target.bit_count() >= need.points:
                yield from _prisms(grid, need.points, target)
        return
    for target in bins:
        if target.bit_count() >= need.points:
            yield _run(grid, need.points, target)
    if len(bins) > 1:
        yield _run(grid, need.points, free)


def exposure(grid: Grid, points: int, free: int) -> int:
    """How many free points a region touches. A snug one touches few, and leaves no gaps."""
    return (grid.around(points) & free & ~points).bit_count()


def _prisms(grid: Grid, count: int, target: int) -> list[Region]:
    found = [
        prism(grid, origin, shape, count)
        for shape in shapes(grid.size, count)
        for origin in islice(members(grid.origins(target, shape)), MAX_ORIGINS)
    ]
    return sorted(found, key=lambda region: exposure(grid, region.points, target))


@lru_cache(maxsize=1024)
def prism(grid: Grid, origin: int, shape: Point, count: int) -> Region:
    """What the task does not need of its prism stays free."""
    walk = tuple(grid.walk(origin, shape)[:count])
    return Region(set_of(walk), walk)


def _run(grid: Grid, count: int, free: int) -> Region:
    walk = tuple(islice((point for point in reversed(grid.zigzag) if free >> point & 1), count))
    return Region(set_of(walk), walk)
