"""Graphs on one real node, whose tasks add up their parents' values in no time."""

import random
from collections import deque
from dataclasses import replace

import pytest
from pyroaring import BitMap

from bagflow_agent.core import effects
from bagflow_agent.core.keeping.graph.graph import TOO_LARGE
from bagflow_agent.core.node import Node
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_common.errors import Refused
from bagflow_common.parents import MAX_PARENT_VALUE_BYTES, MAX_PARENTS
from bagflow_common.tasksets import pack
from bagflow_proto.limits import MAX_INLINE_BYTES
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, AgentInfo
from bagflow_proto.v1.bag_pb2 import (
    TASK_STATE_FAILED,
    TASK_STATE_SUCCEEDED,
    BagSpec,
    Body,
    Directory,
    Result,
    Seal,
    Task,
)
from bagflow_proto.v1.client_pb2 import Append
from bagflow_proto.v1.peer_pb2 import Report

BAG, MODULUS = "bag", 1_000_003


class Solitary:
    """An agent of two slots. Runs end in the order in which they started."""

    def __init__(self, tuning=DEFAULT_TUNING, value_bytes=4, failing=(), checks=True, **spec):
        me = AgentInfo(id=1, name="a", ledger=1, speed=1, slots=2)
        options = {"seeds": [], "overlay": OVERLAY_KIND_DECENTRALIZED, "rng": random.Random(1), "tuning": tuning}
        self.node, self.ledger, self.now = Node(me, now=0.0, **options), MemoryLedger(1, tuning.batch_bytes), 0.0
        self.value_bytes, self.failing, self.checks = value_bytes, failing, checks
        self.starts, self.reads, self.running = [], 0, deque()
        self.slow_upto = 0
        calls = {"directory": {"kind": Directory.KIND_PRIVATE}}
        self.keeper = self.node.create(BagSpec(id=BAG, calls=calls, **spec), self.now)

    def append(self, parents, is_last=False):
        total = self.keeper.replica.state.total
        tasks = [Task(number=number, after=after) for number, after in enumerate(parents, total + 1)]
        self.keeper.append(Append(tasks=tasks, total=total + len(tasks), seal=Seal() if is_last else None), self.now)

    def run(self, parents, tasks_per_append=2000):
        for first in range(0, len(parents), tasks_per_append):
            self.append(parents[first : first + tasks_per_append], first + tasks_per_append >= len(parents))
            self.step()
        while self.keeper.safe_state.active:
            assert self.now < 60, "the graph is stuck"
            self.step()
        return self.keeper.safe_state

    def step(self):
        self.now += 0.0005
        node, ledger = self.node, self.ledger
        if self.running:
            node.ran(self._play(self.running.popleft()), self.now)
        asked = node.step(self.now)
        if self.checks:
            node.check_invariants()
        for effect in asked:
            match effect:
                case effects.Start():
                    self.starts.append([task.number for task in effect.tasks])
                    self.running.append(effect)
                case effects.Store():
                    ledger.store(BAG, effect.entries)
                    node.stored(BAG, effect.version)
                case effects.ReadTasks():
                    self.reads += 1
                    node.tasks_read(BAG, ledger.read_tasks(BAG, effect.numbers))
                case effects.ReadValues():
                    self.reads += 1
                    node.values_read(BAG, ledger.read_values(BAG, effect.numbers))

    def results(self):
        return {it.task: it for entry in self.ledger.entries(BAG) for it in Body.FromString(entry.body).results}

    def values(self):
        return [int.from_bytes(result.value.inline) for _, result in sorted(self.results().items())]

    def _play(self, start):
        made, news = {}, effects.Ran(start.run, [], [])
        for task in start.tasks:
            pairs = zip(task.after, task.parent_values, strict=True)
            seen = [made.get(parent) if value.pending else int.from_bytes(value.inline) for parent, value in pairs]
            if None in seen:
                news.unstarted.append(task.number)
            elif task.number in self.failing:
                news.results.append(Result(task=task.number, state=TASK_STATE_FAILED, seconds=5e-6))
            else:
                made[task.number] = (1 + sum(seen)) % MODULUS
                value = {"inline": made[task.number].to_bytes(self.value_bytes)}
                seconds = 1 if task.number <= self.slow_upto else 5e-6
                news.results.append(Result(task=task.number, state=TASK_STATE_SUCCEEDED, seconds=seconds, value=value))
        return news


def chain(count):
    return [[], *([number] for number in range(1, count))]


def tree(leaves):
    return [[]] * leaves + [[2 * number - 1, 2 * number] for number in range(1, leaves)]


def stencil(width, steps):
    row = [[at for at in (column - 1, column, column + 1) if 1 <= at <= width] for column in range(1, width + 1)]
    return [[]] * width + [[step * width + at for at in near] for step in range(steps - 1) for near in row]


def tangle(count):
    rng = random.Random(count)
    return [sorted(rng.sample(range(1, number), min(number - 1, rng.randrange(4)))) for number in range(1, count + 1)]


def expected(parents):
    values = []
    for after in parents:
        values.append((1 + sum(values[parent - 1] for parent in after)) % MODULUS)
    return values


@pytest.mark.parametrize(
    ("parents", "most_runs"),
    [(chain(2000), 4), (stencil(8, 250), 16), (tree(1024), 40)],
    ids=["chain", "stencil", "tree"],
)
def test_tiny_dependent_tasks_share_runs(parents, most_runs):
    agent = Solitary()
    agent.run(parents)
    assert agent.values() == expected(parents)
    assert len(agent.starts) <= most_runs
    assert not agent.reads


def test_tiny_tasks_share_runs_again_after_a_long_one_with_a_large_value():
    agent, large = Solitary(), {"remote": {"blob": {"digest": bytes(32), "size_bytes": 2**30}, "holders": [1]}}
    agent.slow_upto = 1
    agent.keeper.append(Append(tasks=[Task(number=1, input_values=[large])], total=1), agent.now)
    parents = [[parent + 1 for parent in after] for after in stencil(8, 250)]
    agent.run(parents)
    assert agent.values() == expected([[], *parents])
    assert len(agent.starts) <= 100


def test_a_graph_that_does_not_fit_in_memory_is_read_from_the_ledger():
    agent, parents = Solitary(replace(DEFAULT_TUNING, window_tasks=16, window_bytes=300, batch_bytes=200)), tangle(300)
    agent.run(parents, 50)
    assert agent.values() == expected(parents)
    assert agent.reads > 10


def test_a_task_may_have_very_many_parents_and_children():
    count = 10_000
    agent = Solitary(checks=False)
    parents = [[], *[[1]] * count, list(range(2, count + 2))]
    agent.run(parents)
    assert agent.values()[-1] == 1 + 2 * count


def test_a_failure_within_a_run_skips_only_its_descendants():
    agent = Solitary(failing=[50], attempts=2)
    state = agent.run([*chain(100), [49], [51, 101]])
    assert list(state.skipped) == [*range(51, 101), 102]
    assert list(state.succeeded) == [*range(1, 50), 101]
    assert agent.results()[50].attempt == 2


@pytest.mark.parametrize("spec", [{"max_running": 1}, {"at_most_once": True}])
def test_no_task_goes_out_early_where_starts_are_counted(spec):
    agent, parents = Solitary(**spec), stencil(3, 5)
    agent.run(parents)
    assert agent.values() == expected(parents)
    assert sorted(agent.starts) == [[number] for number in range(1, 16)]


def test_no_task_follows_a_parent_that_may_be_raced():
    agent = Solitary(speculate=True)
    agent.run(chain(5))
    assert agent.starts == [[number] for number in range(1, 6)]


def test_a_task_whose_parents_values_would_not_fit_in_a_message_fails():
    count = MAX_PARENT_VALUE_BYTES // MAX_INLINE_BYTES + 1
    agent = Solitary(replace(DEFAULT_TUNING, retained_batches=64), value_bytes=MAX_INLINE_BYTES)
    state = agent.run([*[[]] * count, list(range(1, count + 1)), [count + 1]])
    assert agent.results()[count + 1].error == TOO_LARGE
    assert list(state.skipped) == [count + 2]


@pytest.mark.parametrize(
    ("after", "complaint"),
    [*((after, "earlier tasks") for after in ([0], [3], [4], [2, 1], [1, 1])), ([1] * (MAX_PARENTS + 1), "the limit")],
)
def test_wrong_parents_are_refused_and_nothing_is_added(after, complaint):
    agent = Solitary()
    with pytest.raises(Refused, match=complaint):
        agent.append([[], [], after])
    assert agent.keeper.replica.state.total == 0


def test_tasks_with_ranks_cannot_have_parents():
    with pytest.raises(Refused, match="ranks"):
        Solitary(ranks={"count": 1, "pattern": "none"}).append(chain(2))


@pytest.mark.parametrize(("task", "issue", "is_taken_back"), [(2, 0, True), (2, 7, False), (1, 0, False)])
def test_only_the_present_issue_of_a_follower_can_be_returned(task, issue, is_taken_back):
    agent = Solitary()
    agent.append(chain(2))
    while not agent.starts:
        agent.step()
    assert list(agent.keeper.window.out) == [1, 2]
    agent.keeper.receive_report(Report(bag=BAG, returned=[{"issue": issue, "tasks": pack(BitMap([task]))}]))
    assert list(agent.keeper.window.unreleased) == [task] * is_taken_back
