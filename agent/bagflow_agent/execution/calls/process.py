"""The agent's end of one worker process."""

import asyncio
import contextlib
import marshal
import math
import os
import signal
import socket
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from bagflow_agent.execution.footprints.calls.mirrored import MirroredReads
from bagflow_agent.execution.launcher import Child, Launcher
from bagflow_agent.execution.launching.messages import JobOutcome
from bagflow_agent.execution.mirror.home import Withheld
from bagflow_agent.execution.mirror.mirror import Mirror
from bagflow_agent.execution.workspace import remove_tree
from bagflow_common.calls import frames, lending

# This leaves `__main__` empty, for the names of the client's script.
_BOOT = b"__import__('bagflow_agent.execution.calls.worker', fromlist=['main']).main()"
# A worker that is ending by itself gets this long, since its exit handlers may have files to flush.
_EXIT_PATIENCE_S = 1.0
_READ_BYTES = 65536

FindModule = Callable[[str], Awaitable[bytes]]


class WorkerProcess(asyncio.Protocol):
    """Sends batches to a worker, collects its replies, and gets it the user's modules."""

    def __init__(self, folder: Path, launcher: Launcher, child: Child, find_module: FindModule) -> None:
        self.folder = folder
        self.launcher = launcher
        self.mirrored_reads = MirroredReads(folder)
        self.calls_left = math.inf
        self.is_in_shared_directory = False
        self.mirror: Mirror | None = None
        self.ended = child.ended
        self.memory = child.memory
        self.is_connected = True
        self.is_waiting = False  # for calls that it has submitted to a mesh
        self._child = child
        self._unparsed = bytearray()
        self._news = asyncio.Event()
        self._transport: asyncio.Transport | None = None
        self._tickets_out, self._tickets_in = os.pipe()
        self._replies, their_replies = os.pipe()
        for descriptor in (self._tickets_out, self._tickets_in, self._replies, their_replies):
            os.set_blocking(descriptor, False)
        self._modules, their_modules = socket.socketpair(type=socket.SOCK_DGRAM)
        self._modules.setblocking(False)
        with their_modules, contextlib.suppress(ConnectionError):  # `ended` will say why
            socket.send_fds(child.socket, [b"+"], [self._tickets_out, their_replies, their_modules.fileno()])
        os.close(their_replies)
        self._find_module = find_module
        self._imports: set[asyncio.Task[None]] = set()
        asyncio.get_running_loop().add_reader(self._modules, self._hear_datagram)
        self.ended.add_done_callback(lambda _: self.wake())

    @classmethod
    async def start(
        cls,
        launcher: Launcher,
        work_dir: Path,
        python: bytes,
        environment: dict[bytes, bytes],
        umask: int | None,
        directory: bytes | None,
        first_message: frames.FirstMessage,
        find_module: FindModule,
    ) -> "WorkerProcess":
        """Without a `directory`, the worker runs in an empty directory of its own."""
        folder = Path(tempfile.mkdtemp(prefix="worker-", dir=work_dir))
        if directory is None:
            (folder / "directory").mkdir()
            directory = bytes(folder / "directory")
        child = await launcher.spawn([python, b"-P", b"-c", _BOOT, bytes(folder)], environment, directory, umask)
        worker = cls(folder, launcher, child, find_module)
        await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=child.socket)
        worker._send(*first_message)
        return worker

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self.wake()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_connected = False
        if not self.ended.done():
            asyncio.get_running_loop().call_later(_EXIT_PATIENCE_S, self.kill)

    def begin(self, payloads: list[bytes], *details: object) -> int:
        """Returns how many of the calls it may start: a pipe holds only so many tickets."""
        tickets = os.write(self._tickets_in, bytes(len(payloads) - 1)) if len(payloads) > 1 else 0
        self.memory.begin()
        self._send(payloads[: 1 + tickets], *details)
        return 1 + tickets

    def withdraw_tickets(self) -> int:
        """Returns how many calls, counted from the batch's end, will now never start."""
        try:
            return len(os.read(self._tickets_out, 1 << 20))
        except BlockingIOError:
            return 0

    def wake(self) -> None:
        self._news.set()

    async def wait(self) -> None:
        """Until the worker rings or ends, or somebody calls `wake`."""
        await self._news.wait()
        self._news.clear()

    def take_replies(self) -> list[tuple[Any, ...]]:
        with contextlib.suppress(BlockingIOError):
            while True:
                data = os.read(self._replies, _READ_BYTES)
                self._unparsed += data
                if len(data) < _READ_BYTES:
                    break
        replies, unparsed, position, size_bytes = [], bytes(self._unparsed), 0, len(self._unparsed)
        while True:
            body = position + frames.HEADER_BYTES
            end = body + int.from_bytes(unparsed[position:body])
            if end > size_bytes:
                break
            replies.append(marshal.loads(unparsed[body:end]))
            position = end
        del self._unparsed[:position]
        return replies

    def set_lease(self, until: float) -> None:
        self._child.set_lease(until)

    def kill(self) -> None:
        if not self.ended.done():
            self._child.stop()

    async def retire(self) -> None:
        """Returns once its processes and files are gone."""
        if self._transport is not None:
            self._transport.abort()
        try:
            await asyncio.shield(self.ended)
        finally:
            for descriptor in (self._tickets_out, self._tickets_in, self._replies):
                os.close(descriptor)
            asyncio.get_running_loop().remove_reader(self._modules)
            self._modules.close()
            for serving in self._imports:
                serving.cancel()
        await asyncio.to_thread(remove_tree, self.folder)

    def _hear_datagram(self) -> None:
        with contextlib.suppress(BlockingIOError):
            name, descriptors, _, _ = socket.recv_fds(self._modules, _READ_BYTES, 1)
            if not descriptors:
                self.is_waiting = name == lending.WAITING
                self.wake()
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                serving = asyncio.create_task(self._serve_import(name.decode(), socket.socket(fileno=descriptor)))
                self._imports.add(serving)
                serving.add_done_callback(self._imports.discard)

    async def _serve_import(self, name: str, reply: socket.socket) -> None:
        with reply, contextlib.suppress(OSError, Withheld):  # the worker treats a missing reply as a failure
            reply.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(reply, await self._find_module(name))
            reply.shutdown(socket.SHUT_WR)  # a child that the call forked may hold this end too

    def _send(self, *message: object) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(frames.encode(message))


def describe_death(outcome: JobOutcome) -> str:
    if outcome.signal:
        return f"its worker process was killed by signal {outcome.signal} ({signal.strsignal(outcome.signal)})"
    if outcome.exit_code is not None:
        return f"its worker process exited with status {outcome.exit_code}"
    return outcome.error or "its worker process stopped answering"
