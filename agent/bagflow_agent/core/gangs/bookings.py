"""The line of reservations on one agent: whose turn it is, and what may pass those that wait.

All agents order the line alike, and slots are taken only once every member is ready, for a few round trips.
So the first in the whole mesh waits only for running tasks, and nobody holds slots while waiting for more.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import RunLease
from bagflow_agent.core.holding.starting.runs import Runs
from bagflow_agent.core.holding.starting.turns import Ready
from bagflow_agent.core.prediction.predictor import Guess
from bagflow_agent.core.resources.backfill import Running, reserve
from bagflow_agent.core.resources.room import Demand, Room
from bagflow_agent.core.resources.slots import Seat
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.gang_pb2 import Order


@dataclass(slots=True)
class Booking:
    """One gang's reservation on this agent, and the ranks that run under it."""

    holding: Holding
    order: Order  # the latest
    coordinator: int
    since: float
    follows_start_at: float  # the last start of ranks here before this reservation was made
    rank_demand: Demand = field(init=False)
    demand: Demand = field(init=False)  # of all its ranks here
    heard_at: float = 0.0
    ordered_at: float = -NEVER  # unlike `heard_at`, never moved on by a stall
    lease: RunLease | None = None  # once it has started
    seats: list[Seat] = field(default_factory=list)
    seated_at: float = 0.0
    task: Task | None = None  # set once it has started
    runs: dict[int, int] = field(default_factory=dict)  # the rank of each run that has not ended
    results: dict[int, Result] = field(default_factory=dict)  # by rank
    is_stopped: bool = False
    is_interrupted: bool = False
    is_dropped: bool = False  # it only waits for its processes to go
    told: tuple[int, bool, bool] | None = None  # None if the coordinator is owed an answer

    def __post_init__(self) -> None:
        self.rank_demand = self.holding.demand
        self.demand = self.rank_demand.times(len(self.order.ranks))

    @property
    def room(self) -> Room:
        """What its seats occupy."""
        return functools.reduce(Room.plus, (seat.room for seat in self.seats), Room(0))

    @property
    def place(self) -> tuple[int, int, int]:
        return -self.holding.spec.priority, self.order.time, self.order.origin

    @property
    def guess(self) -> Guess | None:
        return Guess(self.order.run_s, self.order.run_s) if self.order.run_s else None

    @property
    def start_at(self) -> float:
        return self.heard_at + self.order.start_in_s


class Bookings:
    """All the reservations on this agent. They compete with its ordinary tasks for the slots."""

    def __init__(self, context: Context, runs: Runs) -> None:
        self.all: dict[int, Booking] = {}  # by gang
        self.last_start_at = -NEVER
        self._context = context
        self._runs = runs
        self._unserved_since: dict[str, float] = {}

    @property
    def has_lone_suspect(self) -> bool:
        return any(booking.order.alone for booking in self.all.values() if booking.seats)

    @property
    def vacant(self) -> Room:
        return self._runs.slots.vacant

    def waiting(self) -> list[Booking]:
        return [booking for booking in self.all.values() if not booking.seats and not booking.is_stopped]

    def seats(self) -> list[Seat]:
        return [seat for booking in self.all.values() for seat in booking.seats]

    def running(self) -> list[Running]:
        return [self._as_running(booking) for booking in self.all.values() if booking.seats]

    def core_s_ahead(self) -> float:
        """The work that stands in the way of ordinary tasks here."""
        reserved = sum(booking.demand.cores * booking.order.run_s for booking in self.waiting())
        return reserved + sum(running.room.cores * running.left_s for running in self.running())

    def idle_in_s(self) -> float:
        everything = [*self.running(), *(run.as_running(self._context.now) for run in self._runs.seated.values())]
        return max((running.left_s for running in everything), default=0.0)

    def seat(self, booking: Booking) -> None:
        booking.seats = [self._runs.slots.take(booking.rank_demand) for _ in booking.order.ranks]
        booking.seated_at = self._context.now

    def add(self, booking: Booking) -> None:
        self.all[booking.order.gang] = booking

    def remove(self, booking: Booking) -> None:
        self.unseat(booking)
        del self.all[booking.order.gang]

    def note_start(self, booking: Booking) -> None:
        booking.seated_at = self.last_start_at = self._context.now

    def unseat(self, booking: Booking) -> None:
        while booking.seats:
            self._runs.slots.free(booking.seats.pop())

    def note_turns(self, holdings: Mapping[str, Holding]) -> None:
        """Called once a step, so that a bag whose turn it is fills all the slots that it can."""
        self._unserved_since = {bag: holding.usage.unserved_since for bag, holding in holdings.items()}

    def let_pass(self, ready: list[Ready]) -> list[Ready]:
        """Of the ordinary tasks that could start, those that delay no reservation."""
        if not (waiting := self.waiting()):
            return ready
        passing = []
        for holding, position in ready:
            if not (ahead := [booking for booking in waiting if not self._goes_before(holding, booking)]):
                passing.append((holding, position))
                continue
            gap_s = min(booking.start_at for booking in ahead) - self._context.now
            for at in (position, holding.picker.next_start_within(gap_s, position)):
                if self._spare(ahead, holding.run_times.guess(holding.queue.tasks[at])).holds(holding.demand):
                    passing.append((holding, at))
                    break
        return passing

    def is_ready(self, booking: Booking) -> bool:
        if not self.vacant.holds(booking.demand):
            return False
        blocked = self._runs.blocked
        if blocked is not None and self._goes_before(blocked, booking):
            return False
        if booking.order.alone and (self.has_lone_suspect or self._runs.has_lone_suspect):
            return False
        return self._spare(self._ahead_of(booking), booking.guess).holds(booking.demand)

    def ready_in_s(self, booking: Booking) -> float:
        """Tasks that passed the booking do not count, or those that overrun could put off its start for ever."""
        free, running = self.vacant, []
        for run in self._runs.seated.values():
            if run.batch.since <= booking.since:
                running.append(run.as_running(self._context.now))
            else:
                free = free.plus(run.seat.room)
        for other in self.all.values():
            if other.seats and (other.seated_at <= booking.since or other.place < booking.place):
                running.append(self._as_running(other))
            elif other.seats:
                free = free.plus(other.room)
        for other in self._ahead_of(booking):
            left_s = max(0.0, other.start_at - self._context.now) + other.order.run_s
            running.append(Running(room := free.place(other.demand), 0.0, Guess(left_s, left_s)))
            free = free.minus(room)
        return 0.0 if free.holds(booking.demand) else reserve(booking.demand, free, running).in_s

    def room_for(self, holding: Holding, coordinator: int) -> int:
        """How many ranks of the bag could start now, if the coordinator gave up its reservations for it."""
        waiting = self.waiting()
        own = [booking.place for booking in waiting if (booking.holding, booking.coordinator) == (holding, coordinator)]
        place = min(own, default=(-holding.spec.priority, NEVER, 0))
        spare = self._spare((booking for booking in waiting if booking.place < place), holding.run_times.guess(Task()))
        return spare.count(holding.demand)

    def _ahead_of(self, booking: Booking) -> list[Booking]:
        return [other for other in self.waiting() if other.place < booking.place]

    def _spare(self, ahead: Iterable[Booking], guess: Guess | None) -> Room:
        """What is free beside the reservations before whose start a task would not end."""
        spare = self.vacant
        for booking in ahead:
            if guess is None or self._context.now + guess.high_s > booking.start_at:
                spare = spare.minus(spare.place(booking.demand))
        return spare

    def _goes_before(self, holding: Holding, booking: Booking) -> bool:
        """Equals take turns: a bag that has waited through a start of ranks passes the next reservation once."""
        if holding.spec.priority != booking.holding.spec.priority:
            return holding.spec.priority > booking.holding.spec.priority
        return self._unserved_since.get(holding.bag, NEVER) < booking.follows_start_at

    def _as_running(self, booking: Booking) -> Running:
        age_s = self._context.now - booking.seated_at
        return Running(booking.room, age_s, booking.guess, booking.holding.spec.timeout_s)
