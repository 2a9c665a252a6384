"""Keeps failures on the agent where they happened, until it is clear that they are the tasks' own.

A failure that a client has seen is final, so a doubtful one must not be reported yet. The holder still owns the task,
so it can run again without a permit, and a new keeper needs no history.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Blob, Result, Task


class Failure(NamedTuple):
    """A failed run that has used no attempt so far."""

    task: Task
    result: Result
    started_at: float
    ended_at: float


class Withheld:
    """One bag's failures on this agent that the keeper has not been given. `core/health` decides on them."""

    def __init__(self, context: Context, states: TaskStates, has_ranks: bool) -> None:
        self.failures: list[Failure] = []
        self.healthy_at = -NEVER  # when the latest run started that has gone well
        self.has_news = False
        self.own_failures = 0  # how many of the bag's failures here were put down to their tasks
        self._context = context
        self._states = states
        self._has_ranks = has_ranks
        self._new: list[Failure] = []
        self._failed_at = -NEVER

    @property
    def is_screening(self) -> bool:
        """A lone agent has none to be compared with, and the failure of ranks is not one agent's."""
        return not self._has_ranks and bool(self._context.overlay.neighbours)

    def numbers(self) -> list[int]:
        return [failure.task.number for failure in self.failures]

    def blobs(self) -> list[Blob]:
        return blobs_of([it.task for it in self.failures], [it.result for it in self.failures])

    def screen(self, results: Sequence[Result], tasks: Mapping[int, Task], source: State, since: float) -> list[int]:
        """Takes the failures of a run that no success in it has followed, and returns their tasks."""
        failed: list[Result] = []
        has_success = False
        for result in results:
            if result.state == TASK_STATE_SUCCEEDED:
                has_success = True
                if failed:
                    self.own_failures += len(failed)
                    failed = [it for it in failed if _is_raced(tasks[it.task])]
            elif result.state == TASK_STATE_FAILED and result.task in tasks:
                failed.append(result)
        if has_success:
            self.went_well(since)
        if not failed:
            return []
        now, is_screening = self._context.now, self.is_screening
        taken = {
            it.task: Failure(tasks[it.task], it, since, now)
            for it in failed
            if (is_screening and not it.is_out_of_memory) or _is_raced(tasks[it.task])
        }
        if taken:
            self._states.apply(source, Event.WITHHOLD, taken)
            self.failures += taken.values()
            self._new += taken.values()
            self.has_news, self._failed_at = True, now
        return list(taken)

    def went_well(self, started_at: float) -> None:
        self.has_news |= self.healthy_at < self._failed_at
        self.healthy_at = max(self.healthy_at, started_at)

    def add_own(self, count: int) -> None:
        self.own_failures += count

    def take_new(self) -> list[Failure]:
        """The failures that have come since the last call. They stay withheld."""
        new, self._new, self.has_news = self._new, [], False
        return new

    def take(self, is_wanted: Callable[[Failure], bool]) -> list[Failure]:
        """Whoever takes failures out applies their next event."""
        taken, kept = list[Failure](), list[Failure]()
        for failure in self.failures:
            (taken if is_wanted(failure) else kept).append(failure)
        self.failures = kept
        return taken

    def drop(self, is_wanted: Callable[[Failure], bool]) -> None:
        self._states.apply(State.WITHHELD, Event.DROP, [failure.task.number for failure in self.take(is_wanted)])


def _is_raced(task: Task) -> bool:
    return bool(task.races)
