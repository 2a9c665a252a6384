"""Each test damages one structure of a keeper, which proves that the check of that structure can fail."""

import random

import pytest
from pyroaring import BitMap

from agent.core.transcripts.agent import BAG
from agent.core.transcripts.mesh import ScriptedMesh
from agent.core.transcripts.script import Commands
from bagflow_agent.core.effects import Start
from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.node import Node
from bagflow_agent.core.versions import Keepership
from bagflow_common.tasksets import pack
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory, Entry, Head, Stamp, Task
from bagflow_proto.v1.client_pb2 import Append


@pytest.fixture
def agent():
    """It keeps a bag whose task 1 has succeeded, task 2 is running and task 3 is queued."""
    mesh = ScriptedMesh()
    commands = Commands(mesh)
    commands.start("keeper", slots=1)
    commands.start("copy")
    commands.link("keeper", "copy")
    commands.submit("keeper", 3)
    mesh.settle()
    commands.finish("keeper", 1)
    mesh.wait(0.5)
    return mesh.agents["keeper"]


def forget_the_leases(agent):
    agent.keeper.window.claims._leased._sets.clear()


def run_ahead_of_the_disk(agent):
    agent.keeper.replica.stored[agent.keeper.keepership] -= 1


def lose_the_copys_entries(agent):
    (partner,) = agent.keeper.copies.partners.values()
    partner.exchange.theirs.clear()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda it: it.keeper.window.waiting.add(2), "task 2: it waits in the wrong state"),
        (lambda it: it.keeper.window.reissue(BitMap([2])), "task 2: it waits to be reissued although it is claimed"),
        (lambda it: it.keeper.replica.state.finished.add(3), "task 3: it is finished without an ending"),
        (lambda it: it.keeper.replica.state.marks["permitted"].add(2), "task 2: it has a permit but no issue"),
        (lambda it: it.keeper.safe_state.succeeded.add(2), "task 2: its success is shown but is not in the log"),
        (lambda it: it.keeper.replica.state.version.update({Keepership(9, 9): 1}), "holds a newer keeper's log"),
        (lambda it: it.node.overlay.pin(set()), "a copy's link is not pinned"),
        (lambda it: it.node._context.rest(BAG), "would sleep through a timer"),
        (lambda it: it.node._routes.catalogue[BAG].beacon.path.append(7), "a route misses its keeper"),
        (forget_the_leases, "its claim gave no lease"),
        (run_ahead_of_the_disk, "safe before it is on the keeper's disk"),
        (lose_the_copys_entries, "the copy on copy lacks safe entries"),
    ],
)
def test_damage_is_noticed(agent, damage, complaint):
    damage(agent)
    with pytest.raises(InvariantError, match=complaint):
        agent.node.check_invariants()


def test_a_failure_tells_the_tasks_story(agent):
    agent.keeper.window.waiting.add(1)
    with pytest.raises(InvariantError, match=r"(?s)submit: absent -> unreleased.*release: .*settle: out -> settled"):
        agent.node.check_invariants()


def test_a_finished_task_cannot_be_reissued(agent):
    with pytest.raises(InvariantError, match="expire expects the state out; it is settled"):
        agent.keeper.window.reissue(BitMap([1]))


def test_a_node_takes_no_step_after_an_illegal_transition(agent):
    with pytest.raises(InvariantError) as caught:
        agent.keeper.window.reissue(BitMap([1]))
    with pytest.raises(InvariantError) as caught_again:
        agent.node.step(agent.node.wake_at)
    assert caught_again.value is caught.value


def test_a_task_is_settled_if_its_result_came_first():
    me = AgentInfo(id=1, name="a", slots=1)
    node = Node(me, seeds=[], overlay=OVERLAY_KIND_DECENTRALIZED, rng=random.Random(1), now=0)
    spec = BagSpec(id=BAG, command=Command(words=[b"x"], directory=Directory(kind=Directory.KIND_PRIVATE)))
    keeper = node.create(spec, 0)
    # This earlier keeper had task 1 from a third log, which has not arrived.
    head = Head(stamp=Stamp(term=0, keeper=2, number=1), spec=spec, succeeded=pack(BitMap([1])))
    keeper.merger.merged(keeper.replica.add([Entry(head=head)]))
    keeper.append(Append(tasks=[Task(number=1), Task(number=2)], total=2), 0)
    assert [effect.tasks[0].number for effect in node.step(0) if isinstance(effect, Start)] == [2]
    node.check_invariants()
