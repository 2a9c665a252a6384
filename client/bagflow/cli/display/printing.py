"""Prints the output of a `run`, whole task by whole task."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from pyroaring import BitMap

from bagflow.cli.display.console import Console
from bagflow.disk_map import DiskMap
from bagflow.text import harmless
from bagflow.transport.remote import RemoteBag
from bagflow_proto.v1.bag_pb2 import Data, Result


class InOrder:
    """Holds results back, on disk, until those of all earlier tasks have passed."""

    def __init__(self) -> None:
        self._next = 1
        self._held = BitMap()
        self._results = DiskMap()

    def admit(self, results: Iterable[Result], cancelled: BitMap) -> Iterator[Result]:
        for result in sorted(results, key=lambda result: result.task):
            if result.task > self._next:
                self._held.add(result.task)
                self._results.put(result.task, result.SerializeToString())
            else:
                self._next = max(self._next, result.task + 1)
                yield result
                yield from self._release(cancelled)
        yield from self._release(cancelled)

    def rest(self) -> Iterator[Result]:
        for task in list(self._held):
            yield self._take(task)

    def _release(self, cancelled: BitMap) -> Iterator[Result]:
        while self._held and (self._next in self._held or self._next in cancelled):
            if self._next in self._held:
                yield self._take(self._next)
            self._next += 1

    def _take(self, task: int) -> Result:
        self._held.discard(task)
        return Result.FromString(self._results.pop(task) or b"")


class Printer:
    def __init__(self, bag: RemoteBag, console: Console, tags: Callable[[int], Sequence[bytes]] | None) -> None:
        self._bag = bag
        self._console = console
        self._tags = tags

    async def print(self, results: Iterable[Result]) -> None:
        for result in results:
            for part in result.ranks or (result,):
                for data, stderr in ((part.stdout, False), (part.stderr, True)):
                    if data.inline or data.blob.size_bytes:
                        await self._print(data, self._tag(result.task), stderr)

    def _tag(self, task: int) -> bytes:
        if not self._tags:
            return b""
        tag = b" ".join(self._tags(task))
        return (os.fsencode(harmless(os.fsdecode(tag))) if self._console.stdout_is_terminal else tag) + b"\t"

    async def _print(self, data: Data, tag: bytes, stderr: bool) -> None:
        if not tag and not data.blob.size_bytes:
            self._console.write(data.inline, stderr=stderr)
            return
        is_line_start = True
        async for chunk in self._bag.session.chunks(self._bag.id, data):
            if tag and chunk:
                body, end = (chunk[:-1], b"\n") if chunk.endswith(b"\n") else (chunk, b"")
                chunk = tag * is_line_start + body.replace(b"\n", b"\n" + tag) + end
                is_line_start = bool(end)
            self._console.write(chunk, stderr=stderr)
        if not is_line_start:  # or the next task's tag would stand in the middle of a line
            self._console.write(b"\n", stderr=stderr)
