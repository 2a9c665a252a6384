"""Brings the packages that one bag needs into its replica."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from bagflow_agent.execution.mirror.home import Home
from bagflow_agent.execution.software.replication.cache import SoftwareCache, chunks_of
from bagflow_agent.execution.software.replication.installing import Installer
from bagflow_agent.execution.software.replication.replica import CopiedEnvironment
from bagflow_common.software.addresses import SOURCES, address_of
from bagflow_common.software.inventory import Inventory
from bagflow_common.software.requirements import with_requirements
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.software_pb2 import ArchiveIndex, Manifest, Package

_FETCHES_AT_ONCE = 8
_THREADS = 2  # the agent's other work needs the rest of its pool

_Arguments = TypeVarTuple("_Arguments")
_Value = TypeVar("_Value")


async def in_thread_to_end(change: Callable[[*_Arguments], _Value], *arguments: *_Arguments) -> _Value:
    """Even a cancelled caller waits, or the thread would still write in a replica that the next bag has opened."""
    thread = asyncio.ensure_future(asyncio.to_thread(change, *arguments))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.gather(thread, return_exceptions=True)
        raise


class PackageFetcher:
    """A package comes from the cache, the agent's own environment, the bag's home or uv, whichever has it first.

    Each bag has its own, since one whose client is away must not hold up another that needs the same package.
    """

    def __init__(
        self,
        home: Home,
        task: Task,
        manifest: Manifest,
        replica: CopiedEnvironment,
        cache: SoftwareCache,
        installer: Installer,
        own_inventory: Callable[[], Awaitable[Inventory]],
    ) -> None:
        self._home = home
        self._task = task
        self._manifest = manifest
        self._replica = replica
        self._cache = cache
        self._installer = installer
        self._own_inventory = own_inventory
        self._jobs: dict[bytes, asyncio.Task[None]] = {}
        self._fetches = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._threads = asyncio.Semaphore(_THREADS)
        self.sources_key = b""

    async def bring(self, packages: Iterable[Package]) -> None:
        """What they require follows in the background. Raises Unfit, Withheld, ShepherdLost and OSError."""
        wanted = [package for package in packages if package.key not in self._replica.linked]
        jobs = [self._job_for(package) for package in wanted]
        for package in with_requirements(self._manifest, wanted):
            if package.key not in self._replica.linked:
                self._job_for(package)
        for package, job in zip(wanted, jobs, strict=True):
            with self._home.preparing(package.name):
                await asyncio.shield(job)

    async def stored(self, package: Package) -> ArchiveIndex:
        """Have it in the cache."""
        key = self._installer.key_of(package)
        async with self._threads:
            if (index := await asyncio.to_thread(self._cache.use, key)) is not None:
                return index
        if key != package.key:
            async with self._threads:
                return await self._installer.install(package, self._replica.prefix + b"/bin/python")
        if key in (own := await self._own_inventory()):
            with contextlib.suppress(OSError):  # the home's copy will do
                archive = await asyncio.to_thread(own.archive, key)
                async with self._threads:
                    return await asyncio.to_thread(self._cache.add, key, archive.chunks(), archive.size_bytes)
        async with self._fetches:
            content = await self._home.software(self._task, address_of(key))
            return await self._unpack(key, content.data, content.file.size_bytes)

    async def copy_sources(self) -> bytes:
        """Returns the folder under which the editable packages lie at their full paths."""
        with self._home.preparing("the editable packages"):
            content = await self._home.software(self._task, SOURCES)
            if not self.sources_key:
                self.sources_key = content.file.digest
                self._cache.retain([self.sources_key])
            if await asyncio.to_thread(self._cache.use, self.sources_key) is None:
                await self._unpack(self.sources_key, content.data, content.file.size_bytes)
        return self._cache.files_of(self.sources_key)

    async def close(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        await asyncio.gather(*self._jobs.values(), return_exceptions=True)
        self._cache.stop_retaining([self.sources_key])

    def _job_for(self, package: Package) -> asyncio.Task[None]:
        job = self._jobs.get(package.key)
        if job is None or (job.done() and not job.cancelled() and job.exception()):
            job = self._jobs[package.key] = asyncio.create_task(self._bring(package))
        return job

    async def _bring(self, package: Package) -> None:
        index = await self.stored(package)
        async with self._threads:
            await in_thread_to_end(self._replica.link, package, self._installer.key_of(package), index)

    async def _unpack(self, key: bytes, data: bytes | Path, size_bytes: int) -> ArchiveIndex:
        async with self._threads:
            chunks = [data] if isinstance(data, bytes) else chunks_of(data)
            return await asyncio.to_thread(self._cache.add, key, chunks, size_bytes)
