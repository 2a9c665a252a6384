"""Whose fault a failure is, in simulated meshes of three agents."""

import random

import pytest

from agent.core.health.bags import FAILS, first_task_ahead_by, play
from bagflow_agent.sim.trouble import Trouble

TASK_S, FAILURE_S = 0.3, 0.002
HEALTHY = [None] * 3
DRAWS = [random.Random(number).random() for number in range(61)]


def with_own_failures(count, is_failing, troubles=HEALTHY, **options):
    seconds = [FAILURE_S if is_failing(task) else TASK_S for task in range(1, count + 1)]
    played = play(seconds, troubles, fails=lambda task, agent: is_failing(task), **options)
    assert played.failed == set(filter(is_failing, range(1, count + 1)))
    return played


@pytest.mark.parametrize(
    ("count", "slots", "troubles", "options"),
    [
        (60, 1, [None, FAILS, None], {"attempts": 3}),
        (10, 1, [FAILS, None, None], {}),
        (10, 4, [None, None, FAILS], {}),
        (6, [8, 1, 1], [FAILS, None, None], {}),
        (10, 16, [FAILS, None, None], {}),
        (10, 1, [FAILS, FAILS, None], {}),
        (10, 4, [FAILS, FAILS, None], {}),
        (60, 2, [None, Trouble(fails_at_s=1), None], {}),
        (20, 1, [FAILS, None, None], {"max_running": 2}),
    ],
)
def test_a_bad_agent_is_paused_and_its_failures_use_no_attempt(count, slots, troubles, options):
    played = play([TASK_S] * count, troubles, slots, **options)
    assert played.paused == [f"a{number}" for number, trouble in enumerate(troubles, 1) if trouble]
    assert not played.failed
    assert {result.attempt for result in played.results.values()} == {1}
    assert {task: result.starts or 1 for task, result in played.results.items()} == played.starts
    assert len(played.executions) <= count + 10 * len(played.paused)
    for run in played.executions if "max_running" in options else ():
        assert sum(it.started_at <= run.started_at < it.finished_at for it in played.executions) <= 2


@pytest.mark.parametrize("ahead_s", [0.1, 0.5, 1.5, 2.5])
def test_a_first_failure_waits_for_tasks_that_are_on_their_way(ahead_s):
    with first_task_ahead_by(ahead_s):
        played = play([TASK_S] * 30, [FAILS, None, None], slots=2)
    assert (played.paused, played.failed) == (["a1"], set())


def test_an_agent_that_is_slow_to_fail_loses_no_task():
    played = play([20.0] * 12, HEALTHY, fails=lambda task, agent: agent == "a2")
    assert (played.paused, played.failed) == (["a2"], set())


def test_a_bad_agent_is_found_among_tasks_that_fail_anywhere():
    assert with_own_failures(60, lambda task: task % 5 == 0, [None, FAILS, None]).paused == ["a2"]


@pytest.mark.parametrize(
    ("count", "slots", "is_failing"),
    [
        (60, 1, lambda task: True),
        (60, 1, lambda task: 20 < task <= 40),
        (60, 4, lambda task: task <= 20),
        (60, 2, lambda task: task <= 50),
        (60, 2, lambda task: task % 10),
        (60, 1, lambda task: DRAWS[task] < 0.5),
        (10, 1, lambda task: task <= 4),
        (10, 2, lambda task: task > 6),
        (10, 4, lambda task: task <= 5),
        (10, 4, lambda task: task > 5),
        (10, 16, lambda task: True),
        (10, 16, lambda task: task <= 5),
        (10, 16, lambda task: task % 2),
        (2, 4, lambda task: True),
    ],
)
def test_tasks_that_fail_for_their_own_reasons_run_once_and_without_delay(count, slots, is_failing):
    played = with_own_failures(count, is_failing, slots=slots)
    assert len(played.executions) == count
    assert not played.paused
    assert played.makespan_s < (count - len(played.failed)) * TASK_S / (3 * slots) + 3 * TASK_S


def test_one_success_does_not_put_the_other_agents_in_doubt():
    played = with_own_failures(10, lambda task: task < 10, slots=[4, 5, 1])
    assert len(played.executions) == 10


def test_a_lone_agent_runs_failing_tasks_in_order_and_at_once():
    played = with_own_failures(20, lambda task: True, [None])
    assert [run.task for run in played.executions] == list(range(1, 21))
    assert played.makespan_s < 0.2


def test_at_most_once_pauses_the_agent_and_reruns_nothing():
    played = play([TASK_S] * 60, [None, FAILS, None], at_most_once=True)
    assert played.paused == ["a2"]
    assert len(played.executions) == 60
    assert len(played.failed) <= 10


def test_a_further_attempt_goes_to_another_agent():
    first_agents = {}

    def fails_where_it_first_ran(task, agent):
        return task % 7 == 0 and first_agents.setdefault(task, agent) == agent

    played = play([TASK_S] * 30, HEALTHY, fails=fails_where_it_first_ran, attempts=2)
    assert not played.failed
    assert [task for task, result in sorted(played.results.items()) if result.attempt == 2] == [7, 14, 21, 28]
