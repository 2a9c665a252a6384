"""Streams a task's output while it runs, and goes on from the stored copy once it has ended."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, Callable

from bagflow.inspecting.records import streams_of
from bagflow.transport.remote import RemoteBag, is_running
from bagflow_proto.v1.client_pb2 import FindTask, Row, Watch

_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_RUNNING_S = 0.2
# Looking for a task that no agent has yet asks every agent.
_LONGEST_PAUSE_WAITING_S = 2.0


class Follower:
    """Streams output with each byte once. If a task starts over, `tell` says so and the new output comes whole."""

    def __init__(self, bag: RemoteBag, stderr: bool, tell: Callable[[str], None]) -> None:
        self._bag = bag
        self._stderr = stderr
        self._tell = tell
        self._given_bytes = 0
        self._given = hashlib.sha256()

    async def every_task(self) -> AsyncGenerator[tuple[int, bytes], None]:
        """Every task's output in task order, until the bag has ended."""
        task = 1
        while True:
            async with contextlib.aclosing(self._finished_from(task)) as rows:
                async for row in rows:
                    async for chunk in self._stored(row):
                        yield task, chunk
                    task += 1
            watch = Watch()
            while task > (news := (await self._bag.ask(watch=watch)).news).status.total:
                if not is_running(news.status):
                    return
                watch.seen.CopyFrom(news.seen)
            async for piece in self.one_task(task):
                yield piece
            task += 1

    async def one_task(self, task: int) -> AsyncGenerator[tuple[int, bytes], None]:
        self._given_bytes, self._given = 0, hashlib.sha256()
        stream = FindTask.STREAM_STDERR if self._stderr else FindTask.STREAM_STDOUT
        followed: tuple[str, float] | None = None
        is_live, pause_s = False, _FIRST_PAUSE_S
        while is_live or (row := await self._bag.row(task)) is None:
            find = FindTask(task=task, stream=stream, offset=self._given_bytes)
            sighting = (await self._bag.ask(find_task=find)).sighting
            is_live = sighting.HasField("started_unix_s")
            start = sighting.agent, sighting.started_unix_s
            if is_live and start != followed and self._given_bytes:
                self._start_over(task, sighting.agent)
            elif sighting.data:
                followed, pause_s = start, _FIRST_PAUSE_S
                self._given_bytes += len(sighting.data)
                self._given.update(sighting.data)
                yield task, sighting.data
            else:
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_RUNNING_S if is_live else _LONGEST_PAUSE_WAITING_S)
                await asyncio.sleep(pause_s)
        assert row is not None
        async for chunk in self._rest(row):
            yield task, chunk

    async def _finished_from(self, first: int) -> AsyncGenerator[Row, None]:
        """The rows from `first` up to the next task that has not finished."""
        async with contextlib.aclosing(self._bag.pages(first, with_output=True)) as pages:
            async for page in pages:
                for row in page:
                    if row.result.task != first:
                        return
                    yield row
                    first += 1

    async def _rest(self, row: Row) -> AsyncGenerator[bytes, None]:
        """What the stored output adds to the bytes given, or all of it if it does not begin with them."""
        to_skip, skipped = self._given_bytes, hashlib.sha256()
        async with contextlib.aclosing(self._stored(row)) as chunks:
            async for chunk in chunks:
                old, new = chunk[:to_skip], chunk[to_skip:]
                skipped.update(old)
                to_skip -= len(old)
                if not to_skip and skipped.digest() != self._given.digest():
                    break
                if new:
                    yield new
        if skipped.digest() != self._given.digest() and any(
            data.ByteSize() for data in streams_of(row.result, self._stderr)
        ):
            self._tell(f"the stored output of task {row.result.task} is not what was shown, so it follows whole")
            async for chunk in self._stored(row):
                yield chunk

    def _start_over(self, task: int, agent: str) -> None:
        self._tell(f"task {task} started again on {agent}; its output follows from the beginning")
        self._given_bytes, self._given = 0, hashlib.sha256()

    async def _stored(self, row: Row) -> AsyncGenerator[bytes, None]:
        for data in streams_of(row.result, self._stderr):
            async with contextlib.aclosing(self._bag.session.chunks(self._bag.id, data)) as chunks:
                async for chunk in chunks:
                    yield chunk
