"""A queue on a torus: packing order, one reservation, and its migration. Reconstructed after Li."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from bagflow_agent.core.gangs.placement.grid import grid_of, set_of
from bagflow_agent.core.gangs.placement.regions import Need, Region, exposure, fits, regions
from bagflow_agent.core.gangs.placement.terms import (
    BEHIND_RESERVATION,
    SOON_S,
    Candidate,
    Choice,
    Placement,
    Request,
    is_worth_moving,
)
from bagflow_common.labels import torus_place

MAX_TRIES = 8  # places tried for a task that would push the reservation aside


def plan(queue: Sequence[Request], agents: Sequence[Candidate]) -> list[Choice] | None:
    """None if a task needs more than equal shares of the points can give."""
    left = _TorusLeft(agents)
    if any(request.ranks > left.capacity for request in queue):
        return None
    choices: list[Choice] = [BEHIND_RESERVATION] * len(queue)
    # The oldest, so that none starves. Then first fit decreasing: small tasks fill what the large ones leave.
    order = iter([0, *sorted(range(1, len(queue)), key=lambda position: -queue[position].ranks)])
    for position in order:
        if placement := left.start_or_reserve(queue[position]):
            choices[position] = placement
            continue
        for later in order:
            choices[later] = left.backfill(queue[later]) or BEHIND_RESERVATION
        choices[position] = left.reservation(queue[position])
    return choices


class _TorusLeft:
    """What is left of the torus as one plan hands it out. A task has the same number of ranks on each point."""

    def __init__(self, agents: Sequence[Candidate]) -> None:
        places = [(place, agent) for agent in agents if (place := torus_place(agent.labels))]
        self._grid = grid = grid_of(places[0][0][1])
        self._agents: dict[int, list[Candidate]] = {}
        for (point, _), agent in places:
            self._agents.setdefault(grid.indexes[point], []).append(agent)
        self._room, capacities, self._idle_in_s = {}, {}, {}
        for index, sharers in self._agents.items():
            room, capacity, in_s = 0, 0, SOON_S
            for agent in sharers:
                room, capacity, in_s = room + agent.room, capacity + agent.capacity, max(in_s, agent.free_in_s)
            self._room[index], capacities[index], self._idle_in_s[index] = room, capacity, in_s
        sizes = Counter(capacities.values())
        self.capacity, self._point_ranks = max(
            (ranks * sum(count for size, count in sizes.items() if size >= ranks), ranks) for ranks in sizes
        )
        self._usable = set_of(index for index, capacity in capacities.items() if capacity >= self._point_ranks)
        self._taken: Counter[int] = Counter()
        self._free: dict[int, int] = {}
        # The reservation: what it needs, where it is, when it starts, and what will be free then.
        self._need, self._region, self._in_s, self._free_then = Need(0, False), Region(0, ()), 0.0, 0

    def start_or_reserve(self, request: Request) -> Placement | None:
        """None if the task has to wait, and now has the reservation."""
        grid, need, free = self._grid, self._need_of(request), self._free_for(request)
        held = self._held(request, need)
        if held and not held.points & ~free:
            return self._start(request, held)
        if region := next(regions(grid, need, free), None):
            return self._start(request, region)
        ends = sorted((in_s, index) for index, in_s in self._idle_in_s.items() if (self._usable & ~free) >> index & 1)

        def free_at(then_s: float) -> int:
            return free | set_of(index for in_s, index in ends if in_s <= then_s)

        times_s = sorted({in_s for in_s, _ in ends})
        in_s = times_s[bisect_left(times_s, True, key=lambda then_s: fits(grid, need, free_at(then_s)))]
        if held:
            held_in_s = max(self._idle_in_s[index] for index in held.walk if not free >> index & 1)
            if is_worth_moving(held_in_s, in_s):
                held = None
            else:
                in_s = held_in_s
        self._need, self._in_s, self._free_then = need, in_s, free_at(in_s)
        self._region = self._slid(held) if held else next(regions(grid, need, self._free_then))
        return None

    def backfill(self, request: Request) -> Placement | None:
        grid, free = self._grid, self._free_for(request)
        if request.ranks > free.bit_count() * self._point_ranks:
            return None
        need = self._need_of(request)
        if request.run_s < self._in_s:
            inside = next(regions(grid, need, free & self._region.points), None)
            region = inside or next(regions(grid, need, free), None)
            return self._start(request, region) if region else None
        region = next(regions(grid, need, free & ~self._region.points), None) or self._push_aside(need, free)
        if not region:
            return None
        self._free_then &= ~region.points
        return self._start(request, region)

    def reservation(self, request: Request) -> Placement:
        if self._held(request, self._need) == self._region:
            return Placement(request.held, self._in_s, (0.0,) * request.ranks)
        return self._placement(request, self._region, self._in_s)

    def _slid(self, held: Region) -> Region:
        """Local migration: to a snugger place within one step, at no cost in time."""
        grid, free = self._grid, self._free_then
        near = islice(regions(grid, self._need, grid.around(held.points) & free), MAX_TRIES)
        return min([held, *near], key=lambda region: exposure(grid, region.points, free))

    def _push_aside(self, need: Need, free: int) -> Region | None:
        """Global migration: the reservation moves anywhere that is free as soon, if that lets a task start now."""
        if self._free_then.bit_count() < self._need.points + need.points:
            return None
        for region in islice(regions(self._grid, need, free), MAX_TRIES):
            if moved := next(regions(self._grid, self._need, self._free_then & ~region.points), None):
                self._region = moved
                return region
        return None

    def _need_of(self, request: Request) -> Need:
        """Where missing agents leave no prism at all, a run has to do."""
        need = Need(math.ceil(request.ranks / self._point_ranks), request.communicates)
        return need if fits(self._grid, need, self._usable) else Need(need.points, False)

    def _ranks_each(self, request: Request) -> int:
        return math.ceil(request.ranks / math.ceil(request.ranks / self._point_ranks))

    def _free_for(self, request: Request) -> int:
        each = self._ranks_each(request)
        if each not in self._free:
            self._free[each] = self._usable & set_of(index for index, room in self._room.items() if room >= each)
        return self._free[each]

    def _held(self, request: Request, need: Need) -> Region | None:
        if len(request.held) != request.ranks:
            return None
        indexes = {agent.id: index for index, sharers in self._agents.items() for agent in sharers}
        if not indexes.keys() >= set(request.held):
            return None
        walk = tuple(dict.fromkeys(indexes[agent] for agent in request.held))
        points = set_of(walk)
        return Region(points, walk) if len(walk) == need.points and not points & ~self._usable else None

    def _start(self, request: Request, region: Region) -> Placement:
        placement = self._placement(request, region, 0.0)
        self._taken.update(placement.agents)
        for index in region.walk:
            self._room[index] -= self._ranks_each(request)
            self._idle_in_s[index] = max(self._idle_in_s[index], request.run_s)
        self._free.clear()
        return placement

    def _placement(self, request: Request, region: Region, in_s: float) -> Placement:
        each, chosen = self._ranks_each(request), []
        for index in region.walk:
            sharers = self._agents[index]
            rooms = [(agent, agent.room - self._taken[agent.id]) for agent in sharers]
            seats = [agent.id for agent, room in rooms for _ in range(min(each, room))]
            seats += [agent.id for agent, room in rooms for _ in range(min(each, agent.capacity - room))]
            chosen += seats[:each]
        return Placement(tuple(chosen[: request.ranks]), in_s, (0.0,) * request.ranks)
