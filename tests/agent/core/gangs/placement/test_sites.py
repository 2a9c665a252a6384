import math
import random
from collections import Counter

import pytest

from bagflow_agent.core.gangs import placement
from bagflow_agent.core.gangs.placement import (
    Candidate,
    Never,
    Pattern,
    Placement,
    Request,
    Topology,
    Wait,
    atcs,
    topology_of,
)
from bagflow_common.errors import BadInput
from bagflow_common.labels import check_labels


def site(name, room, capacity=8, load=0.0, free_in_s=100.0):
    return Candidate(name, {"site": f"s{name}", "uplink": "100"}, room, capacity, free_in_s, 0.0, 100 * load)


def choose(request, *agents):
    return placement.plan([request], agents)[0]


def workers(ranks, traffic=10, link=1.0, split=0.0, **more):
    return Request(ranks, Pattern.MASTER_WORKER, traffic, link, split, **more)


def test_the_tightest_site_takes_a_task_whole():
    assert choose(workers(4), site(1, 8), site(2, 5), site(3, 3)) == Placement((2,) * 4, 0.0, (0.0,) * 4)


def test_a_split_starts_on_the_roomiest_site_and_goes_on_by_spare_bandwidth():
    choice = choose(workers(7), site(1, 3, load=0.5), site(2, 5), site(3, 2, load=0.1))
    assert choice == Placement((2,) * 5 + (3,) * 2, 0.0, (4.0,) * 5 + (10.0,) * 2)


@pytest.mark.parametrize(
    ("link", "split", "starts"), [(0.7, 0.0, True), (0.69, 0.0, False), (1.0, 0.6, True), (1.0, 0.61, False)]
)
def test_each_threshold_holds_a_split_back(link, split, starts):
    choice = choose(workers(5, link=link, split=split), site(1, 3), site(2, 2, load=0.5))
    assert choice.in_s == (0 if starts else 100)


def test_a_task_that_sends_nothing_ignores_loaded_links():
    assert choose(Request(6), site(1, 3, load=9), site(2, 3, load=9)).in_s == 0


def test_a_task_larger_than_any_site_runs_whatever_the_thresholds():
    choice = choose(workers(12, traffic=1000, link=0.0, split=1.0), site(1, 8), site(2, 8))
    assert (choice.in_s, Counter(choice.agents)) == (0, {1: 8, 2: 4})


def test_auto_splits_a_task_that_fills_a_link_only_if_it_is_short_or_has_waited():
    request = Request(5, Pattern.MASTER_WORKER, 45, run_s=100_000)
    assert choose(request, site(1, 3), site(2, 2)).in_s == 100
    assert choose(request._replace(waited_s=10_000), site(1, 3), site(2, 2)).in_s == 0
    assert choose(request._replace(run_s=10), site(1, 3), site(2, 2)).in_s == 0


def test_the_fuzzy_rules_loosen_with_waiting():
    for load in (0, 1.2, 2, 100):
        answers = [atcs.thresholds_for(load, wait) for wait in (0, 0.01, 0.2, 1, 100)]
        assert [round(each.link, 9) for each in answers] == sorted(round(each.link, 9) for each in answers)
        assert [round(-each.split, 9) for each in answers] == sorted(round(-each.split, 9) for each in answers)


def test_only_a_short_task_uses_room_that_a_reservation_counts_on():
    queue = [workers(8), workers(2, run_s=500), workers(2, run_s=50), workers(2), workers(9)]
    first, long, short, unknown, huge = placement.plan(queue, [site(1, 4)])
    assert (first.in_s, short.in_s) == (100, 0)
    assert (type(long), type(unknown)) == (Wait, Wait)
    assert huge == Never("it has 9 ranks, and the agents have room for 8")


@pytest.mark.parametrize(("other_s", "agent"), [(95, 1), (50, 2)])
def test_a_reservation_moves_only_to_start_clearly_sooner(other_s, agent):
    assert choose(workers(4, held=(1,) * 4), site(1, 0), site(2, 0, free_in_s=other_s)).agents == (agent,) * 4


def test_without_labels_round_trips_tell_sites_apart():
    agents = [Candidate(number, {}, 1, 1, rtt_s=ms / 1000) for number, ms in enumerate([0, 0.4, 40, 43, 41])]
    assert sorted(choose(Request(3), *agents).agents) == [2, 3, 4]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"uplink": "fast"}, "not a size"),
        ({"uplink": "0"}, "above 0"),
        ({"topology": "ring"}, "sites or star"),
        ({"topology": "star"}, "site=NAME"),
        ({"torus": "0,0,0"}, "go together"),
        ({"torus": "0,0", "torus-size": "2,2,2"}, "three whole numbers"),
        ({"torus": "2,0,0", "torus-size": "2,2,2"}, "counting from 0"),
        ({"torus": "0,0,0", "torus-size": "99,99,99"}, "4,096 points"),
    ],
)
def test_a_bad_label_is_refused_here_and_harmless_on_a_peer(labels, cause):
    with pytest.raises(BadInput, match=cause):
        check_labels(labels)
    assert choose(Request(2), Candidate(1, labels, 1, 1), Candidate(2, labels, 1, 1)).agents == (1, 2)


def test_a_torus_or_a_star_needs_every_agent_to_agree():
    def of(*labels):
        return topology_of([Candidate(1, each, 1, 1) for each in labels])

    star, torus = {"topology": "star", "site": "a"}, {"torus": "0,0,0", "torus-size": "2,2,2"}
    assert (of(star, star), of(torus, torus)) == (Topology.STAR, Topology.TORUS)
    assert {of(), of(star, {}), of(torus, {}), of(torus, torus | {"torus-size": "3,3,3"})} == {Topology.SITES}


def random_agents(rng, kind):
    agents, most = [], rng.choice([1, 1, 4])
    for number in range(1, rng.randint(2, 20)):
        labels = {
            "plain": {},
            "sites": {"site": str(rng.randrange(3)), "uplink": "100"},
            "star": {"site": str(rng.randrange(3)), "uplink": "100", "topology": "star"},
            "torus": {"torus": ",".join(str(rng.randrange(side)) for side in (3, 3, 2)), "torus-size": "3,3,2"},
        }[kind]
        capacity = rng.randint(1, most)
        room = rng.randint(0, capacity)
        free_in_s, sent = rng.choice([0, 5, 50, math.inf]), rng.choice([0, 30]) * (room < capacity)
        agents.append(Candidate(number, labels, room, capacity, free_in_s, rng.choice([0, 0.1]), sent))
    return agents


def random_request(rng, agents):
    ranks, thresholds = rng.randint(1, 10), [rng.choice([None, 0.0, 0.5, 1.0]) for _ in range(2)]
    held = tuple(rng.randint(1, len(agents) + 1) for _ in range(ranks * (rng.random() < 0.3)))
    timing = rng.choice([0, 100]), rng.choice([1, 20, math.inf])
    return Request(ranks, rng.choice(list(Pattern)), rng.choice([0, 10, 80]), *thresholds, *timing, held)


@pytest.mark.parametrize("kind", ["plain", "sites", "star", "torus"])
def test_no_plan_overbooks_an_agent_delays_its_reservation_or_passes_over_the_oldest(kind):
    for seed in range(400):
        rng = random.Random(seed)
        agents = random_agents(rng, kind)
        queue = [random_request(rng, agents) for _ in range(rng.randint(1, 6))]
        choices = placement.plan(queue, agents)
        placed = [pair for pair in zip(queue, choices, strict=True) if isinstance(pair[1], Placement)]
        assert all(len(choice.agents) == len(choice.uplink_bytes_per_s) == each.ranks for each, choice in placed), seed
        started = Counter(agent for _, choice in placed if not choice.in_s for agent in choice.agents)
        assert started <= Counter({agent.id: agent.room for agent in agents}), seed
        reservations = [choice for _, choice in placed if choice.in_s]
        assert len(reservations) == any(isinstance(choice, Wait) for choice in choices) or len(reservations) == 1, seed
        for reservation in reservations:
            lasting = (choice for each, choice in placed if not choice.in_s and each.run_s > reservation.in_s)
            wanted = Counter(reservation.agents) + Counter(agent for choice in lasting for agent in choice.agents)
            assert wanted <= Counter({agent.id: agent.capacity for agent in agents}), seed
        assert not isinstance(next((each for each in choices if not isinstance(each, Never)), None), Wait), seed
        if kind != "star":
            capacity = sum(agent.capacity for agent in agents)
            assert [isinstance(each, Never) for each in choices] == [each.ranks > capacity for each in queue], seed
