"""Performs a node's storage effects, and reads the ledger for clients, on one thread off the event loop."""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from bagflow_agent.core.effects import Erase, Fetch, Prefetch, ReadEntries, ReadTasks, Store
from bagflow_agent.core.entries import blobs_of
from bagflow_agent.core.log.versions import Keepership, Version, keepership_of
from bagflow_agent.daemon.failures import unavailable
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.collector import Collector
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_agent.storage.blobs import BlobStore
from bagflow_agent.storage.database import Damaged
from bagflow_agent.storage.ledger import Ledger
from bagflow_agent.storage.lookup import read_tasks
from bagflow_common.background import Background
from bagflow_proto.limits import BATCH_BYTES, KIB, MAX_BAGS
from bagflow_proto.v1.bag_pb2 import Blob, Body, Entry

if TYPE_CHECKING:
    from bagflow_agent.daemon.driver import Driver

log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_Arguments = TypeVarTuple("_Arguments")

_RETRY_S = 0.5
_QUICK_BYTES = 64 * KIB  # for a commit that does not wait for the disk
# How long a blob that did not fit counts as trouble: enough for a keeper to notice and turn to another agent.
_BLOB_TROUBLE_S = 5.0
_RECENT_BYTES = 4 * BATCH_BYTES
_RECENT_OVERHEAD_BYTES = 2048  # what an entry costs in memory besides its body


class Storekeeper:
    def __init__(self, driver: "Driver", ledger: Ledger, blobs: BlobStore, relay: Relay) -> None:
        self.ledger = ledger
        self.forgotten = dict.fromkeys(ledger.tombstones())  # oldest first
        self.damaged = asyncio.Event()
        self.collector = Collector(driver, blobs, self._unreferenced)
        self.transfers = Transfers(driver, blobs, relay, self.collector)
        self._driver = driver
        self._damage: Damaged | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ledger")
        self._jobs: set[Future[Any]] = set()
        self._erasures: list[Erase] = []
        self._stores: list[Store] = []
        self._reads: list[ReadTasks | ReadEntries] = []
        self._due = asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        self._closing = False
        self._write_trouble = self._blob_trouble = ""
        self._recent: OrderedDict[tuple[str, Keepership, int], Entry] = OrderedDict()
        self._recent_bytes = 0
        self._fetches = Background()
        self._worker = asyncio.create_task(self._work())

    def perform(self, effect: Store | Erase | ReadTasks | ReadEntries | Fetch | Prefetch) -> None:
        if isinstance(effect, Prefetch):
            self._fetches.start(self._prefetch(effect.bag, effect.blobs))
            return
        if isinstance(effect, Fetch):
            self._fetches.start(self._fetch_for_node(effect))
            return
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

    async def fetch(self, bag: str, blobs: Sequence[Blob]) -> None:
        """Bring tasks' inputs. Raises LookupError if no agent has one, and OSError if it cannot be stored."""
        holding = self._driver.node.workload.holdings.get(bag)
        for blob in blobs:
            self.collector.drop_with(bag, blob)
        await self.transfers.fetch(bag, blobs)
        if holding and holding.spec.HasField("command"):
            self.collector.cache(blobs)

    async def _prefetch(self, bag: str, blobs: Sequence[Blob]) -> None:
        """Never takes room that a running task may need. A task that finds a blob missing asks again."""
        if sum(blob.size_bytes for blob in blobs) < self.collector.room_bytes() / 4:
            with contextlib.suppress(LookupError, OSError):
                await self.fetch(bag, blobs)

    def is_erasing(self, bag: str) -> bool:
        return any(erasure.bag == bag for erasure in self._erasures)

    async def entries(self, bag: str, after: Version, up_to: Version) -> list[Entry]:
        """About BATCH_BYTES of the entries between two versions, in stamp order."""
        found: list[Entry] = []
        size_bytes = 0
        for keepership, last in sorted(up_to.items()):
            for number in range(after.get(keepership, 0) + 1, last + 1):
                if (entry := self._recent.get((bag, keepership, number))) is None:
                    return found or await self.call(self.ledger.entries, bag, after, up_to)
                found.append(entry)
                size_bytes += len(entry.body)
                if size_bytes >= BATCH_BYTES:
                    return found
        return found

    async def call(self, function: Callable[[*_Arguments], _Value], *arguments: *_Arguments) -> _Value:
        """Use the ledger on its thread. Raises OSError, or `Failed` once the ledger is found damaged."""
        return await self._call(False, function, *arguments)

    async def _call(self, is_quick: bool, function: Callable[[*_Arguments], _Value], *arguments: *_Arguments) -> _Value:
        """What is quicker than the trip to the thread and back is done here, if the thread is idle."""
        try:
            if not self._damage:
                if is_quick and not self._jobs:
                    return function(*arguments)
                job = self._thread.submit(function, *arguments)
                self._jobs.add(job)
                job.add_done_callback(self._jobs.discard)
                return await asyncio.wrap_future(job)
        except Damaged as damage:
            self._damage = damage
            self.damaged.set()
        raise unavailable(f"the ledger of agent {self._driver.node.me.name} is damaged")

    async def close(self) -> None:
        await self._fetches.cancel()
        self._closing = True
        self._due.set()
        await self.transfers.close()
        await self._worker
        await self.collector.close()
        self._thread.shutdown()
        self.ledger.close()
        if self._damage:
            self.ledger.set_aside(self._damage)

    async def _work(self) -> None:
        """What arrives during one commit makes up the next."""
        while True:
            await self._due.wait()
            self._due.clear()
            is_last = self._closing
            reads = self._reads[:]
            try:
                if not await self._write():
                    stuck = {store.bag for store in self._stores}
                    reads = [read for read in reads if read.bag not in stuck and not self.is_erasing(read.bag)]
                await self._read(reads)
            except Exception:
                if self._damage:
                    return
                log.exception("the ledger failed")
                self._retry_soon()
            self._driver.poke()
            if is_last:
                return

    async def _write(self) -> bool:
        try:
            while self._erasures:
                await self._erase(self._erasures[0])
                del self._erasures[0]
            if stores := self._stores[:]:
                additions = [(store.bag, entry) for store in stores for entry in store.entries]
                is_quick = not self.ledger.is_synced and sum(len(entry.body) for _, entry in additions) < _QUICK_BYTES
                await self._call(is_quick, self.ledger.write, additions)
                self._announce(stores)
        except OSError as error:
            self._set_trouble(f"cannot write to {self.ledger.path}: {error}", self._blob_trouble)
            self.collector.make_room()
            self._retry_soon()
            return False
        if self._write_trouble:
            self._set_trouble("", self._blob_trouble)
        return True

    def _announce(self, stores: list[Store]) -> None:
        if self._erasures:  # they came during the commit, and took their bags' stores out of the queue
            stores = [store for store in stores if not self.is_erasing(store.bag)]
        del self._stores[: len(stores)]
        for store in stores:
            for entry in store.entries:
                self._remember(store.bag, entry)
                if entry.head.blobs:
                    self._cache_inputs(store.bag, entry)
            self._driver.node.stored(store.bag, store.version)

    def _cache_inputs(self, bag: str, entry: Entry) -> None:
        """Those of commands are users' files, which a later bag may read too. Those of calls are arguments."""
        replica = self._driver.node.replicas.get(bag)
        if replica and replica.state.spec.HasField("command"):
            self.collector.cache(blobs_of(Body.FromString(entry.body).tasks, spec=entry.head.spec))

    def _remember(self, bag: str, entry: Entry) -> None:
        stamp = entry.head.stamp
        key = (bag, keepership_of(stamp), stamp.number)
        if key not in self._recent:
            # A copy, since a message keeps alive the whole frame in which it came.
            self._recent[key] = Entry(head=entry.head, body=entry.body)
            self._recent_bytes += len(entry.body) + _RECENT_OVERHEAD_BYTES
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1].body) + _RECENT_OVERHEAD_BYTES

    async def _erase(self, erasure: Erase) -> None:
        digests = await self.call(self.ledger.erase, erasure.bag, erasure.forgotten)
        self._recent.clear()
        self._recent_bytes = 0
        await self.collector.discard(erasure.bag, digests)

    async def _read(self, reads: list[ReadTasks | ReadEntries]) -> None:
        node = self._driver.node
        for read in reads:
            self._driver.poke()  # what is already done need not wait for this
            try:
                if isinstance(read, ReadTasks):
                    tasks = await self.call(read_tasks, self.ledger, read.bag, read.numbers)
                    if self._take(read):
                        node.tasks_read(read.bag, tasks)
                else:
                    replica = node.replicas.get(read.bag)
                    entries = await self.entries(read.bag, read.after, dict(replica.stored) if replica else {})
                    if self._take(read):
                        node.entries_read(read.bag, read.peer, entries)
            except OSError as error:
                self._set_trouble(f"cannot read {self.ledger.path}: {error}", self._blob_trouble)
                self._retry_soon()

    def _take(self, read: ReadTasks | ReadEntries) -> bool:
        """False if its bag was erased meanwhile."""
        if is_wanted := read in self._reads:
            self._reads.remove(read)
        return is_wanted

    async def _unreferenced(self, digests: Sequence[bytes]) -> list[bytes]:
        unwritten = {blob.digest for store in self._stores for entry in store.entries for blob in entry.head.blobs}
        return [digest for digest in await self.call(self.ledger.unreferenced, digests) if digest not in unwritten]

    async def _fetch_for_node(self, effect: Fetch) -> None:
        succeeded = False
        try:
            await self.transfers.fetch(effect.bag, effect.blobs)
            self.collector.hold(effect.bag, effect.blobs)
            succeeded = True
        except LookupError as error:
            log.info("%s", error)
        except OSError as error:
            if not self._blob_trouble:
                asyncio.get_running_loop().call_later(
                    _BLOB_TROUBLE_S, lambda: self._set_trouble(self._write_trouble, "")
                )
            self._set_trouble(self._write_trouble, str(error))
        self._driver.node.fetched(effect.bag, effect.ticket, succeeded)
        self._driver.poke()

    def _set_trouble(self, write_trouble: str, blob_trouble: str) -> None:
        self._write_trouble, self._blob_trouble = write_trouble, blob_trouble
        trouble = write_trouble or blob_trouble
        if trouble != self._driver.node.storage_trouble:
            log.warning("%s", trouble or "storage works again")
            self._driver.node.storage_trouble = trouble
            self._driver.poke()

    def _retry_soon(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = asyncio.get_running_loop().call_later(_RETRY_S, self._due.set)
