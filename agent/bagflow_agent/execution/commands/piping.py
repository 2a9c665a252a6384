"""Brings the tasks of `--pipe` their blocks and, in a streamed bag, takes their output straight to the client."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from bagflow_agent.execution.launching.messages import JobOutcome
from bagflow_agent.execution.mirror.home import Withheld
from bagflow_agent.execution.results import discard_output, fail, failure, to_result
from bagflow_agent.execution.services import Services, fetch_patiently
from bagflow_agent.execution.workspace import NO_ROOM
from bagflow_common.background import cancel_all
from bagflow_common.files.directories import Unfit
from bagflow_common.streaming import MAX_STREAMED_INLINE_BYTES, PIECE_BYTES, count_pieces
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Blob, Data, Result, Task
from bagflow_proto.v1.home_pb2 import StreamQuestion

_PIECES_AT_ONCE = 4
_NAME_BYTES = 16
_NOT_KEPT = "its block of input was not kept; to be able to retry any block, use --name or `bagflow submit`"


class PipedTasks:
    """The blocks of one run's tasks. Call `fetch` first, and `close` at the end."""

    def __init__(self, spec: BagSpec, services: Services) -> None:
        self.stdins: dict[int, bytes | str] = {}  # by task: the block, or the path of a file that holds it
        self._spec = spec
        self._services = services
        self._files: dict[int, Path] = {}  # of the blocks that came from the client
        self._sending: asyncio.Future[list[Data]] | None = None
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True
        if self._sending is not None:
            self._sending.cancel()

    def close(self) -> None:
        for path in self._files.values():
            path.unlink(missing_ok=True)

    async def fetch(self, tasks: Sequence[Task], failures: list[Result]) -> None:
        """A task whose block cannot be had fails. Raises Unfit."""

        async def fetch_one(index: int) -> None:
            task = tasks[index]
            try:
                self.stdins[task.number] = await self._block_of(task)
            except (OSError, LookupError) as error:
                if isinstance(error, OSError) and error.errno in NO_ROOM:
                    raise Unfit(
                        f"too little room for a block in {self._services.work_dir}: {error.strerror}"
                    ) from error
                failures.append(failure(task.number, f"cannot get its block of input: {error}"))
            except Withheld:
                failures.append(failure(task.number, _NOT_KEPT))

        await _for_each(len(tasks), fetch_one)

    async def result_of(self, task: Task, outcome: JobOutcome) -> Result | None:
        """None if the run was stopped before the client had the output."""
        blobs = self._services.blobs
        if not self._spec.command.is_streamed or task.lacks_client:
            return await to_result(task.number, outcome, blobs)
        result = await to_result(task.number, outcome._replace(stdout=b"", stderr=b""), blobs)
        try:
            if not await self._add_output(task, outcome, result):
                return None
        except (OSError, Withheld) as error:
            fail(result, f"cannot pass its output to its client: {error}")
        finally:
            await discard_output(outcome)
        if result.state != TASK_STATE_SUCCEEDED and task.keeps_stdin and task.number in self._files:
            with contextlib.suppress(OSError):  # a retry then says that the block is gone
                result.stdin.CopyFrom(await asyncio.to_thread(blobs.adopt, self._files[task.number]))
        return result

    async def _block_of(self, task: Task) -> bytes | str:
        blob = task.stdin.blob
        if task.stdin.HasField("with_client"):
            blob = task.stdin.with_client
            if not task.lacks_client:
                with contextlib.suppress(Withheld):  # the task has ended once, so the client has let go of it
                    return await self._from_client(task)
                self._files.pop(task.number).unlink()
            if not task.keeps_stdin:
                raise Withheld(_NOT_KEPT)
            try:
                await self._services.fetch(self._spec.id, [blob])
            except LookupError as error:
                raise Withheld(_NOT_KEPT) from error
        elif not blob.size_bytes:
            return task.stdin.inline
        else:
            await fetch_patiently(self._services.fetch, self._spec.id, [blob])
        return str(self._services.blobs.path(blob.digest).absolute())

    async def _from_client(self, task: Task) -> str:
        path = self._files[task.number] = self._services.work_dir / f"block-{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

        async def get(piece: int) -> None:
            data = memoryview(await self._ask(StreamQuestion(task=task.number, piece=piece)))
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], piece * PIECE_BYTES + written)

        try:
            await _for_each(count_pieces(task.stdin.with_client.size_bytes), get)
        finally:
            os.close(descriptor)
        return str(path)

    async def _add_output(self, task: Task, outcome: JobOutcome, result: Result) -> bool:
        async def send_both() -> list[Data]:
            return [await self._send(task, outcome.stdout, False), await self._send(task, outcome.stderr, True)]

        sending = self._sending = asyncio.ensure_future(send_both())
        if self._is_stopped:
            sending.cancel()
        try:
            await asyncio.wait([sending])
        finally:
            sending.cancel()
        if sending.cancelled():
            return False
        for field, data in zip((result.stdout, result.stderr), sending.result(), strict=True):
            if data.ByteSize():
                field.CopyFrom(data)
        return True

    async def _send(self, task: Task, output: bytes | str, keeps_end: bool) -> Data:
        """The end of standard error stays in the result, since it explains a failure."""
        size_bytes = os.path.getsize(output) if isinstance(output, str) else len(output)
        if size_bytes <= MAX_STREAMED_INLINE_BYTES:
            return Data(inline=_read(output, 0, size_bytes))
        blob = Blob(digest=os.urandom(_NAME_BYTES), size_bytes=size_bytes)

        async def put(piece: int) -> None:
            question = StreamQuestion(task=task.number, piece=piece, output=blob.digest, attempt=task.failures + 1)
            question.data = _read(output, piece * PIECE_BYTES, PIECE_BYTES)
            await self._ask(question)

        await _for_each(count_pieces(size_bytes), put)
        end = _read(output, size_bytes - MAX_STREAMED_INLINE_BYTES, MAX_STREAMED_INLINE_BYTES) if keeps_end else b""
        return Data(with_client=blob, inline=end)

    async def _ask(self, question: StreamQuestion) -> bytes:
        return await self._services.homes.of(self._spec).ask(question.SerializeToString())


def _read(output: bytes | str, offset: int, size_bytes: int) -> bytes:
    if isinstance(output, bytes):
        return output[offset : offset + size_bytes]
    with open(output, "rb") as file:
        file.seek(offset)
        return file.read(size_bytes)


async def _for_each(count: int, work: Callable[[int], Awaitable[None]]) -> None:
    """Work on the numbers below `count`, a few at a time. The first error ends the rest."""
    numbers = iter(range(count))

    async def work_on() -> None:
        for number in numbers:
            await work(number)

    if count < 2:
        return await work_on()
    workers = [asyncio.create_task(work_on()) for _ in range(min(count, _PIECES_AT_ONCE))]
    try:
        await asyncio.gather(*workers)
    finally:
        await cancel_all(workers)
