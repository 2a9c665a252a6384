"""A holder's part in `--max-fails`. The keeper decides, but quick tasks would all have failed before it is heard."""

import math
from collections.abc import Callable, Sequence

from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_FAILED, Result, Task
from bagflow_proto.v1.peer_pb2 import Progress

# Failures go to the keeper at once when they are this share of those that the bag may still have.
URGENT_SHARE = 1 / 8


def cancellations(queued: Sequence[Task]) -> list[Result]:
    """A cancellation without an error tells the keeper that no run of the task is left anywhere."""
    results = [Result(task=it.number, state=TASK_STATE_CANCELLED, round=it.round, issue=it.issue) for it in queued]
    for task, result in zip(queued, results, strict=True):
        if task.reissued:
            result.error = "its agent was lost, and --max-fails kept it from starting again"
    return results


class FailureAllowance:
    """How many more of a bag's tasks may fail, as far as this agent knows."""

    def __init__(self) -> None:
        self.left: int | None = None  # None for no limit
        self._granted: int | None = None  # by the last beacon, which knows only of the settled failures

    @property
    def is_halted(self) -> bool:
        """Whether the keeper has said so. Failures that only this agent knows of may not count in the end."""
        return self._granted == 0

    def follow(self, progress: Progress, unsettled: Callable[[], Sequence[Result]]) -> None:
        self.left = self._granted = progress.fails_left if progress.HasField("fails_left") else None
        if self.left:
            self.count(unsettled())

    def count(self, results: Sequence[Result]) -> bool:
        """Takes in results of this agent's. Returns whether the keeper should hear of them at once."""
        if self.left is None or self._granted is None:
            return False
        failures = sum(result.state == TASK_STATE_FAILED for result in results)
        self.left = max(0, self.left - failures)
        return failures > 0 and self._granted - self.left >= URGENT_SHARE * self._granted

    def most_in_batch(self, slots: int) -> float:
        """A batch goes on after a failure, so all that run together must not exceed what is left."""
        return math.inf if self.left is None else max(1, self.left // max(1, slots))
