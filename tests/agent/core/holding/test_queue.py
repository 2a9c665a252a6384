"""What beacons do to queued tasks, and what hand-overs do to claims."""

import pytest

from agent.core.holder import BAG, PEER, Holder, tasks
from bagflow_agent.core.holding.view import BagView
from bagflow_agent.core.shared.timing import LEASE_S, RESEND_S
from bagflow_proto.v1.bag_pb2 import Retry, Task
from bagflow_proto.v1.peer_pb2 import Handover, Issue, Progress
from bagflow_proto.v1.scheduling_pb2 import Move


@pytest.fixture
def holder():
    holder = Holder(slots=0)
    yield holder
    holder.workload.check_invariants()


def queued(holder):
    return [task.number for task in holder.holding.queue.tasks]


def give_all(holder):
    holder.workload.handovers.give(PEER, holder.holding, holder.holding.queue.take(0, len(queued(holder))), Move())
    holder.step()


def test_a_beacon_drops_what_is_over(holder):
    holder.release(1, 2, 3, 4)
    holder.beacon(settled=tasks(1), issues=[Issue(issue=5, tasks=tasks(3))])
    assert queued(holder) == [2, 4] and not holder.results()


def test_a_retried_task_that_overtakes_the_news_of_its_round_is_kept(holder):
    holder.release(2)
    holder.beacon(settled=tasks(1))
    holder.release(1, round=1)
    holder.beacon(settled=tasks(1))
    assert queued(holder) == [1, 2]
    holder.beacon(retries=[Retry(round=1, tasks=tasks(1, 2))])
    assert queued(holder) == [1]


def test_a_rival_keepers_permit_counts_at_the_next_beacon(holder):
    holder.release(1, 2)
    rival = Progress(issues=[Issue(issue=5, tasks=tasks(2))])
    holder.holding.view.learn_issues(rival)
    holder.beacon()
    assert queued(holder) == [1]


@pytest.mark.parametrize("kind", ["issues", "retries"])
def test_a_beacon_judges_only_the_tasks_of_which_it_brings_news(holder, monkeypatch, kind):
    everything = range(1, 5001)
    news = {
        kind: [
            Issue(issue=5, tasks=tasks(*everything)) if kind == "issues" else Retry(round=1, tasks=tasks(*everything))
        ]
    }
    holder.beacon(**news)
    holder.release(*everything, issue=5, round=int(kind == "retries"))
    judged, is_unwanted = [], BagView.is_unwanted
    monkeypatch.setattr(
        BagView, "is_unwanted", lambda view, task: judged.append(task.number) or is_unwanted(view, task)
    )
    holder.beacon(1.5, **news)
    holder.beacon(1.5, settled=tasks(7), **news)
    assert judged == [7] and len(queued(holder)) == 4999


def test_a_queue_is_dropped_after_a_lease_without_a_keeper(holder):
    holder.release(1)
    holder.step(LEASE_S)
    assert holder.claims() == ([], [])


def test_a_hand_over_is_claimed_until_it_is_acknowledged(holder):
    holder.release(1)
    give_all(holder)
    assert holder.claims() == holder.claims() == ([1], [])
    holder.workload.handovers.end_transits(PEER, [1])
    assert holder.claims() == ([], [])


def test_a_hand_over_is_claimed_once_however_soon_it_is_acknowledged(holder):
    holder.release(1)
    give_all(holder)
    holder.workload.handovers.end_transits(PEER, [1, 1])
    assert (holder.claims(), holder.claims()) == (([1], []), ([], []))


def test_a_hand_over_is_repeated_on_a_new_link_but_never_taken_back(holder):
    holder.release(1)
    give_all(holder)
    holder.workload.link_down(PEER)
    holder.workload.handovers.link_up(PEER)
    assert holder.claims() == ([1], [])
    assert [handover.number for frame in holder.frames() for handover in frame.handovers] == [1, 1]
    holder.workload.link_down(PEER)
    holder.step(RESEND_S)
    assert holder.claims() == ([], []) and not queued(holder)


def test_a_task_may_come_back_before_its_hand_over_is_acknowledged_but_only_once(holder):
    holder.release(1)
    give_all(holder)
    for _ in range(2):
        holder.workload.handovers.receive(PEER, holder.holding, Handover(number=1, bag=BAG, tasks=[Task(number=1)]))
    assert holder.state(1) == "in_transit and queued"
    holder.workload.handovers.end_transits(PEER, [1])
    assert holder.claims() == holder.claims() == ([1], [])


def test_a_task_that_is_queued_twice_runs_once_in_a_batch():
    holder = Holder(estimate_s=0.001)
    holder.release(1, 1, 2, 3, 4, 5)
    assert [[task.number for task in start.tasks] for start in holder.take()] == [[1, 2]]
    assert holder.state(1) == "running"
