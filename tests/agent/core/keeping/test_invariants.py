"""Each test damages one structure of a keeper, which proves that the check of that structure can fail."""

import pytest
from pyroaring import BitMap

from agent.core.transcripts.agent import BAG
from agent.core.transcripts.mesh import ScriptedMesh
from agent.core.transcripts.script import Commands
from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.versions import Keepership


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
        (lambda it: it.keeper.window.reissue(BitMap([2])), "task 2: it is overdue although it is claimed"),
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
