"""A holder's part in `--max-fails` and `--halt`. The keeper decides, but quick tasks would all have ended by then."""

import math
from collections.abc import Callable, Sequence

from bagflow_common.failure_limit import count_toward_limit
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Halt, Result, Task
from bagflow_proto.v1.peer_pb2 import Progress

# Failures go to the keeper at once when they are this share of those that the bag may still have.
URGENT_SHARE = 1 / 8


def cancellations(queued: Sequence[Task]) -> list[Result]:
    """A cancellation without an error tells the keeper that no run of the task is left anywhere."""
    results = [Result(task=it.number, state=TASK_STATE_CANCELLED, round=it.round, issue=it.issue) for it in queued]
    for task, result in zip(queued, results, strict=True):
        if task.reissued:
            result.error = "its agent was lost, and --max-fails or --halt kept it from starting again"
    return results


class FailureAllowance:
    """How many more of a bag's tasks may fail, or end as `--halt` counts, as far as this agent knows."""

    def __init__(self) -> None:
        self._halt = Halt()
        self.left: int | None = None  # None for no limit
        self._granted: int | None = None  # by the last beacon, which knows only of the settled failures

    @property
    def is_halted(self) -> bool:
        """Whether the keeper has said so. Failures that only this agent knows of may not count in the end."""
        return self._granted == 0

    def follow(self, progress: Progress, unsettled: Callable[[], Sequence[Result]]) -> None:
        self.left = self._granted = progress.fails_left if progress.HasField("fails_left") else None
        if self.left:
            self._halt = progress.spec.halt
            self.count(unsettled())

    def count(self, results: Sequence[Result]) -> bool:
        """Takes in results of this agent's. Returns whether the keeper should hear of them at once."""
        if self.left is None or self._granted is None:
            return False
        states = [result.state for result in results]
        failed, succeeded = states.count(TASK_STATE_FAILED), states.count(TASK_STATE_SUCCEEDED)
        counted = count_toward_limit(self._halt, failed=failed, succeeded=succeeded)
        self.left = max(0, self.left - counted)
        return counted > 0 and self._granted - self.left >= URGENT_SHARE * self._granted

    def most_in_batch(self, slots: int) -> float:
        """A batch goes on after a failure, so all that run together must not exceed what is left."""
        return math.inf if self.left is None else max(1, self.left // max(1, slots))
