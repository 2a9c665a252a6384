"""Balancers on graphs of a given shape, which an overlay would not keep. Their tasks run for hours."""

import math
import random
from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bagflow_agent.core.balancing.balancer import Balancer
from bagflow_agent.core.balancing.situation import Situation
from bagflow_agent.sim.clock import Clock
from bagflow_common.units import parse_policy
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.scheduling_pb2 import Load, Offer

RTT_S = 0.001
POLICIES = pytest.mark.parametrize("policy", ["adaptive", "vector"])


class Agent:
    def __init__(self, graph, number, slots, spec):
        self.graph = graph
        self.info = AgentInfo(id=number, slots=slots, speed=1)
        self.balancer = Balancer(spec, self.info, random.Random(0))
        self.neighbours = {}
        self.slots = slots
        self.queued = self.running = self.unreleased = self.load = 0
        self.lacks_program = self.leaving = self.is_held_back = False
        self.blame = self.hopeless = ""
        self.started_at = self.wake_at = math.inf

    def decide(self):
        clock = self.graph.clock
        if self.queued and self.lacks_program:
            self.slots, self.blame = 0, "no such program"
        if not self.is_held_back and (starts := min(self.queued, max(0, self.slots - self.running))):
            self.queued, self.running = self.queued - starts, self.running + starts
            self.started_at = min(self.started_at, clock.now)
        age_s = max(0, clock.now - self.started_at)
        here = Situation(
            self.queued, self.running, age_s, self.slots, self.blame, 0, 1, self.load, 0, self.unreleased, self.leaving
        )
        decision = self.balancer.decide(here, self.neighbours, clock.now)
        self.hopeless = self.hopeless or decision.hopeless
        frames = defaultdict(dict)
        for peer, count, _ in decision.moves:
            assert 0 < count <= self.queued
            self.queued -= count
            self.graph.hops += count
            frames[peer]["count"] = count
        for peer, load in decision.loads:
            frames[peer]["load"] = load
        for peer, frame in frames.items():
            self.graph.frames += 1
            clock.call_at(clock.now + RTT_S / 2, self.graph.agents[peer].receive, self.info.id, frame)
        assert decision.wake_at > clock.now
        self.wake_at = decision.wake_at
        if self.wake_at < math.inf:
            clock.call_at(self.wake_at, lambda at: at == self.wake_at and self.decide(), self.wake_at)

    def receive(self, peer, frame):
        if "count" in frame:
            self.queued += frame["count"]
            self.balancer.received(peer, frame["count"], self.graph.clock.now)
        if "load" in frame:
            self.balancer.heard(peer, frame["load"], self.graph.clock.now)
        self.decide()


class Graph:
    """Agents are numbered from 1, and the first gets the tasks."""

    def __init__(self, slots, links, tasks, policy="adaptive", flows=()):
        self.clock = Clock()
        self.hops = self.frames = 0
        spec = BagSpec(policy=parse_policy(policy, flows))
        self.agents = {number: Agent(self, number, count, spec) for number, count in enumerate(slots, 1)}
        for link in links:
            for one, other in (link, link[::-1]):
                self.agents[one].neighbours[other] = SimpleNamespace(info=self.agents[other].info, rtt_s=RTT_S)
        self.agents[1].queued = tasks

    def run(self, seconds):
        for agent in self.agents.values():
            agent.decide()
        self.clock.run(self.clock.now + seconds)
        return self

    def each(self, field):
        return [getattr(agent, field) for agent in self.agents.values()]


def chain(count):
    return list(pairwise(range(1, count + 1)))


def ring_with_chords(count):
    return [(number, (number + step - 1) % count + 1) for number in range(1, count + 1) for step in (1, 3)]


@POLICIES
@pytest.mark.parametrize(("slots", "links"), [([1] * 4, chain(4)), ([4] * 8, ring_with_chords(8)), ([2] * 5, chain(5))])
def test_long_tasks_fill_every_slot_within_milliseconds(slots, links, policy):
    graph = Graph(slots, links, sum(slots), policy).run(0.08)
    assert graph.each("running") == slots


@POLICIES
def test_agents_that_can_start_nothing_do_not_trade_their_tasks(policy):
    graph = Graph([3, 3], chain(2), 12, policy)
    for agent in graph.agents.values():
        agent.is_held_back = True
        agent.balancer.finished(0.1, 100)
    hops = graph.run(0.2).hops
    assert graph.run(0.5).hops == hops


@pytest.mark.parametrize(("queued_there", "is_given_some"), [(0, True), (100, False)])
def test_a_neighbour_that_links_up_late_gets_work_only_if_it_lacks_some(queued_there, is_given_some):
    graph = Graph([2] * 4, [(1, 2), (3, 4)], 100)
    graph.agents[3].queued = queued_there
    hops = graph.run(10).hops
    for one, other in ((1, 3), (3, 1)):
        graph.agents[one].neighbours[other] = SimpleNamespace(info=graph.agents[other].info, rtt_s=RTT_S)
    assert (graph.run(0.9).hops > hops) == is_given_some


@POLICIES
def test_a_task_takes_the_shortest_way_to_the_one_agent_that_fits(policy):
    graph = Graph([0] * 9 + [1], [*chain(10), (2, 4), (1, 3)], 3, policy).run(5)
    assert (graph.agents[10].running, graph.agents[10].queued) == (1, 2)
    assert graph.hops <= 3 * 8
    assert not any(graph.each("hopeless"))


@POLICIES
def test_a_hub_without_slots_shares_work_evenly(policy):
    graph = Graph([0, 0] + [2] * 20, [(1, 2), *((2, worker) for worker in range(3, 23))], 400, policy).run(1)
    assert graph.each("running")[2:] == [2] * 20
    assert graph.each("queued")[:2] == [0, 0]
    assert max(graph.each("queued")) <= 2 * 18


@pytest.mark.parametrize(("policy", "flows"), [("adaptive", ()), ("vector", ["queue=-0.4,load=-1"])])
@pytest.mark.parametrize(("loaded", "free"), [(2, 3), (3, 2)])
def test_outside_load_changes_placement_before_any_task_has_ended(loaded, free, policy, flows):
    graph = Graph([1, 1, 1], [(1, 2), (1, 3)], 0, policy, flows)
    graph.agents[loaded].load = 1
    graph.run(0.01).agents[1].queued = 100
    graph.run(1)
    assert graph.agents[free].queued > 1.5 * graph.agents[loaded].queued


@pytest.mark.parametrize(("overdue_s", "given"), [(0, 0), (60, 10)])
def test_a_slow_agent_gives_up_its_queue_while_a_long_task_runs_nearby(overdue_s, given):
    balancer = Balancer(BagSpec(), AgentInfo(id=1, slots=1, speed=0.5), random.Random(0))
    neighbours = {2: SimpleNamespace(info=AgentInfo(id=2, slots=2, speed=2), rtt_s=RTT_S)}
    offer = Offer(slots=2, held=100, speed=2)
    balancer.heard(2, Load(offers=[offer], unit_s=1, samples=100, overdue_s=overdue_s), 0)
    decision = balancer.decide(Situation(10, 1, 0, 1, "", 0, 0.5, 0, 0, 0, False), neighbours, 0)
    assert sum(count for _, count, _ in decision.moves) == given


def test_an_agent_without_slots_looks_less_often_while_nobody_takes_its_tasks():
    graph = Graph([0, 1], chain(2), 1000)
    keeper, worker = graph.agents.values()
    keeper.unreleased, worker.is_held_back = 1_000_000, True
    for _ in range(10):
        keeper.queued = 1000
        graph.run(0.3)
    assert keeper.queued and keeper.wake_at > graph.clock.now + 0.01


def test_a_keeper_without_slots_does_not_flood_its_neighbour():
    graph = Graph([0, 1], chain(2), 0)
    keeper = graph.agents[1]
    keeper.unreleased = 1_000_000
    for _ in range(10):
        keeper.queued = 1000
        graph.run(0.1)
    assert 500 <= graph.agents[2].queued <= 1000


@POLICIES
def test_a_leaving_agent_gives_everything_away_and_takes_nothing(policy):
    graph = Graph([2, 2, 2], [(1, 2), (2, 3), (1, 3)], 60, policy).run(1)
    graph.agents[2].slots, graph.agents[2].leaving = 0, True
    queued = graph.run(1).each("queued")
    assert (queued[1], sum(queued)) == (0, 54)


@POLICIES
def test_a_bag_is_hopeless_only_once_every_agent_has_tried(policy):
    def run(lacking):
        graph = Graph([0] + [1] * 11, ring_with_chords(12), 1, policy)
        for number in lacking:
            graph.agents[number].lacks_program = True
        return graph.run(5)

    graph = run([number for number in range(2, 13) if number != 7])
    assert graph.agents[7].running == 1
    assert not any(graph.each("hopeless"))
    graph = run(range(2, 13))
    assert [agent.hopeless for agent in graph.agents.values() if agent.queued] == ["no such program"]


def test_a_bag_that_fits_nowhere_waits_quietly():
    graph = Graph([0] * 12, ring_with_chords(12), 5).run(3)
    frames = graph.frames
    graph.run(60)
    assert (graph.frames, graph.hops) == (frames, 0)
    assert not any(graph.each("hopeless"))


def test_a_silent_neighbour_keeps_hope_alive():
    graph = Graph([1, 0, 0], chain(3), 1)
    graph.agents[1].lacks_program = True
    graph.agents[3].decide = lambda: None
    assert not any(graph.run(10).each("hopeless"))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.sampled_from(["adaptive", "vector"]))
def test_work_comes_to_rest_on_agents_that_can_run_it(data, policy):
    slots = data.draw(st.lists(st.sampled_from([0, 0, 1, 4]), min_size=2, max_size=9).filter(any))
    numbers = st.integers(1, len(slots))
    tree = [(data.draw(st.integers(1, number - 1)), number) for number in range(2, len(slots) + 1)]
    chords = [(a, b) for a, b in data.draw(st.lists(st.tuples(numbers, numbers), max_size=8)) if a != b]
    tasks = data.draw(st.integers(1, 300))
    graph = Graph(slots, tree + chords, tasks, policy).run(10)
    hops = graph.hops
    graph.run(600)
    assert graph.hops == hops
    assert sum(graph.each("running")) + sum(graph.each("queued")) == tasks
    assert not any(agent.queued for agent in graph.agents.values() if not agent.slots)
    if policy == "adaptive" and len(slots) <= 6:
        assert sum(graph.each("running")) == min(tasks, sum(slots))


@pytest.mark.parametrize("figure", [math.nan, math.inf, -1.0])
@pytest.mark.parametrize("field", ["held", "speed", "load", "blocked_s", "away_s", "home_s"])
def test_a_malformed_report_is_refused(field, figure):
    balancer = Balancer(BagSpec(), AgentInfo(id=1), random.Random(0))
    with pytest.raises(ValueError, match="load report"):
        balancer.heard(2, Load(offers=[Offer(**{"speed": 1, field: figure})]), 0)


figures = st.sampled_from([0, 1e-30, 1e-8, 0.5, 1, 1e6, 9e11])
offers = st.builds(
    Offer,
    path=st.lists(st.integers(0, 4), max_size=3),
    slots=st.sampled_from([0, 1, 2**32 - 1]),
    **dict.fromkeys(["held", "speed", "load", "blocked_s", "away_s", "home_s"], figures),
)
loads = st.builds(
    Load,
    offers=st.lists(offers, max_size=3),
    received=st.integers(0, 99),
    unit_s=figures,
    samples=figures,
    spread=figures,
    overdue_s=figures,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(loads, max_size=3), st.sampled_from([0, 2]), st.sampled_from(["adaptive", "vector"]))
def test_no_accepted_report_breaks_an_agent_or_its_other_neighbours(reports, slots, policy):
    graph = Graph([slots, 1, 1], [(1, 2), (1, 3)], 50, policy)
    graph.agents[2].decide = lambda: None
    for report in reports:
        try:
            graph.agents[1].balancer.heard(2, report, graph.clock.now)
        except ValueError:
            continue
        graph.run(0.01)
    graph.run(0).clock.run(graph.clock.now + RTT_S / 2)
    assert min(graph.each("queued")) >= 0
