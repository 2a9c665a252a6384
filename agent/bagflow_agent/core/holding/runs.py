"""Starts queued tasks on this agent's slots, with a permit where one is needed, and takes in their ends."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import RUN_BUDGET_S, Ran, Renew, Start, Stop
from bagflow_agent.core.entries import numbers_of
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.turns import in_turn
from bagflow_agent.core.lifecycle.table import SUSPECT_ALONE
from bagflow_agent.core.resources.backfill import Running, Waiting, next_start, reserve
from bagflow_agent.core.resources.slots import Seat, Slots, room_of
from bagflow_agent.core.timing import BEACON_S, NEVER, RESEND_S
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.peer_pb2 import PermitReply, PermitRequest

INTERRUPTED = "its agent had to stop it, and --at-most-once forbids a second start"
# A task that fills a disk which had room fails at this start.
STARTS_FOR_ROOM = 3


@dataclass(slots=True)
class Run:
    number: int
    holding: Holding
    seat: Seat
    tasks: dict[int, Task]  # those without an outcome yet
    since: float
    alone: bool
    ticket: int = 0  # set while it waits for a permit
    ask_at: float = NEVER
    stopped: bool = False
    lends_cores: bool = False
    era: int = 0  # of the marker, when it started
    lease_until: float = NEVER
    sharing_permit: list[Task] = field(default_factory=list)  # they return to the queue with the answer

    def task_age_s(self, now: float) -> float:
        """A batch starts tasks throughout its budget, so only the time beyond that is surely one task's."""
        return max(0.0, now - self.since - (RUN_BUDGET_S if len(self.tasks) > 1 else 0.0))


class Guests(Protocol):
    """The ranks that hold or await this agent's slots."""

    @property
    def has_suspect(self) -> bool: ...
    def running(self) -> list[Running]: ...
    def let_pass(self, ready: list[tuple[Holding, int]]) -> list[tuple[Holding, int]]: ...


class Runs:
    def __init__(self, context: Context, ask_keeper: Callable[[str, PermitRequest], None]) -> None:
        self.all: dict[int, Run] = {}  # that have a slot
        self.vacated: dict[int, Run] = {}  # that have given it up, and still owe results
        self.slots = Slots(context.me)
        self.wake_at = NEVER
        self._context = context
        self._ask_keeper = ask_keeper
        self._awaiting_permit: dict[int, Run] = {}
        self.blocked: Holding | None = None  # first in turn, but waiting for room
        self._blocked_at = 0.0
        self._count = 0
        self._may_lend = False
        self.suspect_is_running = False

    def of(self, holding: Holding) -> list[Run]:
        return [run for run in self.all.values() if run.holding is holding]

    def unfinished(self) -> list[Run]:
        return [*self.all.values(), *self.vacated.values()]

    def unfinished_of(self, holding: Holding) -> list[Run]:
        return [run for run in self.unfinished() if run.holding is holding]

    def tasks_of(self, holding: Holding) -> BitMap:
        return BitMap([number for run in self.unfinished_of(holding) for number in run.tasks])

    def started_of(self, holding: Holding) -> list[tuple[Task, float]]:
        """A suspect counts from when it asks for its permit, since it may kill this agent before it can tell."""
        runs = (run for run in self.unfinished_of(holding) if (run.alone or not run.ticket) and not run.stopped)
        return [(task, run.since) for run in runs for task in run.tasks.values()]

    def sharing_permits(self, holding: Holding) -> BitMap:
        runs = (run for run in self._awaiting_permit.values() if run.holding is holding)
        return BitMap([task.number for run in runs for task in run.sharing_permit])

    @property
    def is_busy(self) -> bool:
        return bool(self.all or self.vacated)

    def new_number(self) -> int:
        self._count += 1
        return self._count

    def outlook(self, run: Run) -> Running:
        guess = run.holding.guess(next(iter(run.tasks.values()), Task()))
        return Running(run.seat.room, self._context.now - run.since, guess, run.holding.spec.timeout_s)

    def start_what_fits(self, holdings: Collection[Holding], guests: Guests | None = None) -> None:
        if self._may_lend or self.slots.lent_cores or any(holding.awaits_home for holding in holdings):
            self._may_lend = False
            idle = (run for run in self.all.values() if run.lends_cores or run.holding.awaits_home)
            self.slots.lend(sum(run.seat.cores for run in idle))
        while self.slots.free_cores > 0:
            has_suspect = self.suspect_is_running or (guests is not None and guests.has_suspect)
            ready = [(h, at) for h in holdings if (at := h.next_start(has_suspect)) is not None]
            if guests is not None:
                ready = guests.let_pass(ready)
            if len(holdings) > 1:
                ready = in_turn(ready, holdings)
            elif ready:
                ready[0][0].lead_core_s = 0.0
            if not ready:
                self.blocked = None
                break
            first, position = ready[0]
            if self.slots.vacant.holds(room_of(first.spec.needs)):
                self.blocked = None
                self._begin(first, first.take_for_run(position))
                continue
            if self.blocked is not first:
                self.blocked, self._blocked_at = first, self._context.now
            if len(ready) == 1 or not self._backfill(ready, guests):
                break
        if self._awaiting_permit or self.wake_at != NEVER:
            self._ask_for_permits()

    def permitted(self, reply: PermitReply) -> None:
        allowed = unpack(reply.tasks)
        if (run := self._awaiting_permit.pop(reply.ticket, None)) is None:
            return
        run.ticket = 0
        asked = [task for task in (*run.tasks.values(), *run.sharing_permit) if not task.permitted]
        run.holding.leases.take_permit([task for task in asked if task.number in allowed], reply)
        run.tasks = {number: task for number, task in run.tasks.items() if task.permitted}
        run.holding.add([task for task in run.sharing_permit if task.permitted])
        run.sharing_permit = []
        if run.tasks and not self._context.leaving:
            self._start(run)
        else:
            self._end(run)

    def ran(self, news: Ran) -> None:
        run = self.all.get(news.run) or self.vacated[news.run]
        holding = run.holding
        if news.lends_cores is not None:
            run.lends_cores, self._may_lend = news.lends_cores, True
        results = self._without_crowded_out(run, news) if news.lacked_room else news.results
        holding.finish([run.tasks.pop(result.task) for result in results], results)
        holding.add([run.tasks.pop(number) for number in news.unstarted])
        holding.decide_at = self._context.now
        # A task that is too large for a disk with room, and stays failed, is no reason to hold up the others.
        if news.unfit and (news.is_disk_full or not news.lacked_room or len(results) < len(news.results)):
            holding.pause(news)
        if news.vacated:
            self._vacate(run)
            self.vacated[run.number] = run
        if not news.ended:
            self._stop_if_over(run)
            return
        if holding.spec.at_most_once:
            holding.end_unrun(list(run.tasks.values()), bag_pb2.TASK_STATE_LOST, INTERRUPTED)
        # Tasks that vanished for no known reason go unclaimed, so that the keeper suspects them.
        if holding.spec.at_most_once or not (run.stopped or self._context.leaving):
            run.tasks.clear()
        for task in run.tasks.values():
            task.starts += 1
        self._end(run)

    def review(self, holding: Holding) -> None:
        """Act on news of the bag: stop what is over, and do not keep slots for permits that cannot come."""
        for run in self.of(holding):
            is_futile = (holding.awaits_grantor or holding.is_stale) if run.ticket else holding.is_outdated(run.era)
            if is_futile:
                self.stop(run)
            else:
                self._stop_if_over(run)
                self._renew(run)

    def stop(self, run: Run) -> None:
        if run.ticket:
            del self._awaiting_permit[run.ticket]
            self._end(run)
        elif not run.stopped:
            run.stopped = True
            self._context.outbox.ask(Stop(run.number))

    def _without_crowded_out(self, run: Run, news: Ran) -> list[Result]:
        """Queue again the tasks that lacked room here, unless they seem too large for any agent."""
        results = []
        for result in news.results:
            task = run.tasks[result.task]
            may_fit = news.is_disk_full or (self._context.overlay.neighbours and task.starts + 1 < STARTS_FOR_ROOM)
            if result.task in news.lacked_room and may_fit and not run.holding.spec.at_most_once:
                task.starts += 1
                run.holding.add([run.tasks.pop(task.number)])
            else:
                results.append(result)
        return results

    def _backfill(self, ready: list[tuple[Holding, int]], guests: Guests | None) -> bool:
        """Start one task that does not delay the first in turn, if there is such a task."""
        now, vacant = self._context.now, self.slots.vacant
        if not any(vacant.holds(room_of(holding.spec.needs)) for holding, _ in ready):
            return False
        running = [*map(self.outlook, self.all.values()), *(guests.running() if guests else ())]
        gap_s = reserve(room_of(ready[0][0].spec.needs), vacant, running).in_s
        offered = [(holding, holding.next_start_within(gap_s, position)) for holding, position in ready]
        waiting = [Waiting(room_of(h.spec.needs), h.guess(h.queue[at]), h.spec.priority) for h, at in offered]
        chosen = next_start(waiting, vacant, running, now - self._blocked_at)
        if chosen is not None:
            holding, position = offered[chosen]
            self._begin(holding, holding.take_for_run(position))
        return chosen is not None

    def _stop_if_over(self, run: Run) -> None:
        # Part of a batch is not worth killing the rest for: the batch ends within its budget.
        holding, tasks = run.holding, run.tasks.values()
        if tasks and (all(map(holding.is_unwanted, tasks)) or any(map(holding.leases.is_superseded, tasks))):
            self.stop(run)

    def _renew(self, run: Run) -> None:
        if run.tasks and not run.ticket and not run.stopped:
            until = min(map(run.holding.leases.until, run.tasks.values()))
            if until > run.lease_until + BEACON_S / 4:
                run.lease_until = until
                self._context.outbox.ask(Renew(run.number, until))

    def _begin(self, holding: Holding, tasks: list[Task]) -> None:
        now, number = self._context.now, self.new_number()
        seat, alone = self.slots.take(holding.spec.needs), tasks[0].suspicion >= SUSPECT_ALONE
        run = self.all[number] = Run(number, holding, seat, {t.number: t for t in tasks}, now, alone)
        self.suspect_is_running |= alone
        holding.running += 1
        holding.started_at = holding.decide_at = now
        if tasks[0].suspicion and not all(task.permitted for task in tasks):
            run.ticket, run.ask_at = self._context.new_ticket(), now
            holding.is_announcement_due |= alone
            run.sharing_permit = [] if alone else holding.take_for_permit()
            self._awaiting_permit[run.ticket] = run
        else:
            self._start(run)

    def _start(self, run: Run) -> None:
        holding, seat = run.holding, run.seat
        run.since, run.era = self._context.now, holding.era
        tasks = list(run.tasks.values())
        run.lease_until = min(map(holding.leases.until, tasks if holding.leases.may_differ else tasks[:1]))
        start = Start(run.number, holding.spec, tasks, seat.slot, seat.gpus, holding.last_resort)
        start.lease_until = run.lease_until
        holding.note_start()
        self._context.outbox.ask(start)

    def _vacate(self, run: Run) -> None:
        del self.all[run.number]
        self.slots.free(run.seat)
        run.holding.running -= 1
        run.holding.lead_core_s += run.seat.cores * (self._context.now - run.since)

    def _end(self, run: Run) -> None:
        if self.vacated.pop(run.number, None) is None:
            self._vacate(run)
        self.suspect_is_running &= not run.alone
        run.holding.is_announcement_due |= run.alone
        run.holding.decide_at = self._context.now
        run.holding.add([*run.tasks.values(), *run.sharing_permit])

    def _ask_for_permits(self) -> None:
        now = self._context.now
        for run in self._awaiting_permit.values():
            if run.ask_at <= now:
                run.ask_at = now + RESEND_S / 2
                tasks = [task for task in (*run.tasks.values(), *run.sharing_permit) if not task.permitted]
                request = PermitRequest(ticket=run.ticket, tasks=pack(numbers_of(tasks)), alone=run.alone)
                request.reissued = any(task.reissued for task in tasks)
                self._ask_keeper(run.holding.bag, request)
        self.wake_at = min((run.ask_at for run in self._awaiting_permit.values()), default=NEVER)
