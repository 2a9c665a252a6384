"""Ordering, sharing, backfill and the ETA, on real nodes in virtual time."""

import random

import pytest

from bagflow_agent.core.balancing.balancer import Balancer
from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import Simulation
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Needs, Seal, Task
from bagflow_proto.v1.client_pb2 import Append

SIZES = random.Random(1).sample(range(1, 101), 100)


class Bags:
    """The simulator looks a task's length up by its number, so each bag skips the numbers of those before it."""

    def __init__(self, agents, slots):
        self.tasks = []
        plans = [AgentPlan(f"a{number}", "lab", slots, 1) for number in range(agents)]
        self.simulation = Simulation(Scenario(example().matrix, plans, self.tasks), 1)
        self.simulation.form_mesh()
        self.zero = self.simulation.clock.now

    def submit(self, name, seconds, values=None, program=None, cores=1, **fields):
        first = len(self.tasks) + 1
        self.tasks += [TaskPlan(name, length) for length in seconds]
        self.simulation.world.tasks[name] = self.tasks
        values = [0] * (first - 1) + (values or list(range(len(seconds))))
        tasks = [Task(number=number, values=[b"%d" % value]) for number, value in enumerate(values, 1)]
        reused = [{"task": number, "state": "TASK_STATE_SUCCEEDED"} for number in range(1, first)]
        command = Command(words=[(program or name).encode()])
        spec = BagSpec(id=name, command=command, needs=Needs(cores=cores), **fields)
        append = Append(tasks=tasks, reused=reused, total=len(tasks), seal=Seal())
        machine = self.simulation.machines[0]
        machine.post(0.0, lambda now: machine.node.create(spec, now).append(append, now))

    def run_until(self, seconds):
        self.simulation.clock.run(self.zero + seconds)

    def starts(self, name):
        """Each task's start and length, in order of starting."""
        runs = [(run.started_at - self.zero, self.tasks[run.task - 1]) for run in self.simulation.world.executions]
        return [(at, task.seconds) for at, task in runs if task.name == name]


def test_long_tasks_start_first_in_a_bag_and_from_the_start_in_the_next():
    bags = Bags(agents=1, slots=8)
    bags.submit("first", SIZES, SIZES, program="model")
    bags.run_until(700)
    later = [seconds for _, seconds in bags.starts("first")][16:]
    assert len(later) == 84
    assert later == sorted(later, reverse=True)
    bags.submit("second", SIZES, SIZES, program="model")
    bags.run_until(701)
    assert [seconds for _, seconds in bags.starts("second")] == list(range(100, 92, -1))


def test_without_signal_tasks_keep_their_order():
    bags = Bags(agents=1, slots=8)
    bags.submit("bag", SIZES)
    bags.run_until(800)
    assert [seconds for _, seconds in bags.starts("bag")] == SIZES


def test_the_eta_knows_that_the_tasks_left_are_the_short_ones():
    bags = Bags(agents=3, slots=4)
    bags.submit("bag", SIZES, SIZES)
    bags.run_until(200)
    eta_s = bags.simulation.machines[0].node.keeper("bag").eta_s
    bags.run_until(600)
    assert eta_s == pytest.approx(max(map(sum, bags.starts("bag"))) - 200, rel=0.2)


@pytest.mark.parametrize(("cores", "seconds"), [(1, 1), (1, 5), (4, 5)])
def test_a_later_bag_of_equal_priority_gets_half_of_the_mesh(cores, seconds):
    bags = Bags(agents=4, slots=4)
    bags.submit("first", [1] * 3000)
    bags.run_until(10)
    bags.submit("second", [seconds] * (1200 // cores // seconds), cores=cores)
    bags.run_until(90)
    assert len(bags.starts("second")) * cores * seconds / (16 * 80) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(("estimate_s", "passing"), [(10, 27), (200, 0)])
def test_short_tasks_fill_the_gap_without_delaying_a_wide_one(estimate_s, passing):
    bags = Bags(agents=1, slots=4)
    bags.submit("long", [100], estimate_s=100)
    bags.run_until(1)
    bags.submit("wide", [10], cores=4, priority=1)
    bags.run_until(2)
    bags.submit("narrow", [9.9] * 50, estimate_s=estimate_s)
    bags.run_until(105)
    assert bags.starts("wide")[0][0] == pytest.approx(100, abs=0.1)
    assert len(bags.starts("narrow")) == passing


def test_bags_that_wait_for_others_neither_wander_nor_keep_their_agents_busy(monkeypatch):
    bags = Bags(agents=2, slots=1)
    for number in range(10):
        bags.submit(f"bag{number}", [100])
        bags.run_until(0.2 * (number + 1))
    decisions, decide = [], Balancer.decide
    monkeypatch.setattr(Balancer, "decide", lambda *arguments: decisions.append(decide(*arguments)) or decisions[-1])
    bags.run_until(12)
    assert sum(len(decision.moves) for decision in decisions) < 10
    assert len(decisions) < 2 * 10 * 10 * 3  # three a second for each bag on each agent
    bags.run_until(610)
    assert all(len(bags.starts(f"bag{number}")) == 1 for number in range(10))
