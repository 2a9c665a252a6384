"""Ends a run whose bag `--max-fails` or `--halt` has halted, although its input may never end."""

import math
import time

from bagflow.transport.remote import RemoteBag, finished_count, is_running
from bagflow_common.failure_limit import is_halted
from bagflow_proto.v1.client_pb2 import BagStatus

# Input that ends within this time is all recorded, so that a retry can run the rest.
_PATIENCE_S = 3.0


class HaltedInput:
    """Cancels a halted bag once its running tasks have finished, if a pipe is still feeding it."""

    def __init__(self, is_stream: bool, is_piped: bool) -> None:
        self.has_cancelled = False
        self._is_stream = is_stream
        self._patience_s = 0.0 if is_piped else _PATIENCE_S
        self._give_up_at = math.inf

    async def review(self, bag: RemoteBag, status: BagStatus) -> None:
        if self._is_stream and not status.HasField("seal") and is_running(status) and is_halted(status, bag.spec):
            self._give_up_at = min(self._give_up_at, time.monotonic() + self._patience_s)
            if time.monotonic() >= self._give_up_at and finished_count(status) == status.total:
                self.has_cancelled = True
                await bag.cancel()
