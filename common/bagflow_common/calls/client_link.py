"""What an agent asks of a bag's Executor, and keeps only in memory. `bagflow.executor.generations` answers.

A question is (generation, name, offset), where the name is that of a module, or empty for the `WorkerConfig`.
An answer is (the whole reply's size, its bytes from the offset on). A new generation begins when the
client has reloaded a module; its calls have the number as a second value, and run in workers of their own.
"""

import asyncio
import marshal
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from bagflow_common.calls.encryption import Cipher
from bagflow_proto.v1.bag_pb2 import Task


class WorkerConfig(NamedTuple):
    key: bytes
    calls_per_worker: int  # 0 means any number
    surroundings: bytes  # a pickle, for the worker


def generation_of(task: Task) -> int:
    return int(task.values[1]) if len(task.values) > 1 else 0


class ClientLink:
    """Its coroutines wait while the client is away, and raise Withheld if it refuses."""

    def __init__(self, ask: Callable[[bytes], Awaitable[bytes]]) -> None:
        self.cipher: Cipher  # once there is a config
        self._ask = ask
        self._replies: dict[tuple[int, str], asyncio.Task[bytes]] = {}

    async def config(self, generation: int) -> WorkerConfig:
        config = WorkerConfig(*marshal.loads(await self._reply(generation, "")))
        self.cipher = Cipher(config.key)
        return config

    async def module(self, generation: int, name: str) -> bytes:
        """In the form that `shipped` reads."""
        return await self._reply(generation, name)

    def close(self) -> None:
        for reply in self._replies.values():
            reply.cancel()
        self._replies.clear()

    async def _reply(self, generation: int, name: str) -> bytes:
        reply = self._replies.get((generation, name))
        if reply is None or (reply.done() and reply.exception()):
            reply = self._replies[generation, name] = asyncio.create_task(self._gather(generation, name))
        return await asyncio.shield(reply)

    async def _gather(self, generation: int, name: str) -> bytes:
        reply = bytearray()
        while True:
            size_bytes, part = marshal.loads(await self._ask(marshal.dumps((generation, name, len(reply)))))
            reply += part
            if len(reply) >= size_bytes:
                return bytes(reply)
