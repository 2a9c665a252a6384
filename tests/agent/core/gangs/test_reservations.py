"""Who starts where and when, in virtual time."""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest

from bagflow_agent.core.effects import Ran
from bagflow_agent.sim.scenario import AgentPlan, Scenario
from bagflow_agent.sim.simulation import Simulation
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Command, Ranks, Result, Seal, Task
from bagflow_proto.v1.client_pb2 import Append


class Lab:
    """A mesh whose tasks take what their bag says. Time 0 is when it has formed."""

    def __init__(self, plans):
        sites = sorted({plan.site for plan in plans})
        matrix = RttMatrix(sites, {a: {b: 0.5 if a == b else 30.0 for b in sites} for a in sites})
        self._simulation = Simulation(Scenario(matrix, plans, []), seed=1)
        self._simulation.form_mesh()
        self._clock = self._simulation.clock
        self._zero = self._clock.now
        self._seconds = {}
        self.machines = {machine.plan.name: machine for machine in self._simulation.machines}
        self.starts = defaultdict(list)  # by bag
        for machine in self.machines.values():
            machine.runner.start = partial(self._start, machine)

    def submit(self, bag, agent, at_s, count, seconds, ranks=None, **options):
        ranks = Ranks(**{"pattern": "none"} | ranks) if ranks else None
        spec = BagSpec(id=bag, command=Command(words=[b"x"]), ranks=ranks, features=["ranks"] * bool(ranks), **options)
        append = Append(tasks=[Task(number=n) for n in range(1, count + 1)], total=count, seal=Seal())
        machine, self._seconds[bag] = self.machines[agent], seconds
        submit = lambda now: machine.node.create(spec, now).append(append, now)  # noqa: E731
        self._clock.call_at(self._zero + at_s, machine.post, 0.0, submit)

    def run(self, until_s):
        self._clock.run(self._zero + until_s)

    def times(self, bag):
        return [start.at_s for start in self.starts[bag]]

    def agents(self, bag, task=1):
        return sorted(start.agent for start in self.starts[bag] if start.task == task)

    def _start(self, machine, start, at):
        task, seconds = start.tasks[0].number, self._seconds[start.spec.id]
        self.starts[start.spec.id].append(SimpleNamespace(task=task, agent=machine.plan.name, at_s=at - self._zero))
        news = Ran(start.run, [Result(task=task, state=TASK_STATE_SUCCEEDED, seconds=seconds)])
        self._clock.call_at(at + seconds, machine.post, 0.0, machine.node.ran, news)


def agents(count, site="a", slots=1, **labels):
    return [AgentPlan(f"{site}{n}", site, slots, 1.0, benchmark=1.0, labels=labels) for n in range(count)]


def test_a_task_spans_more_agents_than_any_has_neighbours():
    lab = Lab(agents(24))
    assert max(len(machine.links) for machine in lab.machines.values()) < 23
    lab.submit("wide", "a0", 0, 2, 1.0, {"count": 24})
    lab.run(3)
    assert lab.agents("wide", 1) == lab.agents("wide", 2) == sorted(lab.machines)
    assert max(lab.times("wide")[:24]) - min(lab.times("wide")) < 0.01


def test_coordinators_that_want_every_slot_take_turns():
    lab = Lab(agents(2, "a") + agents(2, "b"))
    for agent in ("a0", "b0", "b1"):
        lab.submit(agent, agent, 0, 4, 1.0, {"count": 4})
    lab.run(18)
    order = [bag for _, bag in sorted((at_s, bag) for bag in lab.starts for at_s in lab.times(bag)[::4])]
    assert [sorted(order[at : at + 3]) for at in range(0, 12, 3)] == [["a0", "b0", "b1"]] * 4


@pytest.mark.parametrize("ranks", [None, {"count": 1}])
def test_a_stream_of_narrow_tasks_does_not_starve_a_wide_one(ranks):
    lab = Lab(agents(3, slots=2))
    lab.submit("narrow", "a1", 0, 300, 0.7, ranks)
    lab.submit("wide", "a0", 1, 1, 1.0, {"count": 6})
    lab.run(6)
    assert len(lab.times("wide")) == 6 and max(lab.times("wide")) < 4


def test_a_stream_of_wide_tasks_does_not_starve_an_ordinary_bag():
    lab = Lab(agents(2))
    lab.submit("wide", "a0", 0, 50, 1.0, {"count": 2})
    lab.submit("plain", "a1", 0.5, 2, 1.0)
    lab.run(8)
    assert len(lab.times("plain")) == 2


@pytest.mark.parametrize(("seconds", "passes"), [(1.0, True), (30.0, False)])
def test_only_what_ends_before_a_reserved_start_is_backfilled(seconds, passes):
    lab = Lab(agents(2))
    lab.submit("long", "a0", 0, 1, 10.0, estimate_s=10.0)
    lab.submit("wide", "a0", 1, 1, 1.0, {"count": 2})
    lab.submit("filler", "a1", 2, 3, seconds, estimate_s=seconds)
    lab.run(12)
    assert lab.times("wide") == pytest.approx([10, 10], abs=0.2)
    assert sum(at_s < 10 for at_s in lab.times("filler")) == 3 * passes


def test_a_higher_priority_passes_a_reservation():
    lab = Lab(agents(2))
    lab.submit("long", "a0", 0, 1, 5.0)
    lab.submit("wide", "a0", 1, 1, 1.0, {"count": 2})
    lab.submit("urgent", "a1", 2, 1, 8.0, priority=1)
    lab.run(11)
    assert lab.times("urgent") == pytest.approx([2], abs=0.2)
    assert lab.times("wide") == pytest.approx([10, 10], abs=0.2)


def test_a_reservation_moves_to_agents_that_come_free_sooner():
    lab = Lab(agents(2, "a", kind="a") + agents(2, "b", kind="b"))
    lab.submit("on-a", "a0", 0, 1, 60.0, {"count": 2}, estimate_s=5.0, needs={"labels": {"kind": "a"}})
    lab.submit("on-b", "b0", 0, 1, 4.0, {"count": 2}, estimate_s=50.0, needs={"labels": {"kind": "b"}})
    lab.submit("moving", "a0", 1, 1, 1.0, {"count": 2})
    lab.run(3)
    assert [len(lab.machines[name].node.reserved_by()) for name in ("a0", "a1", "b0", "b1")] == [2, 2, 1, 1]
    lab.run(6)
    assert lab.agents("moving") == ["b0", "b1"]
    assert len(lab.machines["a1"].node.reserved_by()) == 1


def test_a_task_keeps_to_one_site_if_it_can():
    lab = Lab(agents(2, "a") + agents(3, "b"))
    lab.submit("talker", "a0", 0, 1, 1.0, {"count": 3, "pattern": "all-to-all", "traffic_bytes_per_s": 10**6})
    lab.run(1)
    assert lab.agents("talker") == ["b0", "b1", "b2"]


def test_a_task_that_talks_gets_a_box_of_a_torus():
    points = [(x, y, z) for x in range(4) for y in range(2) for z in range(2)]
    labels = [{"torus": ",".join(map(str, point)), "torus-size": "4,2,2"} for point in points]
    lab = Lab([AgentPlan(label["torus"], "a", 1, 1.0, labels=label) for label in labels])
    lab.submit("box", "0,0,0", 0, 1, 1.0, {"count": 8, "pattern": "all-to-all"})
    lab.run(1)
    axes = [set(axis) for axis in zip(*(name.split(",") for name in lab.agents("box")), strict=True)]
    assert list(map(len, axes)) == [2, 2, 2]


def test_a_mesh_that_is_too_small_says_so_on_every_agent():
    lab = Lab(agents(3))
    lab.submit("huge", "a0", 0, 1, 1.0, {"count": 4})
    lab.run(3)
    reasons = {machine.node.shares()["huge"].unfit for machine in lab.machines.values()}
    assert reasons == {"the mesh cannot hold a task: it has 4 ranks, and the agents have room for 3"}
    assert not lab.starts and not any(machine.node.reserved_by() for machine in lab.machines.values())


def test_bags_without_ranks_never_meet_the_machinery():
    lab = Lab(agents(3))
    lab.submit("plain", "a0", 0, 9, 1.0)
    lab.run(6)
    assert len(lab.starts["plain"]) == 9
    assert all(machine.node._workload.gangs is None for machine in lab.machines.values())
