import math
import random
from itertools import pairwise, product

from bagflow_agent.core.gangs import placement
from bagflow_agent.core.gangs.placement import Candidate, Pattern, Request, Wait
from bagflow_agent.core.gangs.placement.grid import grid_of, members, set_of, shapes


def torus(size, busy=None, slots=1):
    """An agent's id is its index, with X counting fastest. `busy` gives when some will be free."""
    busy, agents = busy or {}, []
    for number, point in enumerate(product(*map(range, size[::-1]))):
        labels = {"torus": ",".join(map(str, point[::-1])), "torus-size": ",".join(map(str, size))}
        agents.append(Candidate(number, labels, 0 if number in busy else slots, slots, busy.get(number, 0.0)))
    return agents


def plan(agents, *queue):
    return placement.plan(queue, agents)


def talker(ranks, **more):
    return Request(ranks, Pattern.ALL_TO_ALL, **more)


def test_bit_geometry_agrees_with_coordinates():
    for seed in range(60):
        rng = random.Random(seed)
        size = tuple(rng.randint(1, 4) for _ in range(3))
        grid = grid_of(size)
        free = {point for point in grid.indexes if rng.random() < 0.75}
        bits = set_of(grid.indexes[point] for point in free)

        def moved(point, step, size=size):
            return tuple((at + by) % side for at, by, side in zip(point, step, size, strict=True))

        steps = [step for step in product((-1, 0, 1), repeat=3) if sum(map(abs, step)) <= 1]
        assert grid.around(bits) == set_of({grid.indexes[moved(point, step)] for point in free for step in steps})
        for shape in shapes(size, rng.randint(1, math.prod(size))):
            prisms = {frozenset(moved(point, step) for step in product(*map(range, shape))) for point in free}
            expected = {set_of(map(grid.indexes.get, prism)) for prism in prisms if prism <= free}
            assert {set_of(grid.walk(origin, shape)) for origin in members(grid.origins(bits, shape))} == expected
        points = {index: point for point, index in grid.indexes.items()}
        assert sorted(grid.zigzag) == sorted(points)
        assert all(math.dist(points[one], points[other]) == 1 for one, other in pairwise(grid.zigzag))


def test_prisms_and_runs_come_from_opposite_ends():
    prism, run = plan(torus((5, 5, 5)), talker(8), Request(5))
    assert sorted(prism.agents) == [0, 1, 5, 6, 25, 26, 30, 31]
    assert list(run.agents) == grid_of((5, 5, 5)).zigzag[:-6:-1]


def test_a_prism_wraps_around():
    assert plan(torus((5, 1, 1), {1: 9, 2: 9}), talker(3))[0].agents == (3, 4, 0)


def test_the_smallest_bin_that_holds_a_task_is_its_target():
    agents = torus((12, 1, 1), {4: 9, 7: 9, 11: 9})
    assert sorted(plan(agents, talker(2))[0].agents) == [5, 6]
    assert sorted(plan(agents, Request(3))[0].agents) == [8, 9, 10]


def test_scattered_points_serve_only_a_task_without_a_pattern():
    agents = torus((6, 1, 1), {0: 9, 2: 5, 4: 9})
    assert plan(agents, Request(3))[0].in_s == 0
    assert plan(agents, talker(3))[0][:2] == ((1, 2, 3), 5)


def test_the_largest_task_backfills_first():
    _, small, large = plan(torus((6, 1, 1), {0: 9, 1: 9}), talker(6), talker(1, run_s=1), talker(4, run_s=1))
    assert isinstance(small, Wait) and large.in_s == 0


def test_a_reservation_slides_to_close_a_gap_and_then_stays():
    agents = torus((8, 1, 1), dict.fromkeys(range(6), 10) | {6: 99, 7: 99})
    (moved,) = plan(agents, talker(3, held=(1, 2, 3)))
    assert moved[:2] == ((0, 1, 2), 10)
    assert plan(agents, talker(3, held=moved.agents)) == [moved]


def test_a_reservation_jumps_to_where_it_starts_sooner():
    agents = torus((8, 1, 1), dict.fromkeys(range(8), 99) | {5: 10, 6: 10})
    assert plan(agents, talker(2, held=(0, 1)))[0][:2] == ((5, 6), 10)


def test_a_reservation_makes_way_for_a_task_that_can_start_now():
    agents = torus((8, 1, 1), {2: 10, 3: 99, 4: 10, 5: 10, 6: 10, 7: 99})
    reserved, started = plan(agents, talker(3, held=(0, 1, 2)), talker(2))
    assert (reserved[:2], started[:2]) == (((4, 5, 6), 10), ((0, 1), 0))


def test_agents_with_several_slots_take_several_ranks():
    assert plan(torus((4, 1, 1), slots=4), talker(6))[0].agents == (0, 0, 0, 1, 1, 1)


def test_a_task_runs_although_missing_agents_leave_no_prism():
    assert sorted(plan(torus((6, 1, 1))[::2], talker(3))[0].agents) == [0, 2, 4]
