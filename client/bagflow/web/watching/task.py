"""One task: where it is, its files, and the end of its output."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

from bagflow.errors import NotFoundError
from bagflow.inspecting.explanations import explain_task
from bagflow.inspecting.failures import command_of
from bagflow.inspecting.records import Result, TaskExplanation, result_of, streams_of
from bagflow.transport.remote import RemoteBag
from bagflow.web.watching.reading import PAUSE_S
from bagflow_common.calls.log_records import with_records_as_text
from bagflow_common.tasksets import pack, span
from bagflow_common.templates.command import named_values
from bagflow_proto.limits import KIB
from bagflow_proto.v1.bag_pb2 import BagSpec, Data, File
from bagflow_proto.v1.browsing_pb2 import SearchTasks
from bagflow_proto.v1.client_pb2 import FindTask, GetBlob, Row

TAIL_BYTES = 64 * KIB
_READS_PER_FETCH = 4
_ENDED_PAUSE_S = 5.0
_KINDS = {File.KIND_DIRECTORY: "directory", File.KIND_LINK: "link", File.KIND_MISSING: "removed"}


class Tail(NamedTuple):
    """The end of a stream."""

    data: bytes = b""
    size_bytes: int = 0  # of the whole stream
    is_stored: bool = True

    @property
    def is_cut(self) -> bool:
        return self.size_bytes > TAIL_BYTES or not self.is_stored

    @property
    def whole_lines(self) -> bytes:
        """Without the rest of a line that was cut, unless that is all there is."""
        return (self.is_cut and self.data.partition(b"\n")[2]) or self.data


class TaskFile(NamedTuple):
    """A file that a task was given or wrote."""

    path: str
    role: str
    size_bytes: int | None
    content: Data | None  # if the mesh has it


class TaskFacts(NamedTuple):
    """All that a task's view shows."""

    explanation: TaskExplanation
    command: str | None
    named_values: dict[str, str]
    result: Result | None
    files: list[TaskFile]
    stdout: Tail
    stderr: Tail


class TaskWatch:
    """Follows one task. Of a running task's output it reads only what is new, and at most the end of that."""

    def __init__(self, remote: Callable[[], Awaitable[RemoteBag]], number: int) -> None:
        self._remote, self._number = remote, number
        self._live: dict[FindTask.Stream, tuple[float, Tail]] = {}  # each with the time of the task's start

    async def fetch(self) -> tuple[TaskFacts, float]:
        bag, number = await self._remote(), self._number
        explanation = await explain_task(bag, number)
        if row := await bag.row(number):
            result = result_of(row, bag.spec.command)
            if result.state != explanation.state:  # it has just ended
                explanation = await explain_task(bag, number)
            tails = await asyncio.gather(*(_stored_tail(bag, streams_of(row.result, it)) for it in (False, True)))
            values, files = row.task.values[:], list(files_of(bag.spec, row))
        else:
            found = (await bag.ask(search_tasks=SearchTasks(among=pack(span(number, number))))).found_tasks.tasks
            result, values, tails = None, found[0].values[:] if found else [], [Tail(), Tail()]
            files = list(files_of(bag.spec, Row()))
            if explanation.state == "running":
                streams = FindTask.STREAM_STDOUT, FindTask.STREAM_STDERR
                tails = await asyncio.gather(*(self._live_tail(bag, stream) for stream in streams))
        stdout, stderr = tails
        if bag.spec.HasField("calls"):
            stderr = stderr._replace(data=b"".join([it async for it in with_records_as_text(_once(stderr.data))]))
        command = explanation.command or command_of(bag.spec, number, values)
        named = named_values(bag.spec.command, values)
        facts = TaskFacts(explanation, command, named, result, files, stdout, stderr)
        return facts, _ENDED_PAUSE_S if result else PAUSE_S

    async def _live_tail(self, bag: RemoteBag, stream: FindTask.Stream) -> Tail:
        async def read(offset: int) -> tuple[float, bytes]:
            find = FindTask(task=self._number, stream=stream, offset=offset)
            sighting = (await bag.ask(find_task=find)).sighting
            return sighting.started_unix_s, sighting.data

        start, tail = self._live.get(stream, (0.0, Tail()))
        for count in range(_READS_PER_FETCH):
            started, data = await read(tail.size_bytes)
            if started and started != start and tail.size_bytes:  # the task has started over
                start, tail = started, Tail()
                continue
            start, tail = started or start, Tail((tail.data + data)[-TAIL_BYTES:], tail.size_bytes + len(data))
            if len(data) < TAIL_BYTES:
                break
            if count == 1 and (offset := await _near_end(read, tail.size_bytes)) > tail.size_bytes:
                tail = Tail(b"", offset)
        self._live[stream] = start, tail
        return tail


async def _near_end(read: Callable[[int], Awaitable[tuple[float, bytes]]], known: int) -> int:
    """An offset shortly before the end of a stream that may have gigabytes, found by doubling and then halving."""
    step = TAIL_BYTES
    while (await read(known + step))[1]:
        known, step = known + step, 2 * step
    while (step := step // 2) >= TAIL_BYTES:
        known += step * bool((await read(known + step))[1])
    return known - TAIL_BYTES


async def _stored_tail(bag: RemoteBag, parts: Sequence[Data]) -> Tail:
    if streamed := next((part for part in parts if part.HasField("with_client")), None):
        return Tail(streamed.inline, streamed.with_client.size_bytes, is_stored=False)
    data = b""
    for part in reversed(parts):
        if (wanted := TAIL_BYTES - len(data)) <= 0:
            break
        piece = part.inline
        if size_bytes := part.blob.size_bytes:
            try:
                reply = await bag.ask(get_blob=GetBlob(blob=part.blob, offset=max(0, size_bytes - wanted)))
            except NotFoundError:
                break
            piece = reply.blob_chunk.data
        data = piece[-wanted:] + data
    return Tail(data, sum(part.blob.size_bytes or len(part.inline) for part in parts))


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data


def files_of(spec: BagSpec, row: Row) -> Iterator[TaskFile]:
    """What it wrote, and then what it was given. A path comes once."""
    written: dict[bytes, TaskFile] = {}
    for result in (row.result, *row.result.ranks):
        for change in (*result.footprint.written, *result.changes):
            written[change.after.path] = _described(change.after, "appended" if change.appended else "written")
        written |= {file.path: _described(file, "output") for file in result.files}
    yield from written.values()
    yield from (_described(file, "input") for file in (*row.task.inputs, *spec.command.inputs))


def _described(file: File, role: str) -> TaskFile:
    if file.kind in _KINDS:
        return TaskFile(os.fsdecode(file.path), _KINDS[file.kind], None, None)
    content = Data(blob=file.blob) if file.HasField("blob") else Data(inline=file.inline)
    is_stored = file.HasField("blob") or file.HasField("inline")
    size_bytes = file.blob.size_bytes or len(file.inline) or file.size_bytes
    return TaskFile(os.fsdecode(file.path), role, size_bytes, content if is_stored else None)
