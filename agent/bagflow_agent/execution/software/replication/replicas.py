"""Opens a replica for a bag, and keeps its packages from eviction while the bag has work here."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Sequence

from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.mirror.home import Home
from bagflow_agent.execution.software.own_packages import bagflow_locations
from bagflow_agent.execution.software.replication.cache import SoftwareCache, chunks_of
from bagflow_agent.execution.software.replication.fetching import PackageFetcher, in_thread_to_end
from bagflow_agent.execution.software.replication.installing import Installer
from bagflow_agent.execution.software.replication.interpreters import Interpreter
from bagflow_agent.execution.software.replication.replica import CopiedEnvironment
from bagflow_common.software.addresses import MANIFEST
from bagflow_common.software.description import running_software
from bagflow_common.software.inventory import Inventory
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Software, Task
from bagflow_proto.v1.software_pb2 import Manifest, Package

_KEY_BYTES = 8


class OwnEnvironment:
    """The agent's own packages, scanned at most once for a bag."""

    def __init__(self) -> None:
        self._inventory: Inventory | None = None
        self._scanning = asyncio.Lock()

    async def inventory(self) -> Inventory:
        async with self._scanning:
            if self._inventory is None:
                self._inventory = await asyncio.to_thread(lambda: Inventory(running_software()))
        return self._inventory

    async def equals(self, software: Software, manifest: Manifest) -> bool:
        own = (inventory := await self.inventory()).software
        is_alike = (own.python, own.machine) == (software.python, software.machine)
        return is_alike and inventory.manifest.digest == manifest.digest and not (own.sources or software.sources)


class Replicated:
    """A replica as one bag uses it. Its methods raise Unfit, Withheld, ShepherdLost and OSError."""

    def __init__(
        self, manifest: Manifest, replica: CopiedEnvironment, interpreter: Interpreter, fetcher: PackageFetcher
    ) -> None:
        self.prefix = replica.prefix
        self.interpreter = interpreter
        self.fetcher = fetcher
        self._manifest = manifest
        self._replica = replica
        self._by_root = {
            os.path.join(self.prefix, root.path): package for package in manifest.packages for root in package.roots
        }

    def absent_paths(self) -> list[bytes]:
        linked = self._replica.linked
        return [path for path, package in self._by_root.items() if package.key not in linked]

    async def bring(self, path: bytes) -> None:
        await self.fetcher.bring([self._by_root[path]])

    @property
    def is_complete(self) -> bool:
        return len(self._replica.linked) > len(self._manifest.packages)  # the metadata is linked too

    async def complete(self) -> None:
        await self.fetcher.bring(self._manifest.packages)


class Replicas:
    """Those that bags are using, so that two bags with one environment link each package once."""

    def __init__(self, cache: SoftwareCache, launcher: Launcher) -> None:
        self._cache = cache
        self._launcher = launcher
        self._open: dict[bytes, CopiedEnvironment] = {}
        self._uses: dict[Replicated, list[bytes]] = {}  # the keys that each retains, its replica's first

    async def open(self, spec: BagSpec, manifest: Manifest, home: Home, task: Task) -> Replicated | None:
        """None if the agent's own environment is equal. Otherwise call `close` with the result."""
        software = spec.software
        interpreter = await asyncio.to_thread(Interpreter, software)
        installer, own = Installer(self._cache, self._launcher, interpreter), OwnEnvironment()
        key = _replica_key(spec, manifest, interpreter)
        while key in self._open and await asyncio.to_thread(self._open[key].was_changed):
            key = hashlib.sha256(key).digest()[:_KEY_BYTES]
        folder = await asyncio.to_thread(self._cache.replica_folder, key)
        # A setup line may install packages, and must not do that to the agent's own environment.
        if not (spec.HasField("setup") or os.path.isdir(folder)) and await own.equals(software, manifest):
            return None
        replica = self._open.get(key) or CopiedEnvironment(self._cache, folder, software, manifest, interpreter)
        fetcher = PackageFetcher(home, task, manifest, replica, self._cache, installer, own.inventory)
        replicated = Replicated(manifest, replica, interpreter, fetcher)
        self._open[key] = replica
        self._uses[replicated] = [key, manifest.metadata.key, *map(installer.key_of, manifest.packages)]
        self._cache.retain(self._uses[replicated])
        try:
            if not await asyncio.to_thread(replica.reopen):
                await in_thread_to_end(replica.create, await fetcher.stored(manifest.metadata))
            await fetcher.bring(each for each in manifest.packages if _is_hidden_build(each, interpreter))
        except BaseException:
            await self.close(replicated)
            raise
        return replicated

    async def close(self, replicated: Replicated) -> None:
        try:
            await replicated.fetcher.close()
        finally:
            self._cache.stop_retaining(keys := self._uses.pop(replicated))
            if all(others[0] != keys[0] for others in self._uses.values()):
                del self._open[keys[0]]
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._cache.trim)

    async def lacking(self, keys: Sequence[bytes]) -> list[bytes]:
        """The packages that would have to come from their home."""
        unstored = await asyncio.to_thread(lambda: [key for key in keys if not self._cache.has(key)])
        own = await OwnEnvironment().inventory() if unstored else ()
        return [key for key in unstored if key not in own]


async def read_manifest(home: Home, task: Task) -> Manifest:
    data = (await home.software(task, MANIFEST)).data
    return Manifest.FromString(data if isinstance(data, bytes) else await asyncio.to_thread(b"".join, chunks_of(data)))


def _replica_key(spec: BagSpec, manifest: Manifest, interpreter: Interpreter) -> bytes:
    """What one setup line installs must not reach the bags that have another, or none."""
    software = spec.software
    directories = (software.prefix, *software.sites, *software.libraries, *software.sources)
    parts = [manifest.digest, interpreter.executable, interpreter.name.encode(), spec.setup.SerializeToString()]
    parts += [*bagflow_locations().values(), *(each.path for each in directories)]
    return hashlib.sha256(b"\0".join(parts)).digest()[:_KEY_BYTES]


def _is_hidden_build(package: Package, interpreter: Interpreter) -> bool:
    """A top-level extension module has another name in another build, so no task would look at its placeholder."""
    has_module = any(root.kind == File.KIND_REGULAR and root.path.endswith(b".so") for root in package.roots)
    return has_module and not interpreter.runs(package)
