"""Passes on the output of a `run`, whole task by whole task or line by line."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator

from pyroaring import BitMap

from bagflow.api.live_lines import LiveLines
from bagflow.planning.disk_map import DiskMap
from bagflow.submit.piping.feed import BlockFeed
from bagflow.transport.remote import RemoteBag
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import Data, Result
from bagflow_proto.v1.client_pb2 import News

_Write = Callable[[bytes], object]


class _ReorderBuffer:
    """Holds results back, on disk, until those of all earlier tasks have passed."""

    def __init__(self) -> None:
        self.next = 1
        self._held = BitMap()
        self._results = DiskMap()

    def admit(self, results: Iterable[Result], without_result: BitMap) -> Iterator[Result]:
        for result in sorted(results, key=lambda result: result.task):
            if result.task > self.next:
                self._held.add(result.task)
                self._results.put(result.task, result.SerializeToString())
            else:
                self.next = max(self.next, result.task + 1)
                yield result
                yield from self._pass_on(without_result)
        yield from self._pass_on(without_result)

    def rest(self) -> Iterator[Result]:
        for task in list(self._held):
            yield self._take(task)

    def _pass_on(self, without_result: BitMap) -> Iterator[Result]:
        while self._held and (self.next in self._held or self.next in without_result):
            if self.next in self._held:
                yield self._take(self.next)
            self.next += 1

    def _take(self, task: int) -> Result:
        self._held.discard(task)
        return Result.FromString(self._results.pop(task) or b"")


class OutputWriter:
    """Gives tasks' output to the callbacks. `tag_of` gives the prefix of a task's lines, by its number."""

    def __init__(
        self,
        on_stdout: _Write | None,
        on_stderr: _Write | None,
        keep_order: bool,
        tag_of: Callable[[int], bytes] | None,
        line_buffer: bool = False,
    ) -> None:
        self._writes = {False: on_stdout, True: on_stderr}
        self._order = _ReorderBuffer() if keep_order else None
        self._tag_of = tag_of
        self._is_line_buffered = line_buffer
        self._live: LiveLines | None = None
        self._feed: BlockFeed | None = None
        self._turn = asyncio.Lock()

    def prepare(self, feed: BlockFeed | None, tell: Callable[[str], None]) -> LiveLines | None:
        """Returns what follows the running tasks, if lines are passed on as they come."""
        self._feed = feed
        if self._is_line_buffered:
            # A carriage return ends a line of a progress bar, but would part a line from its tag.
            ends = (b"\n",) if self._tag_of else (b"\n", b"\r")
            self._live = LiveLines(self._show_lines, self._may_show, self._turn, tell, ends)
        return self._live

    async def add(self, bag: RemoteBag, results: Iterable[Result], news: News) -> None:
        async with self._turn:
            if self._order:
                # As in GNU parallel, nothing is printed of what comes after a task that `--halt now` has stopped.
                cancelled = BitMap() if bag.spec.halt.stops_running else unpack(news.cancelled)
                results = self._order.admit(results, cancelled | unpack(news.skipped))
            await self._write_all(bag, results)

    async def finish(self, bag: RemoteBag, *, has_halted: bool = False) -> None:
        if self._order and not (has_halted and bag.spec.halt.stops_running):
            async with self._turn:
                await self._write_all(bag, self._order.rest())

    async def _write_all(self, bag: RemoteBag, results: Iterable[Result]) -> None:
        for result in results:
            if self._live:
                self._live.end(result.task)
            for part in result.ranks or (result,):
                for is_stderr, data in ((False, part.stdout), (True, part.stderr)):
                    if (write := self._writes[is_stderr]) is None:
                        continue
                    if self._live or self._tag_of or data.HasField("blob") or data.HasField("with_client"):
                        await self._write(bag, result.task, is_stderr, data, write)
                    elif data.inline:
                        write(data.inline)
            if self._feed:
                self._feed.passed_on(result)

    async def _write(self, bag: RemoteBag, task: int, is_stderr: bool, data: Data, write: _Write) -> None:
        read = functools.partial(self._chunks, bag, task, data)
        tag, is_line_start = self._tag_of(task) if self._tag_of else b"", True
        async for chunk in self._live.rest(task, is_stderr, read) if self._live else read():
            if chunk:
                write(_tagged(chunk, tag, is_line_start))
                is_line_start = chunk.endswith(b"\n")
        if tag and not is_line_start:  # or the next task's tag would stand in the middle of a line
            write(b"\n")

    async def _chunks(self, bag: RemoteBag, task: int, data: Data) -> AsyncGenerator[bytes, None]:
        if self._feed and self._feed.stream and data.HasField("with_client"):
            for chunk in self._feed.stream.output(task, data.with_client):
                yield chunk
                await asyncio.sleep(0)  # agents wait for blocks meanwhile
            return
        async with contextlib.aclosing(bag.session.chunks(bag.id, data)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _may_show(self, task: int) -> bool:
        return self._order is None or task == self._order.next

    def _show_lines(self, task: int, is_stderr: bool, lines: bytes) -> None:
        if write := self._writes[is_stderr]:
            write(_tagged(lines, self._tag_of(task) if self._tag_of else b"", True))


def _tagged(chunk: bytes, tag: bytes, is_line_start: bool) -> bytes:
    if not tag:
        return chunk
    body, end = (chunk[:-1], b"\n") if chunk.endswith(b"\n") else (chunk, b"")
    return tag * is_line_start + body.replace(b"\n", b"\n" + tag) + end
