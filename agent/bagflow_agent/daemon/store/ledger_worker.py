"""Performs the node's effects on the ledger."""

import asyncio
import logging
from collections.abc import Iterable

from bagflow_agent.core.effects import Erase, ReadEntries, ReadTasks, ReadValues, Store
from bagflow_agent.core.node import Node
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.health import StorageHealth
from bagflow_agent.daemon.store.ledger_thread import LedgerThread
from bagflow_proto.limits import MAX_BAGS
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Blob, Body, Entry

log = logging.getLogger(__name__)

_RETRY_S = 0.5


class LedgerWorker:
    """Queues erasures, writes and reads, performs them in that order, and retries those that the disk refuses."""

    def __init__(
        self,
        node: Node,
        steps: Steps,
        ledger: LedgerThread,
        collector: BlobCollector,
        health: StorageHealth,
        forgotten: Iterable[str],
    ) -> None:
        self.forgotten = dict.fromkeys(forgotten)  # the ledger's tombstones, oldest first
        self._node, self._steps, self._ledger, self._collector, self._health = node, steps, ledger, collector, health
        self._erasures: list[Erase] = []
        self._stores: list[Store] = []
        self._reads: list[ReadTasks | ReadValues | ReadEntries] = []
        self._due = asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        self._is_closing = False
        self._working = asyncio.create_task(self._work())

    def perform(self, effect: Store | Erase | ReadTasks | ReadValues | ReadEntries) -> None:
        if isinstance(effect, Store):
            self._stores.append(effect)
        elif isinstance(effect, Erase):
            self._stores = [store for store in self._stores if store.bag != effect.bag]
            self._reads = [read for read in self._reads if read.bag != effect.bag]
            self._erasures.append(effect)
            if effect.forgotten:
                self.forgotten[effect.bag] = None
                if len(self.forgotten) > MAX_BAGS:
                    del self.forgotten[next(iter(self.forgotten))]
        else:
            self._reads.append(effect)
        self._due.set()

    def is_erasing(self, bag: str) -> bool:
        return any(erasure.bag == bag for erasure in self._erasures)

    def unwritten_blobs(self) -> list[Blob]:
        """The blobs of entries that are still queued."""
        return [blob for store in self._stores for entry in store.entries for blob in entry.head.blobs]

    async def close(self) -> None:
        """Writes what is queued first."""
        self._is_closing = True
        self._due.set()
        await self._working

    async def _work(self) -> None:
        """Whatever arrives during one commit makes up the next commit."""
        while True:
            await self._due.wait()
            self._due.clear()
            is_last = self._is_closing
            reads = self._reads[:]
            try:
                if not await self._write():
                    stuck = {store.bag for store in self._stores}
                    reads = [read for read in reads if read.bag not in stuck and not self.is_erasing(read.bag)]
                await self._read(reads)
            except Exception:
                if self._ledger.damaged.is_set():
                    return
                log.exception("the ledger failed")
                self._retry_soon()
            self._steps.request()
            if is_last:
                return

    async def _write(self) -> bool:
        try:
            while erasures := [(erasure.bag, erasure.forgotten) for erasure in self._erasures]:
                await self._collector.discard({bag for bag, _ in erasures}, await self._ledger.erase(erasures))
                del self._erasures[: len(erasures)]
            if stores := self._stores[:]:
                await self._ledger.write([(store.bag, entry) for store in stores for entry in store.entries])
                self._announce(stores)
        except OSError as error:
            self._health.report_ledger(f"cannot write to {self._ledger.path}: {error}")
            self._collector.make_room()
            self._retry_soon()
            return False
        self._health.report_ledger("")
        return True

    def _announce(self, stores: list[Store]) -> None:
        if self._erasures:  # these came during the commit, and took their bags' stores out of the queue
            stores = [store for store in stores if not self.is_erasing(store.bag)]
        del self._stores[: len(stores)]
        for store in stores:
            for entry in store.entries:
                if entry.head.blobs:
                    self._cache_inputs(store.bag, entry)
            self._node.stored(store.bag, store.version)

    def _cache_inputs(self, bag: str, entry: Entry) -> None:
        """Commands' inputs are users' files, which a later bag may read too. Calls' inputs are just arguments."""
        replica = self._node.replicas.get(bag)
        if replica and replica.state.spec.HasField("command"):
            self._collector.cache(blobs_of(Body.FromString(entry.body).tasks, spec=entry.head.spec))

    async def _read(self, reads: list[ReadTasks | ReadValues | ReadEntries]) -> None:
        for read in reads:
            self._steps.request()  # the node can act on what is done while this read takes its time
            try:
                if isinstance(read, ReadTasks):
                    tasks = await self._ledger.tasks(read.bag, read.numbers)
                    if self._take(read):
                        self._node.tasks_read(read.bag, tasks)
                elif isinstance(read, ReadValues):
                    replica = self._node.replicas.get(read.bag)
                    states = dict.fromkeys(read.numbers, TASK_STATE_SUCCEEDED)
                    page = await self._ledger.rows(read.bag, states, dict(replica.stored) if replica else {}, True)
                    if self._take(read):
                        self._node.values_read(read.bag, [row.result for row in page.rows])
                else:
                    replica = self._node.replicas.get(read.bag)
                    entries = await self._ledger.entries(read.bag, read.after, dict(replica.stored) if replica else {})
                    if self._take(read):
                        self._node.entries_read(read.bag, read.peer, entries)
            except OSError as error:
                self._health.report_ledger(f"cannot read {self._ledger.path}: {error}")
                self._retry_soon()

    def _take(self, read: ReadTasks | ReadValues | ReadEntries) -> bool:
        """Removes the read from the queue. False if its bag was erased meanwhile."""
        if is_wanted := read in self._reads:
            self._reads.remove(read)
        return is_wanted

    def _retry_soon(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._due.set)
