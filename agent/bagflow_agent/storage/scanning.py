"""Searching and sampling a bag's entries. Each call works for a moment only, so that writes never wait long."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from pyroaring import BitMap

from bagflow_agent.core.versions import Keepership
from bagflow_agent.storage.ledger import TASKS, Ledger
from bagflow_common.tasksets import span
from bagflow_proto.v1.bag_pb2 import EncodedBody, Result, Task

_SLICE_S = 0.01


class Matches(NamedTuple):
    """The tasks that were searched, and those of them that have the text."""

    searched: BitMap
    found: BitMap


class EntrySample(NamedTuple):
    """Some of the results in one entry."""

    results: list[Result]
    weight: float  # how many of the entry's results each stands for
    failed_unix_s: float | None  # when the entry was recorded, if it has failures


def search_values(ledger: Ledger, bag: str, text: bytes, wanted: BitMap) -> Matches:
    """Looks for the lower-case text in the values of the first of the wanted tasks, a whole entry at a time.

    Nothing is searched if the bag has been erased.
    """
    matches, number, deadline = Matches(BitMap(), BitMap()), wanted.min(), time.monotonic() + _SLICE_S
    while True:
        if not (places := ledger.locate(bag, TASKS, BitMap([number]))):
            return matches
        packed = ledger.packed_body(places[0][0])
        encoded = EncodedBody.FromString(packed).tasks
        last = Task.FromString(encoded[-1]).number
        matches.searched.update(span(last - len(encoded) + 1, last))
        # A value's bytes stand in the encoding as they are, so most entries and tasks need no decoding.
        if text in packed.lower():
            likely = (Task.FromString(each) for each in encoded if text in each.lower())
            matches.found.update(task.number for task in likely if any(text in it.lower() for it in task.values))
        if last >= wanted.max() or time.monotonic() > deadline:
            return matches
        number = wanted.next_set_bit(last + 1)


def sample_entries(
    ledger: Ledger, bag: str, stamps: Iterator[tuple[Keepership, int]], stride: int
) -> dict[tuple[Keepership, int], EntrySample]:
    """Every `stride`th result of the next few entries. It is empty once `stamps` has run out."""
    samples, deadline = {}, time.monotonic() + _SLICE_S
    for keepership, number in stamps:
        sample = EntrySample([], 1.0, None)
        if (entry_id := ledger.entry_id(bag, keepership, number)) is not None:
            head = ledger.head(entry_id)
            if head.succeeded or head.failed or head.lost:
                encoded = EncodedBody.FromString(ledger.packed_body(entry_id)).results
                chosen = encoded[number % max(1, min(stride, len(encoded))) :: stride]
                failed_unix_s = head.recorded_unix_s if head.failed or head.lost else None
                results = [_outline(Result.FromString(each)) for each in chosen]
                sample = EntrySample(results, len(encoded) / max(1, len(chosen)), failed_unix_s)
        samples[keepership, number] = sample
        if time.monotonic() > deadline:
            break
    return samples


def _outline(result: Result) -> Result:
    """Where and when it ran. The whole result may hold much output."""
    has_run = result.HasField("started_unix_s") and not result.reused
    return Result(
        task=result.task,
        state=result.state,
        agent=result.agent,
        started_unix_s=result.started_unix_s if has_run else None,
        seconds=result.seconds,
        ranks=[Result(agent=rank.agent) for rank in result.ranks],
    )
