"""Which of a bag's queued tasks start next, have their inputs fetched, or go to a neighbour."""

from enum import Enum, auto

from pyroaring import BitMap

from bagflow_agent.core.balancing.measurements import HERE, Fetching
from bagflow_agent.core.effects import RUN_BUDGET_S, Prefetch
from bagflow_agent.core.holding.fitness import Fitness
from bagflow_agent.core.holding.queueing.queue import TaskQueue
from bagflow_agent.core.holding.view import BagView
from bagflow_agent.core.lifecycle.table import SUSPECT, SUSPECT_ALONE, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_agent.core.locality.affinity import Affinity
from bagflow_agent.core.prediction.run_times import RunTimes
from bagflow_agent.core.resources.backfill import ends_within
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import numbers_of, stdin_bytes
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Task

# The search for a task that fits before a deadline looks at this many tasks, spread over the queue.
MAX_TRIED = 32
# A task starts only with this much of a lease left.
MIN_LEASE_S = 0.25
# One permit covers the reissued tasks that a slot will run in this time, since it costs a commit and a round trip.
PERMIT_AHEAD_S = 0.5
# A batch starts only once the blocks of all its tasks have come.
BATCH_STDIN_BYTES = 4 * MIB


class Order(Enum):
    """Which task starts next, once the preferred ones have."""

    USUAL = auto()
    RANDOM = auto()
    PREFERRED_ONLY = auto()


class Picker:
    """Picks tasks from one queue by their leases, their expected run times and where their inputs are."""

    def __init__(
        self,
        context: Context,
        queue: TaskQueue,
        view: BagView,
        fitness: Fitness,
        run_times: RunTimes,
        affinity: Affinity,
        states: TaskStates,
    ) -> None:
        self.has_misplaced = False  # the task that would start next should first be offered to another agent
        self._context = context
        self._queue = queue
        self._view = view
        self._fitness = fitness
        self._run_times = run_times
        self._affinity = affinity
        self._states = states
        self._prefetched = BitMap()
        self._preferred, self._order = BitMap(), Order.USUAL
        self._is_steered = False

    def steer(self, preferred: BitMap, order: Order) -> None:
        self._preferred, self._order = preferred, order
        self._is_steered = bool(preferred) or order is not Order.USUAL

    def next_start(self, has_lone_suspect: bool) -> int | None:
        """The position of the task that may start now. Declines the bag if its tasks would end too late here."""
        tasks, run_times, now, life_s = self._queue.tasks, self._run_times, self._context.now, self._context.life_s
        position = 0 if life_s == NEVER else self._first_within(life_s)
        if position is None:
            guess = run_times.guess(tasks[-1])
            assert guess is not None
            why = f"has {max(0.0, life_s):.0f} s to live, and a task may take {guess.high_s:.0f} s"
            self._fitness.decline(why, life_s / 8)
            return None
        if run_times.is_longest_first:
            position = max(position, run_times.first_in_time(tasks, now))
            if run_times.would_straggle(tasks[position], now):
                self._fitness.decline("is too slow for the tasks that are left", BEACON_S)
                return None
        if self._queue.has_large_inputs and life_s == NEVER:
            # Tasks with distant inputs wait, since they may yet move to where those are.
            tried = enumerate(tasks[position : position + MAX_TRIED], position)
            ready = (at for at, task in tried if self._has_lease(task) and not self._affinity.is_far(task))
            position = next(ready, position)
        if self._is_steered:
            position = self._steered(position)
        if has_lone_suspect and position >= 0:
            others = (at for at, task in enumerate(tasks) if task.suspicion < SUSPECT_ALONE)
            position = next((at for at in others if ends_within(run_times.guess(tasks[at]), life_s)), -1)
        if position < 0 or not self._has_lease(task := tasks[position]):
            return None
        if task.detours and self._is_misplaced(task):
            self.has_misplaced = True
            return None
        return position

    def find_misplaced(self) -> list[int]:
        self.has_misplaced = False
        return [at for at, task in enumerate(self._queue.tasks) if task.detours and self._is_misplaced(task)]

    def next_start_within(self, deadline_s: float, position: int) -> int:
        """The first task that would end in time, if that may start in place of the one at `position`."""
        tasks, shorter = self._queue.tasks, self._first_within(min(deadline_s, self._context.life_s))
        if shorter is None or tasks[shorter].suspicion or not self._has_lease(tasks[shorter]):
            return position
        return shorter

    def review_decline(self) -> None:
        run_times, life_s = self._run_times, self._context.life_s
        may_offer = self._fitness.declined_until <= self._context.now or self._first_within(life_s) is not None
        if may_offer and (run_times.tells_tasks_apart or ends_within(run_times.guess(Task()), life_s)):
            self._fitness.offer_again()

    def take_for_run(self, position: int, most: float) -> list[Task]:
        tasks, tuning, view = self._queue.tasks, self._context.tuning, self._view
        first, task_s, count = tasks[position], self._run_times.batched_s(), 1
        is_alone = first.suspicion >= SUSPECT_ALONE or view.spec.at_most_once or view.spec.delay_s
        if task_s and task_s < tuning.tiny_task_s and not is_alone:
            # A batch takes half of a run's budget, and never so many tasks that other slots go without.
            most = min(most, tuning.max_batch_tasks, RUN_BUDGET_S / 2 / task_s, len(tasks) / (2 * self._fitness.slots))
            if view.spec.command.is_piped:
                most = min(most, BATCH_STDIN_BYTES / max(1, stdin_bytes(first)))
            size_bytes, leases_differ, has_attempts = first.ByteSize(), view.leases.may_differ, view.spec.attempts > 1
            for task in tasks[position + 1 : position + int(most)]:
                size_bytes += task.ByteSize()
                if task.suspicion != first.suspicion or size_bytes > tuning.batch_bytes:
                    break
                if leases_differ and (task.permitted != first.permitted or not self._has_lease(task)):
                    break
                if has_attempts and self._is_misplaced(task):
                    break
                count += 1
        return self._queue.take(position, position + count)

    def take_for_permit(self) -> list[Task]:
        """Takes the further reissued tasks that will start soon enough to share the permit."""
        tasks, task_s = self._queue.tasks, self._run_times.mean_s()
        if not task_s or self._view.spec.at_most_once:
            return []
        most = min(self._context.tuning.max_batch_tasks, PERMIT_AHEAD_S / task_s, len(tasks) / self._fitness.slots)
        soon = enumerate(tasks[: int(most)])
        return self._queue.take_at({at for at, task in soon if task.suspicion == SUSPECT and not task.permitted})

    def take_for_move(self, count: int, peer: int) -> list[Task]:
        """The end of the queue, unless other tasks suit the peer better."""
        queued = len(self._queue.tasks)
        if not self._fitness.slots and self._states.count(State.QUEUED, self._preferred):
            # The keeper awaits their results, and they cannot start here.
            awaited = [at for at, task in enumerate(self._queue.tasks) if task.number in self._preferred]
            return self._queue.take_at({*[*awaited, *range(queued - 1, -1, -1)][:count]})
        if self._view.spec.attempts > 1 and self._fitness.slots:
            # A further attempt waits here rather than go back to where the task has failed.
            tasks = self._queue.tasks
            if any(peer in task.avoid for task in tasks[max(0, queued - count) :]):
                return self._queue.take_at({*[at for at, task in enumerate(tasks) if peer not in task.avoid][-count:]})
        if 0 < count < queued and (positions := self._suited_to(peer, count)) is not None:
            return self._queue.take_at(positions)
        return self._queue.take(max(0, queued - count), queued)

    def take_scattered(self, count: int, free_slots: int) -> list[Task]:
        """Some tasks from anywhere in the queue, but none that is about to start or to be tried again."""
        tasks = self._queue.tasks
        drawn = self._context.rng.sample(range(len(tasks)), max(0, min(count, len(tasks) - free_slots)))
        return self._queue.take_at({at for at in drawn if not (tasks[at].avoid or tasks[at].is_rival)})

    def fetching(self) -> dict[int, Fetching]:
        return self._affinity.fetching(self._queue.tasks, self._context.overlay.neighbours, self._context.now)

    def prefetch(self) -> None:
        """Fetch for the task that each slot runs next. Those further back may yet move on."""
        slots = self._fitness.slots
        upcoming = self._queue.tasks[: slots + MAX_TRIED]
        if self._queue.has_large_inputs:
            upcoming.sort(key=self._affinity.is_far)
        tasks = [task for task in upcoming[:slots] if task.number not in self._prefetched]
        self._prefetched |= numbers_of(tasks)
        if blobs := [blob for task in tasks for blob in self._affinity.needed(task, HERE)]:
            self._context.outbox.ask(Prefetch(self._view.spec.id, blobs))

    def _steered(self, usual: int) -> int:
        """-1 if no task may start."""
        tasks, position = self._queue.tasks, usual
        if self._states.count(State.QUEUED, self._preferred):
            position = next(at for at, task in enumerate(tasks) if task.number in self._preferred)
        elif self._order is Order.PREFERRED_ONLY:
            return -1
        elif self._order is Order.RANDOM:
            position = self._context.rng.randrange(len(tasks))
        is_in_time = ends_within(self._run_times.guess(tasks[position]), self._context.life_s)
        return position if is_in_time and self._has_lease(tasks[position]) else usual

    def _is_misplaced(self, task: Task) -> bool:
        return task.detours > 0 and self._context.me.id in task.avoid

    def _suited_to(self, peer: int, count: int) -> set[int] | None:
        """Positions of the tasks whose inputs the peer has, or of an even spread of long and short ones."""
        context, tasks, run_times = self._context, self._queue.tasks, self._run_times
        if self._queue.has_large_inputs:
            self.fetching()
            if (nearest := self._affinity.best_for(peer, tasks, count, run_times.mean_s() or 0.0)) is not None:
                return nearest
        if not run_times.is_longest_first:
            return None
        # The tasks that this agent would not finish in time go first.
        late, their_speed = self._first_within(context.life_s) or 0, context.overlay.neighbours[peer].info.speed
        if their_speed > context.me.speed:
            late = max(late, run_times.first_in_time(tasks, context.now))
        taken = set(range(min(late, count)))
        if late < count:
            taken.update(late + at for at in run_times.spread(len(tasks) - late, count - late, their_speed))
        return taken

    def _first_within(self, deadline_s: float) -> int | None:
        tasks, count = self._queue.tasks, len(self._queue.tasks)
        if deadline_s == NEVER or not count:
            return 0 if count else None
        positions = [*range(0, count, 1 + count // MAX_TRIED), count - 1] if self._run_times.tells_tasks_apart else [0]
        return next((at for at in positions if ends_within(self._run_times.guess(tasks[at]), deadline_s)), None)

    def _has_lease(self, task: Task) -> bool:
        return self._view.leases.until(task) > self._context.now + MIN_LEASE_S
