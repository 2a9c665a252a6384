"""One bag's tasks that wait on this agent."""

from bisect import insort
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter

from pyroaring import BitMap

from bagflow_agent.core.holding.queueing.followers import Followers
from bagflow_agent.core.holding.view import BagView
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_agent.core.locality.affinity import weighs_on_placement
from bagflow_agent.core.locality.values import are_large, stored_values
from bagflow_agent.core.prediction.run_times import RunTimes
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_proto.v1.bag_pb2 import Result, Task

# A check reads at most this many queued tasks for each transition since the queue was last read.
CHECKED_PER_TRANSITION = 16
# Sorting the whole queue costs about as much as inserting this share of it.
INSERTED_SHARE = 0.05

_number = attrgetter("number")


class TaskQueue:
    """Holds only tasks that the keeper still wants. Whoever takes tasks out applies their next event."""

    def __init__(self, states: TaskStates, view: BagView, run_times: RunTimes, changed: Callable[[], None]) -> None:
        self.tasks: list[Task] = []  # in task order or longest first; starts take from the front
        self.has_inputs = False  # whether any task has had inputs beside the bag's
        self.has_large_inputs = weighs_on_placement(blobs_of(spec=view.spec))
        self.has_parents = False  # whether any task has had parents
        self.unplaced: list[Task] = []  # just added, with large values that may be elsewhere
        self.followers = Followers(states)
        self._states = states
        self._view = view
        self._run_times = run_times
        self._changed = changed
        self._checked_revision = 0

    def add(self, tasks: list[Task], source: State = State.ABSENT) -> None:
        if not tasks:
            return
        numbers, view = [task.number for task in tasks], self._view
        self._states.apply(source, Event.ARRIVE if source is State.ABSENT else Event.REQUEUE, numbers)
        if view.maybe_over:
            tasks = self._still_wanted(tasks, BitMap(numbers) & view.maybe_over)
        self._changed()
        if tasks:
            view.leases.note_arrival(tasks)
            self.has_parents = self.has_parents or any(task.after for task in tasks)
            if self.has_parents:
                tasks = sorted(self.followers.keep_waiting(tasks), key=_number)
            if any(task.inputs for task in tasks):
                self.has_inputs = True
                self.has_large_inputs = self.has_large_inputs or weighs_on_placement(blobs_of(tasks))
            for task in tasks if self.has_parents or any(task.input_values for task in tasks) else ():
                if values := stored_values(task):
                    self.has_inputs = True
                    if are_large(values):
                        self.has_large_inputs = True
                        self.unplaced.append(task)
            self._insert(tasks)

    def add_followers(self, tasks: list[Task]) -> None:
        """For followers that leave at once with their parents, for a run or for another agent."""
        self.has_parents = True
        self._states.apply(State.ABSENT, Event.ARRIVE, [task.number for task in tasks])

    def pass_through(self, tasks: list[Task]) -> None:
        """For tasks that are meant for another agent, and leave at once."""
        self._states.apply(State.ABSENT, Event.ARRIVE, [task.number for task in tasks])
        self._view.leases.note_arrival(tasks)

    def pass_values_on(self, results: Sequence[Result], batch: Mapping[int, Task]) -> None:
        self.add(self.followers.finish(results, batch), State.FOLLOWING)

    def sort(self) -> None:
        self._run_times.sort(self.tasks)

    def take(self, start: int, end: int) -> list[Task]:
        taken = self.tasks[start:end]
        del self.tasks[start:end]
        return taken

    def take_at(self, positions: Collection[int]) -> list[Task]:
        front = list(enumerate(self.tasks[: max(positions, default=-1) + 1]))
        self.tasks[: len(front)] = [task for at, task in front if at not in positions]
        return [task for at, task in front if at in positions]

    def take_unplaced(self) -> list[Task]:
        """They stay queued."""
        unplaced, self.unplaced = self.unplaced, []
        return unplaced

    def clear(self) -> None:
        self.tasks.clear()
        self._states.drop_all(State.QUEUED)
        self.followers.drop(list(self.followers.tasks))

    def prune(self) -> None:
        """Looks only at the tasks of which beacons have brought news, and no further back than the last of those."""
        queued = self._states.tasks_in(State.QUEUED)
        changed, followers = self._view.take_changed(), self.followers.tasks
        to_judge = queued & changed
        if followers:
            judged = self._states.tasks_in(State.FOLLOWING) & changed
            self.followers.drop([number for number in judged if self._view.is_unwanted(followers[number])])
        if queued.intersect(self._view.maybe_over):
            self._changed()
        end, unseen = 0, self._states.count(State.QUEUED, to_judge)
        while unseen:
            unseen -= self.tasks[end].number in to_judge
            end += 1
        self.tasks[:end] = self._still_wanted(self.tasks[:end], to_judge)

    def check_invariants(self) -> None:
        states, view = self._states, self._view
        if self.has_parents:
            self.followers.check_invariants(view.spec.id)
        is_miscounted = len(self.tasks) != states.count(State.QUEUED)
        if is_miscounted or len(self.tasks) <= CHECKED_PER_TRANSITION * (states.revision - self._checked_revision):
            self._checked_revision = states.revision
            states.check_against([(State.QUEUED, [task.number for task in self.tasks])], [State.QUEUED])
            if judged := (states.tasks_in(State.QUEUED) & view.maybe_over) - view.changed:
                for task in (task for task in self.tasks if task.number in judged):
                    ensure(not view.is_unwanted(task), "it is over, and still queued", view.spec.id, task.number)

    def _insert(self, tasks: list[Task]) -> None:
        is_by_number = not self._run_times.is_longest_first
        if is_by_number and not (tasks and self.tasks and self.tasks[-1].number >= tasks[0].number):
            self.tasks += tasks
        elif is_by_number and len(tasks) < INSERTED_SHARE * len(self.tasks):
            for task in tasks:
                insort(self.tasks, task, key=_number)
        else:
            self.tasks += tasks
            self.sort()

    def _still_wanted(self, tasks: list[Task], to_judge: BitMap) -> list[Task]:
        if not to_judge:
            return tasks
        wanted, unwanted = list[Task](), list[Task]()
        for task in tasks:
            (unwanted if task.number in to_judge and self._view.is_unwanted(task) else wanted).append(task)
        self._states.apply(State.QUEUED, Event.DROP, [task.number for task in unwanted])
        return wanted
