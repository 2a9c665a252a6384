"""Serves clients' requests about the bags that this agent keeps."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.node import Node
from bagflow_agent.core.pipelines.checks import check_news
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.versions import Version, covers, decode_version, encode_version, keepership_of
from bagflow_agent.daemon.api.browsing import TaskSearch, sample_runs
from bagflow_agent.daemon.api.eviction import bags_to_evict
from bagflow_agent.daemon.api.hindrances import find_hindrance, give_reasons
from bagflow_agent.daemon.net.failures import Failed, unavailable, unknown_request
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.ledger_thread import LedgerThread
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.tasksets import pack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Blob, Body, Entry, Head, Result, Retry
from bagflow_proto.v1.client_pb2 import (
    Append,
    BagStatus,
    BlobChunk,
    Failure,
    News,
    Nothing,
    ReadRows,
    Reply,
    Request,
    Rows,
    Watch,
)
from bagflow_proto.v1.relay_pb2 import Finding, Question
from bagflow_proto.v1.steps_pb2 import ParentNews

OPEN_LEASE_S = 30.0
_LONG_POLL_S = 2.0
# A bag that is blocked or waits for its turn has no progress to tell, and thousands of them may be watched.
_QUIET_POLL_S = 300.0
# How long an append waits for the earlier appends that it overtook. Time spent fetching inputs does not count.
_ORDER_PATIENCE_S = 10.0
_ROWS_PER_PAGE = 2048
_APPEND_FIELDS = frozenset(("stamp", "round", "recorded_unix_s", "total", "horizon", "blobs"))


@dataclass(slots=True)
class KeeperRequests:
    """Applies each request to the bag's keeper, and answers once the change is safe."""

    _node: Node
    _steps: Steps
    _ledger: LedgerThread
    _is_erasing: Callable[[str], bool]
    _transfers: Transfers
    _collector: BlobCollector
    _search: TaskSearch

    async def serve(self, request: Request, back: Sequence[int] = ()) -> Reply:
        """`back` leads to the client's agent, which has the request's blobs."""
        bag, now = request.bag, time.monotonic
        match request.WhichOneof("question"):
            case "watch":
                return Reply(news=await self._watch(bag, request.watch))
            case "append":
                return Reply(status=await self._append(bag, request.append, back))
            case "create":
                return Reply(status=await self._create(request, back))
            case "read_rows":
                return Reply(rows=await self._read_rows(bag, request.read_rows))
            case "search_tasks":
                keeper = self._keeper(bag)
                found = await self._search.find(keeper.safe_state, request.search_tasks)
                self._check_kept(bag, keeper)
                return Reply(found_tasks=found)
            case "sample_runs":
                keeper = self._keeper(bag)
                sample = await sample_runs(self._ledger, keeper.safe_state, request.sample_runs)
                self._check_kept(bag, keeper)
                return Reply(run_sample=sample)
            case "cancel":
                return Reply(status=await self._change(bag, lambda keeper: keeper.cancel(request.cancel, now())))
            case "retry":
                return Reply(status=await self._retry(bag, request.retry, back))
            case "parent_news":
                return Reply(status=await self._record_news(bag, request.parent_news))
            case "find_hindrance":
                state, read = self._keeper(bag).safe_state, functools.partial(self._ledger.tasks, bag)
                return Reply(hindrance=await find_hindrance(state, request.find_hindrance, read))
            case "delivered":
                return Reply(status=await self._change(bag, lambda keeper: keeper.deliver(now())))
            case "forget":
                if request.only_if_ended and self._keeper(bag).replica.state.active:
                    return Reply(status=self._keeper(bag).status())
                await self._forget(bag)
                return Reply(done=Nothing())
            case "get_blob":
                get, transfers = request.get_blob, self._transfers
                if not transfers.blobs.has(get.blob.digest):  # it was damaged, or a client names no bag
                    await self._bring(bag, [get.blob], back)
                return Reply(blob_chunk=BlobChunk(offset=get.offset, data=await transfers.read(get)))
        raise unknown_request(self._node.me.name)

    async def answer_request(self, question: Question) -> Finding:
        return Finding(reply=await self.serve(question.request, question.back))

    async def answer_touch(self, question: Question) -> Finding:
        keeper = self._keeper(question.touch.bag)
        keeper.touch(min(OPEN_LEASE_S, question.touch.lease_s), time.monotonic())
        self._steps.request()
        return Finding(touch_again=not keeper.safe_state.closed)

    async def answer_find_snapshot(self, question: Question) -> Finding:
        state = self._keeper(question.find_snapshot).safe_state
        return Finding(snapshot=Retry(round=state.round, snapshot=state.snapshot))

    async def answer_count_tasks(self, question: Question) -> Finding:
        return Finding(total=self._keeper(question.count_tasks).replica.state.total)

    def _keeper(self, bag: str) -> Keeper:
        if (keeper := self._node.keeper(bag)) is None:
            raise unavailable(f"bag {bag} is between keepers")
        return keeper

    def _check_kept(self, bag: str, keeper: Keeper) -> None:
        """During a wait or a read, the bag may have been handed over or erased."""
        if self._keeper(bag) is not keeper:
            raise unavailable(f"bag {bag} has changed keepers")

    def _is_troubled(self, keeper: Keeper) -> bool:
        return self._node.keeper(keeper.replica.bag) is not keeper or bool(self._node.storage_trouble)

    def _check_storage(self, bag: str) -> None:
        node = self._node
        if node.storage_trouble:
            will_pass_on = (keeper := node.keeper(bag)) is not None and keeper.status().copies
            kind = Failure.KIND_UNAVAILABLE if will_pass_on else Failure.KIND_STORAGE
            raise Failed(kind, f"agent {node.me.name}: {node.storage_trouble}")

    async def _bring(self, bag: str, blobs: Sequence[Blob], back: Sequence[int]) -> None:
        try:
            await self._transfers.fetch(bag, blobs, back)
        except LookupError as error:
            raise Failed(Failure.KIND_NOT_FOUND, str(error)) from error
        self._collector.hold(bag, blobs)

    async def _create(self, request: Request, back: Sequence[int]) -> BagStatus:
        spec, append = request.create, request.first_append
        self._check_storage(spec.id)
        if blobs := blobs_of(append.tasks, append.reused, spec):
            await self._bring(spec.id, blobs, back)
        if spec.id not in self._node.replicas:
            for bag in bags_to_evict(self._node) or ():
                self._node.forget(bag, time.monotonic())
        self._node.create(spec, time.monotonic()).touch(OPEN_LEASE_S, time.monotonic())
        if request.HasField("first_append"):
            return await self._append(spec.id, append, back)
        return await self._change(spec.id, Keeper.mark)

    async def _append(self, bag: str, append: Append, back: Sequence[int]) -> BagStatus:
        self._check_storage(bag)
        blobs = blobs_of(append.tasks, append.reused, snapshot=append.seal.snapshot)
        with self._collector.pinned(blobs):
            if blobs:
                await self._bring(bag, blobs, back)
            deadline = time.monotonic() + _ORDER_PATIENCE_S
            while True:
                with contextlib.suppress(OutOfOrder):
                    return await self._change(bag, lambda keeper: keeper.append(append, time.monotonic()))
                if self._transfers.is_fetching:
                    deadline = time.monotonic() + _ORDER_PATIENCE_S
                if not await self._wait(deadline):
                    raise unavailable(f"bag {bag} lacks the tasks that come before these")

    async def _retry(self, bag: str, retry: Retry, back: Sequence[int]) -> BagStatus:
        self._check_storage(bag)
        with self._collector.pinned(retry.snapshot):
            await self._bring(bag, retry.snapshot, back)
            return await self._change(bag, lambda keeper: keeper.retry(retry, time.monotonic()))

    async def _record_news(self, bag: str, news: ParentNews) -> BagStatus:
        try:
            check_news([news])
        except ValueError as error:
            raise Refused(str(error)) from None
        if not any(
            each.bag == news.parent and each.is_elsewhere for each in self._keeper(bag).replica.state.spec.after
        ):
            raise Refused(f"bag {bag} takes no news of bag {news.parent} from a client")
        return await self._change(bag, lambda keeper: keeper.record_news([news], time.monotonic()))

    async def _change(self, bag: str, change: Callable[[Keeper], Version]) -> BagStatus:
        keeper = self._keeper(bag)
        mark = change(keeper)
        self._steps.request()
        while not keeper.is_safe(mark):
            await self._steps.wait_for(bag, lambda: keeper.is_safe(mark) or self._is_troubled(keeper), _LONG_POLL_S)
            if not keeper.is_safe(mark):
                self._check_kept(bag, keeper)
                self._check_storage(bag)
        return keeper.status()

    async def _forget(self, bag: str) -> None:
        self._keeper(bag)
        self._node.forget(bag, time.monotonic())
        self._steps.request()
        while not await self._wait(time.monotonic() + _LONG_POLL_S, lambda: not self._is_erasing(bag)):
            self._check_storage(bag)  # only after a wait, since erasing may end the trouble

    async def _watch(self, bag: str, watch: Watch) -> News:
        seen = decode_version(watch.seen)
        news, keeper = News(), self._keeper(bag)
        if self._node.awaited(bag):
            self._steps.request()
        is_waiting = keeper.safe_state.active and not keeper.window.is_admitted and not self._node.storage_trouble
        deadline = time.monotonic() + (_QUIET_POLL_S if is_waiting else _LONG_POLL_S)

        def has_news() -> bool:
            return self._node.keeper(bag) is not keeper or not covers(seen, keeper.safe_state.version)

        while True:
            safe = dict(keeper.safe_state.version)
            if not covers(seen, safe):
                if not watch.with_results:
                    seen.update({log: max(number, seen.get(log, 0)) for log, number in safe.items()})
                    break
                entries = await self._ledger.entries(bag, seen, safe)
                for entry in entries:
                    seen[keepership_of(entry.head.stamp)] = entry.head.stamp.number
                    news.results.extend(_standing_results(entry, keeper.safe_state))
                if not all(_only_adds_tasks(entry.head) for entry in entries):
                    break
                if entries:
                    continue
            if keeper.window.is_admitted:
                deadline = min(deadline, time.monotonic() + _LONG_POLL_S)
            if not await self._steps.wait_for(bag, has_news, deadline - time.monotonic()):
                break
            keeper = self._keeper(bag)
        news.seen.CopyFrom(encode_version(seen))
        news.status.CopyFrom(keeper.status())
        news.more = not covers(seen, keeper.safe_state.version)
        if news.status.cancelled:
            news.cancelled = pack(keeper.safe_state.cancelled)
        if news.status.skipped:
            news.skipped = pack(keeper.safe_state.skipped)
        news.storage_trouble = self._node.storage_trouble
        return news

    async def _read_rows(self, bag: str, read: ReadRows) -> Rows:
        keeper = self._keeper(bag)
        state = keeper.safe_state
        wanted = state.finished
        if read.only_failures:
            wanted = wanted - state.succeeded - state.cancelled - state.skipped
        finished = itertools.islice(wanted.iter_equal_or_larger(read.first), _ROWS_PER_PAGE + 1)
        numbers = [number for number in finished if not read.last or number <= read.last]
        states = {number: state.state_of(number) for number in numbers[:_ROWS_PER_PAGE]}
        page = await self._ledger.rows(bag, states, dict(state.version), read.with_output)
        self._check_kept(bag, keeper)
        if state.marks["skipped"]:
            give_reasons(state, page.rows)
        if not page.next and len(numbers) > _ROWS_PER_PAGE:
            page.next = numbers[-1]
        return page

    async def _wait(self, deadline: float, condition: Callable[[], bool] = lambda: True) -> bool:
        """Wait for a step after which the condition holds. False if the deadline comes first."""
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._steps.wait()
                while not condition():
                    await self._steps.wait()
        except TimeoutError:
            return False
        return True


def _standing_results(entry: Entry, state: BagState) -> Sequence[Result]:
    """The entry's results, less the failures that a success or `retry` has since overtaken."""
    head = entry.head
    if not (head.failed or head.lost):
        return Body.FromString(entry.body).results if head.succeeded else ()
    return [
        result
        for result in Body.FromString(entry.body).results
        if result.state == bag_pb2.TASK_STATE_SUCCEEDED
        or (result.state == state.state_of(result.task) and not state.is_outdated(result.task, head.round))
    ]


def _only_adds_tasks(head: Head) -> bool:
    """A client that waits for results need not be woken for such an entry."""
    return all(field.name in _APPEND_FIELDS for field, _ in head.ListFields())
