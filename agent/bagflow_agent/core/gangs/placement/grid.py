"""The geometry of a 3D torus. A set of points is an integer with one bit for each."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product

from bagflow_common.labels import Point

# A prism may have so many times the points that a task needs. Without slack, 7 points would have one shape.
PRISM_SLACK = 1.25
MAX_SHAPES = 12


class Grid:
    """A torus of one size, with the shifts and walks that find prisms in it."""

    def __init__(self, size: Point) -> None:
        self.size = size
        self._strides = (1, size[0], size[0] * size[1])
        self.everything = (1 << math.prod(size)) - 1
        self.zigzag = self.walk(0, size)
        self.indexes = {point: self.index(point) for point in product(*map(range, size))}
        self._low_faces = [set_of(self.walk(0, (*size[:axis], 1, *size[axis + 1 :]))) for axis in range(3)]

    def index(self, point: Point) -> int:
        return sum(at % side * stride for at, side, stride in zip(point, self.size, self._strides, strict=True))

    def walk(self, origin: int, shape: Point) -> list[int]:
        """The points of a prism in a zigzag, so that each is next to the one before."""
        x0, y0, z0 = (origin // stride for stride in self._strides)
        points = []
        for row in range(shape[1] * shape[2]):
            z, y = divmod(row, shape[1])
            start = self.index((0, y0 + (shape[1] - 1 - y if z % 2 else y), z0 + z))
            points += [start + (x0 + x) % self.size[0] for x in range(shape[0])][:: -1 if row % 2 else 1]
        return points

    def origins(self, free: int, shape: Point) -> int:
        """The corners at which the prism lies wholly in `free`. It may wrap around."""
        for axis, side in enumerate(shape):
            for _ in range(side - 1):
                free &= self._lowered(free, axis)
            if side == self.size[axis]:
                free &= self._low_faces[axis]
            if not free:
                break
        return free

    def around(self, points: int) -> int:
        """The points and their neighbours."""
        grown = points
        for axis in range(3):
            grown |= self._lowered(points, axis) | self._raised(points, axis)
        return grown

    def bins(self, free: int) -> list[int]:
        """The connected regions, smallest first."""
        regions = []
        while free:
            region, grown = 0, free & -free
            while grown != region:
                region, grown = grown, self.around(grown) & free
            regions.append(region)
            free ^= region
        return sorted(regions, key=int.bit_count)

    def _lowered(self, points: int, axis: int) -> int:
        stride, face = self._strides[axis], points & self._low_faces[axis]
        return (points ^ face) >> stride | face << stride * (self.size[axis] - 1)

    def _raised(self, points: int, axis: int) -> int:
        stride, span = self._strides[axis], self._strides[axis] * (self.size[axis] - 1)
        face = points & self._low_faces[axis] << span
        return (points ^ face) << stride | face >> span


@lru_cache(maxsize=4)
def grid_of(size: Point) -> Grid:
    return Grid(size)


@lru_cache(maxsize=256)
def shapes(size: Point, count: int) -> list[Point]:
    """The prisms for `count` points that have no layer to spare: the smallest first, then the most compact."""
    tight: list[Point] = []
    for x, y in product(range(1, size[0] + 1), range(1, size[1] + 1)):
        shape = (x, y, -(-count // (x * y)))
        if shape[2] <= size[2] and all(math.prod(shape) // side * (side - 1) < count for side in shape):
            tight.append(shape)
    tight.sort(key=lambda shape: (math.prod(shape), sum(shape)))
    return [shape for shape in tight if math.prod(shape) <= max(PRISM_SLACK * count, math.prod(tight[0]))][:MAX_SHAPES]


def members(points: int) -> Iterator[int]:
    while points:
        lowest = points & -points
        yield lowest.bit_length() - 1
        points ^= lowest


def set_of(points: Iterable[int]) -> int:
    return sum(1 << point for point in points)
