"""A gang as its coordinator sees it: the orders that it repeats, and the answers to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bagflow_agent.core.gangs.messenger import REPEAT_S, Messenger
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, patience_s
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.gang_pb2 import GangMessage, Launch, MemberStatus, Order

# After two missed answers the way to a member is taken to be broken.
QUIET_S = 2.5 * REPEAT_S


@dataclass(slots=True)
class MemberRecord:
    """What the coordinator has ordered one member to do, and has heard from it."""

    order: Order
    heard_at: float
    status: MemberStatus | None = None  # in answer to the present stage
    is_gone: bool = False
    patience_s: float = LEASE_S
    results: list[Result] = field(default_factory=list)


class Gang:
    """The agents that were chosen for one start of a task. Its planner coordinates them, and later its leader."""

    def __init__(self, context: Context, messenger: Messenger, bag: str, orders: Mapping[int, Order]) -> None:
        self.members = {agent: MemberRecord(order, context.now) for agent, order in orders.items()}
        first = next(iter(orders.values()))
        self.id, self.stage = first.gang, first.stage
        self.start_at = self.repeat_at = context.now
        self._launch: Launch | None = None
        self._context = context
        self._messenger = messenger
        self._bag = bag
        self._serial = first.serial

    @property
    def has_lost_member(self) -> bool:
        return any(map(self.is_lost, self.members.values()))

    @property
    def has_quiet_member(self) -> bool:
        return any(map(self.is_quiet, self.members.values()))

    def is_quiet(self, member: MemberRecord) -> bool:
        return member.heard_at + QUIET_S <= self._context.now

    def is_lost(self, member: MemberRecord) -> bool:
        return member.is_gone or member.heard_at + member.patience_s <= self._context.now

    def be_patient(self, started_at: float, ended_s: float) -> None:
        """Once the ranks run, a member that is only silent is worth a longer wait than a dead member."""
        for agent, member in self.members.items():
            is_dead = self._context.reach.seems_dead(agent, self._context.now)
            member.patience_s = LEASE_S if is_dead else patience_s(member.heard_at - started_at, ended_s)

    def all_are(self, state: MemberStatus.State) -> bool:
        return all(member.status is not None and member.status.state == state for member in self.members.values())

    def statuses(self) -> list[MemberStatus]:
        return [member.status for member in self.members.values() if member.status is not None]

    def expect_start(self, at: float) -> None:
        self.start_at = at

    def start(self, task: Task, port: int) -> None:
        hosts = {rank: it.status.host for it in self.members.values() if it.status for rank in it.order.ranks}
        self._launch = Launch(task=task, hosts=[hosts[rank] for rank in sorted(hosts)], port=port)
        self.enter(Order.STAGE_START)

    def enter(self, stage: Order.Stage) -> None:
        self.stage = stage
        self._serial += 1
        for member in self.members.values():
            member.status = None
        self.repeat()

    def repeat(self) -> None:
        now = self._context.now
        self.repeat_at = now + REPEAT_S
        for agent, member in self.members.items():
            order = member.order
            order.stage, order.serial, order.start_in_s = self.stage, self._serial, max(0.0, self.start_at - now)
            order.has_results = bool(member.results)
            message = GangMessage(order=order)
            is_unstarted = member.status is None or member.status.state == MemberStatus.STATE_HELD
            if self.stage == Order.STAGE_START and self._launch is not None and is_unstarted:
                message.order.launch.CopyFrom(self._launch)
            self._messenger.send(agent, self._bag, message)

    def heard(self, agent: int, status: MemberStatus) -> None:
        if (member := self.members.get(agent)) is None:
            return
        member.heard_at = self._context.now
        member.is_gone |= status.state == MemberStatus.STATE_GONE
        if [result.rank for result in status.results] == list(member.order.ranks):
            member.results = list(status.results)
        has_ended = member.status is not None and member.status.state == MemberStatus.STATE_ENDED
        # Results are large and may be overtaken.
        lacks_results = status.state == MemberStatus.STATE_ENDED and not member.results
        is_overtaken = has_ended and status.state != MemberStatus.STATE_ENDED
        if status.serial == self._serial and not (is_overtaken or lacks_results):
            member.status = status

    def stalled(self) -> None:
        """This agent was frozen, so the members are not to blame for the silence, and their answers may be outdated."""
        for member in self.members.values():
            member.heard_at = self._context.now
        if self.stage in (Order.STAGE_RESERVE, Order.STAGE_HOLD):
            self.enter(self.stage)
