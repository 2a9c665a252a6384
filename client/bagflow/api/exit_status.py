"""The exit status that GNU parallel gives under `--halt`."""

import math

from bagflow_common.failure_limit import count_toward_limit, failure_limit
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, BagSpec, Halt, Result
from bagflow_proto.v1.client_pb2 import BagStatus

_MOST_COUNTED = 101


class HaltStatus:
    """Follows a bag's results in the order in which they were recorded."""

    def __init__(self, spec: BagSpec) -> None:
        self._spec = spec
        self._failed = self._succeeded = 0
        self._at_halt: int | None = None

    @property
    def has_halted(self) -> bool:
        return self._at_halt is not None

    def add(self, results: list[Result], status: BagStatus) -> None:
        if self.has_halted or not self._spec.HasField("halt"):
            return
        limit = failure_limit(self._spec, status.total, status.HasField("seal")) or math.inf
        for result in results:
            self._failed += result.state == TASK_STATE_FAILED
            self._succeeded += result.state == TASK_STATE_SUCCEEDED
            if count_toward_limit(self._spec.halt, failed=self._failed, succeeded=self._succeeded) >= limit:
                self._at_halt = self._status_at_halt(result, status.total)
                return

    def final(self) -> int | None:
        """None without `--halt`, and if it was not reached and no task failed."""
        if self.has_halted or not self._failed:
            return self._at_halt
        return self._tally(self._failed + self._succeeded)

    def _status_at_halt(self, last: Result, total: int) -> int:
        spec = self._spec
        if spec.halt.counted == Halt.COUNTED_SUCCESSES:
            return 0
        if (total * (spec.max_fails_percent / 100) or spec.max_fails) != 1:
            return self._tally(total)
        if last.state == TASK_STATE_SUCCEEDED:
            return 0
        return last.exit_code or (128 + last.signal if last.signal else 1)

    def _tally(self, total: int) -> int:
        if self._spec.max_fails_percent:
            return math.ceil(self._failed / total * 100)
        return min(self._failed, _MOST_COUNTED)
