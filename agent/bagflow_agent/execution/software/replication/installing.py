"""Has uv install another build of a package whose compiled code does not run on this machine."""

import asyncio
import hashlib
import os
import sys

from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.software.processes import run_to_end
from bagflow_agent.execution.software.replication.cache import SoftwareCache
from bagflow_agent.execution.software.replication.interpreters import Interpreter
from bagflow_common.environment.inherited import inherited_environment
from bagflow_common.files.directories import Unfit
from bagflow_common.software.archive import Archive
from bagflow_common.software.walking import site_members
from bagflow_proto.v1.software_pb2 import ArchiveIndex, Package

_KEY_BYTES = 16


class Installer:
    """uv finds its index as it would in the agent's shell, so no address or password of the submitter's is needed."""

    def __init__(self, cache: SoftwareCache, launcher: Launcher, interpreter: Interpreter) -> None:
        self._cache = cache
        self._launcher = launcher
        self._interpreter = interpreter

    def key_of(self, package: Package) -> bytes:
        """Under which this machine's build of the package is stored."""
        if self._interpreter.runs(package):
            return package.key
        parts = (package.name, package.version, self._interpreter.name, os.uname().machine, package.site.hex())
        return hashlib.sha256("\0".join(parts).encode()).digest()[:_KEY_BYTES]

    async def install(self, package: Package, python: bytes) -> ArchiveIndex:
        """Raises Unfit and OSError."""
        platform = f"{self._interpreter.name} on {os.uname().machine}"
        if not package.version:
            raise Unfit(f"{package.name} has compiled code that is not for {platform}, and no index has its files")
        requirement = f"{package.name}=={package.version}"
        with self._cache.scratch() as folder:
            # uv's own cache would lie outside the limit, and perhaps on another disk.
            options = [b"--no-deps", b"--quiet", b"--python", self._interpreter.executable or python]
            options += [b"--cache-dir", folder + b"/cache", b"--target", folder + b"/site"]
            argv = [os.fsencode(sys.executable), b"-P", b"-m", b"uv", b"pip", b"install", *options]
            ending = await run_to_end(
                self._launcher, [*argv, b"--", requirement.encode()], inherited_environment(), folder
            )
            if ending.failure:
                raise Unfit(f"uv cannot install {requirement} for {platform}: it {ending.failure}")
            return await asyncio.to_thread(self._store, package, folder + b"/site")

    def _store(self, package: Package, site: bytes) -> ArchiveIndex:
        """The submitter's metadata is in place already."""
        members = []
        for member in site_members(site, package.site):
            path_in_site = member.path[len(package.site) + 1 :]
            if path_in_site.startswith(b"bin/"):
                members.append(member._replace(path=path_in_site))
            elif not path_in_site.partition(b"/")[0].endswith((b".dist-info", b".lock")):
                members.append(member)
        archive = Archive(members)
        return self._cache.add(self.key_of(package), archive.chunks(), archive.size_bytes)
