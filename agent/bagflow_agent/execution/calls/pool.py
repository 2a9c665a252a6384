"""Keeps warm worker processes, each for one bag, and gives them batches of calls."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, NamedTuple

from bagflow_agent.effects import Start, Stop
from bagflow_agent.execution.calls.batch import Batch
from bagflow_agent.execution.calls.process import WorkerProcess
from bagflow_agent.execution.directories import Unfit, shared_directory
from bagflow_agent.execution.environment import bag_environment, gpu_environment
from bagflow_agent.execution.launcher import ShepherdLost
from bagflow_agent.execution.means import Means, fetch_patiently
from bagflow_agent.execution.workspace import NO_ROOM
from bagflow_proto.v1.bag_pb2 import Blob

# Long enough to read a notebook cell's result and run the next without importing everything again.
IDLE_S = 120.0
# So that two bags can take turns on every slot, and neither starts cold.
WORKERS_PER_SLOT = 2

_log = logging.getLogger(__name__)


class _Idle(NamedTuple):
    bag: str
    gpus: tuple[int, ...]
    since: float


class WorkerPool:
    def __init__(self, means: Means) -> None:
        self._means = means
        self._batches: dict[int, Batch] = {}
        self._fetching: dict[int, asyncio.Task[None]] = {}
        self._idle: dict[WorkerProcess, _Idle] = {}  # the longest idle comes first
        self._chores: set[asyncio.Task[None]] = set()
        self._trimming: asyncio.TimerHandle | None = None
        self._slots_seen = 1

    def start(self, effect: Start) -> None:
        self._slots_seen = max(self._slots_seen, effect.slot)
        batch = self._batches[effect.run] = Batch(effect, self._means.blobs, self._means.blame.report)
        self._do(self._perform(batch))

    def stop(self, effect: Stop) -> None:
        if batch := self._batches.get(effect.run):
            batch.stop()
        if fetching := self._fetching.get(effect.run):
            fetching.cancel()

    def release(self, bag: str) -> None:
        """No more of the bag's calls will come."""
        for worker in [worker for worker, idle in self._idle.items() if idle.bag == bag]:
            self._retire(worker)

    async def close(self) -> None:
        """Report nothing more. Closing the launcher then kills whatever is left."""
        if self._trimming is not None:
            self._trimming.cancel()
        for worker in list(self._idle):
            self._retire(worker)
        if self._chores and not self._batches:
            await asyncio.wait(self._chores)
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)

    async def _perform(self, batch: Batch) -> None:
        try:
            await self._run(batch)
        except Unfit as unfit:
            batch.refuse(unfit)
        except (OSError, LookupError, ShepherdLost) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                batch.refuse(Unfit(f"agent {self._means.agent_name} has too little room for the call: {error}"))
            else:
                batch.fail_first(f"cannot prepare the call: {error}")
        except Exception as error:  # the slot must not stay taken for ever
            _log.exception("running a call of bag %s", batch.start.spec.id)
            if batch.tasks:
                batch.fail_first(f"internal error: {error!r}")
        finally:
            del self._batches[batch.start.run]
        batch.end()

    async def _run(self, batch: Batch) -> None:
        start = batch.start
        worker = self._take_idle(start)
        is_fit = True
        try:
            needed = {file.blob.digest: file for task in batch.tasks for file in task.inputs}
            blobs = [file.blob for file in needed.values()]
            if worker is None and start.spec.calls.setup.HasField("blob"):
                blobs.append(start.spec.calls.setup.blob)
            if missing := [blob for blob in blobs if not self._means.blobs.has(blob.digest)]:
                await self._fetch_unless_stopped(start, missing)
            if worker is None and not batch.is_stopped:
                worker = await self._start_worker(start)
            if worker is not None and not batch.is_stopped:
                is_fit = False
                is_fit = await batch.run_on(worker, {digest.hex(): self._path(digest) for digest in needed})
        finally:
            if worker is not None and is_fit:
                self._idle[worker] = _Idle(start.spec.id, tuple(start.gpus), asyncio.get_running_loop().time())
                if self._trimming is None:
                    self._trim()
            elif worker is not None:
                worker.kill()
                self._retire(worker)

    async def _fetch_unless_stopped(self, start: Start, blobs: list[Blob]) -> None:
        fetching = asyncio.create_task(fetch_patiently(self._means.fetch, start.spec.id, blobs))
        self._fetching[start.run] = fetching
        try:
            await asyncio.wait([fetching])
        finally:
            self._fetching.pop(start.run).cancel()
        if not fetching.cancelled():
            fetching.result()

    def _take_idle(self, start: Start) -> WorkerProcess | None:
        wanted = (start.spec.id, tuple(start.gpus))
        for worker, idle in reversed(self._idle.items()):
            if idle[:2] == wanted and worker.is_connected:
                del self._idle[worker]
                return worker
        return None

    async def _start_worker(self, start: Start) -> WorkerProcess:
        for worker, idle in list(self._idle.items()):
            is_surplus = len(self._idle) + len(self._batches) > WORKERS_PER_SLOT * self._slots_seen
            if is_surplus or not set(idle.gpus).isdisjoint(start.gpus):  # an idle worker keeps its GPU's memory
                self._retire(worker)
        calls, means = start.spec.calls, self._means
        environment = bag_environment(start.spec, means.agent_name) | gpu_environment(means.allowance, start.gpus)
        directory = await asyncio.to_thread(shared_directory, calls.directory)
        setup = self._path(calls.setup.blob.digest) if calls.setup.HasField("blob") else calls.setup.inline
        return await WorkerProcess.start(means.launcher, means.work_dir, environment, directory, setup)

    def _path(self, digest: bytes) -> str:
        return str(self._means.blobs.path(digest).absolute())

    def _trim(self) -> None:
        loop = asyncio.get_running_loop()
        self._trimming = None
        for worker, idle in list(self._idle.items()):
            if loop.time() < idle.since + IDLE_S:
                self._trimming = loop.call_at(idle.since + IDLE_S, self._trim)
                return
            self._retire(worker)

    def _retire(self, worker: WorkerProcess) -> None:
        self._idle.pop(worker, None)
        self._do(worker.retire())

    def _do(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
