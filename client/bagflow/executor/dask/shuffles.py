"""Moves Dask's disk-based shuffles into the graph.

Their tasks append to the files of a `partd` store, and others read those. Agents share no such files, and a task that
ran twice would append twice. So each writer gets a store in memory and returns its content, which rounds of merges then
bring to the readers. Dask's own functions still split, encode and decode the rows.
"""

import dataclasses
import functools
import math
import pickle
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from bagflow.executor.dask.steps import Key, Step, expose, full_name, functions_in

# A merge reads so many values and keeps one part in as many. More would read more in vain, and fewer take more rounds.
_FAN = 8
_WRITERS = ("dask.bag.core.partition", "dask.dataframe.dask_expr._shuffle.DiskShuffle._shuffle_group")
_READERS = ("dask.bag.core.collect", "dask.dataframe.shuffle.collect")
_PARTITION_ARGUMENT, _BARRIER_ARGUMENT = 1, 3  # of both readers

Pieces = dict[int, list[Any]]  # the encoded rows of each partition of the result


def replace_disk_shuffles(steps: list[Step]) -> None:
    if not expose(steps, (*_WRITERS, *_READERS)):
        return
    stores = {step for step in steps if any(map(_encoding_of, functions_in(step.task)))}
    users = defaultdict(list)
    for step in steps:
        for each in step.inputs.values():
            if each in stores:
                users[each].append(step)
    for store, its_users in users.items():
        encoding = _encoding_of(store.function)
        writers = [step for step in its_users if full_name(step.function) in _WRITERS]
        readers = [step for step in its_users if full_name(step.function) in _READERS]
        if encoding and writers and readers and len(writers) + len(readers) == len(its_users):
            steps += _connect(store, encoding, writers, readers)
        else:  # all that use these files must be on one machine
            for step in (store, *its_users):
                step.runs_here = True


def _encoding_of(function: Any) -> Any:
    """If the function makes a store: what wraps a store of bytes so that it takes rows."""
    if type(function).__name__ == "maybe_buffered_partd":
        return function.encode_cls
    if type(function) is functools.partial and full_name(function.func) == "partd.encode.Encode":
        return function
    return None


def _connect(store: Step, encoding: Any, writers: list[Step], readers: list[Step]) -> list[Step]:
    """Returns the merges."""
    # Rows keep the order of their partitions. In files they have that of the tasks, which differs from run to run.
    writers.sort(key=lambda step: step.key[-1] if isinstance(step.key, tuple) else 0)
    for step in writers:
        step.task, step.is_reported = _Write(step.task, _take_input(step, store), encoding), False
    readers_of = defaultdict(list)
    for step in readers:
        readers_of[step.task.args[_PARTITION_ARGUMENT]].append(step)
    merges = []
    unrouted = [(sorted(readers_of), writers)]  # partitions, and the steps that have all their rows
    while unrouted:
        partitions, holders = unrouted.pop()
        if len(partitions) == 1 or max(len(partitions), len(holders)) <= _FAN:
            for step in (each for partition in partitions for each in readers_of[partition]):
                barrier = step.task.args[_BARRIER_ARGUMENT].target
                del step.inputs[barrier]
                step.task = _Read(step.task, _take_input(step, store), barrier, encoding, len(holders))
                step.inputs |= dict(enumerate(holders))
            continue
        for share in _batches(partitions, math.ceil(len(partitions) / _FAN)):
            merged = [
                Step(_Merge(share), "merge", max(step.rank for step in batch), dict(enumerate(batch)))
                for batch in _batches(holders, _FAN)
            ]
            merges += merged
            unrouted.append((share, merged))
    return merges


def _take_input(step: Step, store: Step) -> Key:
    name = next(name for name, each in step.inputs.items() if each is store)
    del step.inputs[name]
    return name


def _batches(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _gather(holders: Sequence[Pieces], partitions: Collection[int]) -> Pieces:
    """A buffer is stored beside the pickle, so a call that does not want it need not copy it."""
    return {
        partition: [pickle.PickleBuffer(piece) for pieces in holders for piece in pieces.get(partition, ())]
        for partition in partitions
    }


@dataclasses.dataclass(slots=True)
class _Write:
    task: Any
    store_name: Key
    encoding: Any

    def __call__(self, values: Mapping[Key, object]) -> Pieces:
        import partd

        memory = partd.Dict()
        self.task({**values, self.store_name: self.encoding(memory)})
        pieces = {int(partition): each for partition, each in memory.data.items()}
        return _gather([pieces], pieces)


@dataclasses.dataclass(slots=True)
class _Merge:
    partitions: list[int]

    def __call__(self, values: Mapping[int, Pieces]) -> Pieces:
        return _gather([values[position] for position in range(len(values))], self.partitions)


@dataclasses.dataclass(slots=True)
class _Read:
    task: Any
    store_name: Key
    barrier_name: Key
    encoding: Any
    holders: int

    def __call__(self, values: Mapping[Key, Any]) -> object:
        import partd

        memory = partd.Dict()
        holders = [values[position] for position in range(self.holders)]
        memory.data = _gather(holders, [self.task.args[_PARTITION_ARGUMENT]])
        return self.task({**values, self.store_name: self.encoding(memory), self.barrier_name: None})
