"""The end of a Slurm job, which tasks may learn of before their agent does."""

import math
import time

import pytest

from agent.execution.rig import until
from bagflow_agent.execution import blame
from bagflow_agent.execution.slurm import job_end
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED

# As each would end if only its innermost program had the signal yet.
CUT_SHORT = ["sh -c 'kill $$' || exit 1 # {}", "sh -c \"sh -c 'echo half; kill \\$\\$' | cat\" # {}"]


@pytest.fixture
def in_job(rig, monkeypatch):
    """Holds last until the test ends."""
    monkeypatch.setattr(blame, "HOLD_S", 600)
    monkeypatch.setattr(job_end, "SUCCESS_HOLD_SHARE", math.inf)
    rig.is_in_slurm_job = True
    return rig


@pytest.mark.parametrize("line", CUT_SHORT)
@pytest.mark.parametrize("first", ["task", "agent"])
async def test_a_result_next_to_a_signal_is_dropped(in_job, line, first):
    run = await in_job.start(in_job.spec(line))
    if first == "task":
        await until(lambda: any(news.vacated for news in in_job.news[run]))
        assert len(in_job.runner.held_results()) == 1
    in_job.runner.signalled()
    news = await in_job.ended(run)
    assert (news.results, news.unstarted) == ([], [])


async def test_results_count_when_the_agent_leaves_of_its_own_accord(in_job, monkeypatch):
    monkeypatch.setattr(blame, "HOLD_S", 0.2)
    monkeypatch.setattr("bagflow_agent.execution.commands.shepherding.RUN_BUDGET_S", 600)
    run = await in_job.start(in_job.spec("exit {};"), "1", "0", "2")
    await until(lambda: any(news.vacated for news in in_job.news[run]))
    in_job.runner.leaving()
    in_job.stop(run)
    states = {result.task: result.state for result in (await in_job.ended(run)).results}
    assert states == {1: TASK_STATE_FAILED, 2: TASK_STATE_SUCCEEDED, 3: TASK_STATE_FAILED}


async def test_quick_successes_are_released_together(in_job, monkeypatch):
    monkeypatch.setattr(job_end, "SUCCESS_HOLD_SHARE", 0.0001)
    monkeypatch.setattr(job_end, "QUICK_S", 600)
    monkeypatch.setattr("bagflow_agent.execution.commands.shepherding.RUN_BUDGET_S", 600)
    run = await in_job.start(in_job.spec("true"), "1", "2", "3")
    await in_job.ended(run)
    assert [len(news.results) for news in in_job.news[run]] == [0, 3]


def test_a_held_failure_frees_its_slot_and_uses_no_attempt_if_the_job_ends(mesh):
    mesh.start(slots=0)
    worker = mesh.start(env={"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(int(time.time()) + 3600)})
    # The first task there fails. The next has the same slot, and plays Slurm.
    there = f"mkdir failed && exit 1; kill {worker.pid}; kill $$"
    bag = mesh.submit(f"[ $BAGFLOW_AGENT = a3 ] && exit 0; {there} # {{}}", ":::", 1, 2)
    assert worker.wait() == 0
    assert "Traceback" not in worker.log() and "did not finish in time" not in worker.log()
    mesh.start()
    mesh.run("wait", bag)
    assert [(row["agent"], row["attempt"]) for row in mesh.json("results", bag)] == [("a3", 1)] * 2
