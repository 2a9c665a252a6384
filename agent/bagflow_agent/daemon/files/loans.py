"""Keeps blobs in the content store for those who are about to copy them."""

import asyncio
import contextlib
from collections import deque

from bagflow_agent.daemon.store.collector import Collector
from bagflow_proto.v1.bag_pb2 import Blob


class Loans:
    """It is true while anything is lent."""

    def __init__(self, collector: Collector, term_s: float) -> None:
        self._collector = collector
        self._term_s = term_s
        self._open: dict[bytes, deque[contextlib.ExitStack]] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def lend(self, blob: Blob) -> None:
        loan = contextlib.ExitStack()
        loan.enter_context(self._collector.pinned([blob]))
        loan.callback(asyncio.get_running_loop().call_later(self._term_s, self.take_back, blob.digest).cancel)
        self._open.setdefault(blob.digest, deque()).append(loan)

    def take_back(self, digest: bytes) -> None:
        """End the oldest loan of a blob."""
        if loans := self._open.get(digest):
            loans.popleft().close()
            if not loans:
                del self._open[digest]
