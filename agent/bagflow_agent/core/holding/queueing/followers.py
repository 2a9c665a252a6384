"""The tasks that came to this agent with their parents, and wait here until those have succeeded."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from bagflow_agent.core.lifecycle.dependencies import Dependencies
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import BEFORE_RESULT, Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_common.parents import fingerprint
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Data, Result, Task


def pending_parents(task: Task) -> list[int]:
    return [parent for parent, value in zip(task.after, task.parent_values, strict=False) if value.pending]


class Followers:
    """A follower moves with its parents, and starts where they end. One that is parted from a parent goes back."""

    def __init__(self, states: TaskStates) -> None:
        self.tasks: dict[int, Task] = {}
        self._states = states
        self._dependencies = Dependencies()

    def keep_waiting(self, tasks: list[Task]) -> list[Task]:
        """Takes those of the queued tasks that wait for a parent, and returns the others."""
        ready, waiting = [], []
        for task in tasks:
            if not task.after or not (parents := pending_parents(task)):
                ready.append(task)
                continue
            if (number := task.number) in self.tasks:
                # Two issues of one task have met. If the one that stays is void, the keeper will miss the task.
                self._states.apply(State.QUEUED, Event.DROP, [number])
                continue
            self.tasks[number] = task
            self._dependencies.add(number, parents)
            waiting.append(number)
        self._states.apply(State.QUEUED, Event.FOLLOW, waiting)
        return ready

    def finish(self, results: Sequence[Result], batch: Mapping[int, Task]) -> list[Task]:
        """Passes values on, within the batch too, and fingerprints the results. Returns the tasks now ready."""
        values = {it.task: it.value for it in results if it.state == TASK_STATE_SUCCEEDED and it.task in batch}
        for task in batch.values() if len(batch) > 1 else ():
            if task.after:
                _fill(task, values)
        for result in results:
            if (ended := batch.get(result.task)) is not None and ended.after:
                seen = ended.parent_values[:]
                result.parents_fingerprint = 0 if any(value.pending for value in seen) else fingerprint(seen)
        ready, dependencies, children = [], self._dependencies, set[int]()
        for parent in values if self.tasks else ():
            children.update(dependencies.children(parent))
            ready += dependencies.succeed(parent)
        for child in children:
            _fill(self.tasks[child], values)
        return [self.tasks.pop(number) for number in ready]

    def take_after(self, tasks: Sequence[Task], most: int, most_bytes: int, may: Callable[[Task], bool]) -> list[Task]:
        """The followers that need only these tasks and each other, parents first. They count as queued again."""

        def take(number: int) -> bool:
            nonlocal most_bytes
            most_bytes -= self.tasks[number].ByteSize()
            return most_bytes > 0 and may(self.tasks[number])

        if not self.tasks:
            return []
        numbers = self._dependencies.followers([task.number for task in tasks], most, take)
        return self._remove(numbers, Event.REQUEUE)

    def drop(self, numbers: Collection[int]) -> None:
        self._remove(numbers, Event.DROP)

    def drop_parted(self, gone: Iterable[int] | None = None) -> list[Task]:
        """Drops the followers of these tasks, or of all that have left or ended without success, and returns them."""
        if gone is None:
            gone = self._dependencies.parents() - self._states.tasks_in(*BEFORE_RESULT)
        return self._remove(list(self._dependencies.descendants(gone)), Event.DROP)

    def check_invariants(self, bag: str) -> None:
        self._states.check_against([(State.FOLLOWING, self.tasks)], [State.FOLLOWING])
        for number, task in self.tasks.items():
            is_counted = len(pending_parents(task)) == self._dependencies.unmet.get(number)
            ensure(is_counted, "the parents that it waits for are miscounted", bag, number)

    def _remove(self, numbers: Collection[int], event: Event) -> list[Task]:
        tasks = [self.tasks.pop(number) for number in numbers]
        for task in tasks:
            self._dependencies.remove(task.number, task.after)
        self._states.apply(State.FOLLOWING, event, numbers)
        return tasks


def _fill(task: Task, values: Mapping[int, Data]) -> None:
    for parent, value in zip(task.after, task.parent_values, strict=False):
        if value.pending and parent in values:
            value.CopyFrom(values[parent])
