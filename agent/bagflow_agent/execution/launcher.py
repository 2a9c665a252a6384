"""The agent's end of the launcher and of its shepherds."""

import asyncio
import contextlib
import math
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import bagflow_agent
import bagflow_common
import bagflow_proto
from bagflow_agent.execution.allowance import ORIGINAL_FILE_LIMIT
from bagflow_agent.execution.launching import trees
from bagflow_agent.execution.launching.messages import (
    LEASE,
    OUTPUT,
    PEEK,
    RUN,
    SETUP,
    STOP,
    BatchProgress,
    Decoder,
    JobBatch,
    JobOutcome,
    PartialOutput,
    Peek,
    ShepherdSetup,
    encode,
)
from bagflow_agent.execution.worker_memory import WorkerMemory
from bagflow_proto import limits

IDLE_S = 10.0  # a shepherd takes a millisecond or two to fork, and about 2 MB to keep
LINGER_S = 5.0
PATIENCE_S = 600.0  # for a background process that neither ends nor computes, which must not hang its bag
_CLOSE_S = 5.0
_SWEEP_S = 0.02
# The packages share one folder in an installation, and have one each in a checkout.
_PACKAGE_ROOTS = ":".join(str(Path(it.__path__[0]).parent) for it in (bagflow_agent, bagflow_common, bagflow_proto))
_BOOT = "import sys; sys.path += sys.argv.pop().split(':'); from {module} import main; main()"


class ShepherdLost(Exception):
    """A shepherd was killed or could not be started. Its task's processes are gone."""


def make_setup(environment: dict[bytes, bytes], first_word: bytes = b"", umask: int | None = None) -> ShepherdSetup:
    return ShepherdSetup(
        environment, limits.MAX_INLINE_BYTES, limits.MAX_OUTPUT_BYTES, LINGER_S, PATIENCE_S, first_word, umask
    )


class ShepherdLink(asyncio.Protocol):
    """The agent's connection to one shepherd."""

    def __init__(self) -> None:
        self.pid = 0
        self._pipe_inodes: list[int] = []
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._decoder = Decoder()
        self._messages: asyncio.Queue[tuple[Any, ...] | None] = asyncio.Queue()
        self._setup: ShepherdSetup | None = None
        self._lease_until = math.inf
        self._peeks: deque[asyncio.Future[PartialOutput]] = deque()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if message[0] == OUTPUT:
                self._peeks.popleft().set_result(PartialOutput(*message[1:]))
            else:
                self._messages.put_nowait(message)

    def connection_lost(self, error: Exception | None) -> None:
        self._messages.put_nowait(None)
        while self._peeks:
            self._peeks.popleft().set_result(PartialOutput())
        self.closed.set_result(None)

    async def greet(self) -> None:
        self.pid, self._pipe_inodes = await self._receive()

    def begin(self, setup: ShepherdSetup, batch: JobBatch) -> None:
        if setup is not self._setup:
            self._setup = setup
            self._send((SETUP, *setup))
        self._send((RUN, *batch))

    async def progress(self) -> BatchProgress:
        return BatchProgress(*await self._receive())

    async def peek(self, peek: Peek) -> PartialOutput:
        if self.closed.done():
            return PartialOutput()
        self._peeks.append(asyncio.get_running_loop().create_future())
        self._send((PEEK, *peek))
        return await asyncio.shield(self._peeks[-1])

    def stop(self) -> None:
        self._send((STOP,))

    def set_lease(self, until: float) -> None:
        if until != self._lease_until:
            self._lease_until = until
            self._send((LEASE, until))

    def dismiss(self) -> None:
        """The shepherd kills whatever it runs and exits, and then `closed` is done."""
        if not self._transport.is_closing():
            self._setup = None
            with contextlib.suppress(OSError):
                self._transport.write_eof()

    def _send(self, message: tuple[Any, ...]) -> None:
        if not self._transport.is_closing():
            with contextlib.suppress(RuntimeError):  # the shepherd has been dismissed
                self._transport.write(encode(message))

    async def _receive(self) -> tuple[Any, ...]:
        message = await self._messages.get()
        if message is not None:
            return message
        if not self.pid:
            raise ShepherdLost("cannot start another process; see ulimit -u")
        # The launcher has done this already, unless it was killed too.
        while await asyncio.to_thread(_kill_remains, self.pid, self._pipe_inodes):
            await asyncio.sleep(_SWEEP_S)
        raise ShepherdLost("its parent process was killed")


def _kill_remains(session: int, pipe_inodes: list[int]) -> bool:
    """A process that left the shepherd's session, and has lost its parent, is recognised by its output pipes."""
    processes = trees.living_processes()
    roots = (each for each in processes if each.session == session or trees.prints_to(each.pid, pipe_inodes))
    members = trees.with_descendants(roots, processes)
    for member in members:
        trees.send_signal(member.pid, signal.SIGKILL)
    return bool(members)


@dataclass(slots=True)
class Child:
    """A long-lived process, whose descriptor 3 is the other end of `socket`."""

    socket: socket.socket
    ended: asyncio.Future[JobOutcome]  # done once its whole tree is gone
    _shepherd: ShepherdLink
    memory: WorkerMemory = field(init=False)

    def __post_init__(self) -> None:
        self.memory = WorkerMemory(self._shepherd.pid)
        self.ended.add_done_callback(lambda _: self.memory.stop_looking())

    def stop(self) -> None:
        self._shepherd.stop()

    def set_lease(self, until: float) -> None:
        self._shepherd.set_lease(until)


@dataclass(frozen=True, slots=True)
class Boot:
    """What the launcher's process begins with: `main()` of a module, which ends in that of `launching.main`."""

    module: str = "bagflow_agent.execution.launching.main"
    arguments: Sequence[str | bytes] = ()  # they become sys.argv[3:]
    descriptors: Sequence[int] = ()  # inherited under the same numbers
    restarts: bool = True  # whether a process that has died is replaced


class Launcher:
    """Starts the launcher process, has it fork shepherds, and keeps idle shepherds for reuse."""

    def __init__(self, work_dir: Path, boot: Boot | None = None) -> None:
        self._work_dir = work_dir.absolute()
        self._boot = boot or Boot()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket
        self._forking = asyncio.Lock()
        self._shepherds: set[ShepherdLink] = set()
        self._idle: dict[ShepherdLink, float] = {}  # each with the time when it became idle, oldest first
        self._trimming: asyncio.TimerHandle | None = None

    @property
    def has_died(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def open(self) -> None:
        """Start the launcher unless it runs. Shepherds and their tasks outlive a launcher that is killed."""
        boot = self._boot
        if self._process is not None:
            if not self.has_died:
                return
            if not boot.restarts:
                raise ShepherdLost("the process that starts tasks has ended")
            self._control.close()
        python = [sys.executable, "-I", "-S", "-c", _BOOT.format(module=boot.module)]
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*python, self._work_dir, str(ORIGINAL_FILE_LIMIT), *boot.arguments, _PACKAGE_ROOTS],
                pass_fds=boot.descriptors,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )
        self._control.setblocking(False)

    @contextlib.asynccontextmanager
    async def shepherd(self) -> AsyncIterator[ShepherdLink]:
        """Borrow a shepherd. Its batch must have ended by the end of the block."""
        shepherd = self._idle.popitem()[0] if self._idle else await self._fork()
        try:
            yield shepherd
        except BaseException:
            shepherd.dismiss()
            raise
        if not shepherd.closed.done():
            self._idle[shepherd] = asyncio.get_running_loop().time()
            if self._trimming is None:
                self._trim()

    async def spawn(self, argv: list[bytes], env: dict[bytes, bytes], cwd: bytes, umask: int | None = None) -> Child:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                shepherd = await self._fork(theirs)
            except BaseException:
                ours.close()
                raise
        shepherd.begin(make_setup(env, umask=umask), JobBatch([(argv, {}, None)], cwd))
        return Child(ours, asyncio.create_task(_sole_outcome(shepherd)), shepherd)

    async def close(self) -> None:
        """Kill every task, and wait until they are gone."""
        if self._trimming is not None:
            self._trimming.cancel()
        if self._process is None:
            return
        self._control.close()
        for shepherd in self._shepherds:
            shepherd.dismiss()
        if self._shepherds:
            await asyncio.wait([shepherd.closed for shepherd in self._shepherds], timeout=_CLOSE_S)
        self._process.kill()
        self._process.wait()

    async def _fork(self, channel: socket.socket | None = None) -> ShepherdLink:
        # Forks take turns, so that the control socket never fills and few descriptors are in flight.
        async with self._forking:
            try:
                return await self._ask_launcher(channel)
            except ShepherdLost:  # the launcher may have died just now
                await asyncio.sleep(_SWEEP_S)
                return await self._ask_launcher(channel)

    async def _ask_launcher(self, channel: socket.socket | None) -> ShepherdLink:
        try:
            self.open()
            ours, theirs = socket.socketpair()
            with ours, theirs:
                socket.send_fds(self._control, [b"+"], [each.fileno() for each in (theirs, channel) if each])
                link = socket.socket(fileno=ours.detach())
        except OSError as error:
            raise ShepherdLost(f"cannot start another process: {error.strerror}") from error
        _, shepherd = await asyncio.get_running_loop().create_unix_connection(ShepherdLink, sock=link)
        self._shepherds.add(shepherd)
        shepherd.closed.add_done_callback(lambda _: self._forget(shepherd))
        try:
            await shepherd.greet()
        except asyncio.CancelledError:
            shepherd.dismiss()
            raise
        return shepherd

    def _forget(self, shepherd: ShepherdLink) -> None:
        self._shepherds.discard(shepherd)
        self._idle.pop(shepherd, None)

    def _trim(self) -> None:
        loop = asyncio.get_running_loop()
        self._trimming = None
        for shepherd, since in list(self._idle.items()):
            if loop.time() < since + IDLE_S:
                self._trimming = loop.call_at(since + IDLE_S, self._trim)
                return
            del self._idle[shepherd]
            shepherd.dismiss()


async def _sole_outcome(shepherd: ShepherdLink) -> JobOutcome:
    try:
        outcomes = (await shepherd.progress()).outcomes
        return JobOutcome(*outcomes[0]) if outcomes else JobOutcome(stopped=True)
    except ShepherdLost as error:
        return JobOutcome(signal=signal.SIGKILL.value, error=str(error))
    finally:
        shepherd.dismiss()
