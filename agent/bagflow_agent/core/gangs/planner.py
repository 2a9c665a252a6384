"""Finds agents for the first tasks in one bag's queue, reserves them, and commits when all hold their slots.

A task stays in the queue until it is committed, so it is claimed, cancelled and handed over like any other.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from bagflow_agent.core.gangs.gang import Gang
from bagflow_agent.core.gangs.messenger import REPEAT_S, Messenger
from bagflow_agent.core.gangs.placement import Never, Pattern, Placement, Request, plan
from bagflow_agent.core.gangs.survey import VacancySurvey
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.lifecycle.table import SUSPECT_ALONE
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.gang_pb2 import MemberStatus, Order, RoomQuery, Vacancy

# A planner places at most this many tasks at once.
LOOKAHEAD = 16
# News of room comes in bursts, which share one plan.
PLAN_GAP_S = 0.01
# Members hear at once of a start that has moved by more than this.
START_SLACK_S = 0.5
# A reservation that moves lets others pass it. So it waits this long before its first move, twice as long before
# the next, and so on: in the end it stays for long enough to start.
FIRST_MOVE_S = 0.1
# A guess of a longer run time counts as no guess.
MAX_RUN_S = 1e9


@dataclass(slots=True, eq=False)
class Bid:
    """A task that is looking for agents. It keeps its place in line when they change."""

    task: Task
    since: float
    time: int = 0  # of its first reservation, so that a long queue does not crowd out other bags
    agents: tuple[int, ...] = ()  # by rank
    gang: Gang | None = None
    has_told_start: bool = False
    stay_s: float = FIRST_MOVE_S
    may_move_at: float = 0.0


class Planner:
    """Places the tasks of one bag with ranks that are queued on this agent."""

    def __init__(
        self,
        context: Context,
        messenger: Messenger,
        holding: Holding,
        answer: Callable[[RoomQuery], None],
        commit: Callable[[Holding, Task, Gang], None],
    ) -> None:
        self.holding = holding
        self.wake_at = context.now
        self._context = context
        self._messenger = messenger
        self._answer = answer
        self._commit = commit
        self._survey = VacancySurvey(context)
        self._bids: list[Bid] = []
        self._shortfall = ""
        self._query_at = context.now
        self._planned_at = -NEVER
        self._has_news = False

    def gangs(self) -> list[Gang]:
        return [bid.gang for bid in self._bids if bid.gang is not None]

    def heard(self, agent: int, vacancy: Vacancy) -> None:
        self._survey.heard(agent, vacancy)
        self._has_news = True

    def close(self) -> None:
        for bid in self._bids:
            self._disband(bid)

    def step(self) -> None:
        now = self._context.now
        if self._query_at <= now:
            self._query_at = now + REPEAT_S
            self._answer(self._messenger.query(self.holding.bag, self._shortfall))
        self._drop_unwanted()
        for bid in list(self._bids):
            if bid.gang is not None:
                self._advance(bid, bid.gang)
        self._add_bids()
        plan_at = max(self._planned_at + PLAN_GAP_S, self._survey.complete_at) if self._has_news else NEVER
        if plan_at <= now:
            self._has_news, self._planned_at, plan_at = False, now, NEVER
            self._plan()
        self.wake_at = min([self._query_at, plan_at, *(gang.repeat_at for gang in self.gangs())])

    def _drop_unwanted(self) -> None:
        queue, may_start = self.holding.queue.tasks, self.holding.may_start
        first = set(map(id, queue[:LOOKAHEAD]))
        for bid in list(self._bids):
            if not (may_start and (id(bid.task) in first or id(bid.task) in map(id, queue))):
                self._disband(bid)
                self._bids.remove(bid)

    def _add_bids(self) -> None:
        holding = self.holding
        if len(self._bids) < min(LOOKAHEAD, len(holding.queue.tasks)) and self.holding.may_start:
            bidding = {id(bid.task) for bid in self._bids}
            others = (task for task in holding.queue.tasks[:LOOKAHEAD] if id(task) not in bidding)
            for task in itertools.islice(others, LOOKAHEAD - len(self._bids)):
                self._bids.append(Bid(task, self._context.now))
                self._has_news = True

    def _advance(self, bid: Bid, gang: Gang) -> None:
        statuses = gang.statuses()
        if missing := [agent for agent, member in gang.members.items() if member.is_gone or gang.is_quiet(member)]:
            for agent in missing:
                self._survey.forget(agent)
            self._disband(bid)
        elif gang.stage == Order.STAGE_HOLD:
            if gang.all_are(MemberStatus.STATE_HELD):
                self._bids.remove(bid)
                position = next(at for at, task in enumerate(self.holding.queue.tasks) if task is bid.task)
                self.holding.queue.take(position, position + 1)
                self._commit(self.holding, bid.task, gang)
            elif any(status.state != MemberStatus.STATE_HELD for status in statuses):
                gang.enter(Order.STAGE_RESERVE)
                self._has_news = True
            elif gang.repeat_at <= self._context.now:
                gang.repeat()
        elif gang.all_are(MemberStatus.STATE_READY):
            gang.expect_start(self._context.now)
            gang.enter(Order.STAGE_HOLD)
        else:
            self._tell_start(bid, gang)

    def _tell_start(self, bid: Bid, gang: Gang) -> None:
        now, is_urgent = self._context.now, False
        ready_at = [member.heard_at + member.status.ready_in_s for member in gang.members.values() if member.status]
        if len(ready_at) == len(gang.members):
            start_at = max(ready_at)
            is_urgent = not bid.has_told_start or start_at < gang.start_at - START_SLACK_S
            gang.expect_start(start_at)
            bid.has_told_start = True
        if is_urgent or gang.repeat_at <= now:
            gang.repeat()

    def _plan(self) -> None:
        asked: dict[int, tuple[int, float]] = {}
        for gang in self.gangs():
            for agent, member in gang.members.items():
                if gang.stage == Order.STAGE_HOLD and member.status is None:
                    ranks, bytes_per_s = asked.get(agent, (0, 0.0))
                    asked[agent] = ranks + len(member.order.ranks), bytes_per_s + member.order.uplink_bytes_per_s
        bids = [bid for bid in self._bids if bid.gang is None or bid.gang.stage == Order.STAGE_RESERVE]
        if not bids:
            return
        requests = [self._request(bid) for bid in bids]
        choices = plan(requests, self._survey.candidates(asked))
        for bid, request, choice in zip(bids, requests, choices, strict=True):
            if not isinstance(choice, Placement):
                self._disband(bid)
            elif bid.gang is None:
                self._reserve(bid, choice, request.run_s)
            elif choice.agents != bid.agents and bid.may_move_at <= self._context.now:
                bid.stay_s *= 2
                self._disband(bid)
                self._reserve(bid, choice, request.run_s)
        self._judge(choices[0].reason if isinstance(choices[0], Never) and self._survey.is_conclusive else "")

    def _judge(self, reason: str) -> None:
        if reason and (blame := self._survey.blame):
            self.holding.give_up(blame)
            return
        shortfall = reason and f"the mesh cannot hold a task: {reason}"
        if shortfall != self._shortfall:
            self._shortfall, self._query_at = shortfall, self._context.now

    def _request(self, bid: Bid) -> Request:
        ranks, guess = self.holding.spec.ranks, self.holding.run_times.guess(bid.task)
        return Request(
            ranks=ranks.count,
            pattern=Pattern(ranks.pattern),
            traffic_bytes_per_s=ranks.traffic_bytes_per_s,
            link_threshold=ranks.link_threshold if ranks.HasField("link_threshold") else None,
            split_threshold=ranks.split_threshold if ranks.HasField("split_threshold") else None,
            waited_s=self._context.now - bid.since,
            run_s=guess.high_s if guess else math.inf,
            held=bid.agents,
        )

    def _reserve(self, bid: Bid, placement: Placement, run_s: float) -> None:
        bid.time = bid.time or self._messenger.tick()
        bid.may_move_at = self._context.now + bid.stay_s
        shared = Order(gang=self._context.new_ticket(), time=bid.time, origin=self._context.me.id)
        shared.run_s, shared.alone = run_s if run_s < MAX_RUN_S else 0.0, bid.task.suspicion >= SUSPECT_ALONE
        orders: dict[int, Order] = {}
        for rank, agent in enumerate(placement.agents):
            if agent not in orders:
                orders[agent] = Order()
                orders[agent].CopyFrom(shared)
            orders[agent].ranks.append(rank)
        for agent, bytes_per_s in zip(placement.agents, placement.uplink_bytes_per_s, strict=False):
            orders[agent].uplink_bytes_per_s += bytes_per_s
        bid.agents, bid.gang = placement.agents, Gang(self._context, self._messenger, self.holding.bag, orders)
        bid.gang.enter(Order.STAGE_RESERVE if placement.in_s else Order.STAGE_HOLD)

    def _disband(self, bid: Bid) -> None:
        if bid.gang is not None:
            bid.gang.enter(Order.STAGE_DISBAND)
            bid.agents, bid.gang, bid.has_told_start, self._has_news = (), None, False, True
