"""One stream to one agent, on which many requests are in flight at once."""

import asyncio
import itertools
import os
from collections import deque
from typing import TypeAlias

import grpc.aio

from bagflow.errors import Error, InputError, NotFoundError, StorageError, UnreachableError
from bagflow.transport.uploads import Upload
from bagflow_common.security import tls
from bagflow_proto import PROTOCOL_VERSION
from bagflow_proto.limits import MIB
from bagflow_proto.v1.client_pb2 import Failure, Greeting, Nothing, PutBlob, Reply, Request

_Call: TypeAlias = "grpc.aio.StreamStreamCall[bytes, Reply]"

_GREETING_TIMEOUT_S = 10.0
_CHUNK_BYTES = 2 * MIB
_CHUNKS_IN_FLIGHT = 3
_OFFER_DELAY_S = 0.05


class Broken(Exception):
    """The stream ended before the reply came."""


class Unavailable(UnreachableError):
    """The agent cannot serve the request just now, as between two keepers."""


_ERRORS: dict[int, type[Error]] = {
    Failure.KIND_REFUSED: InputError,
    Failure.KIND_NOT_FOUND: NotFoundError,
    Failure.KIND_UNAVAILABLE: Unavailable,
    Failure.KIND_STORAGE: StorageError,
}


class Connection:
    """A stream to one agent. It matches replies to requests, and is of no more use once it has broken."""

    def __init__(self, address: str, key: bytes, patience_s: float) -> None:
        self.address = address
        self.greeting = Greeting()
        self.trouble = ""  # why the stream has ended
        channel = tls.open_channel(address, key, patience_s=patience_s)
        self._channel: grpc.aio.Channel | None = channel
        # Requests are serialized as they are queued, so that their senders may change and repeat them.
        call: _Call = channel.stream_stream("/bagflow.v1.Mesh/Session", response_deserializer=Reply.FromString)()
        self._ids = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Reply]] = {}
        self._homes: list[str] = []  # offers that wait for the next request
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._uploading: dict[bytes, asyncio.Task[None]] = {}
        self._pumps = [asyncio.create_task(self._write(call)), asyncio.create_task(self._read(call))]

    @classmethod
    async def open(cls, address: str, key: bytes, patience_s: float) -> "Connection":
        """An agent that stays silent for `patience_s` counts as dead. Raises UnreachableError."""
        connection = cls(address, key, patience_s)
        try:
            await asyncio.wait_for(connection.greet(), _GREETING_TIMEOUT_S)
        except BaseException as error:
            trouble = connection.trouble or tls.Trouble.SILENT.value
            await connection.close()
            if not isinstance(error, Broken | TimeoutError | Error):
                raise
            cause = error if isinstance(error, Error) else trouble
            raise UnreachableError(f"cannot connect to {address}: {cause}") from None
        return connection

    @property
    def is_temporary(self) -> bool:
        """Whether a client on this machine started the agent, in which case it has no version of its own."""
        return not self.greeting.agent.version

    async def greet(self) -> None:
        self.greeting = (await self.send(Request(greeting=Greeting(protocol=PROTOCOL_VERSION)))).greeting

    def send(self, request: Request) -> asyncio.Future[Reply]:
        """Requests leave in the order of these calls. The future fails with Broken or an Error."""
        if self.trouble:
            raise Broken
        request.id = next(self._ids)
        request.homes[:], self._homes = self._homes, []
        future = self._awaited[request.id] = asyncio.get_running_loop().create_future()
        self._outbox.put_nowait(request.SerializeToString())
        return future

    def offer_home(self, bag: str) -> None:
        """This client answers for the bag's home. That is said with the next request, which mostly follows at once."""
        if not self._homes:
            asyncio.get_running_loop().call_later(_OFFER_DELAY_S, self._send_offers, self._homes)
        self._homes.append(bag)

    async def upload(self, upload: Upload) -> None:
        """Send what the agent lacks of a blob. Callers that want the same blob share one transfer."""
        digest = upload.blob.digest
        if digest not in self._uploading:
            transfer = self._uploading[digest] = asyncio.create_task(self._transfer(upload))
            transfer.add_done_callback(lambda _: _disregard(self._uploading.pop(digest)))
        await asyncio.shield(self._uploading[digest])

    async def close(self) -> None:
        self._end()
        # gRPC's polling thread lives as long as anything refers to a channel or a call.
        channel, pumps, self._channel, self._pumps = self._channel, self._pumps, None, []
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
        if channel:
            await channel.close()

    def _send_offers(self, homes: list[str]) -> None:
        if homes is self._homes and not self.trouble:
            self.send(Request(offer_home=Nothing())).cancel()

    async def _transfer(self, upload: Upload) -> None:
        blob = upload.blob
        in_flight: deque[asyncio.Future[Reply]] = deque()
        try:
            held = (await self.send(Request(put_blob=PutBlob(blob=blob)))).blob_chunk.offset
            for offset in range(held, blob.size_bytes, _CHUNK_BYTES):
                request = Request(put_blob=PutBlob(blob=blob, offset=offset))
                request.put_blob.data = upload.read(offset, _CHUNK_BYTES)  # a constructor would copy it once more
                in_flight.append(self.send(request))
                if len(in_flight) >= _CHUNKS_IN_FLIGHT:
                    await in_flight.popleft()
            while in_flight:
                held = (await in_flight.popleft()).blob_chunk.offset
        except (InputError, StorageError) as error:
            if not upload.path:
                raise
            raise type(error)(f"cannot send {os.fsdecode(upload.path)}: {error}") from None
        finally:
            for reply in in_flight:
                _disregard(reply)
        if held < blob.size_bytes:
            raise Unavailable(f"{self.address} kept only {held} of the {blob.size_bytes} bytes sent to it")

    async def _write(self, call: _Call) -> None:
        try:
            while True:
                await call.write(await self._outbox.get())
        except (grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
            pass  # the reader learns the cause

    async def _read(self, call: _Call) -> None:
        try:
            async for reply in call:
                future = self._awaited.pop(reply.id, None)
                if future is None or future.done():
                    continue
                if reply.HasField("failure"):
                    future.set_exception(_ERRORS.get(reply.failure.kind, Error)(reply.failure.message))
                else:
                    future.set_result(reply)
        except grpc.aio.AioRpcError as error:
            is_past_limit = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            self._end((is_past_limit and error.details()) or tls.trouble_of(error).value)
        finally:
            self._end()

    def _end(self, trouble: str = tls.Trouble.DROPPED.value) -> None:
        self.trouble = self.trouble or trouble
        awaited, self._awaited = self._awaited, {}
        for future in awaited.values():
            if not future.done():
                future.set_exception(Broken())


def _disregard(future: asyncio.Future[Reply] | asyncio.Future[None]) -> None:
    """Keep asyncio from logging a failure that nobody is left to hear of."""
    if not future.cancel() and not future.cancelled():
        future.exception()
