"""The one unsealed bag that holds an Executor's calls, and the requests that concern it."""

import asyncio
import codecs
import contextlib
import contextvars
import logging
import os
import sys
from collections.abc import AsyncIterator, Sequence

from pyroaring import BitMap

from bagflow.errors import Error, InputError, StorageError
from bagflow.executor_calls import Call
from bagflow.pickling import Piece
from bagflow.pickling_modules import collect_sources
from bagflow.place import Place
from bagflow.remote import RemoteBag, list_peers
from bagflow.uploads import Upload
from bagflow_agent.bags.tasksets import pack
from bagflow_agent.execution.calls import surroundings
from bagflow_agent.execution.directories import directory_fingerprint
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Data, Result, Seal
from bagflow_proto.v1.client_pb2 import (
    Append,
    BagState,
    Cancel,
    News,
    Nothing,
    Request,
)

# A bag that nobody closes ends by itself, one lease after its client has gone.
_FAREWELL_S = 3.0

_log = logging.getLogger("bagflow")


class CallBag:
    """It comes to exist on the mesh with the first call. Its coroutines run on one loop."""

    def __init__(self, place: Place, spec: BagSpec) -> None:
        self.slots = 0  # of the whole mesh
        self._place = place
        self._spec = spec
        spec.dies_with_client = True
        spec.calls.python = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
        self._sources = collect_sources()  # early, before the files are edited
        self._setup: Upload | None = None
        self._total = 0
        self._created = asyncio.Event()
        self._warnings: set[str] = set()

    def describe_surroundings(self) -> None:
        """At the first call, which is when a standard pool starts its workers."""
        if self._setup is None:
            directory = self._spec.calls.directory
            directory.path = os.getcwdb()
            directory.fingerprint = directory_fingerprint(directory.path)
            if seed := os.environb.get(b"PYTHONHASHSEED"):  # read before a worker can set it
                self._spec.env.append(b"PYTHONHASHSEED=" + seed)
            self._setup = Upload.of_bytes(surroundings.describe(self._sources))
            self._spec.calls.setup.blob.CopyFrom(self._setup.blob)

    async def open(self) -> None:
        try:
            self._session = await self._place.open()
            self._remote = RemoteBag(self._session, self._spec)
        except BaseException:
            await self._place.close()
            raise

    async def close(self, cancel: bool) -> None:
        try:
            if self._place.address and self._created.is_set():
                with contextlib.suppress(Error, TimeoutError):
                    async with asyncio.timeout(_FAREWELL_S):
                        if cancel:
                            await self._remote.cancel()
                        await self._remote.ask(append=Append(seal=Seal(), total=self._total))
                        await self._remote.ask(delivered=Nothing())
        finally:
            await self._place.close()

    def prepare(self, calls: Sequence[Call]) -> tuple[int, Request, list[Piece]]:
        """Number the calls. Returns the first number, their request, and the pieces that must precede it."""
        request = Request(bag=self._spec.id)
        add_task = request.append.tasks.add
        unsent: dict[bytes, Piece] = {}
        first = self._total + 1
        for number, call in enumerate(calls, first):
            task = add_task(number=number)
            task.values.append(call.payload)
            for piece in call.pieces:
                blob = task.inputs.add().blob
                blob.digest, blob.size_bytes = piece.digest, piece.size_bytes
                if piece.data:
                    unsent[piece.digest] = piece
            call.payload, call.pieces = b"", ()
        self._total = request.append.total = self._total + len(calls)
        return first, request, list(unsent.values())

    async def append(self, request: Request, pieces: Sequence[Piece]) -> Error | None:
        """Returns the error, if these calls cannot be sent but later ones may."""
        if request.append.tasks[0].number == 1:
            assert self._setup is not None
            await self._remote.ask([self._setup], create=self._spec, first_try=True)
            self._created.set()
        elif not self._created.is_set():
            await self._created.wait()
        uploads = [Upload(Blob(digest=piece.digest, size_bytes=piece.size_bytes), piece.data) for piece in pieces]
        try:
            await self._session.ask(request, uploads)
        except (InputError, StorageError) as error:
            if not pieces:
                raise
            for task in request.append.tasks:  # empty ones keep the numbers consecutive
                del task.values[:], task.inputs[:]
            await self._session.ask(request)
            return error
        for piece in pieces:
            piece.data = None
        return None

    async def withdraw(self, numbers: Sequence[int]) -> None:
        await self._remote.ask(cancel=Cancel(tasks=pack(BitMap(numbers)), unstarted_only=True))

    async def news(self) -> AsyncIterator[News]:
        """Goes on for ever, or raises an Error."""
        await self._created.wait()
        async for news in self._remote.news(with_results=True, keeps_open=True):
            if news.storage_trouble:
                self._warn(f"results cannot be recorded for now: {news.storage_trouble}")
            yield news
        state = BagState.Name(news.status.state).removeprefix("BAG_STATE_").lower()
        raise Error(f"bag {self._spec.id} has ended on the mesh as {state}")

    async def read(self, data: Data) -> bytes:
        return await self._session.read(self._spec.id, data)

    async def show_output(self, result: Result, context: contextvars.Context) -> None:
        for data, stream in ((result.stdout, sys.stdout), (result.stderr, sys.stderr)):
            if stream is not None and data.ByteSize():
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                with contextlib.suppress(OSError, ValueError):  # a closed stream is no reason to lose the result
                    async for chunk in self._session.chunks(self._spec.id, data):
                        context.run(stream.write, decoder.decode(chunk))
                    context.run(stream.write, decoder.decode(b"", final=True))
                    stream.flush()

    async def count_slots(self) -> int:
        with contextlib.suppress(Error):
            peers = await list_peers(self._session)
            self.slots = sum(peer.agent.slots // (self._spec.needs.cores or 1) for peer in peers)
        return self.slots

    async def warn_if_stuck(self) -> None:
        with contextlib.suppress(Error):
            shares = (await self._remote.status()).shares
            if shares and all(share.unfit and not share.paused for share in shares):
                reasons = {share.unfit: share.agent for share in sorted(shares, key=lambda share: share.agent)}
                told = "; ".join(f"{agent}: {reason}" for reason, agent in list(reasons.items())[:3])
                self._warn(f"the calls are waiting for an agent that can run them ({told})")

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("bagflow: %s", text)
