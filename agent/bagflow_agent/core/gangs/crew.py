"""A gang as its coordinator sees it: the orders that it repeats, and the answers to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bagflow_agent.core.context import Context
from bagflow_agent.core.gangs.post import REPEAT_S, Post
from bagflow_agent.core.timing import LEASE_S, patience_s
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.gang_pb2 import Launch, Order, Parley, Standing

# After two missed answers the way to a member is taken to be broken.
QUIET_S = 2.5 * REPEAT_S


@dataclass(slots=True)
class Hand:
    """One member."""

    order: Order
    heard_at: float
    standing: Standing | None = None  # in answer to the present stage
    is_gone: bool = False
    patience_s: float = LEASE_S
    results: list[Result] = field(default_factory=list)


class Crew:
    def __init__(self, context: Context, post: Post, bag: str, orders: Mapping[int, Order]) -> None:
        self.hands = {agent: Hand(order, context.now) for agent, order in orders.items()}
        first = next(iter(orders.values()))
        self.gang, self.stage = first.gang, first.stage
        self.start_at = self.repeat_at = context.now
        self.launch: Launch | None = None
        self._context = context
        self._post = post
        self._bag = bag
        self._serial = first.serial

    @property
    def has_lost_one(self) -> bool:
        return any(map(self.is_lost, self.hands.values()))

    @property
    def has_quiet_one(self) -> bool:
        return any(map(self.is_quiet, self.hands.values()))

    def is_quiet(self, hand: Hand) -> bool:
        return hand.heard_at + QUIET_S <= self._context.now

    def is_lost(self, hand: Hand) -> bool:
        return hand.is_gone or hand.heard_at + hand.patience_s <= self._context.now

    def be_patient(self, started_at: float, ended_s: float) -> None:
        """Once the ranks run, a member that is only silent is worth a longer wait than one that has died."""
        for agent, hand in self.hands.items():
            is_dead = self._context.reach.seems_dead(agent, self._context.now)
            hand.patience_s = LEASE_S if is_dead else patience_s(hand.heard_at - started_at, ended_s)

    def all_are(self, state: Standing.State) -> bool:
        return all(hand.standing is not None and hand.standing.state == state for hand in self.hands.values())

    def standings(self) -> list[Standing]:
        return [hand.standing for hand in self.hands.values() if hand.standing is not None]

    def enter(self, stage: Order.Stage) -> None:
        self.stage = stage
        self._serial += 1
        for hand in self.hands.values():
            hand.standing = None
        self.repeat()

    def repeat(self) -> None:
        now = self._context.now
        self.repeat_at = now + REPEAT_S
        for agent, hand in self.hands.items():
            order = hand.order
            order.stage, order.serial, order.start_in_s = self.stage, self._serial, max(0.0, self.start_at - now)
            order.has_results = bool(hand.results)
            parley = Parley(order=order)
            is_unstarted = hand.standing is None or hand.standing.state == Standing.STATE_HELD
            if self.stage == Order.STAGE_START and self.launch is not None and is_unstarted:
                parley.order.launch.CopyFrom(self.launch)
            self._post.send(agent, self._bag, parley)

    def heard(self, agent: int, standing: Standing) -> None:
        if (hand := self.hands.get(agent)) is None:
            return
        hand.heard_at = self._context.now
        hand.is_gone |= standing.state == Standing.STATE_GONE
        if [result.rank for result in standing.results] == list(hand.order.ranks):
            hand.results = list(standing.results)
        has_ended = hand.standing is not None and hand.standing.state == Standing.STATE_ENDED
        # Results are large and may be overtaken.
        lacks_results = standing.state == Standing.STATE_ENDED and not hand.results
        is_overtaken = has_ended and standing.state != Standing.STATE_ENDED
        if standing.serial == self._serial and not (is_overtaken or lacks_results):
            hand.standing = standing

    def stalled(self) -> None:
        """The silence was this agent's own, and what it heard before may no longer hold."""
        for hand in self.hands.values():
            hand.heard_at = self._context.now
        if self.stage in (Order.STAGE_RESERVE, Order.STAGE_HOLD):
            self.enter(self.stage)
