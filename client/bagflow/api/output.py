"""Passes on the output of a `run`, whole task by whole task."""

from collections.abc import Callable, Iterable, Iterator

from pyroaring import BitMap

from bagflow.planning.disk_map import DiskMap
from bagflow.transport.remote import RemoteBag
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import Data, Result
from bagflow_proto.v1.client_pb2 import News

_Write = Callable[[bytes], object]


class _ReorderBuffer:
    """Holds results back, on disk, until those of all earlier tasks have passed."""

    def __init__(self) -> None:
        self._next = 1
        self._held = BitMap()
        self._results = DiskMap()

    def admit(self, results: Iterable[Result], without_result: BitMap) -> Iterator[Result]:
        for result in sorted(results, key=lambda result: result.task):
            if result.task > self._next:
                self._held.add(result.task)
                self._results.put(result.task, result.SerializeToString())
            else:
                self._next = max(self._next, result.task + 1)
                yield result
                yield from self._pass_on(without_result)
        yield from self._pass_on(without_result)

    def rest(self) -> Iterator[Result]:
        for task in list(self._held):
            yield self._take(task)

    def _pass_on(self, without_result: BitMap) -> Iterator[Result]:
        while self._held and (self._next in self._held or self._next in without_result):
            if self._next in self._held:
                yield self._take(self._next)
            self._next += 1

    def _take(self, task: int) -> Result:
        self._held.discard(task)
        return Result.FromString(self._results.pop(task) or b"")


class OutputWriter:
    """Gives finished tasks' output to the callbacks. `tag_of` gives the prefix of a task's lines, by its number."""

    def __init__(
        self,
        on_stdout: _Write | None,
        on_stderr: _Write | None,
        keep_order: bool,
        tag_of: Callable[[int], bytes] | None,
    ) -> None:
        self._on_stdout = on_stdout
        self._on_stderr = on_stderr
        self._order = _ReorderBuffer() if keep_order else None
        self._tag_of = tag_of

    async def add(self, bag: RemoteBag, results: Iterable[Result], news: News) -> None:
        if self._order:
            results = self._order.admit(results, unpack(news.cancelled) | unpack(news.skipped))
        await self._write_all(bag, results)

    async def finish(self, bag: RemoteBag) -> None:
        await self._write_all(bag, self._order.rest() if self._order else ())

    async def _write_all(self, bag: RemoteBag, results: Iterable[Result]) -> None:
        for result in results:
            for part in result.ranks or (result,):
                for data, write in ((part.stdout, self._on_stdout), (part.stderr, self._on_stderr)):
                    if write and (data.inline or data.blob.size_bytes):
                        await _write(bag, data, self._tag_of(result.task) if self._tag_of else b"", write)


async def _write(bag: RemoteBag, data: Data, tag: bytes, write: _Write) -> None:
    if not tag and not data.blob.size_bytes:
        write(data.inline)
        return
    is_line_start = True
    async for chunk in bag.session.chunks(bag.id, data):
        if tag and chunk:
            body, end = (chunk[:-1], b"\n") if chunk.endswith(b"\n") else (chunk, b"")
            chunk = tag * is_line_start + body.replace(b"\n", b"\n" + tag) + end
            is_line_start = bool(end)
        write(chunk)
    if not is_line_start:  # or the next task's tag would stand in the middle of a line
        write(b"\n")
