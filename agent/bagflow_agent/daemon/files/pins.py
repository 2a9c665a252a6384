"""Keeps blobs in the content store for mirrors and agents that are about to copy them."""

import asyncio
import contextlib
from collections import deque

from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_proto.v1.bag_pb2 import Blob


class TimedPins:
    """Pins that end by themselves after `term_s`. It is true while any blob is pinned."""

    def __init__(self, collector: BlobCollector, term_s: float) -> None:
        self._collector = collector
        self._term_s = term_s
        self._open: dict[bytes, deque[contextlib.ExitStack]] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def add(self, blob: Blob) -> None:
        pin = contextlib.ExitStack()
        pin.enter_context(self._collector.pinned([blob]))
        pin.callback(asyncio.get_running_loop().call_later(self._term_s, self.remove, blob.digest).cancel)
        self._open.setdefault(blob.digest, deque()).append(pin)

    def remove(self, digest: bytes) -> None:
        """End the oldest pin of a blob."""
        if pins := self._open.get(digest):
            pins.popleft().close()
            if not pins:
                del self._open[digest]
