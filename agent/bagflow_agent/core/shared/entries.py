"""Small facts about tasks and results that several parts need."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from pyroaring import BitMap

from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Data, File, JoinedTasks, Result, Task

Item = TypeVar("Item", Task, Result)


def blobs_of(
    tasks: Iterable[Task] = (),
    results: Iterable[Result] = (),
    spec: BagSpec | None = None,
    snapshot: Iterable[Blob] = (),
) -> list[Blob]:
    """The distinct blobs that these things name."""
    joined = _joined(tasks)
    owners: list[Data | File] = [*_inputs_in(joined), *map(Data.FromString, joined.stdins)]
    bare = list(snapshot)
    # Reading a field that is empty costs far more than asking whether it is.
    for result in results if _may_name_blobs(results := list(results)) else ():
        if result.HasField("stdout") or result.HasField("stderr"):
            owners += (result.stdout, result.stderr)
        if result.HasField("value"):
            owners.append(result.value)
        if result.HasField("stdin"):
            bare.append(result.stdin)
        if result.files:
            owners += result.files
        if result.changes:
            owners += (change.after for change in result.changes)
        if result.HasField("footprint"):
            owners += (change.after for change in result.footprint.written)
            bare += [result.footprint.common] * result.footprint.HasField("common")
        if result.ranks:
            bare += blobs_of(results=result.ranks)
    if spec is not None:
        owners += (*spec.command.inputs, spec.command.program, spec.calls.setup)
    blobs = {owner.blob.digest: owner.blob for owner in owners if owner.HasField("blob")}
    blobs.update((blob.digest, blob) for blob in bare)
    return list(blobs.values())


def inputs_of(tasks: Iterable[Task]) -> list[File]:
    """The distinct inputs."""
    return _inputs_in(_joined(tasks))


def _joined(tasks: Iterable[Task]) -> JoinedTasks:
    """Parsing all the tasks as one message is several times quicker than visiting each."""
    return JoinedTasks.FromString(b"".join(map(Task.SerializeToString, tasks)))


def _inputs_in(joined: JoinedTasks) -> list[File]:
    return [File.FromString(file) for file in dict.fromkeys(joined.inputs[:])]


def _may_name_blobs(results: Sequence[Result]) -> bool:
    """Joined encodings parse as one result, in which a field is set if any of them has it."""
    if len(results) < 2:
        return True
    joined = Result.FromString(b"".join(map(Result.SerializeToString, results)))
    has_parts = bool(joined.files or joined.changes or joined.ranks) or joined.HasField("footprint")
    has_parts = has_parts or joined.HasField("stdin")
    return has_parts or any(data.HasField("blob") for data in (joined.stdout, joined.stderr, joined.value))


def input_bytes(task: Task) -> int:
    return sum(file.blob.size_bytes or len(file.inline) or file.size_bytes for file in task.inputs)


def stdin_bytes(task: Task) -> int:
    return task.stdin.blob.size_bytes or task.stdin.with_client.size_bytes or len(task.stdin.inline)


def numbers_of(tasks: Iterable[Task]) -> BitMap:
    return BitMap([task.number for task in tasks])


def batches(items: Sequence[Item], batch_bytes: int) -> Iterator[tuple[Sequence[Item], int]]:
    """Cut items into batches of about `batch_bytes`, each with its size."""
    first = size_bytes = 0
    for end, item in enumerate(items, 1):
        size_bytes += item.ByteSize()
        if size_bytes >= batch_bytes or end == len(items):
            yield items[first:end], size_bytes
            first, size_bytes = end, 0
