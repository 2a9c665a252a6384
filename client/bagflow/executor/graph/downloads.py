"""Asks the mesh about large values, and brings them to the client's memory or to its spool."""

import asyncio
import contextlib
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import IO

from bagflow.errors import NotFoundError
from bagflow.transport.session import Session
from bagflow_common.calls import values
from bagflow_common.calls.encryption import Cipher
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Blob, Data
from bagflow_proto.v1.client_pb2 import Request
from bagflow_proto.v1.values_pb2 import ValueOrder, ValueReport

_MAX_VALUES_PER_ORDER = 20_000
_MAX_DOWNLOADS_AT_ONCE = 12
_LOCAL_CHUNK_BYTES = 8 * MIB


class Downloads:
    """A download raises NotFoundError if no agent in reach has the value.

    The spool is a file without a name, for the values that a future may be asked for after its Executor has ended.
    """

    def __init__(self, session: Session, cipher: Cipher, is_temporary: bool) -> None:
        self._session = session
        self._cipher = cipher if cipher.key else None
        self._is_temporary = is_temporary
        self._turns = asyncio.Semaphore(_MAX_DOWNLOADS_AT_ONCE)
        self._spool: IO[bytes] | None = None
        self._spool_bytes = 0

    async def order(self, kind: ValueOrder.Kind, blobs: Sequence[Blob]) -> set[bytes]:
        """Returns the digests of the values that were found."""
        found: set[bytes] = set()
        for first in range(0, len(blobs), _MAX_VALUES_PER_ORDER):
            found.update((await self._ask(kind, blobs[first : first + _MAX_VALUES_PER_ORDER])).found)
        return found

    async def free_all(self, bags: Iterable[str]) -> None:
        await self._session.ask(Request(values=ValueOrder(kind=ValueOrder.KIND_FREE_ALL, bags=bags)))

    async def to_memory(self, blob: Blob) -> values.Memory:
        """Raises DamagedValue too."""
        async with self._turns:
            content, offset = values.new_memory(blob.size_bytes), 0
            async for chunk in self._chunks(blob):
                content[offset : (offset := offset + len(chunk))] = chunk
        return await asyncio.to_thread(values.decrypted, content, self._cipher) if self._cipher else content

    async def to_spool(self, blob: Blob) -> int:
        """Returns the offset. Raises OSError too."""
        async with self._turns:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._spool.close).atexit = False
            start = offset = self._spool_bytes
            self._spool_bytes += blob.size_bytes
            async for chunk in self._chunks(blob):
                rest = memoryview(chunk)
                while rest:
                    written_bytes = os.pwrite(self._spool.fileno(), rest, offset)
                    rest, offset = rest[written_bytes:], offset + written_bytes
        return start

    def from_spool(self, offset: int, blob: Blob) -> values.Memory:
        """On any thread. Raises DamagedValue and OSError."""
        assert self._spool is not None
        return values.read(self._spool.fileno(), offset, blob.size_bytes, self._cipher)

    async def _ask(self, kind: ValueOrder.Kind, blobs: Sequence[Blob]) -> ValueReport:
        return (await self._session.ask(Request(values=ValueOrder(kind=kind, values=blobs)))).values

    async def _chunks(self, blob: Blob) -> AsyncIterator[bytes]:
        report = await self._ask(ValueOrder.KIND_FETCH, [blob])
        if not report.found:
            raise NotFoundError("no agent has the value")
        if not self._is_temporary:
            async with contextlib.aclosing(self._session.chunks("", Data(blob=blob))) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        try:
            with open(os.path.join(report.directory, blob.digest.hex().encode()), "rb") as file:
                while chunk := await asyncio.to_thread(file.read, _LOCAL_CHUNK_BYTES):
                    yield chunk
                if file.tell() != blob.size_bytes:
                    raise values.DamagedValue("it is cut short")
        except FileNotFoundError:
            raise NotFoundError("no agent has the value") from None
