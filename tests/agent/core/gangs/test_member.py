"""Orders may be lost, late or doubled, and a member must not be misled by that."""

import pytest

from agent.core.holder import BAG, ME, PEER, Holder
from bagflow_agent.core.effects import Stop
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.gang_pb2 import GangMessage, Launch, MemberStatus, Order
from bagflow_proto.v1.peer_pb2 import Letter

GANG = 7


@pytest.fixture
def holder():
    return Holder(ranks=2)


def tell(holder, **content):
    holder.workload.wake_gangs().receive(Letter(bag=BAG, path=[PEER, ME], gang_message=GangMessage(**content)))
    holder.step()


def order(holder, serial, stage):
    """Returns the state with which the member answers, if it does."""
    launch = Launch(task=Task(number=1), hosts=["b", "a"], port=1000) if stage == Order.STAGE_START else None
    tell(holder, order=Order(gang=GANG, serial=serial, stage=stage, ranks=[1], launch=launch))
    return next((letter.gang_message.status.state for frame in holder.frames() for letter in frame.letters), None)


def free_cores(holder):
    return holder.workload.runs.slots.free_cores


def test_a_repeated_order_starts_the_rank_once(holder):
    assert order(holder, 1, Order.STAGE_HOLD) == MemberStatus.STATE_HELD
    assert order(holder, 2, Order.STAGE_START) == order(holder, 2, Order.STAGE_START) == MemberStatus.STATE_RUNNING
    assert [start.rank.number for start in holder.take()] == [1]


def test_an_overtaken_order_does_not_free_held_slots(holder):
    order(holder, 2, Order.STAGE_HOLD)
    assert order(holder, 1, Order.STAGE_RESERVE) is None and not free_cores(holder)


def test_an_order_that_comes_after_the_end_does_not_book_the_gang_again(holder):
    order(holder, 3, Order.STAGE_DISBAND)
    assert order(holder, 1, Order.STAGE_HOLD) == MemberStatus.STATE_GONE and free_cores(holder)


def test_a_rank_does_not_start_without_held_slots(holder):
    assert order(holder, 2, Order.STAGE_START) == MemberStatus.STATE_GONE and not holder.take()


def test_slots_held_for_a_silent_coordinator_are_freed(holder):
    order(holder, 1, Order.STAGE_HOLD)
    holder.beacon(LEASE_S - 1)
    assert not free_cores(holder)
    holder.beacon(1)
    assert free_cores(holder)


def test_slots_stay_taken_until_the_processes_have_gone(holder):
    order(holder, 1, Order.STAGE_HOLD)
    order(holder, 2, Order.STAGE_START)
    order(holder, 3, Order.STAGE_DISBAND)
    assert holder.take(Stop) and not free_cores(holder)
    holder.end(*holder.take(), None)
    assert free_cores(holder)
