"""Tasks with and without ranks start and end by the same rules."""

import pytest

from agent.core.holder import Holder, tasks
from bagflow_agent.core.effects import FindPort, Ran, Renew, Stop
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Result
from bagflow_proto.v1.peer_pb2 import Assurance, Issue


class OneSlot(Holder):
    """Runs each task as one process, which may be a task's only rank."""

    def step(self, after_s=0.0):
        super().step(after_s)
        for asked in self.take(FindPort):
            self.workload.wake_gangs().port_found(asked.gang, 1000)
            self.step(0.1)
        if self.spec.HasField("ranks") and not after_s:
            self.step(0.06)  # a planner waits a little for news of room


@pytest.fixture(params=[0, 1], ids=["plain", "ranks"])
def new_holder(request):
    return lambda **options: OneSlot(ranks=request.param, **options)


def test_a_result_is_retained_until_it_is_settled(new_holder):
    holder = new_holder()
    holder.release(1)
    assert holder.state(1).endswith("running")
    holder.end(*holder.take())
    assert [(it.task, it.state, it.agent, it.attempt) for it in holder.results()] == [(1, TASK_STATE_SUCCEEDED, "a", 1)]
    assert holder.claims() == ([1], [])
    assert holder.claims(settled=tasks(1)) == ([], []) and holder.state(1) == "absent"


def test_a_failure_uses_an_attempt(new_holder):
    holder = new_holder(attempts=2)
    holder.release(1)
    for _ in range(2):
        holder.end(*holder.take(), TASK_STATE_FAILED)
    assert [(it.state, it.attempt) for it in holder.results()] == [(TASK_STATE_FAILED, 2)] and not holder.take()


def test_a_reissued_task_starts_and_gets_a_lease_only_with_its_permit(new_holder):
    holder = new_holder(is_shared=True)
    holder.release(1, suspicion=1, reissued=True)
    assert holder.claims() == ([], [1]) and not holder.take()
    holder.permit(1, issue=7)
    assert [start.tasks[0].issue for start in holder.take()] == [7]
    assert holder.claims() == ([1], [])


def test_a_refused_task_is_dropped_and_frees_its_slot(new_holder):
    holder = new_holder()
    holder.release(1, suspicion=1)
    holder.permit()
    holder.release(2)
    assert [start.tasks[0].number for start in holder.take()] == [2]
    holder.claims()
    assert holder.state(1) == "absent"


def test_a_repeated_permit_starts_nothing_more(new_holder):
    holder = new_holder()
    holder.release(1, suspicion=1)
    holder.permit(1)
    holder.permit(1)
    assert len(holder.take()) == 1


def test_a_lone_suspect_is_announced_before_it_can_kill_its_agent(new_holder):
    holder = new_holder()
    holder.release(1, suspicion=2)
    assert holder.keeper.requests[-1].alone and not holder.take()
    assert [list(unpack(it.running)) for report in holder.keeper.reports for it in report.activities] == [[1]]


def test_no_slot_is_kept_for_a_permit_that_cannot_come(new_holder):
    holder = new_holder(at_most_once=True)
    holder.release(1, suspicion=1)
    holder.claims(awaits_grantor=True)
    assert holder.state(1) == "queued" and holder.workload.runs.slots.free_cores == 1


def test_a_beacon_renews_the_lease_unless_it_doubts_the_task(new_holder):
    holder = new_holder(is_shared=True)
    holder.release(1)
    (start,) = holder.take()
    holder.beacon(1.5)
    until = holder.take(Renew)[-1].until
    assert until > start.lease_until + 1
    holder.beacon(1.5, assurance=Assurance(sent_s=holder.context.now + 1.5, doubted=tasks(1)))
    assert all(renewal.until < until + 1 for renewal in holder.take(Renew))


@pytest.mark.parametrize("news", [{"issues": [Issue(issue=5, tasks=tasks(1))]}, {"settled": tasks(1)}])
def test_a_run_is_stopped_for_good_once_its_task_is_anothers_or_over(new_holder, news):
    holder = new_holder(is_shared=True)
    holder.release(1)
    (start,) = holder.take()
    holder.beacon(**news)
    assert holder.take(Stop) == [Stop(start.run)]
    holder.end(start, None)
    holder.claims(**news)
    assert holder.state(1) == "absent" and not holder.take()


def test_a_run_from_before_the_other_side_had_the_marker_is_stopped(new_holder):
    holder = new_holder(is_shared=True)
    holder.beacon(era=1)
    holder.release(1)
    (start,) = holder.take()
    holder.beacon(era=2)
    assert holder.take(Stop) == [Stop(start.run)]


@pytest.mark.parametrize("at_most_once", [False, True])
def test_an_interrupted_task_starts_again_unless_that_is_forbidden(new_holder, at_most_once):
    holder = new_holder(at_most_once=at_most_once)
    holder.release(1)
    (start,) = holder.take()
    holder.workload.interrupt()
    holder.end(start, None)
    assert [(it.tasks[0].starts, it.tasks[0].failures) for it in holder.take()] == ([] if at_most_once else [(1, 0)])
    assert [result.state for result in holder.results()] == [TASK_STATE_LOST] * at_most_once


@pytest.mark.parametrize("at_most_once", [False, True])
def test_a_full_disk_pauses_the_agent_and_fails_only_a_task_that_may_not_start_again(new_holder, at_most_once):
    holder = new_holder(at_most_once=at_most_once)
    holder.release(1)
    holder.end(*holder.take(), TASK_STATE_FAILED, unfit="is full", may_wait=True, lacked_room=[1], is_disk_full=True)
    assert holder.workload.shares()["bag"].paused and not holder.take()
    assert [result.state for result in holder.results()] == [TASK_STATE_FAILED] * at_most_once
    for _ in range(4):
        holder.beacon(1.5)
    assert len(holder.take()) == (not at_most_once)


def test_a_task_that_vanishes_is_left_for_the_keeper_to_suspect():
    holder = Holder()
    holder.release(1)
    holder.end(*holder.take(), None)
    assert holder.claims() == ([], []) and not holder.take()


def test_a_run_that_has_given_up_its_slot_is_still_claimed_and_found():
    holder = Holder()
    holder.release(1, 2)
    (first,) = holder.take()
    holder.workload.ran(Ran(first.run, ended=False, vacated=True))
    assert holder.claims() == ([1, 2], []) and len(holder.take()) == 1
    assert holder.workload.find_task("bag", 1).run == first.run


def test_a_waiting_run_lends_its_cores_until_it_takes_them_back():
    holder = Holder()
    holder.release(1)
    (start,) = holder.take()
    for lends_cores in (True, False, True):
        holder.end(start, None, ended=False, lends_cores=lends_cores)
        assert holder.workload.runs.slots.free_cores == lends_cores
    holder.end(start)
    assert holder.workload.runs.slots.free_cores == 1


def test_only_one_lone_suspect_runs_at_a_time():
    holder = Holder(slots=3)
    holder.release(1, 2, suspicion=2)
    holder.release(3)
    assert [*map(holder.state, (1, 2, 3))] == ["awaiting_permit_alone", "queued", "running"]


def test_short_reissued_tasks_share_a_permit_and_only_the_allowed_return():
    holder = Holder(estimate_s=0.1)
    holder.release(1, 2, 3, suspicion=1)
    assert list(unpack(holder.keeper.requests[-1].tasks)) == [1, 2, 3] and holder.claims() == ([1, 2, 3], [])
    holder.permit(1, 3)
    assert [*map(holder.state, (1, 2, 3))] == ["running", "absent", "queued"]


def test_only_the_first_news_of_a_task_counts(new_holder):
    holder = new_holder()
    holder.release(1)
    (start,) = holder.take()
    success, stray = Result(task=1, state=TASK_STATE_SUCCEEDED), Result(task=7, state=TASK_STATE_SUCCEEDED)
    holder.workload.ran(Ran(start.run, [success, stray, success], unstarted=[1, 8], lacked_room=[9]))
    holder.end(start, TASK_STATE_FAILED)
    assert [(it.task, it.state) for it in holder.results()] == [(1, TASK_STATE_SUCCEEDED)]
    assert not holder.take() and not holder.workload.is_running


def test_a_bag_may_gain_or_lose_its_ranks_with_a_new_keeper(new_holder):
    holder = new_holder()
    holder.release(1, 2)
    holder.spec = OneSlot(ranks=0 if holder.holding.has_ranks else 1).spec
    holder.beacon(1.0)
    (stop,) = holder.take(Stop)
    holder.workload.ran(Ran(stop.run))
    holder.take()
    holder.release(3)
    (start,) = holder.take()
    assert start.tasks[0].number == 3 and (start.rank is not None) == holder.spec.HasField("ranks")
