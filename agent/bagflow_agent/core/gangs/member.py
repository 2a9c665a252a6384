"""This agent's part in gangs: it obeys orders while their leases last, runs ranks, and says how it stands."""

from collections.abc import Mapping

from cachetools import FIFOCache

from bagflow_agent.core.effects import Ran, Rank, Stop
from bagflow_agent.core.gangs.bookings import Booking, Bookings
from bagflow_agent.core.gangs.messenger import REMEMBERED_IDS, Messenger
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.leases import MARGIN_S
from bagflow_agent.core.holding.queueing.picker import MIN_LEASE_S
from bagflow_agent.core.holding.starting.batch import RunLease
from bagflow_agent.core.holding.starting.runs import Runs
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.resources.backfill import ends_within
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER, STALL_S, patience_s
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_FAILED, Result, Task
from bagflow_proto.v1.gang_pb2 import GangMessage, Launch, MemberStatus, Order

_BEFORE_START = (Order.STAGE_RESERVE, Order.STAGE_HOLD)


class GangMember:
    """Books, seats, starts and stops this agent's ranks for all gangs, as their coordinators order."""

    def __init__(self, context: Context, messenger: Messenger, holdings: Mapping[str, Holding], runs: Runs) -> None:
        self.bookings = Bookings(context, runs)
        self._context = context
        self._messenger = messenger
        self._holdings = holdings
        self._runs = runs
        self._dropped = FIFOCache[int, None](REMEMBERED_IDS)  # a late order must not start a gang again
        self._by_run: dict[int, Booking] = {}
        me = context.me
        self._host = me.addresses[0].rpartition(":")[0].strip("[]") if me.addresses else me.host

    @property
    def wake_at(self) -> float:
        leased = (booking for booking in self.bookings.all.values() if not booking.is_dropped)
        return min(map(self._expires_at, leased), default=NEVER)

    def capacity(self, holding: Holding) -> int:
        life_s = self._context.life_s
        has_time = life_s == NEVER or ends_within(holding.run_times.guess(Task()), life_s)
        return holding.fitness.slots if has_time and not holding.view.is_stale else 0

    def first_rank(self, holding: Holding, task: int) -> tuple[Task, int, float] | None:
        """If rank 0 of the task is here: the task, its run (0 once that has ended), and when it started."""
        for booking in self.bookings.all.values():
            if booking.holding is holding and booking.task and booking.task.number == task and 0 in booking.order.ranks:
                return booking.task, next((run for run, rank in booking.runs.items() if not rank), 0), booking.seated_at
        return None

    def obey(self, coordinator: int, bag: str, order: Order) -> None:
        booking = self.bookings.all.get(order.gang) or self._book(coordinator, bag, order)
        if booking is None or booking.is_dropped:
            self._dropped[order.gang] = None
            if order.stage != Order.STAGE_DISBAND:
                self._messenger.send(coordinator, bag, GangMessage(status=MemberStatus(gang=order.gang)))
            return
        if order.serial < booking.order.serial or order.ranks != booking.order.ranks:
            return
        # A member that has said that it holds the slots keeps its word until it is asked anew.
        is_asked_anew = order.serial > booking.order.serial and order.stage in _BEFORE_START
        booking.order, booking.coordinator, booking.heard_at, booking.told = order, coordinator, self._context.now, None
        if self._context.now > self._context.reach.stalled_at + STALL_S:  # or the order may have waited in a buffer
            booking.ordered_at = self._context.now
        if order.stage == Order.STAGE_DISBAND or (is_asked_anew and not self._can_keep(booking)):
            self._drop(booking)
        elif order.stage == Order.STAGE_STOP:
            self._stop(booking)
        elif booking.task is None and not booking.is_stopped:
            if order.stage == Order.STAGE_RESERVE:
                self.bookings.unseat(booking)
            elif order.stage == Order.STAGE_START and booking.seats and order.HasField("launch"):
                self._start(booking, order.launch)
        else:
            self.renew(booking)

    def renew(self, booking: Booking) -> None:
        if booking.task is None or booking.lease is None or booking.is_stopped:
            return
        if booking.lease.is_void([booking.task]):
            self._drop(booking)
        else:
            booking.lease.renew(booking.runs, self._lease_until(booking, booking.task))

    def ran(self, news: Ran) -> None:
        if (booking := self._by_run.get(news.run)) is None:
            return
        rank = booking.runs[news.run]
        assert booking.task is not None
        # A rank that was crowded out gives no result, so it counts as interrupted and its task starts again.
        is_crowded_out = booking.holding.fitness.judge(news, {booking.task.number: booking.task})
        lacked_memory = news.out_of_memory and booking.holding.fitness.memory.rank_killed(booking.task)
        for result in () if is_crowded_out or lacked_memory else news.results:
            result.rank, result.agent = rank, self._context.me.name
            booking.results[rank] = result
        if news.ended:
            del self._by_run[news.run], booking.runs[news.run]
            # A batch system that takes this agent away may have killed the rank before it was stopped.
            is_expected = booking.is_stopped and not self._context.leaving and not news.unfit
            booking.is_interrupted |= rank not in booking.results and not is_expected
            if booking.is_dropped:
                self._drop(booking)

    def queried_by(self, coordinator: int) -> None:
        for booking in self.bookings.all.values():
            if booking.coordinator == coordinator:
                booking.told = None

    def interrupt(self) -> None:
        for booking in self.bookings.all.values():
            if booking.task is not None and not booking.is_stopped:
                booking.is_interrupted = True
                self._stop(booking)

    def stalled(self) -> None:
        for booking in self.bookings.all.values():
            booking.heard_at, booking.order.start_in_s = self._context.now, 0.0

    def expire(self) -> None:
        for booking in [booking for booking in self.bookings.all.values() if not booking.is_dropped]:
            is_over = self._holdings.get(booking.holding.bag) is not booking.holding
            has_expired = self._expires_at(booking) <= self._context.now
            if is_over or has_expired or not (booking.seats or self._can_keep(booking)):
                self._drop(booking)

    def seat(self) -> None:
        for booking in sorted(self.bookings.waiting(), key=lambda booking: booking.place):
            if booking.order.stage == Order.STAGE_HOLD and self.bookings.is_ready(booking):
                self.bookings.seat(booking)

    def report(self) -> None:
        for booking in self.bookings.all.values():
            failed = any(result.state == TASK_STATE_FAILED for result in booking.results.values())
            state = self._state(booking)
            if booking.is_dropped or booking.told == (news := (state, failed, booking.is_interrupted)):
                continue
            booking.told, order = news, booking.order
            status = MemberStatus(gang=order.gang, serial=order.serial, state=state, host=self._host)
            status.failed, status.interrupted = failed, booking.is_interrupted
            if state == MemberStatus.STATE_WAITING:
                status.ready_in_s = self.bookings.ready_in_s(booking)
            elif state == MemberStatus.STATE_ENDED and not order.has_results:
                status.results.extend(booking.results.get(rank) or self._stopped(rank) for rank in order.ranks)
            self._messenger.send(booking.coordinator, booking.holding.bag, GangMessage(status=status))

    def check_invariants(self) -> None:
        runs = {}
        for booking in self.bookings.all.values():
            bag, task = booking.holding.bag, booking.task.number if booking.task else 0
            ensure(len(booking.seats) in (0, len(booking.order.ranks)), "only some of its ranks have slots", bag, task)
            ensure(len(booking.runs) <= len(booking.seats), "a rank runs without a slot", bag, task)
            ensure(booking.runs or not booking.is_dropped, "a dropped reservation stays in line", bag, task)
            runs.update(dict.fromkeys(booking.runs, id(booking)))
        ensure(runs == {run: id(booking) for run, booking in self._by_run.items()}, "a rank's run has no reservation")

    def _expires_at(self, booking: Booking) -> float:
        """A silent coordinator is given up after a lease. Started ranks pause, and wait as long as the keeper does."""
        if booking.task is None or self._context.reach.seems_dead(booking.coordinator, self._context.now):
            return booking.heard_at + LEASE_S
        age_s = booking.heard_at - booking.seated_at
        return booking.heard_at + patience_s(age_s, booking.holding.balancer.task_s() or 0.0)

    def _lease_until(self, booking: Booking, task: Task) -> float:
        """Both the keeper and the leader may start the task anew."""
        until = booking.holding.view.leases.until(task)
        return until if until == NEVER else min(until, booking.ordered_at + LEASE_S - MARGIN_S)

    def _state(self, booking: Booking) -> MemberStatus.State:
        if booking.task is not None or booking.is_stopped:
            return MemberStatus.STATE_RUNNING if booking.runs else MemberStatus.STATE_ENDED
        if booking.seats:
            return MemberStatus.STATE_HELD
        return MemberStatus.STATE_READY if self.bookings.is_ready(booking) else MemberStatus.STATE_WAITING

    def _stopped(self, rank: int) -> Result:
        return Result(rank=rank, state=TASK_STATE_CANCELLED, agent=self._context.me.name)

    def _can_keep(self, booking: Booking) -> bool:
        has_time = ends_within(booking.guess, self._context.life_s)
        return has_time and len(booking.order.ranks) <= self.capacity(booking.holding)

    def _book(self, coordinator: int, bag: str, order: Order) -> Booking | None:
        holding = self._holdings.get(bag)
        if holding is None or order.gang in self._dropped or order.stage not in _BEFORE_START:
            return None
        booking = Booking(holding, order, coordinator, self._context.now, self.bookings.last_start_at)
        if not self._can_keep(booking):
            return None
        self.bookings.add(booking)
        return booking

    def _start(self, booking: Booking, launch: Launch) -> None:
        until = self._lease_until(booking, launch.task)
        if until <= self._context.now + MIN_LEASE_S:
            return  # the order will come again
        booking.task, booking.lease = launch.task, RunLease(self._context, booking.holding, until)
        self.bookings.note_start(booking)
        hosts = list(launch.hosts)
        for number, seat in zip(booking.order.ranks, booking.seats, strict=True):
            run = self._runs.new_number()
            booking.runs[run], self._by_run[run] = number, booking
            booking.lease.start(run, [launch.task], seat, Rank(number, hosts, launch.port, booking.order.gang))

    def _stop(self, booking: Booking) -> None:
        if not booking.is_stopped:
            booking.is_stopped = True
            for run in booking.runs:
                self._context.outbox.ask(Stop(run))

    def _drop(self, booking: Booking) -> None:
        order = booking.order
        if not booking.is_dropped and order.stage != Order.STAGE_DISBAND:
            self._messenger.send(
                booking.coordinator, booking.holding.bag, GangMessage(status=MemberStatus(gang=order.gang))
            )
        booking.is_dropped = True
        self._dropped[order.gang] = None
        self._stop(booking)
        if not booking.runs:
            self.bookings.remove(booking)
