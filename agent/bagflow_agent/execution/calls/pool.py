"""Keeps warm worker processes, each for one Executor, and gives them batches of calls."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pyroaring import BitMap

from bagflow_agent.core.effects import Start, Stop
from bagflow_agent.core.shared.entries import inputs_of
from bagflow_agent.execution.calls.batch import CallBatch
from bagflow_agent.execution.calls.blobs import DecryptedBlobs
from bagflow_agent.execution.calls.process import WorkerProcess
from bagflow_agent.execution.environment import bag_umask, gpu_environment
from bagflow_agent.execution.launcher import ShepherdLost
from bagflow_agent.execution.launching.messages import PartialOutput
from bagflow_agent.execution.mirror.home import Withheld
from bagflow_agent.execution.mirror.mirror import Mirror
from bagflow_agent.execution.services import Services, fetch_patiently
from bagflow_agent.execution.software.preparation import BagSoftware
from bagflow_agent.execution.workspace import NO_ROOM
from bagflow_common.calls.client_link import ClientLink
from bagflow_common.files.directories import Unfit, shared_directory
from bagflow_proto.v1.bag_pb2 import Blob, Directory

# Long enough to read a notebook cell's result and run the next without importing everything again.
IDLE_S = 120.0
# So that two bags can take turns on every slot, and neither starts cold.
WORKERS_PER_SLOT = 2
# What a shorter call prints comes with its result.
_LONG_CALL_S = 0.1

_log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _ServedBag:
    """What only an agent that runs a bag's calls has of it, and only until the bag has no more work here."""

    client: ClientLink
    blobs: DecryptedBlobs
    # Bags can share a worker if they agree in this: their Executor, and the cores that set its thread counts.
    kin: tuple[str, int]
    started: BitMap = field(default_factory=BitMap)  # by batches that have ended
    batches: int = 0
    is_freed: bool = False


class _Idle(NamedTuple):
    """What an idle worker is fit for, and since when it has waited."""

    bag: _ServedBag
    generation: int
    gpus: tuple[int, ...]
    since: float


class WorkerPool:
    """Performs the `Start` and `Stop` effects of bags of calls."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._bags: dict[str, _ServedBag] = {}
        self._batches: dict[int, CallBatch] = {}
        self._fetching: dict[int, asyncio.Task[None]] = {}
        self._idle: dict[WorkerProcess, _Idle] = {}  # the longest idle comes first
        self._mirrors: set[Mirror] = set()  # each is one worker's
        self._jobs: set[asyncio.Task[None]] = set()
        self._trimming: asyncio.TimerHandle | None = None
        self._watching: asyncio.TimerHandle | None = None
        self._slots_seen = 1

    def start(self, effect: Start) -> None:
        self._slots_seen = max(self._slots_seen, effect.slot)
        batch = self._batches[effect.run] = CallBatch(effect, self._services)
        services = self._services
        if (bag := self._bags.get(effect.spec.id)) is None:
            client = ClientLink(services.homes.of(effect.spec).ask)
            kin = effect.spec.calls.first_bag or effect.spec.id, effect.spec.needs.cores or 1
            bag = self._bags[effect.spec.id] = _ServedBag(
                client, DecryptedBlobs(services.blobs, services.work_dir), kin
            )
        bag.batches += 1
        self._spawn(self._perform(batch, bag))
        if self._watching is None:
            self._watching = asyncio.get_running_loop().call_later(_LONG_CALL_S, self._watch_long_calls)

    def stop(self, effect: Stop) -> None:
        if batch := self._batches.get(effect.run):
            batch.stop()
        if fetching := self._fetching.get(effect.run):
            fetching.cancel()

    def peek(self, run: int, task: int, stderr: bool, offset: int) -> PartialOutput:
        return self._batches[run].peek(task, stderr, offset) if run in self._batches else PartialOutput()

    def gate(self, bag_id: str, upto: int) -> BitMap:
        """From now on, calls up to that number need the client's consent. Returns those that have started."""
        if (bag := self._bags.get(bag_id)) is None:
            return BitMap()  # the client will say so when it is first asked for anything
        bag.client.gate(upto)
        started = bag.started.copy()
        for batch in self._batches.values():
            if batch.start.spec.id == bag_id:
                batch.take_back_unstarted()
                started.update(batch.started())
        return started

    def free(self, bag: str) -> None:
        """No more of the bag's calls will come."""
        if freed := self._bags.pop(bag, None):
            freed.is_freed = True
            self._clear_away(freed)

    async def close(self) -> None:
        """Report nothing more. Closing the launcher then kills whatever is left."""
        for timer in (self._trimming, self._watching):
            if timer is not None:
                timer.cancel()
        for bag in list(self._bags):
            self.free(bag)
        if self._jobs and not self._batches:
            await asyncio.wait(self._jobs)
        for job in self._jobs:
            job.cancel()
        await asyncio.gather(*self._jobs, return_exceptions=True)
        await asyncio.gather(*map(self._close_mirror, list(self._mirrors)))

    async def _perform(self, batch: CallBatch, bag: _ServedBag) -> None:
        try:
            await self._run(batch, bag)
        except Unfit as unfit:
            batch.refuse(unfit)
        except (OSError, LookupError, ShepherdLost, Withheld) as error:
            if getattr(error, "errno", None) in NO_ROOM:
                batch.refuse(Unfit(f"agent {self._services.agent_name} has too little room for the call: {error}"))
            else:
                batch.fail_first(f"cannot prepare the call: {error}")
        except Exception as error:  # the slot must not stay taken for ever
            _log.exception("running a call of bag %s", batch.start.spec.id)
            if batch.tasks:
                batch.fail_first(f"internal error: {error!r}")
        finally:
            del self._batches[batch.start.run]
            self._services.leases.end(batch.start.run)
            bag.started.update(batch.started())
            bag.batches -= 1
            if bag.is_freed:
                self._clear_away(bag)
        batch.end()

    async def _run(self, batch: CallBatch, bag: _ServedBag) -> None:
        start, leases = batch.start, self._services.leases
        if naming := [task for task in batch.tasks if task.outside]:
            batch.lacks_named_directory = not await self._services.mirrors.of(start.spec).sharing.has_all_named(naming)
        worker = self._take_idle(batch, bag)
        is_fit = True
        blobs = [file.blob for file in inputs_of(batch.tasks)] + batch.parents.blobs
        # A worker starts while its first values come.
        coming = asyncio.create_task(self._prefetch_values(batch)) if worker is None and batch.parents else None
        try:
            with bag.blobs.held(blobs):
                if worker is None or bag.blobs.unopened(blobs) or not bag.client.has_config:
                    await self._unless_stopped(batch, self._fetch(batch, bag, blobs))
                if worker is None and batch.tasks and not batch.is_stopped:
                    software = self._services.software.of(start.spec, start.tasks)
                    await self._unless_stopped(batch, self._prepare(batch, software))
                    if not batch.is_stopped:
                        worker = await self._start_worker(batch, bag, software)
                if batch.parents and batch.parents.missing():
                    await self._unless_stopped(batch, self._fetch_values(batch))
                if bag.client.gated_upto and any(task.number <= bag.client.gated_upto for task in batch.tasks):
                    await self._unless_stopped(batch, batch.await_consent(bag.client))
                if worker is not None and batch.tasks and not (batch.is_stopped or leases.has_lapsed(start.run)):
                    is_fit = False
                    with leases.enforced(start.run, worker, worker.is_in_shared_directory or bool(naming)):
                        is_fit = await batch.run_on(worker, bag.client.cipher, bag.blobs.contents(blobs))
        finally:
            if coming is not None:
                coming.cancel()
            if worker is not None and is_fit and worker.calls_left > 0:
                self._idle[worker] = _Idle(bag, batch.generation, tuple(start.gpus), asyncio.get_running_loop().time())
                if self._trimming is None:
                    self._trim()
            elif worker is not None:
                if not is_fit:
                    worker.kill()
                self._retire(worker)

    async def _fetch(self, batch: CallBatch, bag: _ServedBag, blobs: list[Blob]) -> None:
        await bag.client.config(batch.generation)
        unopened = bag.blobs.unopened(blobs)
        if missing := [blob for blob in unopened if not self._services.blobs.has(blob.digest)]:
            await fetch_patiently(self._services.fetch, batch.start.spec.id, missing)
        for blob in unopened:
            await bag.blobs.open(blob, bag.client.cipher)

    async def _prefetch_values(self, batch: CallBatch) -> None:
        with contextlib.suppress(LookupError, OSError):  # `_fetch_values` will meet that again
            await self._services.fetch(batch.start.spec.id, batch.parents.missing())

    async def _fetch_values(self, batch: CallBatch) -> None:
        try:
            await self._services.fetch(batch.start.spec.id, batch.parents.missing())
        except LookupError:
            batch.give_up_on_missing_values()

    async def _prepare(self, batch: CallBatch, software: BagSoftware) -> None:
        await software.prepare()
        if not software.is_complete:
            home = batch.start.spec.calls.directory
            if not _needs_mirror(batch, software, await asyncio.to_thread(shared_directory, home) is not None):
                await software.complete()

    async def _unless_stopped(self, batch: CallBatch, fetch: Coroutine[Any, Any, None]) -> None:
        if batch.is_stopped:
            fetch.close()
            return
        fetching = self._fetching[batch.start.run] = asyncio.create_task(fetch)
        try:
            await asyncio.wait([fetching])
        finally:
            self._fetching.pop(batch.start.run).cancel()
        if not fetching.cancelled():
            fetching.result()

    def _take_idle(self, batch: CallBatch, bag: _ServedBag) -> WorkerProcess | None:
        wanted = (bag.kin, batch.generation, tuple(batch.start.gpus))
        for worker, idle in reversed(self._idle.items()):
            # A mirror shows one bag's view of the files.
            suits = idle.bag is bag if worker.mirror else not batch.lacks_named_directory
            if suits and (idle.bag.kin, *idle[1:3]) == wanted and worker.is_connected:
                del self._idle[worker]
                return worker
        return None

    async def _start_worker(self, batch: CallBatch, bag: _ServedBag, software: BagSoftware) -> WorkerProcess:
        start, services = batch.start, self._services
        for worker, idle in list(self._idle.items()):
            is_surplus = len(self._idle) + len(self._batches) > WORKERS_PER_SLOT * self._slots_seen
            is_outdated = idle.bag.kin == bag.kin and idle.generation < batch.generation
            # An idle worker keeps its GPU's memory.
            if is_surplus or is_outdated or not set(idle.gpus).isdisjoint(start.gpus):
                self._retire(worker)
        config = await bag.client.config(batch.generation)
        environment = software.worker_environment() | gpu_environment(services.allowance, start.gpus)
        home = start.spec.calls.directory
        launcher, directory = services.launcher, await asyncio.to_thread(shared_directory, home)
        mirror = root = None
        is_shared = directory is not None
        if _needs_mirror(batch, software, is_shared):
            mirror = await services.mirrors.take(start.spec, is_shared, software)
            self._mirrors.add(mirror)
            mirror.begin([batch.tasks[0]])  # a starting worker already looks at files
            launcher, directory = mirror.launcher, mirror.directory
            environment |= mirror.variables
            root = os.fsdecode(mirror.root)
        else:
            environment |= await software.complete()
            if start.spec.name:
                launcher = await services.tracers.worker_launcher() or launcher
        find_module = functools.partial(bag.client.module, batch.generation)
        try:
            worker = await WorkerProcess.start(
                launcher,
                services.work_dir,
                software.python,
                environment,
                bag_umask(start.spec),
                directory,
                (config.surroundings, root, bool(start.spec.name), config.key),
                find_module,
            )
        except Exception:
            services.tracers.stop_launcher(launcher)
            await self._close_mirror(mirror)
            raise
        worker.calls_left = config.calls_per_worker or worker.calls_left
        worker.mirror, worker.is_in_shared_directory = mirror, is_shared
        return worker

    async def _close_mirror(self, mirror: Mirror | None) -> None:
        if mirror is not None:
            await mirror.close()
            self._mirrors.discard(mirror)

    def _clear_away(self, bag: _ServedBag) -> None:
        for worker in [worker for worker, idle in self._idle.items() if idle.bag is bag]:
            self._retire(worker)
        if not bag.batches:
            bag.client.close()
            self._spawn(bag.blobs.close())

    def _watch_long_calls(self) -> None:
        """One timer serves all batches, so that a short call pays nothing."""
        for batch in self._batches.values():
            if bag := self._bags.get(batch.start.spec.id):
                batch.watch_if_long(bag.client, _LONG_CALL_S)
        loop = asyncio.get_running_loop()
        self._watching = loop.call_later(_LONG_CALL_S, self._watch_long_calls) if self._batches else None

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
        self._spawn(self._retire_with_mirror(worker))

    async def _retire_with_mirror(self, worker: WorkerProcess) -> None:
        await worker.retire()
        self._services.tracers.stop_launcher(worker.launcher)
        await self._close_mirror(worker.mirror)

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(job)
        self._jobs.add(task)
        task.add_done_callback(self._jobs.discard)


def _needs_mirror(batch: CallBatch, software: BagSoftware, is_shared: bool) -> bool:
    lacks_something = batch.lacks_named_directory or bool(software.lacked_sources) or not is_shared
    return lacks_something and batch.start.spec.calls.directory.kind == Directory.KIND_SUBMITTERS
