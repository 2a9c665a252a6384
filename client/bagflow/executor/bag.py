"""The one unsealed bag that holds an Executor's calls, and the requests that concern it."""

import asyncio
import contextlib
import logging
import os
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pyroaring import BitMap

from bagflow.connecting.target import MeshTarget
from bagflow.errors import Error, InputError, NotFoundError, StorageError
from bagflow.executor.calls import Call
from bagflow.executor.generations import Generations
from bagflow.executor.paths import OutsideDirectories
from bagflow.pickling.packer import Packer, SharedBlob
from bagflow.pickling.paths import paths_in
from bagflow.planning.options import new_spec
from bagflow.submit.serving import serve_home
from bagflow.transport.remote import RemoteBag, is_running, list_bags, list_peers
from bagflow.transport.uploads import Upload
from bagflow_common.files.directories import directory_fingerprint
from bagflow_common.software.description import running_software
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
    from bagflow.executor.files import CallFiles

# A bag that nobody closes ends by itself, one lease after its client has gone.
_FAREWELL_S = 3.0

_log = logging.getLogger("bagflow")


class WorkerOptions(NamedTuple):
    """The Executor's arguments that concern each worker."""

    initializer: Callable[..., object] | None = None
    initargs: Sequence[object] = ()
    calls_per_worker: int = 0


class CallBag:
    """The bag of an Executor's calls, which the first call creates on the mesh. Its coroutines run on one loop."""

    def __init__(
        self,
        target: MeshTarget,
        spec: BagSpec,
        packer: Packer,
        workers: WorkerOptions,
        answer: Callable[[bytes], bytes],
    ) -> None:
        self.slots = 0  # of the whole mesh
        self._target = target
        self._spec = spec
        spec.dies_with_client = True
        spec.calls.python = f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}"
        self._packer = packer
        self._workers = workers
        self._answer = answer  # to agents' questions
        self.generations = Generations(packer.cipher.key, workers.calls_per_worker)
        self._initializer_blobs: Sequence[SharedBlob] = ()
        self._roots: list[bytes] = []
        self._outside: OutsideDirectories | None = None
        self.total = 0
        self._files: CallFiles | None = None
        self._created = asyncio.Event()
        self._warnings: set[str] = set()

    def describe_surroundings(self) -> int:
        """Returns the generation of a call that is submitted now."""
        if not self._roots:  # at the first call, which is when a standard pool starts its workers
            if initializer := self._workers.initializer:
                packed = self._packer.pack(initializer, self._workers.initargs, {})
                self.generations.initializer, self._initializer_blobs = packed
            directory = self._spec.calls.directory
            directory.path = os.getcwdb()
            directory.fingerprint = directory_fingerprint(directory.path)
            directory.user_home = os.path.realpath(os.path.expanduser(b"~"))
            now = new_spec({})  # the script may have changed its locale or umask since it made the Executor
            self._spec.surroundings.CopyFrom(now.surroundings)
            if now.HasField("umask"):
                self._spec.umask = now.umask
            if self._target.address:  # temporary agents run from this very environment
                self._spec.software.CopyFrom(running_software())
            # Python reads the seed as it starts. With one seed, all workers put a set in one order.
            seed = os.environb.get(b"PYTHONHASHSEED", b"")
            self._spec.env.append(b"PYTHONHASHSEED=" + (seed if seed.isdigit() else b"%d" % secrets.randbits(32)))
            if self._target.address and directory.kind == directory.KIND_SUBMITTERS:
                common = [self.generations.script_directory, *paths_in(self.generations.initializer)]
                self._outside = OutsideDirectories(directory, common)
            self._roots = self.generations.roots()
        return self.generations.generation()

    def catch_up(self) -> bool:
        """Let later calls see the surroundings as they are now. Returns False if the directory has changed."""
        self.generations.catch_up()
        directory = self._spec.calls.directory
        return not self._roots or (directory.path, directory.fingerprint) == (os.getcwdb(), directory_fingerprint("."))

    async def open(self, earlier_bags: Collection[str] = ()) -> None:
        """`earlier_bags` are those of the earlier runs of a named Executor."""
        try:
            self._session = await self._target.open()
            self._remote = RemoteBag(self._session, self._spec)
            if self._spec.name and self._target.address:
                await self._take_name(earlier_bags)
        except BaseException:
            await self._target.close()
            raise

    async def close(self, cancel: bool) -> None:
        try:
            if self._target.address and self._created.is_set():
                with contextlib.suppress(Error, TimeoutError):
                    async with asyncio.timeout(_FAREWELL_S):
                        if cancel:
                            await self._remote.cancel()
                        await self._remote.ask(append=Append(seal=Seal(), total=self.total))
                        await self._remote.ask(delivered=Nothing())
        finally:
            if self._files:
                self._files.close()
            await self._target.close()

    def prepare(self, calls: Sequence[Call]) -> tuple[int, Request, list[SharedBlob]]:
        """Number the calls. Returns the first number, their request, and the blobs that must precede it."""
        request = Request(bag=self._spec.id)
        add_task, encrypt = request.append.tasks.add, self._packer.cipher.encrypt
        unsent: dict[bytes, SharedBlob] = {}
        first, common = self.total + 1, self._initializer_blobs
        for number, call in enumerate(calls, first):
            task = add_task(number=number)
            task.values.append(encrypt(call.payload))
            if call.generation:
                task.values.append(b"%d" % call.generation)
            blobs = (*call.blobs, *common) if common else call.blobs
            if self._outside and (outside := self._outside.of_call(call.payload, blobs)):
                task.outside.extend(outside)
            for shared in blobs:
                blob = task.inputs.add().blob
                blob.digest, blob.size_bytes = shared.digest, shared.size_bytes
                if shared.data:
                    unsent[shared.digest] = shared
            call.payload, call.blobs = b"", ()
        self.total = request.append.total = self.total + len(calls)
        return first, request, list(unsent.values())

    async def append(self, request: Request, blobs: Sequence[SharedBlob]) -> Error | None:
        """Returns the error, if these calls cannot be sent but later ones may."""
        if request.append.tasks[0].number == 1:
            serve_home(
                self._session,
                self._spec,
                roots=self._roots,
                submitted=lambda: self.total,
                applied=lambda: self._files.applied() if self._files else b"",
                answer=self._answer,
            )
            await self._remote.ask(create=self._spec, first_try=True)
            self._created.set()
        elif not self._created.is_set():
            await self._created.wait()
        uploads = [Upload(Blob(digest=shared.digest, size_bytes=shared.size_bytes), shared.data) for shared in blobs]
        try:
            await self._session.ask(request, uploads)
        except (InputError, StorageError) as error:
            if not blobs:
                raise
            for task in request.append.tasks:  # empty tasks keep the numbers consecutive
                del task.values[:], task.inputs[:]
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
        raise Error(f"bag {self._spec.id} has ended on the mesh as {state}")

    async def read(self, data: Data) -> bytes:
        return await self._session.read(self._spec.id, data)

    async def apply_changes(self, results: Sequence[Result]) -> dict[int, StorageError]:
        if self._files is None:
            from bagflow.executor.files import CallFiles  # most Executors never need it

            self._files = CallFiles(self._remote, durable=bool(self._target.address))
        return await self._files.apply(results)

    def chunks(self, data: Data) -> AsyncIterator[bytes]:
        return self._session.chunks(self._spec.id, data)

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

    async def _take_name(self, earlier_bags: Collection[str]) -> None:
        """An earlier run's bag is of no use without its key, and the calls of a killed run must not go on writing."""
        name = self._spec.name
        for bag in await list_bags(self._session, name):
            if bag.bag in earlier_bags:
                with contextlib.suppress(NotFoundError):
                    await RemoteBag(self._session, bag.spec).ask(forget={})
            elif bag.spec.name == name and bag.spec.HasField("command") and is_running(bag):
                raise InputError(f"a bag of commands named {name!r} is running; wait for it, or use another name")

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning("bagflow: %s", text)
