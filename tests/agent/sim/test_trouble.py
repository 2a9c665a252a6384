import math

import pytest

from bagflow_agent.sim.runner import PREPARATION_S
from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import Stalled, simulate
from bagflow_agent.sim.trouble import Trouble


def alone(count, **options):
    tasks = [TaskPlan(str(number), 1) for number in range(count)]
    return simulate(Scenario(example().matrix, [AgentPlan("a", "lab", 1, 1, **options)], tasks))


@pytest.mark.parametrize(
    ("trouble", "end_s"),
    [
        (Trouble(slows_at_s=9, slowdown=10), 5),
        (Trouble(slows_at_s=0, slowdown=10), 41),
        (Trouble(slows_at_s=4, slowdown=10), 14),
        (Trouble(slows_at_s=2, slowdown=2, recovers_at_s=4), 6),
        (Trouble(hangs_at_s=2), math.inf),
        (Trouble(hangs_at_s=2, recovers_at_s=60), 63),
        (Trouble(hangs_at_s=2, fails_at_s=30), 30),
        (Trouble(fails_at_s=0), 1),
        (Trouble(fails_at_s=0, recovers_at_s=1), 5),
    ],
)
def test_when_a_task_of_four_seconds_ends_that_starts_after_one(trouble, end_s):
    assert trouble.end_s(1, 4) == end_s


@pytest.mark.parametrize("start_s", [0.25, 20])
def test_each_task_pays_for_the_start_of_its_process(start_s):
    assert alone(4, start_s=start_s).makespan_s == pytest.approx(4 * (1 + start_s) + PREPARATION_S, abs=0.02)


def test_a_running_task_slows_down():
    assert alone(2, trouble=Trouble(slows_at_s=1.5, slowdown=10)).makespan_s == pytest.approx(6.5, abs=0.1)


def test_failed_tasks_are_wasted_work_and_not_in_the_trace():
    outcome = alone(4, trouble=Trouble(fails_at_s=1.5))
    assert [row.task for row in outcome.trace] == ["0"]
    assert (outcome.work_s, outcome.wasted_s) == pytest.approx((1.5, 0.5), abs=0.02)


def test_an_agent_that_hangs_for_good_is_named():
    with pytest.raises(Stalled, match="2 tasks never end, since a hangs"):
        alone(3, trouble=Trouble(hangs_at_s=1.5))
