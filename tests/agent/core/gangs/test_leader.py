"""A leader runs rank 0, and the test plays the agent of rank 1."""

from agent.core.holder import BAG, ME, PEER, Holder
from bagflow_agent.core.effects import Fetch, Renew
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Blob, Data, Result, Task
from bagflow_proto.v1.gang_pb2 import Delegation, GangMessage, MemberStatus, Order
from bagflow_proto.v1.peer_pb2 import Letter

GANG = 7


class Leading(Holder):
    def __init__(self, suspicion=0, **options):
        super().__init__(ranks=2, **options)
        self.serial = 0
        members = [
            Delegation.Member(path=path, order=Order(gang=GANG, serial=1, stage=Order.STAGE_HOLD, ranks=[rank]))
            for rank, path in enumerate([[PEER, ME], [PEER]])
        ]
        self.delegation = Delegation(gang=GANG, task=Task(number=1, suspicion=suspicion), members=members)
        self.tell(delegation=self.delegation)
        self.workload.wake_gangs().port_found(GANG, 1000)
        self.answer(MemberStatus.STATE_HELD)

    def tell(self, **content):
        self.workload.wake_gangs().receive(Letter(bag=BAG, path=[PEER, ME], gang_message=GangMessage(**content)))
        self.step()

    def answer(self, state, result=None):
        """Answers the latest order."""
        orders = [letter.gang_message.order.serial for frame in self.frames() for letter in frame.letters]
        self.serial = max([self.serial, *orders])
        self.tell(status=MemberStatus(gang=GANG, serial=self.serial, state=state, results=[result] if result else []))


def test_a_task_that_is_delegated_twice_is_led_once():
    leader = Leading()
    leader.tell(delegation=leader.delegation)
    assert leader.state(1) == "running"


def test_a_broken_gang_waits_for_the_only_permit_that_its_task_will_get():
    leader = Leading(suspicion=1, at_most_once=True)
    leader.answer(MemberStatus.STATE_GONE)
    leader.permit(1)
    assert [task.permitted for task in leader.holding.queue.tasks] == [True]


def test_a_rank_that_failed_is_not_blamed_until_the_other_agents_are_known_to_live():
    leader = Leading()
    leader.end(*leader.take(), TASK_STATE_FAILED)
    assert not leader.results()
    leader.answer(MemberStatus.STATE_GONE)
    assert [(task.suspicion, task.failures) for task in leader.holding.queue.tasks] == [(1, 0)]
    assert not leader.results()


def test_a_small_status_that_overtakes_the_results_does_not_end_the_task():
    leader = Leading()
    leader.end(*leader.take(), TASK_STATE_FAILED)
    leader.answer(MemberStatus.STATE_ENDED)
    assert not leader.results()
    leader.answer(MemberStatus.STATE_ENDED, Result(rank=1, state=TASK_STATE_SUCCEEDED))
    assert [len(result.ranks) for result in leader.results()] == [2]


def test_a_result_is_not_reported_while_a_members_death_could_take_its_output():
    leader = Leading()
    leader.end(*leader.take())
    output = Data(blob=Blob(digest=b"d" * 32, size_bytes=10**6))
    leader.answer(MemberStatus.STATE_ENDED, Result(rank=1, state=TASK_STATE_SUCCEEDED, stdout=output))
    (fetch,) = leader.take(Fetch)
    assert not leader.results()
    leader.workload.gangs.fetched(fetch.ticket, ok=False)
    assert not leader.results() and leader.state(1) == "queued"


def test_an_order_that_waited_through_a_freeze_renews_no_lease():
    leader = Leading(is_shared=True)
    (start,) = leader.take()
    leader.context.now += LEASE_S - 1
    leader.context.reach.stalled(LEASE_S - 1, leader.context.now)
    leader.workload.stalled()
    leader.beacon()
    assert all(renewal.until < start.lease_until + 1 for renewal in leader.take(Renew))
    leader.beacon(1.5)
    assert leader.take(Renew)[-1].until > start.lease_until + 1
