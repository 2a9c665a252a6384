"""Tells each coordinator that is looking for room how much this agent has."""

from collections.abc import Mapping
from dataclasses import dataclass

from bagflow_agent.core.context import Context
from bagflow_agent.core.gangs.gang import QUIET_S
from bagflow_agent.core.gangs.member import Member
from bagflow_agent.core.gangs.messenger import Messenger
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.resources.slots import Room
from bagflow_agent.core.timing import NEVER
from bagflow_proto.limits import MAX_RANKS
from bagflow_proto.v1.gang_pb2 import Call, Parley, Vacancy

# Ordinary tasks may change the room thousands of times a second. Such news keeps this far apart.
MIN_GAP_S = 0.05


@dataclass(slots=True)
class Caller:
    """A coordinator that has asked for room, and what it was last told."""

    call: Call
    heard_at: float
    told: tuple[int, int] | None = None  # None if it is owed an answer
    told_at: float = -NEVER
    basis: tuple[Room, int, int] | None = None  # while this stays the same, so does the answer


class Vacancies:
    """Answers the coordinators that have called lately, and again whenever the room changes."""

    def __init__(self, context: Context, messenger: Messenger, holdings: Mapping[str, Holding], member: Member) -> None:
        self.callers: dict[tuple[int, str], Caller] = {}
        self.wake_at = NEVER
        self._context = context
        self._messenger = messenger
        self._holdings = holdings
        self._member = member

    def called(self, call: Call) -> None:
        self.callers[call.path[-1], call.bag] = Caller(call, self._context.now)

    def ordered(self, bag: str) -> None:
        """A planner must know the room by the time that it hears of slots being held or freed."""
        for caller in self.callers.values():
            if caller.call.bag == bag:
                caller.told_at, caller.basis = -NEVER, None

    def shortfall(self, bag: str) -> str:
        fresh = (caller for caller in self.callers.values() if caller.heard_at + QUIET_S > self._context.now)
        return next((caller.call.shortfall for caller in fresh if caller.call.bag == bag), "")

    def step(self) -> None:
        now, bookings = self._context.now, self._member.bookings
        self.wake_at = NEVER
        for (coordinator, bag), caller in list(self.callers.items()):
            if caller.heard_at + QUIET_S <= now:
                del self.callers[coordinator, bag]
                continue
            if (holding := self._holdings.get(bag)) is None:
                continue
            if caller.basis == (basis := (bookings.vacant, len(bookings.all), holding.fitness.slots)):
                continue
            if caller.told_at + MIN_GAP_S > now:
                self.wake_at = min(self.wake_at, caller.told_at + MIN_GAP_S)
                continue
            caller.basis = basis
            capacity = min(self._member.capacity(holding), MAX_RANKS**2)
            room = min(capacity, bookings.room_for(holding, coordinator))
            if caller.told == (capacity, room):
                continue
            caller.told, caller.told_at = (capacity, room), now
            vacancy = Vacancy(
                labels=self._context.me.labels,
                capacity=capacity,
                room=room,
                free_in_s=bookings.idle_in_s(),
                away_s=caller.call.away_s,
                uplink_bytes_per_s=sum(b.order.uplink_bytes_per_s for b in bookings.all.values() if b.seats),
                blame=holding.fitness.blame,
            )
            self._messenger.send(coordinator, bag, Parley(vacancy=vacancy))
