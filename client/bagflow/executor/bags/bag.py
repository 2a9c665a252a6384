"""One unsealed bag of an Executor's calls, and the requests that concern it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import TYPE_CHECKING

from pyroaring import BitMap

from bagflow.errors import Error, InputError, NotFoundError, StorageError
from bagflow.executor.bags.surroundings import Surroundings
from bagflow.executor.calls import Call
from bagflow.pickling.packer import SharedBlob
from bagflow.submit.serving import serve_home
from bagflow.transport.remote import RemoteBag, is_running, list_bags, list_peers
from bagflow.transport.session import Session
from bagflow.transport.uploads import Upload
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Data, Result, Seal
from bagflow_proto.v1.client_pb2 import (
    Append,
    BagState,
    News,
    Nothing,
    Request,
    StartedCalls,
)

if TYPE_CHECKING:
    from bagflow.executor.bags.files import CallFiles

# A bag that nobody closes ends by itself, one lease after its client has gone.
_FAREWELL_S = 3.0

_log = logging.getLogger("bagflow")


class Batch:
    """The calls of one append, and the blobs that must precede it."""

    def __init__(self, bag: str) -> None:
        self.request = Request(bag=bag)
        self.calls: list[Call] = []
        self.unsent_blobs: dict[bytes, SharedBlob] = {}
        self.graph_bytes = 0  # of the calls that came from the graph

    def count_bytes(self, size_bytes: int) -> None:
        self.graph_bytes += size_bytes


class CallBag:
    """A bag of an Executor's calls, which the first of them creates on the mesh. Its coroutines run on one loop."""

    def __init__(
        self, spec: BagSpec, session: Session, surroundings: Surroundings, answer: Callable[[bytes], bytes]
    ) -> None:
        self.spec = spec
        self.slots = 0  # of the whole mesh
        self.total = 0
        self._session = session
        self._remote = RemoteBag(session, spec)
        self._surroundings = surroundings
        self._answer = answer  # to agents' questions
        self._files: CallFiles | None = None
        self._created = asyncio.Event()
        self._warnings: set[str] = set()

    async def close(self, cancel: bool) -> None:
        try:
            if self._created.is_set() and not self._surroundings.is_temporary:
                with contextlib.suppress(Error, TimeoutError):
                    async with asyncio.timeout(_FAREWELL_S):
                        if cancel:
                            await self._remote.cancel()
                        await self._remote.ask(append=Append(seal=Seal(), total=self.total))
                        await self._remote.ask(delivered=Nothing())
        finally:
            if self._files:
                self._files.close()

    def add(self, batch: Batch, calls: Sequence[Call]) -> None:
        """Number the calls. They keep their payloads, in case a large value is lost and must be computed again."""
        if not calls:
            return
        add_task, encrypt = batch.request.append.tasks.add, self._surroundings.packer.cipher.encrypt
        common, directories = self._surroundings.initializer_blobs, self._surroundings.outside
        for number, call in enumerate(calls, self.total + 1):
            task = add_task(number=number)
            task.values.append(encrypt(call.payload))
            if call.generation:
                task.values.append(b"%d" % call.generation)
            blobs = (*call.blobs, *common) if common else call.blobs
            if directories and (outside := directories.of_call(call.payload, blobs)):
                task.outside.extend(outside)
            for shared in blobs:
                blob = task.inputs.add().blob
                blob.digest, blob.size_bytes = shared.digest, shared.size_bytes
                if shared.data:
                    batch.unsent_blobs[shared.digest] = shared
            call.number = number
        batch.calls += calls
        self.total = batch.request.append.total = self.total + len(calls)

    async def append(self, request: Request, blobs: Sequence[SharedBlob]) -> Error | None:
        """Returns the error, if these calls cannot be sent but later ones may."""
        if request.append.tasks[0].number == 1:
            self._surroundings.complete(self.spec)
            serve_home(
                self._session,
                self.spec,
                roots=self._surroundings.roots,
                submitted=lambda: self.total,
                applied=lambda: self._files.applied() if self._files else b"",
                answer=self._answer,
            )
            await self._remote.ask(create=self.spec, first_try=True)
            self._created.set()
        elif not self._created.is_set():
            await self._created.wait()
        uploads = [
            Upload(Blob(digest=shared.digest, size_bytes=shared.size_bytes), shared.data)
            for shared in blobs
            if shared.data
        ]
        try:
            await self._session.ask(request, uploads)
        except (InputError, StorageError) as error:
            if not blobs:
                raise
            for task in request.append.tasks:  # empty tasks keep the numbers consecutive
                del task.values[:], task.inputs[:], task.after[:], task.input_values[:]
            await self._session.ask(request)
            return error
        for shared in blobs:
            shared.data = None
        return None

    async def gate(self, upto: int) -> StartedCalls:
        return (await self._remote.ask(gate_calls=upto)).started_calls

    async def cancel(self, numbers: Sequence[int]) -> None:
        await self._remote.cancel(pack(BitMap(numbers)))

    async def news(self) -> AsyncIterator[News]:
        """Goes on for ever, or raises an Error."""
        await self._created.wait()
        async for news in self._remote.news(with_results=True, keeps_open=True):
            if news.storage_trouble:
                self._warn(f"results cannot be recorded for now: {news.storage_trouble}")
            for name, why in news.status.paused_agents.items():
                self._warn(f"agent {name} was paused for these calls, as {why}")
            yield news
        state = BagState.Name(news.status.state).removeprefix("BAG_STATE_").lower()
        raise Error(f"bag {self.spec.id} has ended on the mesh as {state}")

    async def read(self, data: Data) -> bytes:
        return await self._session.read(self.spec.id, data)

    async def apply_changes(self, results: Sequence[Result]) -> dict[int, StorageError]:
        if self._files is None:
            from bagflow.executor.bags.files import CallFiles  # most Executors never need it

            self._files = CallFiles(self._remote, durable=not self._surroundings.is_temporary)
        return await self._files.apply(results)

    def chunks(self, data: Data) -> AsyncIterator[bytes]:
        return self._session.chunks(self.spec.id, data)

    async def count_slots(self) -> int:
        with contextlib.suppress(Error):
            peers = await list_peers(self._session)
            self.slots = sum(peer.agent.slots // (self.spec.needs.cores or 1) for peer in peers)
        return self.slots

    async def warn_if_stuck(self) -> None:
        with contextlib.suppress(Error):
            shares = (await self._remote.status()).shares
            if shares and all(share.unfit and not share.paused for share in shares):
                reasons = {share.unfit: share.agent for share in sorted(shares, key=lambda share: share.agent)}
                told = "; ".join(f"{agent}: {reason}" for reason, agent in list(reasons.items())[:3])
                self._warn(f"the calls are waiting for an agent that can run them ({told})")

    async def take_name(self, earlier_bags: Collection[str]) -> None:
        """An earlier run's bag is of no use without its key, and the calls of a killed run must not go on writing."""
        name = self.spec.name
        for bag in await list_bags(self._session, name):
            if (bag.spec.calls.first_bag or bag.bag) in earlier_bags:
                with contextlib.suppress(NotFoundError):
                    await RemoteBag(self._session, bag.spec).ask(forget={})
            elif bag.spec.name == name and bag.spec.HasField("command") and is_running(bag):
                raise InputError(f"a bag of commands named {name!r} is running; wait for it, or use another name")

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("bagflow: %s", text)
