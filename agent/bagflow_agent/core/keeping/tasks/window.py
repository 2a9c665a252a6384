"""The state of each task with its keeper, and which tasks the keeper releases next."""

from collections.abc import Callable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import ReadTasks
from bagflow_agent.core.keeping.tasks.claims import Claims
from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.lifecycle.invariants import ensure, ensure_none
from bagflow_agent.core.lifecycle.table import SUSPECT, SUSPECT_ALONE, Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.log.reads import LedgerReads
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_common.tasksets import span
from bagflow_proto.v1.bag_pb2 import Task

_UNSETTLED = (State.OUT, State.UNCLAIMED, State.UNRELEASED, State.BLOCKED)


class Window:
    """Moves a bag's tasks through the keeper's states, and releases the waiting ones a window at a time."""

    def __init__(
        self, context: Context, replica: Replica, running: RunningTasks, unreleased: BitMap, silent_since: float
    ) -> None:
        """The tasks of earlier keepers count as out, except the `unreleased`, and as last claimed at `silent_since`.

        Cancelled tasks count as claimed then too, since a retry may reopen them while they still run.
        """
        self.is_admitted = replica.state.horizon > 0  # until it is, the horizon stays at 0 and no task is released
        self.claims = Claims()
        self.waiting = BitMap()  # the unreleased and the unclaimed tasks, unless they are blocked
        self.doubted = BitMap()  # the tasks to which the last beacon gave no lease
        self.blocked = BitMap()  # the unfinished tasks that wait for a parent, or for something outside the bag
        self._context = context
        self._held_back = BitMap()  # for reasons outside the bag
        self._with_all_parents = BitMap()  # it never shrinks, since no success is undone
        self._followers = BitMap()  # the tasks that are out since this keeper released them with their parents
        self._find_bodies: Callable[[BitMap, int], list[Task]] | None = None
        self._replica = replica
        self._running = running
        self._states = TaskStates(context, replica.bag)
        self.expired = BitMap()  # the tasks in the state UNCLAIMED
        self._total = 0
        self._further = 0
        self._last_released = replica.state.horizon
        self._loaded: list[Task] = []  # the bodies of the tasks that are next
        self._reads = LedgerReads(replica)
        self._size = context.tuning.window_tasks
        self.follow_log(unreleased | self.beyond_horizon())
        cancelled = replica.state.marks["cancelled"] & span(1, replica.state.horizon)
        self.claims.postpone(self.out | cancelled, silent_since)

    @property
    def unreleased(self) -> BitMap:
        """The tasks that no agent can hold."""
        return self._states.tasks_in(State.UNRELEASED, State.BLOCKED)

    @property
    def out(self) -> BitMap:
        return self._states.tasks_in(State.OUT)

    @property
    def blocked_unclaimed(self) -> BitMap:
        """The blocked tasks that may have gone out as followers, and that nobody has claimed since."""
        return self.expired & self.blocked

    @property
    def wanted_horizon(self) -> int:
        """The horizon runs a window ahead of the released tasks, so that releasing rarely needs an entry of its own."""
        if not self.is_admitted:
            return 0
        return max(self._last_released, self._next_task - 1) + self._context.tuning.window_tasks

    @property
    def has_reached_horizon(self) -> bool:
        return max(self._last_released, self._next_task) > self._replica.state.horizon

    def admit(self) -> None:
        self.is_admitted = True

    def beyond_horizon(self) -> BitMap:
        """The tasks that no keeper is known to have released."""
        state = self._replica.state
        return span(max(state.horizon, self._last_released) + 1, state.total)

    def follow_log(self, unheld: BitMap) -> BitMap:
        """Takes in the tasks that the log has reopened or added, and returns the added ones.

        Some agent may hold the tasks that are not in `unheld`.
        """
        state = self._replica.state
        added, self._total = span(self._total + 1, state.total), state.total
        self._move(State.ABSENT, Event.SUBMIT, added & unheld)
        self._move(State.ABSENT, Event.INHERIT, added - unheld)
        reopened = self._states.tasks_in(State.SETTLED) - state.finished
        self._move(State.SETTLED, Event.REOPEN, reopened & unheld)
        self._move(State.SETTLED, Event.INHERIT, reopened - unheld)
        self.settle()
        self._review_blocks()
        return added

    def inherit_upto(self, horizon: int) -> BitMap:
        """Another keeper may have released the tasks up to its horizon. Returns those that were still waiting here."""
        tasks = self.unreleased & span(self._last_released + 1, horizon)
        # Tasks that had to wait go out in any order.
        tasks |= self.unreleased & span(1, horizon) & (self._replica.state.dependent | self.blocked)
        self._move_from_any((State.UNRELEASED, State.BLOCKED), Event.INHERIT, tasks)
        return tasks

    def block(self, tasks: BitMap) -> None:
        """Holds tasks back until `unblock`, even those that the bag does not have yet. No agent may hold them."""
        if new := tasks - self._held_back:
            self._held_back |= new
            self._loaded = []
            self._move_from_any((State.OUT, State.UNCLAIMED), Event.TAKE_BACK, new)
            self._review_blocks()

    def unblock(self, tasks: BitMap) -> None:
        if tasks.intersect(self._held_back):
            self._held_back -= tasks
            self._review_blocks()

    def parents_succeeded(self, tasks: BitMap) -> None:
        self._with_all_parents |= tasks
        self._review_blocks()

    def take_back(self, tasks: BitMap) -> None:
        """These blocked tasks' issues have ended, so they will go out as if for the first time."""
        self._move(State.UNCLAIMED, Event.TAKE_BACK, tasks & self.blocked_unclaimed)
        self._review_blocks()

    def followers_returned(self, tasks: BitMap, issue: int) -> None:
        """Another agent may hold a later issue, or a task that this keeper has not released as a follower."""
        issues = self._replica.state.issues
        tasks = BitMap([task for task in tasks & self._followers & self.out if issues.of(task) == issue])
        self._move(State.OUT, Event.TAKE_BACK, tasks)
        self._followers -= tasks
        self._review_blocks()

    def may_follow(self, upto: int) -> BitMap:
        """The tasks that may go out before their parents have succeeded."""
        tasks = self._states.tasks_in(State.BLOCKED) - self._held_back - self._replica.state.voided_twice
        tasks.remove_range(upto + 1, 2**32)
        return tasks

    def release_followers(self, tasks: list[Task], numbers: BitMap) -> None:
        self._followers |= numbers
        self._let_out(tasks, numbers, State.BLOCKED)

    def find_bodies_with(self, find: Callable[[BitMap, int], list[Task]]) -> None:
        """From now on `find` gives up to so many of the given tasks, and reads from the ledger what it lacks."""
        self._find_bodies = find

    def settle(self) -> None:
        """Take note of the tasks that the log has finished."""
        self._move_from_any(_UNSETTLED, Event.SETTLE, self._replica.state.finished)
        if self.blocked:
            self.blocked -= self._replica.state.finished

    def append(self, tasks: Sequence[Task]) -> None:
        """New tasks stay in memory if they are next and there is room, which saves reading them back."""
        is_next = self.is_admitted and not self._reads.is_busy and len(self._loaded) == len(self.waiting)
        self._total = tasks[-1].number
        self._move(State.ABSENT, Event.SUBMIT, added := span(tasks[0].number, self._total))
        # A result may come with its task, or have come earlier in another keeper's log.
        if added.intersect(self._replica.state.finished):
            self.settle()
        self._review_blocks()
        is_plain = not self._replica.state.dependent and not added.intersect(self.blocked)
        if is_next and is_plain and len(self._loaded) < self._size:
            self._load(tasks[: self._context.tuning.window_tasks])

    def reopen(self, tasks: BitMap) -> None:
        """The user has asked to run these tasks again, and no agent runs them now."""
        self.follow_log(tasks)
        self._move_from_any((State.OUT, State.UNCLAIMED), Event.REOPEN, tasks)
        self._review_blocks()

    def claim(self, tasks: BitMap, may_run: bool) -> None:
        """An agent holds the tasks. They get no lease if they must wait for a permit."""
        (self.claims.hold if may_run else self.claims.postpone)(tasks, self._context.now)
        if self.expired:
            self._move(State.UNCLAIMED, Event.CLAIM, tasks & self.expired)

    def permit(self, tasks: BitMap) -> None:
        self.claims.hold(tasks, self._context.now)
        self._move_from_any(_UNSETTLED, Event.PERMIT, tasks)

    def allow_further(self, count: int) -> None:
        """So many of the tasks that are out do not run, and do not count toward `max_running`."""
        self._further = count

    def restart_leases(self) -> None:
        self.claims.postpone(self.out, self._context.now)

    def renew_leases(self) -> None:
        """Give a lease to every task that was claimed lately, and doubt the others."""
        self.doubted = self._states.tasks_in(State.OUT, State.UNCLAIMED) - self.claims.renew(self._context.now)

    def unclaimed(self) -> BitMap:
        """The released tasks that nobody has claimed for the length of a lease."""
        return self.out - self.claims.claimed(self._context.now)

    def reissue(self, tasks: BitMap) -> None:
        self._followers -= tasks
        self._move(State.OUT, Event.EXPIRE, tasks)

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        self._reads.end(bool(tasks))
        self._load(tasks)

    def can_release(self, queued: int, upto: int) -> bool:
        return 0 < self._next_task <= upto and self._room(queued) > 0

    def release(self, queued: int, upto: int) -> list[Task]:
        """Returns tasks to add to a queue that has `queued` already. None has a number above `upto`."""
        released: list[Task] = []
        if self._find_bodies is not None:
            self._load_next(queued)
        if self.can_release(queued, upto):
            room = self._room(queued)
            room = next((at for at, task in enumerate(self._loaded[:room]) if task.number > upto), room)
            taken, self._loaded = self._loaded[:room], self._loaded[room:]
            numbers = BitMap()
            for task in taken:
                if task.number in self.waiting and task.number not in numbers:
                    numbers.add(task.number)
                    released.append(task)
            if released:
                self._let_out(released, numbers)
        self._load_next(queued + len(released))
        return released

    def check_invariants(self) -> None:
        state, bag, tasks_in = self._replica.state, self._replica.bag, self._states.tasks_in
        known = sum(map(self._states.count, (*_UNSETTLED, State.SETTLED)))
        ensure_none(tasks_in(*_UNSETTLED) ^ state.unfinished, "the window and the log disagree on its end", bag)
        ensure(known == state.total, f"the window has {known} states for {state.total} tasks", bag)
        waiting = tasks_in(State.UNRELEASED, State.UNCLAIMED) - self.blocked_unclaimed
        ensure_none(self.waiting ^ waiting, "it waits in the wrong state", bag)
        ensure_none(self.blocked ^ (self._obstructed & state.unfinished), "it is blocked for no reason, or not", bag)
        ensure_none(tasks_in(State.BLOCKED) ^ (self.unreleased & self.blocked), "its state belies its block", bag)
        ensure_none(
            self.expired & self.claims.fresh(self._context.now), "it waits to be reissued although it is claimed", bag
        )
        ensure(self._last_released <= state.horizon, "it was released beyond the horizon", bag, self._last_released)
        self.claims.check_invariants(bag, self._context.now)

    @property
    def _next_task(self) -> int:
        """0 if no task is loaded."""
        return self._loaded[0].number if self._loaded else 0

    @property
    def _obstructed(self) -> BitMap:
        return self._held_back | (self._replica.state.dependent - self._with_all_parents)

    def _review_blocks(self) -> None:
        if self._held_back or self.blocked or self._replica.state.dependent:
            tasks_in = self._states.tasks_in
            self.blocked = self._obstructed & tasks_in(*_UNSETTLED)
            self._states.apply(State.UNRELEASED, Event.BLOCK, tasks_in(State.UNRELEASED) & self.blocked)
            self._states.apply(State.BLOCKED, Event.UNBLOCK, tasks_in(State.BLOCKED) - self.blocked)
            self._note_waiting()

    def _note_waiting(self) -> None:
        # The two sets are read on every step, so they are not derived from the states each time.
        self.expired = self._states.tasks_in(State.UNCLAIMED)
        self.waiting = self._states.tasks_in(State.UNRELEASED, State.UNCLAIMED)
        if self.blocked:
            self.waiting -= self.blocked

    def _move(self, source: State, event: Event, tasks: BitMap) -> None:
        if tasks and {source, self._states.apply(source, event, tasks)} - {State.OUT, State.SETTLED}:
            self._note_waiting()

    def _move_from_any(self, sources: Sequence[State], event: Event, tasks: BitMap) -> None:
        for source in sources:
            if self.waiting or self.blocked or source is State.OUT:
                self._move(source, event, self._states.tasks_in(source) & tasks)

    def _load_next(self, queued: int) -> None:
        if not self.waiting or self._loaded:
            return
        if self._find_bodies is not None:
            if (room := self._room(queued)) and (tasks := self._find_bodies(self.waiting, room)):
                self._load(tasks)
        elif not self._replica.state.dependent and (numbers := self._reads.begin(self.waiting, self._size)):
            self._context.outbox.ask(ReadTasks(self._replica.bag, numbers))

    def _load(self, tasks: Sequence[Task]) -> None:
        tuning, sample = self._context.tuning, tasks[:: len(tasks) // 8 + 1]
        task_bytes = max((task.ByteSize() for task in sample), default=1)
        self._size = max(2, min(tuning.window_tasks, tuning.window_bytes // task_bytes))
        self._loaded += tasks

    def _room(self, queued: int) -> int:
        room = self._size - queued if queued <= self._size // 2 else 0
        if max_running := self._replica.state.spec.max_running:
            room = min(room, max_running + self._further - self._states.count(State.OUT))
        return max(min(room, 1) if self._replica.state.spec.delay_s else room, 0)

    def _let_out(self, tasks: list[Task], numbers: BitMap, source: State = State.UNRELEASED) -> None:
        """An unclaimed task may still run somewhere, or may have killed its agent, so it goes out as a suspect.

        So does one that was voided twice, since a follower can kill its agent before its parents' results are safe.
        """
        state, expired, now = self._replica.state, self.expired & numbers, self._context.now
        suspects = expired | (state.voided_twice & numbers)
        awaits_permit = needs_leases(state.spec) and not state.spec.at_most_once
        if state.round or expired or state.spec.at_most_once or state.issues.tasks:
            for task in tasks:
                task.round, task.issue = state.round, state.issues.of(task.number)
                task.lacks_client = state.spec.command.is_streamed and state.closed
                if state.spec.at_most_once:
                    task.suspicion = SUSPECT
                elif task.number in suspects:
                    task.suspicion = SUSPECT_ALONE if task.number in state.marks["permitted"] else SUSPECT
                    task.reissued, task.starts = awaits_permit, self._running.starts_of(task.number)
        self._move(source, Event.RELEASE, numbers - expired)
        self._move(State.UNCLAIMED, Event.RELEASE, expired)
        self.claims.hold(numbers - suspects if awaits_permit else numbers, now)
        self.claims.postpone(numbers, now)
        self._last_released = max(self._last_released, numbers.max())
