"""Agents that hang or slow down, in simulated meshes."""

import pytest

from agent.core.health.bags import HANGS, play
from bagflow_agent.sim.trouble import Trouble
from bagflow_proto.v1.bag_pb2 import Command

SHARED = Command(directory={"path": b"/shared"})


@pytest.mark.parametrize(
    ("slots", "troubles", "options"),
    [
        (3, [None, None, None, HANGS], {}),
        (2, [HANGS, None, None, None], {"command": SHARED}),
        (4, [None, None, Trouble(hangs_at_s=2), None], {"command": SHARED}),
    ],
)
def test_a_hung_agent_costs_little(slots, troubles, options):
    played = play([1.0] * 90, troubles, slots, speculate=True, **options)
    assert not played.failed
    assert played.makespan_s < 1.25 * 90 / (3 * slots)
    assert sorted(played.starts.values())[-slots - 1 :] == [1] + [2] * slots
    assert {task: result.starts or 1 for task, result in played.results.items()} == played.starts


def test_a_task_whose_rival_hangs_too_is_raced_again():
    later = Trouble(hangs_at_s=1.5)
    both = [play([0.5] * 3, [HANGS, *others], speculate=True) for others in ([later, None], [None, later])]
    assert sorted(played.results[1].starts for played in both) == [2, 3]
    assert not any(played.failed for played in both)


def test_an_agent_whose_workers_were_slow_to_start_races_later_on(monkeypatch):
    monkeypatch.setattr("bagflow_agent.sim.runner.PREPARATION_S", 4)
    troubles = [None, Trouble(hangs_at_s=0, recovers_at_s=40)]
    played = play([0.3, 0.35, 0.4, 0.45, 0.5, 0.55], troubles, [5, 1], speculate=True)
    assert not played.failed
    assert {result.agent for result in played.results.values()} == {"a1"}


def test_a_slow_agents_tasks_are_raced_before_they_outlast_all_others():
    troubles = [None, None, None, Trouble(slows_at_s=6, slowdown=10)]
    assert play([4.0] * 28, troubles, 4, speculate=True).makespan_s < 20


def test_tasks_behind_a_hung_one_move_without_speculation():
    played = play([0.5] * 40, [None, Trouble(hangs_at_s=0, recovers_at_s=30)])
    assert sum(run.agent == "a2" for run in played.executions) == 1
    assert len(played.executions) == 40


@pytest.mark.parametrize("seconds", [[0.5, 0.5, 8.0] * 6, ([5.0] + [0.5] * 9) * 6])
def test_a_bag_with_long_tasks_on_many_agents_has_no_races(seconds):
    assert len(play(seconds, [None] * 6, 4, speculate=True).executions) == len(seconds)


@pytest.mark.parametrize("options", [{}, {"command": SHARED}])
def test_a_losers_failure_spoils_nothing(options):
    troubles = [Trouble(hangs_at_s=0, recovers_at_s=8), None, None]
    played = play([0.5] * 9, troubles, fails=lambda task, agent: task == 1 and agent != "a1", speculate=True, **options)
    assert not played.failed
    assert (played.results[1].agent, played.results[1].attempt) == ("a1", 1)
    assert played.results[1].starts == played.starts[1] > 1
