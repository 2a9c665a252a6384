"""Keeps blobs in the content store for mirrors and agents that are about to copy them."""

import asyncio
from collections import deque

from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_proto.v1.bag_pb2 import Blob


class TimedPins:
    """Pins that end by themselves after `term_s`. The object is true while it pins any blob."""

    def __init__(self, collector: BlobCollector, term_s: float) -> None:
        self._collector, self._term_s = collector, term_s
        self._timers: dict[bytes, deque[asyncio.TimerHandle]] = {}

    def __bool__(self) -> bool:
        return bool(self._timers)

    def add(self, blob: Blob) -> None:
        self._collector.pin([blob.digest])
        timer = asyncio.get_running_loop().call_later(self._term_s, self.remove, blob.digest)
        self._timers.setdefault(blob.digest, deque()).append(timer)

    def remove(self, digest: bytes) -> None:
        """End the oldest pin of a blob."""
        if timers := self._timers.get(digest):
            timers.popleft().cancel()
            self._collector.unpin([digest])
            if not timers:
                del self._timers[digest]
