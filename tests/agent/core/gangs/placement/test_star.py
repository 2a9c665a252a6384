import random
from itertools import combinations, pairwise, permutations

import pytest

from bagflow_agent.core.gangs import placement
from bagflow_agent.core.gangs.placement import Candidate, Never, Pattern, Request, star
from bagflow_agent.core.gangs.placement.shares import Space
from bagflow_agent.core.gangs.placement.traffic import mesh_columns, share_leaving

PATTERNS = [Pattern.MASTER_WORKER, Pattern.ALL_TO_ALL, Pattern.MESH2D]


def sent_between(request, one, other):
    """The patterns from their definitions, pair by pair."""
    if request.pattern is Pattern.MASTER_WORKER:
        return float(0 in (one, other))
    if request.pattern is Pattern.ALL_TO_ALL:
        return 1 / (request.ranks - 1)
    (row, column), (other_row, other_column) = (divmod(rank, mesh_columns(request.ranks)) for rank in (one, other))
    return (abs(row - other_row) + abs(column - other_column) == 1) / 4


def leaving(request, first, end):
    outside = [*range(first), *range(end, request.ranks)]
    return sum(sent_between(request, one, other) for one in range(first, end) for other in outside)


def brute_force(request, spaces):
    for count in range(1, len(spaces) + 1):
        costs = []
        for cuts in combinations(range(1, request.ranks), count - 1):
            blocks = [(end - first, leaving(request, first, end)) for first, end in pairwise([0, *cuts, request.ranks])]
            for order in permutations(spaces, count):
                pairs = zip(blocks, order, strict=True)
                if all(size <= space.room and sent <= space.spare_bytes_per_s for (size, sent), space in pairs):
                    costs.append(sum(sent for _, sent in blocks))
        if costs:
            return count, pytest.approx(min(costs))
    return None


@pytest.mark.parametrize("pattern", PATTERNS)
def test_traffic_agrees_with_counting_pairs(pattern):
    for ranks in range(1, 17):
        request = Request(ranks, pattern)
        for first, end in combinations(range(ranks + 1), 2):
            assert share_leaving(request, first, end - first) == pytest.approx(leaving(request, first, end))


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_one_task_agrees_with_brute_force(pattern, equal):
    site_counts = set()
    for seed in range(120):
        rng = random.Random(seed)
        spaces = [Space(rng.randint(1, 6), 6, rng.uniform(0.3, 7)) for _ in range(4)]
        spaces = spaces[:1] * 4 if equal else spaces
        request = Request(rng.randint(2, 10), pattern, 1.0)
        shares, found = star.split(request, spaces), None
        if shares:
            first, traffic = 0, 0.0
            for site, count in shares:
                sent = leaving(request, first, first + count)
                assert count <= spaces[site].room and sent <= spaces[site].spare_bytes_per_s
                first, traffic = first + count, traffic + sent
            assert first == request.ranks
            found = len(dict(shares)), traffic
        assert found == brute_force(request, spaces), seed
        site_counts.add(len(shares or ()))
    assert site_counts >= {0, 1, 2, 3}


def plan(sizes, rooms, traffic):
    labels = ({"topology": "star", "site": str(number), "uplink": "100"} for number in range(len(rooms)))
    agents = [Candidate(number, each, rooms[number], rooms[number]) for number, each in enumerate(labels)]
    return placement.plan([Request(size, Pattern.ALL_TO_ALL, traffic) for size in sizes], agents)


@pytest.mark.parametrize("traffic", [1, 1000])
def test_tasks_planned_together_all_start_unsplit_where_taking_turns_would_fail(traffic):
    choices = plan([2, 2, 3, 3], [3, 7], traffic)
    assert [(choice.in_s, len(set(choice.agents))) for choice in choices] == [(0, 1)] * 4


def test_the_oldest_task_is_not_given_up_for_more_ranks():
    assert [choice.in_s == 0 for choice in plan([1, 4], [4], 1)] == [True, False]


def test_a_task_too_loud_for_the_uplinks_is_told_so():
    assert plan([6], [4, 4], 1000) == [Never("no split of its 6 ranks was found that keeps within the sites' uplinks")]


def test_many_sites_get_an_answer_within_the_steps():
    spaces = [Space(20 + site % 13, 40, 1000.0 + site) for site in range(100)]
    shares = star.split(Request(2000, Pattern.ALL_TO_ALL, 1.0), spaces)
    assert sum(count for _, count in shares) == 2000
