"""Decides which blobs to delete, and notices outputs that something else deleted.

A blob stays while the ledger, the node or a transfer needs it. After that it goes, unless it is cached:
the files that commands read are cached for any bag, and what `drop_with` names until its bag is forgotten.
Both go sooner when the cache is over its limit or the disk is full. The large values of calls are left to `values`.
"""

import asyncio
import contextlib
import errno
import logging
import shutil
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Sequence

from bagflow_agent.core.locality.stock import WORTH_PLACING_BYTES
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.background import cancel_all
from bagflow_common.calls.values import is_value
from bagflow_proto.limits import GIB, MIB
from bagflow_proto.v1.bag_pb2 import Blob, Result

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 20 * GIB
MAX_CACHE_SHARE_OF_DISK = 0.1
# Blobs may not take the room that the ledger needs for its next commits.
LEDGER_RESERVE_BYTES = 1 * MIB

_TICK_S = 1.0
_TIDY_INTERVAL_S = 60.0
_AUDIT_INTERVAL_S = 5.0
# A blob that has arrived waits this long for the ledger entry or the client's request that names it.
_HOLD_S = 60.0
# The blobs that an earlier agent left stay this long, so that the bags which need them can turn up.
_RECLAIM_WITHIN_S = 10.0
# A task with many large outputs reports the first only once it has stored the last.
_REPORT_WITHIN_S = 600.0
# A partial file is deleted after lying untouched for the first time, or for the second if room is short.
_RESUME_WITHIN_S, _STALLED_S = 3600.0, 120.0


class BlobCollector:
    """The content store's garbage collector.

    `unreferenced` picks the digests that the ledger does not name. `in_transit` gives the blobs that are on their
    way from the runner to the node, or from the node to the ledger.
    """

    def __init__(
        self,
        node: Node,
        steps: Steps,
        blobs: BlobStore,
        unreferenced: Callable[[Sequence[bytes]], Awaitable[list[bytes]]],
        in_transit: Callable[[], Iterable[Blob]],
    ) -> None:
        self.limit_bytes = min(MAX_CACHE_BYTES, int(shutil.disk_usage(blobs.root).total * MAX_CACHE_SHARE_OF_DISK))
        self._node, self._steps, self._blobs = node, steps, blobs
        self._unreferenced, self._in_transit = unreferenced, in_transit
        self._pins: Counter[bytes] = Counter()
        self._holds: dict[tuple[str, bytes], float] = {}  # until when, for which bag
        self._unreported: dict[bytes, float] = {}  # outputs made here that the node may not know of yet
        self._candidates: dict[bytes, float] = {}  # to delete once unneeded and uncached, but not before these times
        self._cached_files: dict[str, set[bytes]] = {}  # by the bag that takes them along when it is forgotten
        self._arrived_bytes = 0  # since the last trim
        self._tidy_at = self._audit_at = 0.0
        self._may_exceed_limit = True
        self._short_of_room = False
        self._ticker = asyncio.create_task(self._tick())

    def pin(self, digests: Iterable[bytes]) -> None:
        self._pins.update(digests)

    def unpin(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._pins[digest] -= 1
            if not self._pins[digest]:
                del self._pins[digest]

    @contextlib.contextmanager
    def pinned(self, blobs: Iterable[Blob]) -> Iterator[None]:
        self.pin(digests := [blob.digest for blob in blobs])
        try:
            yield
        finally:
            self.unpin(digests)

    def hold(self, bag: str, blobs: Iterable[Blob]) -> None:
        """Keep blobs for a while, or until the bag is erased."""
        until = time.monotonic() + _HOLD_S
        for blob in blobs:
            self._holds[bag, blob.digest] = until
            self.asked_for(blob.digest)

    def arrived(self, digest: bytes) -> None:
        """Whoever sent or fetched the blob has a while to put it to use."""
        self._candidates[digest] = time.monotonic() + _HOLD_S

    def cache(self, blobs: Iterable[Blob]) -> None:
        """Let users' files that are here stay for later bags."""
        for blob in blobs:
            self._blobs.allow_caching(blob.digest)

    def cache_files(self, bag: str, results: Iterable[Result]) -> None:
        for result in results:
            for file in (*result.files, *(change.after for change in result.changes)):
                if file.blob.size_bytes >= WORTH_PLACING_BYTES:
                    self.drop_with(bag, file.blob)
                    self._arrived_bytes += file.blob.size_bytes

    def drop_with(self, bag: str, blob: Blob) -> None:
        if not is_value(blob.digest):
            self._cached_files.setdefault(bag, set()).add(blob.digest)

    def asked_for(self, digest: bytes) -> None:
        """Somebody knows of the blob, so if it was made here, it has been reported."""
        self._note_produced()
        self._unreported.pop(digest, None)
        if self._candidates.get(digest):  # a slow link may need more than one hold to fetch it
            self.arrived(digest)

    async def discard(self, bags: Container[str], digests: Iterable[bytes]) -> None:
        """Delete the blobs of erased bags, unless something else needs them."""
        self._let_go(bags, digests)
        await self._sweep()

    def make_room(self) -> None:
        self._short_of_room = True

    async def admit(self, size_bytes: int) -> None:
        """Make room for so many more bytes, or raise OSError."""
        self._arrived_bytes += size_bytes
        if (lacking_bytes := size_bytes - self.room_bytes()) > 0:
            await self._trim(lacking_bytes)
            if size_bytes > (room_bytes := self.room_bytes()):
                raise OSError(
                    errno.ENOSPC,
                    f"no room in {self._blobs.root} for a file: it needs {size_bytes:,} bytes"
                    f" and {max(0, room_bytes):,} are free",
                )

    async def close(self) -> None:
        await cancel_all([self._ticker])

    def room_bytes(self) -> int:
        return shutil.disk_usage(self._blobs.root).free - LEDGER_RESERVE_BYTES

    async def _tick(self) -> None:
        left = await asyncio.to_thread(self._blobs.take_stock)
        self._candidates = dict.fromkeys(left, time.monotonic() + _RECLAIM_WITHIN_S) | self._candidates
        while True:
            await asyncio.sleep(_TICK_S)
            now = time.monotonic()
            self._holds = {key: until for key, until in self._holds.items() if until > now}
            try:
                await self._sweep()
                if now > self._audit_at:
                    self._audit_at = now + _AUDIT_INTERVAL_S
                    await self._audit()
                if self._short_of_room:
                    self._short_of_room = False
                    await self._trim(self.limit_bytes)
                elif self._arrived_bytes > self.limit_bytes / 16:
                    await self._trim(0)
                elif now > self._tidy_at:
                    self._tidy_at = now + _TIDY_INTERVAL_S
                    await asyncio.to_thread(self._blobs.drop_partials, time.time() - _RESUME_WITHIN_S)
                    if self._arrived_bytes or self._may_exceed_limit:
                        await self._trim(0)
            except (OSError, Failed) as error:
                log.debug("cannot tidy the content store: %s", error)

    async def _audit(self) -> None:
        """The keeper would wait for ever for an output whose only copy was damaged or deleted."""
        if awaited := self._node.overdue_outputs():
            suspects = await asyncio.to_thread(self._missing, awaited)
            if gone := self._missing(suspects):  # a task may have made it again meanwhile
                self._node.outputs_gone(gone)
                self._steps.request()

    def _missing(self, digests: set[bytes]) -> set[bytes]:
        return {digest for digest in digests if not self._blobs.has(digest)}

    def _note_produced(self) -> None:
        while self._blobs.produced:
            digest = self._blobs.produced.popleft()
            self._unreported[digest] = time.monotonic() + _REPORT_WITHIN_S
            self._candidates[digest] = 0.0

    def _in_use(self) -> set[bytes]:
        now, node = time.monotonic(), self._node
        self._note_produced()
        needed = node.needed_blobs()
        self._unreported = {
            digest: until
            for digest, until in self._unreported.items()
            if node.busy and until > now and digest not in needed
        }
        held = (blob.digest for blob in self._in_transit())
        return needed.union(held, self._pins, self._unreported, (digest for _, digest in self._holds))

    def _let_go(self, bags: Container[str], digests: Iterable[bytes]) -> None:
        self._holds = {key: until for key, until in self._holds.items() if key[0] not in bags}
        if freed := dict.fromkeys(digests, 0.0):
            self._candidates |= freed
            # What stays now counts as cache, which may put that over its limit.
            self._may_exceed_limit = True
            self._tidy_at = min(self._tidy_at, time.monotonic() + _AUDIT_INTERVAL_S)

    async def _sweep(self) -> None:
        for bag in [bag for bag in self._cached_files if self._node.is_forgotten(bag)]:
            self._let_go({bag}, self._cached_files.pop(bag))
        self._note_produced()
        now, since_unix_s = time.monotonic(), time.time()
        due = {digest for digest, not_before in self._candidates.items() if not_before <= now}
        if not due or not (unneeded := due - self._in_use()):
            return
        for digest in unneeded:
            del self._candidates[digest]
        unneeded = {digest for digest in unneeded if not is_value(digest)}.difference(*self._cached_files.values())
        try:
            await asyncio.to_thread(self._blobs.drop_partials, since_unix_s, unneeded)
            spared = await self._delete(await asyncio.to_thread(self._blobs.uncacheable, unneeded), since_unix_s)
        except (OSError, Failed):
            self._candidates = dict.fromkeys(unneeded, 0.0) | self._candidates
            raise
        self._candidates = dict.fromkeys(spared, 0.0) | self._candidates

    async def _trim(self, wanted_bytes: int) -> None:
        """Evict the least recently used files, until the cache is within its limit and `wanted_bytes` are freed."""
        self._arrived_bytes, self._may_exceed_limit = 0, False
        if wanted_bytes:
            await asyncio.to_thread(self._blobs.drop_partials, time.time() - _STALLED_S)
        listing = await asyncio.to_thread(lambda: sorted(b for b in self._blobs.listing() if not is_value(b.digest)))
        if not wanted_bytes and sum(blob.size_bytes for blob in listing) <= self.limit_bytes:
            return
        unreferenced = set(await self._unreferenced([blob.digest for blob in listing]))
        cached = unreferenced - self._in_use()
        self._may_exceed_limit |= len(cached) < len(unreferenced)  # the rest may become cache later
        listing = [blob for blob in listing if blob.digest in cached]
        excess_bytes = max(wanted_bytes, sum(blob.size_bytes for blob in listing) - self.limit_bytes)
        victims = []
        for blob in listing:
            if excess_bytes > 0:
                victims.append(blob.digest)
                excess_bytes -= blob.size_bytes
        await self._delete(victims, time.time())

    async def _delete(self, digests: Sequence[bytes], since_unix_s: float) -> list[bytes]:
        """Delete the blobs that nothing needs, nor has used since that time.

        Returns the blobs that stay though the ledger does not name them.
        """
        if not digests:
            return []
        in_use = self._in_use()
        unreferenced = await self._unreferenced(digests)
        doomed = set(unreferenced) - in_use - self._in_use()
        await asyncio.to_thread(self._blobs.delete, doomed, since_unix_s)
        gone = await asyncio.to_thread(self._missing, doomed)
        for cached in self._cached_files.values():
            cached -= gone
        return [digest for digest in unreferenced if digest not in gone]
