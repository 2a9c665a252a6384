"""What an agent asks of a bag's Executor, and keeps only in memory. `bagflow.executor.manager` answers.

A question is a marshalled tuple whose first item is one of the kinds below. A new generation begins when the
client has reloaded a module; its calls have the number as a second value, and run in workers of their own.
"""

import asyncio
import marshal
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from bagflow_common.calls.encryption import Cipher, NoCipher
from bagflow_proto.v1.bag_pb2 import Task

# With a generation, the name of a module or "" for the `WorkerConfig`, and an offset. The answer has the
# whole reply's size, its bytes from the offset on, and the number up to which calls are gated.
READ = 0
MAY_START = 1  # with the numbers of gated calls; the answer has those that may start
OUTPUT = 2  # with a running call's number, and an offset and data for each of its two streams


class WorkerConfig(NamedTuple):
    """What an agent needs before it can start a worker."""

    key: bytes  # empty if nothing is encrypted
    calls_per_worker: int  # 0 means any number
    surroundings: bytes  # a pickle, for the worker


def generation_of(task: Task) -> int:
    return int(task.values[1]) if len(task.values) > 1 else 0


class ClientLink:
    """An agent's line to one Executor. A question waits while that is away, and raises Withheld if it refuses."""

    def __init__(self, ask: Callable[[bytes], Awaitable[bytes]]) -> None:
        self.cipher: Cipher  # once there is a config
        self.has_config = False
        self.gated_upto = 0  # calls up to this number start only with the client's consent
        self._ask = ask
        self._replies: dict[tuple[int, str], asyncio.Task[bytes]] = {}

    async def config(self, generation: int) -> WorkerConfig:
        config = WorkerConfig(*marshal.loads(await self._reply(generation, "")))
        self.cipher = Cipher(config.key) if config.key else NoCipher()
        self.has_config = True
        return config

    async def module(self, generation: int, name: str) -> bytes:
        """In the form that `shipped` reads."""
        return await self._reply(generation, name)

    async def may_start(self, tasks: Sequence[int]) -> Sequence[int]:
        allowed: Sequence[int] = await self._exchange(MAY_START, tasks)
        return allowed

    async def show_output(self, task: int, stdout_at: int, stdout: bytes, stderr_at: int, stderr: bytes) -> None:
        await self._exchange(OUTPUT, task, stdout_at, stdout, stderr_at, stderr)

    def gate(self, upto: int) -> None:
        self.gated_upto = max(self.gated_upto, upto)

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
            size_bytes, part, gated_upto = await self._exchange(READ, generation, name, len(reply))
            self.gate(gated_upto)
            reply += part
            if len(reply) >= size_bytes:
                return bytes(reply)

    async def _exchange(self, *question: Any) -> Any:
        return marshal.loads(await self._ask(marshal.dumps(question)))
