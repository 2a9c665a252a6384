"""A client's conversation with a mesh, which outlives the agent that it began with."""

import asyncio
import contextlib
import hashlib
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

from bagflow.errors import Error, NotFoundError, StorageError, UnreachableError
from bagflow.transport.connection import Broken, Connection, Unavailable
from bagflow.transport.uploads import Upload
from bagflow_common.background import SingleFlight, cancel_all
from bagflow_common.calls.values import is_value
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import Data
from bagflow_proto.v1.client_pb2 import GetBlob, Reply, Request

# Long enough for a whole mesh to be restarted, and for several changes of keeper.
_RECONNECT_S = 30.0
_UNAVAILABLE_S = 90.0
# An agent this silent is frozen. Each break doubles the time, in case the link is merely slow.
_FIRST_PATIENCE_S = 8.0
_LAST_PATIENCE_S = 64.0
_DIAL_STAGGER_S = 0.25  # as in RFC 8305
_FALLBACKS_REFRESH_S = 3.0
_MAX_FALLBACKS = 16
_MAX_BREAKS = 30  # during one request, which is then their likely cause
_UPLOADS_AT_ONCE = 32
_DOWNLOADS_IN_FLIGHT = 4
# An agent that starts within this time might as well have joined just after the submission.
_RECALL_S = 0.5


class Session:
    """Sends requests to a mesh, and moves to another agent when its connection breaks.

    Use it on one event loop. It connects on first use; `locate` gives the addresses to try.
    """

    def __init__(self, locate: Callable[[], Awaitable[Sequence[str]]], key: bytes) -> None:
        self._locate = locate
        self._key = key
        self._connection: Connection | None = None
        self._connecting: asyncio.Task[Connection] | None = None
        self._refresher: asyncio.Task[None] | None = None
        self._fallbacks: list[str] = []
        self._patience_s = _FIRST_PATIENCE_S
        self._closed = False
        self._companions: list[asyncio.Task[None]] = []
        self._reconnected = asyncio.Event()
        self._asking = SingleFlight()
        self._recalled: dict[bytes, tuple[float, Reply]] = {}  # each with the time of its question

    async def ask(self, request: Request, uploads: Sequence[Upload] = ()) -> Reply:
        """Send the blobs that the request names, then the request, and repeat both if the agent dies.

        Requests without uploads leave in the order of the calls. A failure is raised as a bagflow.Error.
        """
        unavailable_since: float | None = None
        breaks = 0
        while True:
            connection = await self.connect()
            try:
                for first in range(0, len(uploads), _UPLOADS_AT_ONCE):
                    await asyncio.gather(*map(connection.upload, uploads[first : first + _UPLOADS_AT_ONCE]))
                return await connection.send(request)
            except Broken:
                if request.HasField("retry"):
                    raise UnreachableError(
                        f"the connection to {connection.address} broke; see `bagflow status` for whether "
                        "the retry took effect"
                    ) from None
                if (breaks := breaks + 1) > _MAX_BREAKS:
                    raise UnreachableError(f"{connection.address} keeps failing: {connection.trouble}") from None
                await asyncio.sleep(0.02 * breaks)
            except Unavailable as error:
                unavailable_since = unavailable_since or time.monotonic()
                waited_s = time.monotonic() - unavailable_since
                if waited_s > _UNAVAILABLE_S:
                    raise UnreachableError(str(error)) from None
                await asyncio.sleep(min(0.05 + waited_s / 4, 1.0))
            request.first_try = False

    async def ask_or_recall(self, request: Request) -> Reply:
        """For a question about the agents, whose answer is as good for the bags that follow at once."""
        key, now = request.SerializeToString(deterministic=True), time.monotonic()
        self._recalled = {key: it for key, it in self._recalled.items() if now < it[0] + _RECALL_S}
        if key not in self._recalled:
            self._recalled[key] = now, await self._asking.join(key, lambda: self.ask(request))
        return self._recalled[key][1]

    async def chunks(self, bag: str, data: Data) -> AsyncGenerator[bytes, None]:
        """The bytes, piece by piece. Raises StorageError at the end if they are not what their digest says."""
        if data.HasField("with_client"):
            raise NotFoundError(f"the output of bag {bag} went straight to its `run --pipe`; use --name to keep it")
        if data.inline:
            yield data.inline
        blob = data.blob
        if not blob.size_bytes:
            return
        checksum = hashlib.sha256()
        offsets = iter(range(0, blob.size_bytes, BATCH_BYTES))
        ahead: deque[asyncio.Task[Reply]] = deque()
        try:
            while True:
                for offset in itertools.islice(offsets, _DOWNLOADS_IN_FLIGHT - len(ahead)):
                    request = Request(bag=bag, get_blob=GetBlob(blob=blob, offset=offset))
                    ahead.append(asyncio.create_task(self.ask(request)))
                if not ahead:
                    break
                chunk = (await ahead.popleft()).blob_chunk.data
                checksum.update(chunk)
                yield chunk
        finally:
            await cancel_all(ahead)
        if checksum.digest() != blob.digest and not is_value(blob.digest):
            raise StorageError(f"a stored file of bag {bag} is damaged: its bytes do not match their checksum")

    async def read(self, bag: str, data: Data) -> bytes:
        """All of the bytes at once."""
        if not (data.blob.size_bytes or data.HasField("with_client")):
            return data.inline
        return b"".join([chunk async for chunk in self.chunks(bag, data)])

    async def connect(self) -> Connection:
        """The live connection. The first attempt fails at once; later ones keep trying for a while."""
        if self._closed:
            raise Error("the client is closed")
        if self._connection and not self._connection.trouble:
            return self._connection
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._reconnect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    async def replacement_of(self, broken: Connection) -> None:
        """Wait until some other request has connected anew."""
        while self._connection is broken:
            await self._reconnected.wait()

    def accompany(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Do some work until the session is closed."""
        self._companions.append(task := asyncio.create_task(work))
        return task

    async def close(self) -> None:
        self._closed = True
        await cancel_all(task for task in (*self._companions, self._connecting, self._refresher) if task)
        await self.hang_up()

    async def hang_up(self) -> None:
        """The next request connects anew."""
        if self._connection:
            await self._connection.close()

    async def _reconnect(self) -> Connection:
        broken = self._connection
        if broken:
            await broken.close()
            self._patience_s = min(2 * self._patience_s, _LAST_PATIENCE_S)
        deadline = time.monotonic() + (_RECONNECT_S if broken else 0)
        while True:
            addresses = list(dict.fromkeys([*await self._locate(), *self._fallbacks]))
            addresses.sort(key=lambda address: broken is not None and address == broken.address)
            try:
                self._connection = await self._dial(addresses)
                break
            except UnreachableError as error:
                if time.monotonic() < deadline:
                    await asyncio.sleep(0.2)
                elif broken:
                    raise UnreachableError(f"lost the mesh, and no other agent answers: {error}") from None
                else:
                    raise
        self._note_fallbacks(self._connection)
        self._reconnected.set()
        self._reconnected.clear()
        self._refresher = self._refresher or asyncio.create_task(self._refresh_fallbacks())
        return self._connection

    async def _dial(self, addresses: Sequence[str]) -> Connection:
        """The first agent to answer. Each address has a head start on the next."""
        waiting = deque(addresses)
        dials: list[asyncio.Task[Connection]] = []
        winner: Connection | None = None
        try:
            while waiting or not all(dial.done() for dial in dials):
                if waiting:
                    dials.append(asyncio.create_task(Connection.open(waiting.popleft(), self._key, self._patience_s)))
                done, _ = await asyncio.wait(
                    [dial for dial in dials if not dial.done()],
                    timeout=_DIAL_STAGGER_S if waiting else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                if winner := next((dial.result() for dial in done if not dial.exception()), None):
                    return winner
            return dials[0].result()
        finally:
            for outcome in await cancel_all(dials):
                if isinstance(outcome, Connection) and outcome is not winner:
                    await outcome.close()

    def _note_fallbacks(self, connection: Connection) -> None:
        self._fallbacks = list(dict.fromkeys([*connection.greeting.fallbacks, *self._fallbacks]))[:_MAX_FALLBACKS]

    async def _refresh_fallbacks(self) -> None:
        """Agents come and go, so those named at the start may all be gone when one is needed."""
        while connection := self._connection:
            await asyncio.sleep(_FALLBACKS_REFRESH_S)
            with contextlib.suppress(Broken, Error):
                await connection.greet()
                self._note_fallbacks(connection)
