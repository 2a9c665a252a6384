"""The one unsealed bag that holds an Executor's calls, and the requests that concern it."""

import asyncio
import codecs
import contextlib
import logging
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence

from pyroaring import BitMap

from bagflow.errors import Error, InputError, StorageError
from bagflow.executor_calls import Call
from bagflow.pickling import Piece
from bagflow.pickling_modules import collect_sources
from bagflow.place import Place, as_input_error
from bagflow.uploads import Upload
from bagflow_agent.bags.tasksets import pack
from bagflow_agent.execution.calls import surroundings
from bagflow_agent.execution.directories import directory_fingerprint
from bagflow_agent.units import parse_duration, parse_pair, parse_size
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Data, Result, Seal, Version
from bagflow_proto.v1.client_pb2 import (
    BAG_STATE_RUNNING,
    Append,
    BagState,
    Cancel,
    ListBags,
    News,
    Nothing,
    Request,
    Watch,
)

# A bag that nobody closes ends by itself, one lease after its client has gone.
_FAREWELL_S = 3.0

_log = logging.getLogger("bagflow")


def make_spec(
    cores: int,
    gpus: int,
    memory: int | str | None,
    require: Mapping[str, str] | Iterable[str],
    attempts: int,
    timeout: float | str | None,
) -> BagSpec:
    for name, count, least in (("cores", cores, 1), ("gpus", gpus, 0), ("attempts", attempts, 1)):
        if not isinstance(count, int) or not least <= count < 2**31:
            raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}")
    spec = BagSpec(id=secrets.token_hex(6), attempts=attempts, dies_with_client=True)
    spec.needs.cores, spec.needs.gpus = cores, gpus
    with as_input_error("memory: "):
        spec.needs.memory_bytes = 0 if memory is None else parse_size(str(memory))
    with as_input_error("timeout: "):
        spec.timeout_s = 0 if timeout is None else parse_duration(str(timeout))
    with as_input_error("require: "):
        if not isinstance(require, Mapping):
            require = dict(map(parse_pair, [require] if isinstance(require, str) else require))
        spec.needs.labels.update({name: str(value) for name, value in require.items()})
    spec.calls.python = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
    return spec


class CallBag:
    """It comes to exist on the mesh with the first call. Its coroutines run on one loop."""

    def __init__(self, place: Place, spec: BagSpec) -> None:
        self.slots = 0  # of the whole mesh
        self._place = place
        self._spec = spec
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
            self._spec.submitted_unix_s = time.time()

    async def open(self) -> None:
        try:
            self._session = await self._place.open()
        except BaseException:
            await self._place.close()
            raise

    async def close(self, cancel: bool) -> None:
        try:
            if self._place.address and self._created.is_set():
                with contextlib.suppress(Error, TimeoutError):
                    async with asyncio.timeout(_FAREWELL_S):
                        if cancel:
                            await self._ask(Request(cancel=Cancel()))
                        await self._ask(Request(append=Append(seal=Seal(), total=self._total)))
                        await self._ask(Request(delivered=Nothing()))
        finally:
            await self._place.close()

    def prepare(self, calls: Sequence[Call]) -> tuple[int, Request, list[Piece]]:
        """Number the calls. Returns the first number, their request, and the pieces that must precede it."""
        request = Request()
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
            await self._ask(Request(create=self._spec, first_try=True), [self._setup])
            self._created.set()
        elif not self._created.is_set():
            await self._created.wait()
        uploads = [Upload(Blob(digest=piece.digest, size_bytes=piece.size_bytes), piece.data) for piece in pieces]
        try:
            await self._ask(request, uploads)
        except (InputError, StorageError) as error:
            if not pieces:
                raise
            for task in request.append.tasks:  # empty ones keep the numbers consecutive
                del task.values[:], task.inputs[:]
            await self._ask(request)
            return error
        for piece in pieces:
            piece.data = None
        return None

    async def withdraw(self, numbers: Sequence[int]) -> None:
        await self._ask(Request(cancel=Cancel(tasks=pack(BitMap(numbers)), unstarted_only=True)))

    async def news(self) -> AsyncIterator[News]:
        """Goes on for ever, or raises an Error."""
        await self._created.wait()
        seen = Version()
        while True:
            request = Request(bag=self._spec.id, watch=Watch(seen=seen, with_results=True, keeps_open=True))
            news = (await self._session.ask(request)).news
            seen = news.seen
            if news.storage_trouble:
                self._warn(f"results cannot be recorded for now: {news.storage_trouble}")
            yield news
            if news.status.state != BAG_STATE_RUNNING and not news.more:
                state = BagState.Name(news.status.state).removeprefix("BAG_STATE_").lower()
                raise Error(f"bag {self._spec.id} has ended on the mesh as {state}")

    async def read(self, data: Data) -> bytes:
        return await self._session.read(self._spec.id, data)

    async def show_output(self, result: Result) -> None:
        for data, stream in ((result.stdout, sys.stdout), (result.stderr, sys.stderr)):
            if stream is not None and data.ByteSize():
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                with contextlib.suppress(OSError, ValueError):  # a closed stream is no reason to lose the result
                    async for chunk in self._session.chunks(self._spec.id, data):
                        stream.write(decoder.decode(chunk))
                    stream.write(decoder.decode(b"", final=True))
                    stream.flush()

    async def count_slots(self) -> int:
        with contextlib.suppress(Error):
            peers = (await self._session.ask(Request(list_peers=Nothing()))).peers.peers
            self.slots = sum(peer.agent.slots // self._spec.needs.cores for peer in peers)
        return self.slots

    async def warn_if_stuck(self) -> None:
        with contextlib.suppress(Error):
            for status in (await self._session.ask(Request(list_bags=ListBags(id_or_name=self._spec.id)))).bags.bags:
                if status.shares and all(share.unfit and not share.paused for share in status.shares):
                    reasons = {share.unfit: share.agent for share in status.shares}
                    told = "; ".join(f"{agent}: {reason}" for reason, agent in sorted(reasons.items())[:3])
                    self._warn(f"the calls are waiting for an agent that can run them ({told})")

    async def _ask(self, request: Request, uploads: Sequence[Upload] = ()) -> None:
        request.bag = self._spec.id
        await self._session.ask(request, uploads)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("bagflow: %s", text)
