"""A quick set of the fault simulator's seeds."""

import pytest

from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.node import Node
from bagflow_agent.sim.faults.drawing import Kind
from bagflow_agent.sim.faults.plans import Violation
from bagflow_agent.sim.faults.trial import Trial


def play(seed, kind=None):
    trial = Trial(seed, kind=kind)
    try:
        trial.run()
    except (Violation, InvariantError) as error:
        pytest.fail(f"seed {seed}:\n{trial.report(error)}")
    return trial


@pytest.mark.parametrize(("kind", "count"), [(Kind.BAGS, 15), (Kind.PIPELINE, 6), (Kind.EXECUTOR, 6), (Kind.CROWD, 1)])
def test_the_promises_hold(kind, count):
    for seed in range(1, count + 1):
        play(seed, kind)


def test_a_seed_always_plays_the_same():
    for kind in (Kind.PIPELINE, Kind.EXECUTOR):
        one, other = play(1, kind), play(1, kind)
        assert (one.storm.story, one.mesh.world.executions) == (other.storm.story, other.mesh.world.executions)


def test_spoiled_frames_are_refused_or_crash_no_node():
    refusals = set()
    for seed in range(1, 13):
        trial = Trial(seed, kind=Kind.BAGS if seed % 4 else Kind.PIPELINE)
        trial.storm.spoil_frames(lasts_s=6)
        trial.run()
        refusals |= trial.refusals
    assert len(refusals) > 5


def test_a_broken_invariant_is_reported_with_the_tasks_story(monkeypatch):
    def complain_of_a_finished_task(node):
        if (keeper := node.keeper("bag0")) and keeper.safe_state.succeeded:
            raise InvariantError("it is made up", "bag0", keeper.safe_state.succeeded.max())

    monkeypatch.setattr(Node, "check_invariants", complain_of_a_finished_task)
    with pytest.raises(pytest.fail.Exception, match=r"(?s)seed \d:.*task \d+: it is made up.* agent\d  start: "):
        for seed in range(1, 10):
            play(seed, Kind.BAGS)
