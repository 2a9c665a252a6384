"""The graphs that the builders form, and how they follow change."""

import statistics

import pytest

from bagflow_overlay.actions import Close, Dial, Say
from bagflow_overlay.links import HEARTBEAT_S, MAX_DEGREE
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED as CENTRALIZED
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED as DECENTRALIZED
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_RANDOM as RANDOM
from overlay.virtual_mesh import Mesh, plane

# Long enough for a link's trial to end, and for a further plan.
STEADY_S = 12
real_builders = pytest.mark.parametrize("kind", [DECENTRALIZED, CENTRALIZED], ids=["decentralized", "centralized"])


def mates(mesh):
    """How many neighbours each agent has at its own site."""
    agents = mesh.agents
    return [sum(agents[peer].site == agents[id_].site for peer in peers) for id_, peers in mesh.graph().items()]


def assert_steady(mesh, seconds=STEADY_S):
    before = mesh.graph()
    mesh.counts.clear()
    assert mesh.run(seconds).graph() == before
    assert mesh.counts[Close] == 0


def watch(mesh, seconds):
    for _ in range(int(seconds * 5)):
        assert mesh.run(0.2).connected()
        assert mesh.max_degree() <= MAX_DEGREE


@pytest.mark.parametrize("kind", [DECENTRALIZED, CENTRALIZED, RANDOM])
@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_agents_on_one_machine_are_well_linked_within_a_second(kind, size, seed=0):
    mesh = Mesh(kind, plane(1), seed).populate(size).run(1)
    assert mesh.connected()
    assert min(map(len, mesh.graph().values())) >= min(size - 1, 4)


@real_builders
def test_sites_are_found_and_joined_to_each_other(kind, seed=0):
    mesh = Mesh(kind, plane(4), seed).populate(5).run(40)
    agents = mesh.agents
    pairs = {(agents[id_].site, agents[peer].site) for id_, peers in mesh.graph().items() for peer in peers}
    assert min(mates(mesh)) >= 3
    assert len(pairs) == 4 * 4
    assert mesh.max_degree() <= MAX_DEGREE
    assert all(mesh.connected(without=id_) for id_ in agents)
    assert_steady(mesh)


def test_the_baseline_ignores_sites_and_has_a_similar_degree(seed=0):
    blind, aware = (Mesh(kind, plane(6), seed).populate(5).run(16) for kind in (RANDOM, DECENTRALIZED))
    assert blind.connected()
    degrees = [statistics.mean(map(len, mesh.graph().values())) for mesh in (blind, aware)]
    by_chance = degrees[0] * 4 / 29
    assert statistics.mean(mates(blind)) == pytest.approx(by_chance, rel=0.4)
    assert mates(blind)[0] <= 2  # the agent that all joined through, whose own site reached it first
    assert degrees[0] == pytest.approx(degrees[1], abs=1.5)


def test_a_large_mesh_finds_its_sites_and_idles_as_cheaply_as_a_small_one(seed=0):
    rates = []
    for sites in (6, 13):  # the larger mesh has more agents than a view can hold
        mesh = Mesh(DECENTRALIZED, plane(sites), seed).populate(5).run(20)
        mesh.counts.clear()
        rates.append(mesh.run(5).counts.total() / len(mesh.agents) / 5)
    assert mesh.connected()
    assert mates(mesh).count(0) <= 0.03 * len(mesh.agents)
    assert rates[1] < 1.25 * rates[0]


@real_builders
def test_noise_below_a_millisecond_rewires_nothing(kind, seed=0):
    mesh = Mesh(kind, plane(1), seed, noise_s=0.001).populate(14).run(25)
    assert_steady(mesh)
    assert mesh.counts[Dial] == 0
    assert mesh.counts[Say] <= 1.05 * sum(map(len, mesh.graph().values())) * STEADY_S / HEARTBEAT_S


@real_builders
def test_the_graph_stays_whole_and_bounded_through_joins_and_departures(kind, seed=0):
    mesh = Mesh(kind, plane(4), seed).populate(4).run(10)
    for _ in range(5):
        mesh.kill(mesh.rng.choice(list(mesh.agents.values())), silently=mesh.rng.random() < 0.5)
        mesh.add(mesh.rng.randrange(4), join=[mesh.rng.choice(list(mesh.listeners))])
        mesh.run(3)
        watch(mesh, 2)
    watch(mesh, 45)
    assert_steady(mesh)


@real_builders
def test_links_follow_a_change_of_latencies(kind, seed=0):
    mesh = Mesh(kind, plane(3), seed).populate(5).run(20)
    for number, agent in enumerate(mesh.agents.values()):
        agent.site = number % 3
    watch(mesh, 60)
    assert statistics.mean(mates(mesh)) >= 3
    assert_steady(mesh)


def test_another_agent_plans_once_the_planner_is_dead(seed=0):
    mesh = Mesh(CENTRALIZED, plane(3), seed).populate(4).run(25)
    planner = min(mesh.agents)
    survivors = {id_: peers - {planner} for id_, peers in mesh.graph().items() if id_ != planner}
    mesh.kill(mesh.agents[planner])
    assert mesh.run(5).graph() == survivors
    newcomer = mesh.add(0)
    assert len(mesh.run(4).graph()[newcomer.id]) >= 2
    watch(mesh, 45)
    plans = [agent.overlay._builder._plan for agent in mesh.agents.values()]
    assert all(plan.root == min(mesh.agents) and set(plan.ids) == set(mesh.agents) for plan in plans)


@real_builders
def test_one_seed_gives_one_graph(kind):
    one, other = (Mesh(kind, plane(4), seed=7).populate(4).run(12) for _ in range(2))
    assert one.graph() == other.graph()
    assert one.counts == other.counts
