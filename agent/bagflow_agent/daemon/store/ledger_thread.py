"""The ledger, as the event loop uses it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from cachetools import FIFOCache

from bagflow_agent.core.versions import Keepership, Version, keepership_of
from bagflow_agent.daemon.net.failures import unavailable
from bagflow_agent.storage import lookup
from bagflow_agent.storage.database import Damaged
from bagflow_agent.storage.ledger import Ledger
from bagflow_proto.limits import BATCH_BYTES, KIB
from bagflow_proto.v1.bag_pb2 import Entry, Task, TaskState
from bagflow_proto.v1.client_pb2 import Rows

_Value = TypeVar("_Value")

_QUICK_BYTES = 64 * KIB  # for a commit that does not wait for the disk
_RECENT_BYTES = 4 * BATCH_BYTES
_RECENT_OVERHEAD_BYTES = 2048  # what an entry costs in memory besides its body


class LedgerThread:
    """Uses the ledger on one thread, and serves the newest entries from memory.

    Its methods raise OSError, or `Failed` once the ledger is found damaged.
    """

    def __init__(self, ledger: Ledger, agent_name: str) -> None:
        self.path = ledger.path
        self.damaged = asyncio.Event()
        self._ledger, self._agent_name = ledger, agent_name
        self._damage: Damaged | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ledger")
        self._jobs: set[Future[Any]] = set()
        self._recent: FIFOCache[tuple[str, Keepership, int], Entry] = FIFOCache(
            _RECENT_BYTES, lambda entry: min(_RECENT_BYTES, len(entry.body) + _RECENT_OVERHEAD_BYTES)
        )

    async def write(self, additions: Sequence[tuple[str, Entry]]) -> None:
        is_quick = not self._ledger.is_synced and sum(len(entry.body) for _, entry in additions) < _QUICK_BYTES
        await self._call(lambda: self._ledger.write(additions), is_quick)
        for bag, entry in additions:
            stamp = entry.head.stamp
            # A copy, since a message keeps alive the whole frame in which it came.
            self._recent[bag, keepership_of(stamp), stamp.number] = Entry(head=entry.head, body=entry.body)

    async def erase(self, erasures: Sequence[tuple[str, bool]]) -> list[bytes]:
        """Returns the digests of the bags' blobs."""
        digests = await self._call(lambda: self._ledger.erase(erasures))
        self._recent.clear()
        return digests

    async def entries(self, bag: str, after: Version, up_to: Version) -> list[Entry]:
        """About BATCH_BYTES of the entries between two versions, in stamp order."""
        found: list[Entry] = []
        size_bytes = 0
        for keepership, last in sorted(up_to.items()):
            for number in range(after.get(keepership, 0) + 1, last + 1):
                if (entry := self._recent.get((bag, keepership, number))) is None:
                    return found or await self._call(lambda: self._ledger.entries(bag, after, up_to))
                found.append(entry)
                size_bytes += len(entry.body)
                if size_bytes >= BATCH_BYTES:
                    return found
        return found

    async def tasks(self, bag: str, numbers: Sequence[int]) -> list[Task]:
        return await self._call(lambda: lookup.read_tasks(self._ledger, bag, numbers))

    async def rows(self, bag: str, states: dict[int, TaskState], safe: Version, with_output: bool) -> Rows:
        return await self._call(lambda: lookup.read_rows(self._ledger, bag, states, safe, with_output))

    async def timed(self, read: Callable[[Ledger], _Value]) -> tuple[_Value, float]:
        """What `read` returns, and the seconds of CPU that it took."""

        def call() -> tuple[_Value, float]:
            began_s = time.thread_time()
            return read(self._ledger), time.thread_time() - began_s

        return await self._call(call)

    async def unreferenced(self, digests: Sequence[bytes]) -> list[bytes]:
        return await self._call(lambda: self._ledger.unreferenced(digests))

    def close(self) -> None:
        self._thread.shutdown()
        self._ledger.close()
        if self._damage:
            self._ledger.set_aside(self._damage)

    async def _call(self, function: Callable[[], _Value], is_quick: bool = False) -> _Value:
        """A call that is quicker than the trip to the thread is made on the loop, if the thread is idle."""
        try:
            if not self._damage:
                if is_quick and not self._jobs:
                    return function()
                job = self._thread.submit(function)
                self._jobs.add(job)
                job.add_done_callback(self._jobs.discard)
                return await asyncio.wrap_future(job)
        except Damaged as damage:
            self._damage = damage
            self.damaged.set()
        raise unavailable(f"the ledger of agent {self._agent_name} is damaged")
