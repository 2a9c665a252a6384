"""Small facts about tasks and results that several parts need."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from pyroaring import BitMap

from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Data, File, Result, Task

Item = TypeVar("Item", Task, Result)


def blobs_of(
    tasks: Iterable[Task] = (),
    results: Iterable[Result] = (),
    spec: BagSpec | None = None,
    snapshot: Iterable[Blob] = (),
) -> list[Blob]:
    """The distinct blobs that these things name."""
    # Reading a field that is empty costs far more than asking whether it is.
    owners: list[Data | File] = [file for task in tasks if task.inputs for file in task.inputs]
    bare = list(snapshot)
    for result in results:
        if result.HasField("stdout") or result.HasField("stderr"):
            owners += (result.stdout, result.stderr)
        if result.HasField("value"):
            owners.append(result.value)
        if result.files:
            owners += result.files
        if result.changes:
            owners += (change.after for change in result.changes)
        if result.HasField("footprint") and result.footprint.HasField("common"):
            bare.append(result.footprint.common)
        if result.ranks:
            bare += blobs_of(results=result.ranks)
    if spec is not None:
        owners += (*spec.command.inputs, spec.command.program, spec.calls.setup)
    blobs = {owner.blob.digest: owner.blob for owner in owners if owner.HasField("blob")}
    blobs.update((blob.digest, blob) for blob in bare)
    return list(blobs.values())


def input_bytes(task: Task) -> int:
    return sum(file.blob.size_bytes or len(file.inline) or file.size_bytes for file in task.inputs)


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
