"""Moves blobs into this agent's store, from clients and from other agents, and serves them."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from cachetools import TTLCache

from bagflow_agent.core.locality.bandwidth import BEYOND
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.sources import LARGE_BLOB_BYTES, Sources
from bagflow_agent.storage.blobs import DIGEST_BYTES, BlobStore, PartialBlob, WrongContent
from bagflow_common.background import cancel_all
from bagflow_common.errors import Refused
from bagflow_proto.limits import BATCH_BYTES, KIB, MIB
from bagflow_proto.v1.bag_pb2 import Blob
from bagflow_proto.v1.client_pb2 import Failure, GetBlob, PutBlob
from bagflow_proto.v1.relay_pb2 import FindBlob, Finding, Question

# Chunks grow while they come quickly and shrink when they do not, so that on a slow link
# whatever shares the bulk lane waits for a few seconds at most.
_MIN_CHUNK_BYTES = 16 * KIB
_FIRST_CHUNK_BYTES = 32 * KIB
_MAX_CHUNK_BYTES = 2 * MIB
_CHUNKS_IN_FLIGHT = 4
_QUICK_S, _SLOW_S = 0.7, 2.0
_SMALL_AT_ONCE, _LARGE_AT_ONCE = 16, 4
# The pauses before searches in a row that bring no byte. They give a broken overlay a few seconds to mend.
_PAUSES_S = (0.0, 0.2, 1.0, 2.0)
_MAX_IDLE_INBOUND = 256
# Growing takes a round trip for each step, so a fetch begins where a recent one over the same path left off.
_REMEMBERED_PATHS, _REMEMBERED_S = 256, 60.0


@dataclass(slots=True)
class _Inbound:
    """A blob that is arriving. All who bring the same blob take turns to write through this."""

    partial: PartialBlob | None = None
    users: int = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Transfers:
    """Fetches, receives and serves blobs in chunks, with at most one fetch of each blob at a time."""

    def __init__(self, node: Node, blobs: BlobStore, relay: Relay, sources: Sources, collector: BlobCollector) -> None:
        self.blobs = blobs
        self.fetched_bytes = 0
        self._node, self._relay, self._sources, self._collector = node, relay, sources, collector
        self._fetching: dict[bytes, asyncio.Task[Exception | None]] = {}
        self._inbound: dict[bytes, _Inbound] = {}
        self._arrived_at: dict[int, float] = {}  # of the last chunk over each link
        self._chunk_bytes: TTLCache[tuple[int, ...], int] = TTLCache(_REMEMBERED_PATHS, _REMEMBERED_S)  # by path
        self._progress = asyncio.Condition()
        self._small_turns = asyncio.Semaphore(_SMALL_AT_ONCE)
        self._large_turns = asyncio.Semaphore(_LARGE_AT_ONCE)
        _keep_freed_memory()

    @property
    def is_fetching(self) -> bool:
        return bool(self._fetching)

    async def fetch(self, bag: str, blobs: Sequence[Blob], hint: Sequence[int] = ()) -> None:
        """Raises LookupError if no agent has one of the blobs, and OSError if it cannot be stored."""
        with self._collector.pinned(blobs):
            missing = deque({blob.digest: blob for blob in blobs if not self.blobs.use(blob.digest)}.values())
            # Only a few begin at a time, so that one failure spares the search for a lost agent's other blobs.
            begun: deque[asyncio.Task[Exception | None]] = deque()
            while missing or begun:
                while missing and len(begun) < 2 * _SMALL_AT_ONCE:
                    if (blob := missing.popleft()).digest not in self._fetching:
                        self._fetching[blob.digest] = asyncio.create_task(self._fetch_one(bag, blob, hint))
                    begun.append(self._fetching[blob.digest])
                if error := await asyncio.shield(begun.popleft()):
                    raise error

    async def put(self, put: PutBlob) -> int:
        """Returns how many bytes of the blob this agent has."""
        try:
            return await self._write(put.blob, put.offset, put.data)
        except WrongContent as error:
            raise Refused(f"{error}; did the file change while it was being sent?") from error

    async def read(self, get: GetBlob) -> bytes:
        """Raises `Failed` unless this agent has those bytes, or is about to."""
        digest = get.blob.digest
        self._collector.asked_for(digest)
        size_bytes = max(0, min(get.size_bytes or BATCH_BYTES, _MAX_CHUNK_BYTES, get.blob.size_bytes - get.offset))
        async with self._progress:
            await self._progress.wait_for(lambda: not self._is_on_its_way(digest, get.offset + size_bytes))
        with contextlib.suppress(FileNotFoundError):
            data = await asyncio.to_thread(self.blobs.read, get.blob, min(get.offset, get.blob.size_bytes), size_bytes)
            if len(data) == size_bytes:
                return data
        raise Failed(Failure.KIND_NOT_FOUND, f"agent {self._node.me.name} lacks blob {digest.hex()[:12]}")

    async def close(self) -> None:
        await cancel_all(self._fetching.values())

    async def answer(self, question: Question) -> Finding:
        return Finding(data=await self.read(question.get_blob))

    def _is_on_its_way(self, digest: bytes, end: int) -> bool:
        inbound = self._inbound.get(digest)
        has_bytes = inbound and inbound.partial and inbound.partial.offset >= end
        return self._sources.is_leading(digest) and not has_bytes

    async def _fetch_one(self, bag: str, blob: Blob, hint: Sequence[int]) -> Exception | None:
        try:
            if len(blob.digest) != DIGEST_BYTES:
                raise LookupError("a blob has a malformed digest")
            await self._search_and_pull(bag, blob, hint)
        except (LookupError, OSError) as error:
            return error
        finally:
            del self._fetching[blob.digest]
        return None

    async def _search_and_pull(self, bag: str, blob: Blob, hint: Sequence[int]) -> None:
        # A blob that nobody in reach has must not hold a turn through its pauses, or all others would wait.
        turns = self._large_turns if blob.size_bytes >= LARGE_BLOB_BYTES else self._small_turns
        async with turns:
            furthest = await self._write(blob, 0, b"")
        pauses_s = deque(_PAUSES_S)
        wanted = FindBlob(blob=blob)
        cause = "no agent in reach has it"
        while not self.blobs.has(blob.digest):
            if not pauses_s:
                raise LookupError(f"cannot fetch blob {blob.digest.hex()[:12]} of {blob.size_bytes:,} bytes: {cause}")
            await asyncio.sleep(pauses_s.popleft())
            path = None
            try:
                async with turns:
                    if not self.blobs.has(blob.digest) and (path := await self._sources.choose(bag, wanted, hint)):
                        await self._pull(blob, path)
            except (Failed, WrongContent) as error:
                cause = str(error)
                if path and (isinstance(error, WrongContent) or error.kind == Failure.KIND_NOT_FOUND):
                    wanted.suspects.append(path[-1])
            finally:
                self._sources.finish(blob.digest)
                await self._tell_followers()
            if (offset := await self._write(blob, 0, b"")) > furthest:
                furthest, pauses_s = offset, deque(_PAUSES_S)

    async def _pull(self, blob: Blob, path: Sequence[int]) -> None:
        have = asked = await self._write(blob, 0, b"")
        chunk_bytes = self._chunk_bytes.get(tuple(path), _FIRST_CHUNK_BYTES)
        link = path[0] if len(path) == 1 and self._sources.is_leading(blob.digest) else BEYOND
        in_flight: deque[tuple[GetBlob, float, asyncio.Task[Finding]]] = deque()
        try:
            while have < blob.size_bytes:
                while len(in_flight) < _CHUNKS_IN_FLIGHT and asked < blob.size_bytes:
                    get = GetBlob(blob=blob, offset=asked, size_bytes=min(chunk_bytes, blob.size_bytes - asked))
                    asking = asyncio.create_task(self._relay.ask(path, Question(get_blob=get)))
                    in_flight.append((get, time.monotonic(), asking))
                    asked += get.size_bytes
                get, asked_at, asking = in_flight.popleft()
                data = (await asking).data
                self.fetched_bytes += len(data)
                took_s = time.monotonic() - asked_at
                self._measure(link, len(data), asked_at)
                if took_s < _QUICK_S:
                    chunk_bytes = min(_MAX_CHUNK_BYTES, max(chunk_bytes, 2 * get.size_bytes))
                elif took_s > _SLOW_S:
                    chunk_bytes = max(_MIN_CHUNK_BYTES, min(chunk_bytes, get.size_bytes // 2))
                self._chunk_bytes[tuple(path)] = chunk_bytes
                have = await self._write(blob, get.offset, data)
                if have < get.offset + get.size_bytes:
                    raise WrongContent("a part of it went missing on the way")
        finally:
            await cancel_all(asking for _, _, asking in in_flight)

    def _measure(self, link: int, size_bytes: int, asked_at: float) -> None:
        """Chunks overlap, so each counts only for the time since the last one came."""
        now, node = time.monotonic(), self._node
        node.transferred(link, size_bytes, now - max(asked_at, self._arrived_at.get(link, asked_at)))
        self._arrived_at = {it: at for it, at in self._arrived_at.items() if it in node.overlay.neighbours or not it}
        self._arrived_at[link] = now

    async def _write(self, blob: Blob, offset: int, data: bytes) -> int:
        """Take whatever part of `data` comes next, and return how much of the blob is here."""
        # The write is shielded, because its thread cannot be stopped and must keep the lock.
        return await asyncio.shield(self._write_in_turn(blob, offset, data))

    async def _write_in_turn(self, blob: Blob, offset: int, data: bytes) -> int:
        async with self._turn_to_write(blob.digest) as inbound:
            if self.blobs.use(blob.digest):
                inbound.partial = None
                return blob.size_bytes
            partial = inbound.partial
            try:
                if partial is None or partial.blob != blob:
                    partial = await asyncio.to_thread(PartialBlob, self.blobs, blob)
                    await self._collector.admit(blob.size_bytes - partial.offset)
                    inbound.partial = partial
                if offset <= partial.offset < offset + len(data) or partial.offset == blob.size_bytes:
                    await asyncio.to_thread(partial.write, data[max(0, partial.offset - offset) :])
            except OSError:
                inbound.partial = None
                raise
            if partial.offset == blob.size_bytes:
                inbound.partial = None
                self._collector.arrived(blob.digest)
        await self._tell_followers()
        return partial.offset

    @contextlib.asynccontextmanager
    async def _turn_to_write(self, digest: bytes) -> AsyncIterator[_Inbound]:
        inbound = self._inbound.setdefault(digest, _Inbound())
        inbound.users += 1
        try:
            async with inbound.lock:
                yield inbound
        finally:
            inbound.users -= 1
            if not inbound.users and (inbound.partial is None or len(self._inbound) > _MAX_IDLE_INBOUND):
                del self._inbound[digest]

    async def _tell_followers(self) -> None:
        async with self._progress:
            self._progress.notify_all()


def _keep_freed_memory() -> None:
    """Otherwise glibc gives each chunk's buffers back to the kernel, and faults them in again for the next.

    It keeps twice the size of the largest mapped block that was ever freed: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 * MIB)
