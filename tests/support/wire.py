"""A TCP relay on loopback that stands for a slow or dead network."""

import asyncio
import contextlib


class Wire:
    """Forwards to a port while in `async with`. All its connections share `bytes_per_s`, in each direction."""

    def __init__(self, port, bytes_per_s=None):
        self.bytes_per_s = bytes_per_s
        self._port = port
        self._is_flowing = asyncio.Event()
        self._is_flowing.set()
        self._turns = asyncio.Lock(), asyncio.Lock()
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    @property
    def connections(self):
        """How many were ever made."""
        return len(self._connections)

    def freeze(self):
        """Nothing more passes, and neither end is told."""
        self._is_flowing.clear()

    def _accept(self, reader, writer):
        self._connections.add(asyncio.create_task(self._connect(reader, writer)))

    async def _connect(self, near_reader, near_writer):
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            stack.callback(near_writer.transport.abort)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            stack.callback(far_writer.transport.abort)
            await asyncio.gather(
                self._carry(near_reader, far_writer, self._turns[0]),
                self._carry(far_reader, near_writer, self._turns[1]),
            )

    async def _carry(self, reader, writer, turn):
        with contextlib.suppress(OSError):
            while data := await reader.read(8192):
                await self._is_flowing.wait()
                if self.bytes_per_s:
                    async with turn:
                        await asyncio.sleep(len(data) / self.bytes_per_s)
                writer.write(data)
                await writer.drain()
        await self._is_flowing.wait()
        writer.close()
