"""A copy of an at-most-once bag that is left alone cannot tell its own outage from the others' deaths."""

import random
from types import SimpleNamespace

import pytest

from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.host import Disk, Host, Quirks
from bagflow_agent.sim.faults.network import FaultyNetwork
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import World
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan, example
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Retry, Seal, Task
from bagflow_proto.v1.client_pb2 import Append


@pytest.fixture
def pair():
    """Ten seconds in: the grantor runs the bag's one long task, and the other agent holds the copy."""
    clock, matrix = Clock(), example().matrix
    network = FaultyNetwork(matrix, clock, random.Random(1))
    world = World(clock, network, OVERLAY_KIND_DECENTRALIZED, [TaskPlan("long", 60)], lambda *_: None)
    nobody = SimpleNamespace(used_disk=lambda *_: None, stepped=lambda _: None)

    def start(name, seed):
        plan, disk = AgentPlan(name, "lab", 1, 1), Disk(MemoryLedger(seed))
        return Host(plan, world, network, disk, Quirks(), nobody, ["grantor:7420"], seed)

    def submit(now):
        keeper = grantor.node.create(BagSpec(id="bag", command=Command(words=[b"x"]), at_most_once=True), now)
        keeper.append(Append(tasks=[Task(number=1)], total=1, seal=Seal()), now)

    grantor, copy = start("grantor", 1), start("copy", 2)
    clock.call_at(2, grantor.post, 0.0, submit)
    clock.run(10)
    assert [run.agent for run in world.executions] == ["grantor"]
    return SimpleNamespace(clock=clock, network=network, grantor=grantor, copy=copy)


def test_its_outage_loses_no_task_that_runs_elsewhere(pair):
    paths = [("grantor", "copy"), ("copy", "grantor")]
    for path in paths:
        pair.network.block(*path)
    pair.clock.run(40)
    assert pair.copy.node.keeper("bag")
    for path in paths:
        pair.network.unblock(*path)
    pair.clock.run(90)
    assert pair.grantor.node.keeper("bag").status().succeeded == 1


def test_one_retry_reruns_the_task_of_a_grantor_that_is_gone(pair):
    pair.grantor.crash(resets_links=True)
    pair.clock.run(30)
    keeper = pair.copy.node.keeper("bag")
    assert keeper.status().awaited_grantor == "grantor"
    pair.copy.post(0.0, keeper.retry, Retry())
    pair.clock.run(100)
    assert keeper.status().succeeded == 1
