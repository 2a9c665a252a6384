"""Starts queued tasks that have no ranks on this agent's slots, and takes in their ends."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from bagflow_agent.core.effects import RUN_BUDGET_S, Ran, Stop
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import Batch, RunLease
from bagflow_agent.core.holding.starting.turns import Ready, in_turn
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import State
from bagflow_agent.core.resources.backfill import Running, Waiting, next_start, reserve
from bagflow_agent.core.resources.slots import Seat, Slots
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER, RESEND_S
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.peer_pb2 import PermitReply


@dataclass(slots=True)
class Run:
    """A batch on one slot, which is one `Start` effect once it has its permit."""

    number: int
    holding: Holding
    batch: Batch
    seat: Seat
    lease: RunLease | None = None  # once it has started
    ticket: int = 0  # of its request for a permit
    ask_at: float = NEVER
    lends_cores: bool = False

    def task_age_s(self, now: float) -> float:
        """A batch starts tasks throughout its budget, so only the time beyond that is surely one task's."""
        return max(0.0, now - self.batch.since - (RUN_BUDGET_S if len(self.batch.tasks) > 1 else 0.0))

    def as_running(self, now: float) -> Running:
        guess = self.holding.run_times.guess(next(iter(self.batch.tasks.values()), Task()))
        return Running(self.seat.room, now - self.batch.since, guess, self.holding.spec.timeout_s)


class RankReservations(Protocol):
    """The ranks that hold or await this agent's slots."""

    @property
    def has_lone_suspect(self) -> bool: ...
    def running(self) -> list[Running]: ...
    def let_pass(self, ready: list[Ready]) -> list[Ready]: ...


class Runs:
    """The runs of all bags on this agent, and the slots that they share with ranks."""

    def __init__(self, context: Context) -> None:
        self.seated: dict[int, Run] = {}
        self.unfinished: dict[int, Run] = {}  # also those that have given up their slots, and still owe results
        self.slots = Slots(context.me)
        self.wake_at = NEVER
        self.blocked: Holding | None = None  # first in turn, but waiting for room
        self.has_lone_suspect = False
        self._context = context
        self._awaiting_permit: dict[int, Run] = {}  # by ticket
        self._blocked_at = 0.0
        self._count = 0
        self._may_lend = False

    def of(self, holding: Holding) -> list[Run]:
        return [run for run in self.seated.values() if run.holding is holding]

    def new_number(self) -> int:
        self._count += 1
        return self._count

    def start_what_fits(self, holdings: Collection[Holding], ranks: RankReservations | None = None) -> None:
        if self._may_lend or self.slots.lent_cores or any(holding.usage.awaits_home for holding in holdings):
            self._may_lend = False
            idle = (run for run in self.seated.values() if run.lends_cores or run.holding.usage.awaits_home)
            self.slots.lend(sum(run.seat.room.cores for run in idle))
        while self.slots.free_cores > 0:
            has_lone_suspect = self.has_lone_suspect or (ranks is not None and ranks.has_lone_suspect)
            ready = [(h, at) for h in holdings if (at := h.next_start(has_lone_suspect)) is not None]
            if ranks is not None:
                ready = ranks.let_pass(ready)
            if len(holdings) > 1:
                ready = in_turn(ready, holdings)
            elif ready:
                ready[0][0].usage.shorten_lead(None)
            if not ready:
                self.blocked = None
                break
            first, position = ready[0]
            if self.slots.admits(first.demand):
                self.blocked = None
                self._seat(first, position)
                continue
            if self.blocked is not first:
                self.blocked, self._blocked_at = first, self._context.now
            if len(ready) == 1 or not self._backfill(ready, ranks):
                break
        if self._awaiting_permit or self.wake_at != NEVER:
            self._ask_for_permits()

    def permitted(self, reply: PermitReply) -> None:
        if (run := self._awaiting_permit.pop(reply.ticket, None)) is None:
            return
        run.batch.take_permit(reply)
        if run.batch.tasks and not self._context.leaving:
            self._start(run)
        else:
            run.batch.requeue(run.batch.tasks)
            self._end(run)

    def ran(self, news: Ran) -> None:
        run = self.unfinished[news.run]
        holding, batch = run.holding, run.batch
        if news.launched:
            holding.claimant.note_launch(batch.tasks)
        if news.lends_cores is not None:
            run.lends_cores, self._may_lend = news.lends_cores, True
        if (news.unfit or news.lacked_room) and (crowded_out := holding.fitness.judge(news, batch.tasks)):
            batch.interrupted(crowded_out)
        if news.results:
            holding.fitness.memory.learn(news.results)
        if news.out_of_memory:
            killed = [batch.tasks[number] for number in news.out_of_memory if number in batch.tasks]
            peers = [link.info for link in self._context.overlay.neighbours.values()]
            batch.interrupted(holding.fitness.memory.killed(killed, holding.usage.running, len(self.seated) < 2, peers))
        batch.finish(news.results)
        if news.unstarted:
            batch.requeue(news.unstarted)
        if not news.ended:
            holding.balancer.reconsider()
            if news.vacated:
                self._vacate(run)
            if batch.tasks and self._is_futile(run):
                self.stop(run)
            return
        # Tasks that vanished for no known reason are left to the keeper, which will suspect them.
        if batch.tasks and (holding.spec.at_most_once or batch.state is State.STOPPING or self._context.leaving):
            batch.interrupted(batch.tasks)
        self._end(run)

    def review(self, holding: Holding) -> None:
        """Acts on news of the bag: stops what is over, and keeps no slots for permits that cannot come."""
        for run in self.of(holding):
            if self._is_futile(run):
                self.stop(run)
            elif run.lease and run.batch.tasks and run.batch.state is State.RUNNING:
                run.lease.renew([run.number], min(map(holding.view.leases.until, run.batch.tasks.values())))

    def stop(self, run: Run) -> None:
        if run.batch.awaits_permit:
            del self._awaiting_permit[run.ticket]
            run.batch.requeue(run.batch.tasks)
            self._end(run)
        elif run.batch.state is State.RUNNING:
            run.batch.stop()
            self._context.outbox.ask(Stop(run.number))

    def check_invariants(self, holdings: Collection[Holding], ranks_seats: list[Seat]) -> None:
        runs = self.unfinished.values()
        self.slots.check_invariants([run.seat for run in self.seated.values()] + ranks_seats)
        ensure(self.seated.keys() <= self.unfinished.keys(), "a run that has ended keeps its slot")
        awaiting = {run.ticket for run in runs if run.batch.awaits_permit}
        ensure(awaiting == self._awaiting_permit.keys(), "the permits awaited are not those of the runs")
        ensure(sum(run.batch.is_alone for run in runs) == self.has_lone_suspect, "the lone suspects are miscounted")
        seated = Counter(run.holding for run in self.seated.values())
        for holding in holdings:
            ensure(
                holding.has_ranks or holding.usage.running == seated[holding], "its runs are miscounted", holding.bag
            )

    def _is_futile(self, run: Run) -> bool:
        view, tasks = run.holding.view, run.batch.tasks.values()
        # A batch in which some task is still wanted goes on, since it ends within its budget anyway.
        if tasks and all(map(view.is_unwanted, tasks)):
            return True
        if run.lease is None:
            return not view.can_get_permits or any(map(view.leases.is_superseded, tasks))
        return run.lease.is_void(tasks)

    def _backfill(self, ready: list[Ready], ranks: RankReservations | None) -> bool:
        """Starts one task that does not delay the first in turn, if there is such a task."""
        now, vacant = self._context.now, self.slots.vacant
        if not any(vacant.holds(holding.demand) for holding, _ in ready):
            return False
        running = [*(run.as_running(now) for run in self.seated.values()), *(ranks.running() if ranks else ())]
        gap_s = reserve(ready[0][0].demand, vacant, running).in_s
        offered = [(holding, holding.picker.next_start_within(gap_s, position)) for holding, position in ready]
        waiting = [Waiting(h.demand, h.run_times.guess(h.queue.tasks[at]), h.spec.priority) for h, at in offered]
        chosen = next_start(waiting, vacant, running, now - self._blocked_at)
        if chosen is not None:
            self._seat(*offered[chosen])
        return chosen is not None

    def _seat(self, holding: Holding, position: int) -> None:
        context, number = self._context, self.new_number()
        tasks = holding.picker.take_for_run(position, holding.failures.most_in_batch(holding.fitness.slots))
        if holding.gatherer.may_have_followers:
            are_runs_brief = all(context.now < run.batch.since + RUN_BUDGET_S for run in self.of(holding))
            tasks = holding.gatherer.for_run(tasks, are_runs_brief)
        batch = Batch(context, holding, tasks, State.QUEUED)
        run = Run(number, holding, batch, self.slots.take(holding.demand))
        self.seated[number] = self.unfinished[number] = run
        self.has_lone_suspect |= batch.is_alone
        holding.usage.began(context.now)
        holding.balancer.reconsider()
        if batch.needs_permit:
            run.ticket, run.ask_at = context.new_ticket(), context.now
            batch.await_permit([] if batch.is_alone else holding.picker.take_for_permit())
            self._awaiting_permit[run.ticket] = run
        else:
            self._start(run)

    def _start(self, run: Run) -> None:
        tasks, leases = list(run.batch.tasks.values()), run.holding.view.leases
        run.batch.start()
        until = min(map(leases.until, tasks if leases.may_differ else tasks[:1]))
        run.lease = RunLease(self._context, run.holding, until)
        run.lease.start(run.number, tasks, run.seat)

    def _vacate(self, run: Run) -> None:
        if self.seated.pop(run.number, None) is not None:
            self.slots.free(run.seat)
            run.holding.usage.ended(run.seat.room.cores * (self._context.now - run.batch.since))

    def _end(self, run: Run) -> None:
        self._vacate(run)
        del self.unfinished[run.number]
        self.has_lone_suspect &= not run.batch.is_alone
        run.holding.balancer.reconsider()
        run.batch.close()

    def _ask_for_permits(self) -> None:
        now = self._context.now
        for run in self._awaiting_permit.values():
            if run.ask_at <= now:
                run.ask_at = now + RESEND_S / 2
                run.batch.ask_for_permit(run.ticket)
        self.wake_at = min((run.ask_at for run in self._awaiting_permit.values()), default=NEVER)
