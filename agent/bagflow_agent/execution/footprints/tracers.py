"""The agent's end of tracing. Named bags are traced, and those that pass files on. A mirror does that for its own."""

import asyncio
import contextlib
import hashlib
import logging
import socket
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bagflow_agent.execution.footprints.compaction import Compactor
from bagflow_agent.execution.footprints.messages import FOLLOW, FOLLOW_WORKER, TAKE, Trace
from bagflow_agent.execution.footprints.privileges import mentions_privileges, would_lose_privileges
from bagflow_agent.execution.launcher import IDLE_S, Boot, Launcher, ShepherdLink
from bagflow_agent.execution.launching.messages import Decoder, Job, JobOutcome, encode
from bagflow_agent.execution.results import fail
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.files.paths import shown
from bagflow_proto.v1.bag_pb2 import BagSpec, Footprint, Result, Task

_log = logging.getLogger(__name__)

_READ_BYTES = 1024 * 1024
_SWITCH = b"BAGFLOW_TRACE"


class _SupervisorProcess:
    """The agent's end of a supervisor process, and of the launcher that it traces."""

    def __init__(self, work_dir: Path) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._decoder = Decoder()
        self._messages: deque[tuple[Any, ...]] = deque()
        descriptor = theirs.fileno()
        boot = Boot("bagflow_agent.execution.footprints.main", [str(descriptor)], [descriptor], restarts=False)
        self.launcher = Launcher(work_dir, boot)
        with theirs:
            self.launcher.open()

    def send(self, *message: Any) -> None:
        """Never blocks, since the supervisor has read all that came before."""
        with contextlib.suppress(OSError):
            self._socket.sendall(encode(message))

    async def receive(self) -> tuple[Any, ...] | None:
        """None if the process has ended."""
        while not self._messages:
            try:
                data = await asyncio.get_running_loop().sock_recv(self._socket, _READ_BYTES)
            except OSError:
                return None
            if not data:
                return None
            self._messages += self._decoder.feed(data)
        return self._messages.popleft()

    async def close(self) -> None:
        await self.launcher.close()
        self._socket.close()


@dataclass(slots=True)
class _TracedBag:
    """What an agent keeps for a bag whose tasks it traces."""

    spec: BagSpec
    compactor: Compactor
    # A file that exists once a task of this name and command has needed privileges, so that no later one is traced.
    mark: Path


class Tracer:
    """Observes one batch, and adds a footprint to each of its results."""

    def __init__(self, supervisor: _SupervisorProcess, bag: _TracedBag, directory: bytes, python_path: bytes) -> None:
        self._supervisor = supervisor
        self._bag = bag
        self._paths = directory, python_path
        self._trace: Trace | None = None

    @contextlib.asynccontextmanager
    async def shepherd(self) -> AsyncIterator[ShepherdLink]:
        async with self._supervisor.launcher.shepherd() as shepherd:
            self._supervisor.send(FOLLOW, shepherd.pid, *self._paths)
            yield shepherd

    async def take(self, task: Task, outcome: JobOutcome) -> JobOutcome | None:
        """None if the task needed privileges before it had any effect, and must start again untraced."""
        self._supervisor.send(TAKE)
        message = await self._supervisor.receive()
        self._trace = trace = Trace(*message) if message else None
        if not (trace and trace.privileged):
            return outcome
        try:
            self._bag.mark.parent.mkdir(exist_ok=True)
            self._bag.mark.touch()
        except OSError:
            return outcome
        return outcome if trace.had_effects or self._bag.spec.at_most_once or self._bag.spec.HasField("ranks") else None

    async def complete(self, result: Result) -> None:
        if self._trace is None:
            fail(result, "the process that traced its files was killed")
        elif self._trace.privileged:
            result.ClearField("signal")
            result.error = ""
            fail(
                result,
                f"it was ended at {shown(self._trace.privileged)}, which gains no privileges while its files "
                "are traced; run it again, and this agent will not trace it",
            )
        elif self._trace.footprint is not None:
            result.footprint.CopyFrom(Footprint(**self._trace.footprint))
            if not self._bag.spec.name:  # nothing will be reused
                result.footprint.ClearField("read")
                return
            with contextlib.suppress(OSError):  # the footprint then stays whole
                await self._bag.compactor.compact(result)


class Tracers:
    """An agent's pool of supervisor processes, which batches of traced tasks borrow."""

    def __init__(self, work_dir: Path, blobs: BlobStore) -> None:
        self._work_dir = work_dir
        self._blobs = blobs
        self._bags: dict[str, _TracedBag] = {}
        self._supervisors: set[_SupervisorProcess] = set()
        self._idle: dict[_SupervisorProcess, asyncio.TimerHandle] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._is_possible = True

    @contextlib.asynccontextmanager
    async def borrow(
        self,
        spec: BagSpec,
        jobs: Sequence[Job],
        directory: bytes,
        environment: dict[bytes, bytes],
        passes_files: bool = False,
    ) -> AsyncIterator[Tracer | None]:
        """None if the tasks are to run untraced."""
        is_wanted = (spec.name or passes_files) and self._is_possible and environment.get(_SWITCH) != b"0"
        bag = self._bag(spec) if is_wanted else None
        if bag and would_lose_privileges() and await asyncio.to_thread(_may_need_privileges, bag, jobs, directory):
            bag = None
        if not bag or not (supervisor := await self._supervisor()):
            yield None
            return
        try:
            yield Tracer(supervisor, bag, directory, environment.get(b"PYTHONPATH", b""))
        except BaseException:
            self._stop(supervisor)
            raise
        self._idle[supervisor] = asyncio.get_running_loop().call_later(IDLE_S, self._stop, supervisor)

    async def worker_launcher(self) -> Launcher | None:
        """A launcher for one worker of a named Executor, or None if this machine cannot trace."""
        if not (self._is_possible and (supervisor := await self._supervisor())):
            return None
        supervisor.send(FOLLOW_WORKER)
        return supervisor.launcher

    def stop_launcher(self, launcher: Launcher) -> None:
        """Does nothing unless `worker_launcher` gave that launcher."""
        for supervisor in [each for each in self._supervisors if each.launcher is launcher]:
            self._stop(supervisor)

    def free(self, bag: str) -> None:
        self._bags.pop(bag, None)

    async def close(self) -> None:
        """Kill every traced task, and wait until they are gone."""
        self._is_possible = False
        for supervisor in list(self._supervisors):
            self._stop(supervisor)
        await asyncio.gather(*self._closing)

    def _bag(self, spec: BagSpec) -> _TracedBag:
        if spec.id not in self._bags:
            key = hashlib.sha256(b"\0".join([spec.name.encode(), *spec.command.words])).hexdigest()[:32]
            mark = self._work_dir.with_name("untraced") / key
            self._bags[spec.id] = _TracedBag(spec, Compactor(self._blobs), mark)
        return self._bags[spec.id]

    async def _supervisor(self) -> _SupervisorProcess | None:
        while self._idle:
            supervisor, timer = self._idle.popitem()
            timer.cancel()
            if not supervisor.launcher.has_died:
                return supervisor
            self._stop(supervisor)
        try:
            supervisor = _SupervisorProcess(self._work_dir)
        except OSError:  # no more processes, which the ordinary launcher will report
            return None
        self._supervisors.add(supervisor)
        greeting = await supervisor.receive()
        if greeting == ("",):
            return supervisor
        self._stop(supervisor)
        if greeting and self._is_possible:
            self._is_possible = False
            _log.warning("cannot trace the files of named bags, so they are resumed by times alone: %s", *greeting)
        return None

    def _stop(self, supervisor: _SupervisorProcess) -> None:
        if timer := self._idle.pop(supervisor, None):
            timer.cancel()
        if supervisor in self._supervisors:
            self._supervisors.remove(supervisor)
            self._closing.add(closing := asyncio.create_task(supervisor.close()))
            closing.add_done_callback(self._closing.discard)


def _may_need_privileges(bag: _TracedBag, jobs: Sequence[Job], directory: bytes) -> bool:
    return bag.mark.exists() or mentions_privileges(directory, (argument for job in jobs for argument in job[0]))
