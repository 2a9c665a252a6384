"""Searches the tasks of a bag that this agent keeps and samples its runs, in bounded time whatever its size."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping

from cachetools import LRUCache
from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.versions import Keepership, decode_version, encode_version
from bagflow_agent.daemon.api.hindrances import give_reasons
from bagflow_agent.daemon.store.ledger_thread import LedgerThread
from bagflow_agent.storage import lookup, scanning
from bagflow_agent.storage.scanning import EntrySample, Matches
from bagflow_common.errors import Refused
from bagflow_common.tasksets import span, unpack
from bagflow_proto.limits import MAX_FOUND_TASKS, MAX_SEARCH_BYTES
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.browsing_pb2 import FoundTask, FoundTasks, RunSample, SampleRuns, SearchTasks
from bagflow_proto.v1.client_pb2 import Row

_SEARCH_BUDGET_S = 0.5
_REMEMBERED_SEARCHES = 16
_VALUE_BYTES = _STDERR_BYTES = 1024
_MAX_SAMPLE_BUDGET_S = 3.0
_SAMPLED_RESULTS = _SAMPLED_ENTRIES = 8192
_LEFT_OUT = ("stdout", "value", "files", "changes", "footprint", "inherited", "route", "last_move")

_Stamp = tuple[Keepership, int]


class TaskSearch:
    """Values never change, so it remembers its last searches, and paging or asking again reads no value twice."""

    def __init__(self, ledger: LedgerThread) -> None:
        self._ledger = ledger
        self._matches = LRUCache[tuple[str, bytes], Matches](_REMEMBERED_SEARCHES)

    async def find(self, state: BagState, search: SearchTasks) -> FoundTasks:
        if len(search.text) > MAX_SEARCH_BYTES:
            raise Refused(f"the text to search for has {len(search.text):,} bytes; the limit is {MAX_SEARCH_BYTES:,}")
        page, limit = FoundTasks(), max(1, min(search.limit, MAX_FOUND_TASKS))
        found, unsearched = _candidates(state, search), BitMap()
        if search.text:
            found, unsearched = await self._search(state, search, found, limit)
        if not unsearched:
            page.count = len(found)
        possible = found | unsearched
        position = possible.rank(search.first - 1) if search.first else 0
        if position:
            page.previous = possible[max(0, position - limit)]
        ahead = list(possible[position : position + limit + 1]) if position < len(possible) else []
        numbers = list(itertools.takewhile(found.__contains__, ahead[:limit]))
        page.next = ahead[len(numbers)] if len(numbers) < len(ahead) else 0
        page.is_cut_short = bool(page.next) and len(numbers) < limit
        if numbers:
            await self._describe(state, numbers, search.with_stderr, page)
        return page

    async def _search(
        self, state: BagState, search: SearchTasks, candidates: BitMap, limit: int
    ) -> tuple[BitMap, BitMap]:
        """The candidates that have the text, and those not yet searched. It stops once it can tell the next page."""
        if not state.spec.HasField("command"):  # a call's arguments are opaque
            return BitMap(), BitMap()
        bag, text, deadline = state.spec.id, search.text.lower(), time.monotonic() + _SEARCH_BUDGET_S
        searched, found = self._matches.setdefault((bag, text), Matches(BitMap(), BitMap()))
        ahead = candidates - span(1, min(search.first, state.total + 1) - 1)
        while (wanted := ahead - searched) and time.monotonic() < deadline:
            if (found & ahead).rank(wanted.min()) > limit:
                break
            scan = functools.partial(scanning.search_values, bag=bag, text=text, wanted=wanted)
            matches, _ = await self._ledger.timed(scan)
            if not matches.searched:
                break
            searched |= matches.searched
            found |= matches.found
        return candidates & found, candidates - searched

    async def _describe(self, state: BagState, numbers: list[int], with_stderr: bool, page: FoundTasks) -> None:
        states, safe = {number: state.state_of(number) for number in numbers}, dict(state.version)
        rows, cpu_s = await self._ledger.timed(
            lambda ledger: lookup.read_rows(ledger, state.spec.id, states, safe, with_stderr)
        )
        began_s = time.thread_time()
        if state.marks["skipped"]:
            give_reasons(state, rows.rows)
        page.tasks.extend(_found_task(row, state.spec.HasField("command")) for row in rows.rows)
        page.next = rows.next or page.next
        page.cpu_s = cpu_s + time.thread_time() - began_s


def _candidates(state: BagState, search: SearchTasks) -> BitMap:
    failed = state.marks["failed"] - state.succeeded
    by_state: dict[bag_pb2.TaskState, Callable[[], BitMap]] = {
        bag_pb2.TASK_STATE_UNSPECIFIED: lambda: state.unfinished - state.cancelled,
        bag_pb2.TASK_STATE_SUCCEEDED: lambda: state.succeeded,
        bag_pb2.TASK_STATE_FAILED: lambda: failed,
        bag_pb2.TASK_STATE_LOST: lambda: state.marks["lost"] - state.succeeded - failed,
        bag_pb2.TASK_STATE_CANCELLED: lambda: state.cancelled,
        bag_pb2.TASK_STATE_SKIPPED: lambda: state.skipped,
    }
    tasks = span(1, state.total)
    if search.states:
        tasks &= BitMap.union(BitMap(), BitMap(), *(get() for each, get in by_state.items() if each in search.states))
    try:
        return (tasks & unpack(search.among) if search.HasField("among") else tasks) - unpack(search.excluded)
    except ValueError:
        raise Refused("a search holds a malformed set of tasks") from None


def _found_task(row: Row, has_values: bool) -> FoundTask:
    for result in (row.result, *row.result.ranks):
        for field in _LEFT_OUT:
            result.ClearField(field)
        if len(result.stderr.inline) > _STDERR_BYTES:
            result.stderr.inline = result.stderr.inline.rstrip()[-_STDERR_BYTES:]
    return FoundTask(values=[value[:_VALUE_BYTES] for value in row.task.values if has_values], result=row.result)


async def sample_runs(ledger: LedgerThread, state: BagState, wanted: SampleRuns) -> RunSample:
    """Reads entries from all over the log and then those between them, so the sample is even whenever it stops."""
    seen, safe = decode_version(wanted.seen), dict(state.version)
    numbers = {log: range(seen.get(log, 0) + 1, last + 1) for log, last in safe.items()}
    stamps = itertools.islice(_coarse_to_fine(numbers), _SAMPLED_ENTRIES)
    stride = 1 + len(state.finished) // _SAMPLED_RESULTS
    sample = RunSample(seen=encode_version(seen | {log: max(last, seen.get(log, 0)) for log, last in safe.items()}))
    deadline = time.monotonic() + min(_MAX_SAMPLE_BUDGET_S, wanted.budget_s)
    entries: dict[_Stamp, EntrySample] = {}
    while not sample.is_cut_short:
        more, cpu_s = await ledger.timed(lambda it: scanning.sample_entries(it, state.spec.id, stamps, stride))
        sample.cpu_s += cpu_s
        if not more:
            break
        entries |= more
        is_done = len(entries) == min(_SAMPLED_ENTRIES, sum(map(len, numbers.values())))
        sample.is_cut_short = not is_done and time.monotonic() > deadline
    _, cpu_s = await ledger.timed(lambda _: _fill(sample, entries, numbers))
    sample.cpu_s += cpu_s
    return sample


def _coarse_to_fine(numbers: Mapping[Keepership, range]) -> Iterator[_Stamp]:
    """The first entry of each log, and then at each pass those half-way between the ones so far."""
    yield from ((log, each[0]) for log, each in numbers.items() if each)
    for level in reversed(range(max(map(len, numbers.values()), default=0).bit_length())):
        for log, each in numbers.items():
            yield from ((log, number) for number in each[1 << level :: 2 << level])


def _fill(sample: RunSample, entries: Mapping[_Stamp, EntrySample], numbers: Mapping[Keepership, range]) -> None:
    """An entry that was read also stands for the unread ones after it."""
    agents: dict[str, int] = {}
    read_next: dict[Keepership, int] = {}
    for log, number in sorted(entries, reverse=True):
        entry = entries[log, number]
        weight, read_next[log] = entry.weight * (read_next.get(log, numbers[log].stop) - number), number
        if entry.failed_unix_s is not None:
            sample.failures_unix_s.append(entry.failed_unix_s)
        for result in entry.results:
            for part in (result.ranks or [result]) if result.HasField("started_unix_s") else ():
                sample.tasks.append(result.task)
                sample.agents.append(agents.setdefault(part.agent, len(agents)))
                sample.started_unix_s.append(result.started_unix_s)
                sample.seconds.append(result.seconds)
                sample.weights.append(weight)
                sample.failed.append(result.state != bag_pb2.TASK_STATE_SUCCEEDED)
    sample.agent_names.extend(agents)
