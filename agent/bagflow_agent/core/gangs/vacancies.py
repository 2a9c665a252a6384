"""Tells each coordinator that is looking for room how much this agent has."""

from collections.abc import Mapping
from dataclasses import dataclass

from bagflow_agent.core.gangs.gang import QUIET_S
from bagflow_agent.core.gangs.member import GangMember
from bagflow_agent.core.gangs.messenger import Messenger
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.resources.room import Room
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.limits import MAX_RANKS
from bagflow_proto.v1.gang_pb2 import GangMessage, RoomQuery, Vacancy

# Ordinary tasks may change the room thousands of times a second. Such news keeps this far apart.
MIN_GAP_S = 0.05


@dataclass(slots=True)
class Asker:
    """A coordinator that has asked for room, and what it was last told."""

    query: RoomQuery
    heard_at: float
    told: tuple[int, int] | None = None  # None if it is owed an answer
    told_at: float = -NEVER
    basis: tuple[Room, int, int] | None = None  # while this stays the same, so does the answer


class Vacancies:
    """Answers the coordinators that have asked lately, and again whenever the room changes."""

    def __init__(
        self, context: Context, messenger: Messenger, holdings: Mapping[str, Holding], member: GangMember
    ) -> None:
        self.askers: dict[tuple[int, str], Asker] = {}
        self.wake_at = NEVER
        self._context = context
        self._messenger = messenger
        self._holdings = holdings
        self._member = member

    def queried(self, query: RoomQuery) -> None:
        self.askers[query.path[-1], query.bag] = Asker(query, self._context.now)

    def ordered(self, bag: str) -> None:
        """A planner must know the room by the time that it hears of slots being held or freed."""
        for asker in self.askers.values():
            if asker.query.bag == bag:
                asker.told_at, asker.basis = -NEVER, None

    def shortfall(self, bag: str) -> str:
        fresh = (asker for asker in self.askers.values() if asker.heard_at + QUIET_S > self._context.now)
        return next((asker.query.shortfall for asker in fresh if asker.query.bag == bag), "")

    def step(self) -> None:
        now, bookings = self._context.now, self._member.bookings
        self.wake_at = NEVER
        for (coordinator, bag), asker in list(self.askers.items()):
            if asker.heard_at + QUIET_S <= now:
                del self.askers[coordinator, bag]
                continue
            if (holding := self._holdings.get(bag)) is None:
                continue
            if asker.basis == (basis := (bookings.vacant, len(bookings.all), holding.fitness.slots)):
                continue
            if asker.told_at + MIN_GAP_S > now:
                self.wake_at = min(self.wake_at, asker.told_at + MIN_GAP_S)
                continue
            asker.basis = basis
            capacity = min(self._member.capacity(holding), MAX_RANKS**2)
            room = min(capacity, bookings.room_for(holding, coordinator))
            if asker.told == (capacity, room):
                continue
            asker.told, asker.told_at = (capacity, room), now
            vacancy = Vacancy(
                labels=self._context.me.labels,
                capacity=capacity,
                room=room,
                free_in_s=bookings.idle_in_s(),
                away_s=asker.query.away_s,
                uplink_bytes_per_s=sum(b.order.uplink_bytes_per_s for b in bookings.all.values() if b.seats),
                blame=holding.fitness.blame,
            )
            self._messenger.send(coordinator, bag, GangMessage(vacancy=vacancy))
