"""Gets one bag's software ready on this agent, once."""

import asyncio
import contextlib
import functools
import math
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from bagflow_agent.execution.environment import bag_environment, bag_umask
from bagflow_agent.execution.launcher import Launcher, ShepherdLost
from bagflow_agent.execution.mirror.home import Homes, Withheld
from bagflow_agent.execution.software.activation import activated
from bagflow_agent.execution.software.namesakes import write_redirection
from bagflow_agent.execution.software.own_packages import link_bagflow
from bagflow_agent.execution.software.setup_line import place_files, run_setup
from bagflow_agent.execution.workspace import remove_tree
from bagflow_common.environment.surroundings import parse_settings
from bagflow_common.files.directories import Unfit, directory_of, is_shared, shared_directory
from bagflow_common.files.paths import is_within, shown
from bagflow_common.software.description import (
    PREFIX_VARIABLES,
    installation_directories,
    is_on_this_machine,
    probe_python,
    sees_all,
)
from bagflow_common.software.variables import SOURCES_ROOT, describe_prepared
from bagflow_proto.v1.bag_pb2 import BagSpec, Software, Task
from bagflow_proto.v1.home_pb2 import AgentNotice

if TYPE_CHECKING:
    from bagflow_agent.execution.software.replication.replicas import Replicas, Replicated

_NOTICE_PATIENCE_S = 2.0


class BagSoftware:
    """What a bag's tasks run with here. Await `prepare` before anything else. Its coroutines raise Unfit.

    That is the submitter's own environment if this agent sees it, the agent's if that is equal, and else a replica.
    It is a `MirroredSoftware`.
    """

    def __init__(
        self,
        spec: BagSpec,
        task: Task,
        agent_name: str,
        work_dir: Path,
        launcher: Launcher,
        homes: Homes,
        replicas: Callable[[], "Replicas"],
    ) -> None:
        self.round = task.round
        self.python = os.fsencode(sys.executable)  # for workers
        self.prefix = spec.software.prefix.path
        self.shared_sources: list[bytes] = []
        self.lacked_sources: list[bytes] = []
        self.has_namesake = False  # the agent has another environment at the submitter's path
        self.failed_at = math.inf
        self.is_ready = not (spec.HasField("software") or spec.HasField("setup"))
        self._spec = spec
        self._task = Task(number=task.number, round=task.round)
        self._agent_name = agent_name
        self._work_dir = work_dir
        self._launcher = launcher
        self._homes = homes
        self._replicas = replicas
        self._preparing: asyncio.Task[None] | None = None
        self._replicated: Replicated | None = None
        self._is_seen = False
        self._digest = b""
        self._sources_root = b""
        self._refused_paths: list[bytes] = []
        self._folder = b""
        self._told: set[str] = set()

    @functools.cached_property
    def environment(self) -> dict[bytes, bytes]:
        """The variables of the bag's tasks."""
        return self._inherited

    @functools.cached_property
    def _inherited(self) -> dict[bytes, bytes]:
        return bag_environment(self._spec, self._agent_name)

    async def prepare(self) -> None:
        if not self.is_ready:
            self._preparing = self._preparing or asyncio.create_task(self._prepare())
            await asyncio.shield(self._preparing)

    @property
    def is_complete(self) -> bool:
        return self._replicated is None or (
            self._replicated.is_complete and bool(self._sources_root or not self.lacked_sources)
        )

    async def complete(self) -> dict[bytes, bytes]:
        """Without a mirror nothing holds up a look at a placeholder, so all must be there. Returns more variables."""
        if self._replicated is not None and not self.is_complete:
            async with self._explaining():
                await self._replicated.complete()
                if self.lacked_sources:
                    self._sources_root = await self._replicated.fetcher.copy_sources()
        return {SOURCES_ROOT: self._sources_root} if self._sources_root else {}

    def changed_variables(self) -> dict[bytes, bytes]:
        return {name: value for name, value in self.environment.items() if self._inherited.get(name) != value}

    def worker_environment(self) -> dict[bytes, bytes]:
        names = {name for name, _ in self._inherited.items() ^ self.environment.items()}
        software = self._spec.software
        paths = [] if self._is_seen else [each.path for each in (*software.libraries, *software.sources)]
        return self.environment | (describe_prepared(names, paths) if names or paths else {})

    def agent_paths(self) -> list[bytes]:
        software = self._spec.software
        if self._replicated is not None:
            return [self.prefix, _installation_of(self._replicated.interpreter.executable)]
        directories = [each.path for each in installation_directories(software)]
        return [*directories, _installation_of(software.base_executable)] if self._is_seen else []

    def absent_paths(self) -> list[bytes]:
        return (self._replicated.absent_paths() if self._replicated else []) + self._refused_paths

    async def bring(self, path: bytes) -> None:
        async with self._explaining():
            if path in self._refused_paths:
                raise Unfit(
                    f"{shown(path)} on this agent is not the submitter's environment; "
                    "start that environment's programs by name, without their path"
                )
            assert self._replicated is not None
            await self._replicated.bring(path)

    async def digest(self, is_traced: bool, is_mirrored: bool) -> bytes:
        """What a success of a named bag must note, since its footprint does not list the packages' files."""
        if not self._spec.HasField("software") or (self._is_seen and is_traced and not is_mirrored):
            return b""
        if not self._digest:
            from bagflow_common.software.inventory import Inventory

            self._digest = (await asyncio.to_thread(Inventory, self._spec.software)).manifest.digest
        return self._digest + (self._replicated.fetcher.sources_key if self._replicated and not is_mirrored else b"")

    async def close(self) -> None:
        if self._preparing is not None:
            self._preparing.cancel()
            await asyncio.gather(self._preparing, return_exceptions=True)
        if self._replicated is not None:
            await self._replicas().close(self._replicated)
        if self._folder:
            await asyncio.to_thread(remove_tree, self._folder)

    async def _prepare(self) -> None:
        try:
            async with self._explaining():
                if self._spec.HasField("software"):
                    await self._find_environment(self._spec.software)
            if self._spec.HasField("setup"):
                environment = self.environment | await self.complete()
                async with self._explaining():
                    await self._set_up(environment)
        except Unfit:
            self.failed_at = time.monotonic()
            raise
        self.is_ready = True

    async def _find_environment(self, software: Software) -> None:
        self._is_seen = await asyncio.to_thread(self._look_at, software)
        if self._is_seen:
            is_for_calls = self._spec.HasField("calls")
            active = os.fsencode(sys.prefix) if is_for_calls else os.environb.get(PREFIX_VARIABLES[software.kind])
            if active and os.path.normpath(active) == self.prefix:
                return
            self.python = software.executable
        else:
            await self._replicate(software)
        given = parse_settings(self._spec.env)
        self.environment = activated(self.environment, software, self.prefix, given)
        if self._is_seen and self._spec.HasField("calls"):
            await asyncio.to_thread(link_bagflow, self._own_folder())
            self.environment[b"PYTHONPATH"] = self._folder
        if software.kind != Software.KIND_SYSTEM and self.prefix != software.prefix.path:
            await asyncio.to_thread(self._avoid_namesake, software)

    def _avoid_namesake(self, software: Software) -> None:
        home = software.prefix.path
        self.has_namesake = os.path.isdir(home + b"/bin") and not os.path.samefile(home, self.prefix)
        if not self.has_namesake:
            return
        if not is_within(os.path.realpath(self.python), home):
            self._refused_paths = [home + b"/bin"]
        if software.python:
            write_redirection(folder := self._own_folder() + b"/redirection", home, self.python)
            self.environment[b"PYTHONPATH"] = b":".join(filter(None, [folder, self.environment.get(b"PYTHONPATH")]))

    def _look_at(self, software: Software) -> bool:
        """Whether the environment works here as it is. On a network disk, it may have been made for another machine."""
        for source in software.sources:
            is_seen = is_shared(source.path, source.fingerprint)
            (self.shared_sources if is_seen else self.lacked_sources).append(source.path)
        if self.lacked_sources or software.machine != os.uname().machine:
            return False
        if not sees_all(installation_directories(software)):
            return False
        if not software.python or (is_on_this_machine(software.prefix) and os.access(software.executable, os.X_OK)):
            return True
        return (python := probe_python(software.executable)) is not None and python.name == software.python

    async def _replicate(self, software: Software) -> None:
        from bagflow_agent.execution.software.replication.replicas import read_manifest

        home = self._homes.of(self._spec)
        with home.preparing("the list of packages"):
            manifest = await read_manifest(home, self._task)
            self._replicated = await self._replicas().open(self._spec, manifest, home, self._task)
        self._digest = manifest.digest
        self.prefix = self._replicated.prefix if self._replicated else os.fsencode(sys.prefix)
        if self._replicated is not None:
            self.python = self.prefix + b"/bin/python"
            if (python := self._replicated.interpreter.name) != software.python:
                await self._tell(f"it lacks {software.python}, and runs your packages under {python}", is_paused=False)

    async def _set_up(self, environment: dict[bytes, bytes]) -> None:
        spec = self._spec
        if (directory := await asyncio.to_thread(shared_directory, directory_of(spec))) is None:
            os.mkdir(directory := self._own_folder() + b"/setup")
            await asyncio.to_thread(place_files, spec.setup, directory)
        with self._homes.of(spec).preparing("--setup"):
            self.environment = await run_setup(self._launcher, spec.setup, environment, directory, bag_umask(spec))

    def _own_folder(self) -> bytes:
        self._folder = self._folder or os.fsencode(tempfile.mkdtemp(prefix="software-", dir=self._work_dir))
        return self._folder

    @contextlib.asynccontextmanager
    async def _explaining(self) -> AsyncIterator[None]:
        """Turn any failure into Unfit, and tell the bag's client at once: a short bag may end before it would ask."""
        try:
            yield
        except (Unfit, Withheld, ShepherdLost, OSError) as error:
            unfit = error if isinstance(error, Unfit) else Unfit(f"cannot prepare its software: {_cause_of(error)}")
            if not unfit.may_wait:
                await self._tell(str(unfit), is_paused=True)
            raise unfit from None

    async def _tell(self, reason: str, is_paused: bool) -> None:
        if reason not in self._told:
            self._told.add(reason)
            notice = AgentNotice(agent=self._agent_name, reason=reason, is_paused=is_paused)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._homes.of(self._spec).tell(notice), _NOTICE_PATIENCE_S)


def _installation_of(executable: bytes) -> bytes:
    return os.path.dirname(os.path.dirname(executable))


def _cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{shown(os.fsencode(error.filename))}: {error.strerror}" if error.filename else error.strerror
    return str(error)
