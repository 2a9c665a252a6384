"""A copy of an at-most-once bag that is left alone cannot tell its own outage from the others' deaths."""

import pytest

from bagflow_agent.sim.faults.users.client import play, retry
from bagflow_agent.sim.simulation import BAG
from support.lan import Lan


@pytest.fixture
def lan():
    """The grantor runs the bag's one long task, and the other agent holds the copy."""
    lan = Lan([60.0], agents=2, at_most_once=True)
    lan.run_for(6)
    assert [run.agent for run in lan.world.executions] == [lan.keeper().plan.name]
    return lan


def test_its_outage_loses_no_task_that_runs_elsewhere(lan):
    copy = lan.victim(is_keeper=False)
    heal = lan.cut_off(copy)
    lan.run_for(30)
    assert copy.node.keeper(BAG)
    heal()
    lan.finish(within_s=50)


def test_one_retry_reruns_the_task_of_a_grantor_that_is_gone(lan):
    grantor = lan.keeper()
    grantor.crash(resets_links=True)
    lan.run_for(20)
    assert lan.keeper().node.keeper(BAG).status().awaited_grantor == grantor.plan.name
    play(lan.clock, retry(lan.mesh, lan.bag))
    lan.finish(within_s=70)


def test_agents_rest_while_their_queued_tasks_wait_for_a_grantor(monkeypatch):
    lan = Lan([0.001] * 60, at_most_once=True, settle_s=0.01)
    lan.keeper().crash(resets_links=True)
    lan.run_for(4)
    assert any(machine.node.shares()[BAG].queued for machine in lan.machines())
    steps = []
    monkeypatch.setattr(lan.mesh.observer, "stepped", steps.append)
    lan.run_for(2)
    assert len(steps) < 200
