"""Gets the answer to a question about a bag's home, from a live home or else its snapshot, however long it takes."""

import asyncio
import contextlib
import errno
import functools
import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.files.finder import HomeFinder
from bagflow_agent.daemon.files.pins import TimedPins
from bagflow_agent.daemon.files.snapshots import Renewals, SnapshotReader
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.locator import Locator
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_common.background import Background
from bagflow_common.files.disk import blob_of, refusal
from bagflow_common.files.paths import shown
from bagflow_common.software.addresses import is_software_address
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob
from bagflow_proto.v1.client_pb2 import Reply, Request, Watch
from bagflow_proto.v1.home_pb2 import AgentNotice, HomeAnswer, HomeQuestion
from bagflow_proto.v1.relay_pb2 import Question

_PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
_LONGEST_PAUSE_S = 2.0
# After a search finds no home, the snapshot answers what it can for this long without a new search.
_ABSENCE_S = 10.0
# A shorter wait is likely a client that is reconnecting, so the node is not told.
_WORTH_TELLING_S = 0.5
# Time for a mirror to open a blob that it was given.
_COPYING_S = 20.0
# Tasks wait for the question whether their bag has children, so it may take only this share of their time.
_CHILDREN_ASKING_SHARE = 0.05
_CHILDLESS_S = 1.0  # at most
_CHILDREN_PATIENCE_S = 1.0
# A script submits the next step when this one's first tasks have already started.
_NEXT_STEP_S = 10.0

SnapshotTest = Callable[[HomeAnswer], bool]


def growing_pauses_s() -> Iterator[float]:
    return itertools.chain(_PAUSES_S, itertools.repeat(_LONGEST_PAUSE_S))


class HomeClient:
    """Asks about one bag's home on behalf of this agent's mirrors, and fetches the blobs that answers name."""

    def __init__(
        self,
        spec: BagSpec,
        node: Node,
        steps: Steps,
        relay: Relay,
        locator: Locator,
        transfers: Transfers,
        collector: BlobCollector,
    ) -> None:
        self.awaited: Counter[bytes] = Counter()  # the paths for which nobody answers
        self.awaited_software: Counter[str] = Counter()
        self._bag = spec.id
        self._has_snapshots = spec.HasField("command")
        self._opaque_topic = (
            b"its --pipe input and output" if spec.command.is_streamed else b"its environment and modules"
        )
        self._node, self._steps, self._relay, self._locator = node, steps, relay, locator
        self._transfers, self._collector = transfers, collector
        self._finder = HomeFinder(node, relay, spec.id)
        self._new_snapshot = functools.partial(SnapshotReader, spec.id, relay, locator, self._bring_private)
        self._snapshot = self._new_snapshot(0)
        self._absent_until = -math.inf
        self._pins = TimedPins(collector, _COPYING_S)
        self._counting = asyncio.Lock()
        self._total = 0
        self._has_children, self._childless_until = False, -math.inf
        self._made_at = time.monotonic()
        self._unpinning = Background()

    def begin_round(self, number: int) -> None:
        self._snapshot, self._absent_until = self._new_snapshot(number), -math.inf

    async def bring(self, blob: Blob, hint: Sequence[int] = (), bag: str = "") -> Path:
        """The blob stays for a while. Raises LookupError if nobody has it, and OSError if it does not fit.

        `bag` is the one whose keeper has the blob, if it is not this one.
        """
        while True:
            try:
                await self._transfers.fetch(bag or self._bag, [blob], hint)
                break
            except OSError as error:
                if error.errno != errno.ENOSPC or not self._pins:
                    raise
            await asyncio.sleep(_LONGEST_PAUSE_S)
        self._pins.add(blob)
        return self._transfers.blobs.path(blob.digest)

    async def ask(self, question: HomeQuestion, is_current: SnapshotTest | None = None) -> HomeAnswer:
        """A blob that the answer names is here. Raises OSError if it does not fit.

        Tasks may have changed the home since the snapshot was made. Then its answer must pass `is_current`.
        """
        question.bag = self._bag
        path = question.file or question.directory or self._opaque_topic
        path = b"its packages" if is_software_address(path) else path
        if is_current and question.name not in (b"", b"."):
            path = os.path.join(path, question.name)
        pauses_s, began_at, is_told = growing_pauses_s(), time.monotonic(), False
        with contextlib.ExitStack() as stack:
            while (answer := await self._try(question, is_current)) is None or answer.appends.is_unsettled:
                if not is_told and time.monotonic() > began_at + _WORTH_TELLING_S:
                    stack.enter_context(self.awaiting(path))
                    is_told = True
                await asyncio.sleep(next(pauses_s))
        return answer if answer.WhichOneof("content") else refusal(f"the home gave no answer about {shown(path)}")

    async def ask_keeper(self, request: Request) -> Reply:
        """Ask the keeper of the request's bag. Raises `Failed`."""
        question = Question(request=request)
        return (await self._locator.at_keeper(request.bag, lambda path: self._relay.ask(path, question), True)).reply

    @contextlib.contextmanager
    def awaiting(self, path: bytes) -> Iterator[None]:
        """Meanwhile other bags may use the cores of this one's tasks, and `explain` names the path."""
        self.awaited[path] += 1
        self._tell_node()
        try:
            yield
        finally:
            self.awaited -= Counter([path])
            self._tell_node()

    @contextlib.contextmanager
    def preparing(self, what: str) -> Iterator[None]:
        def count(change: int) -> None:
            self.awaited_software += Counter({what: change})
            self._tell_node()

        with contextlib.ExitStack() as stack:

            def begin() -> None:
                count(1)
                stack.callback(count, -1)

            stack.callback(asyncio.get_running_loop().call_later(_WORTH_TELLING_S, begin).cancel)
            yield

    async def tell(self, notice: AgentNotice) -> None:
        await self._finder.ask(HomeQuestion(bag=self._bag, notice=notice))

    async def submitted(self, at_least: int) -> int:
        """A number of tasks that had been submitted before now."""
        async with self._counting:
            if self._total < at_least and (path := self._node.path_to_keeper(self._bag)) is not None:
                with contextlib.suppress(Failed):
                    self._total = (await self._relay.ask(path, Question(count_tasks=self._bag))).total
        return max(self._total, at_least)

    async def has_children(self) -> bool:
        """The keeper is asked now and then, until the bag has one."""
        asked_at = time.monotonic()
        is_due = not self._has_children and asked_at > self._childless_until
        if is_due and (path := self._node.path_to_keeper(self._bag)) is not None:
            with contextlib.suppress(Failed, TimeoutError):
                async with asyncio.timeout(_CHILDREN_PATIENCE_S):
                    finding = await self._relay.ask(path, Question(request=Request(bag=self._bag, watch=Watch())))
                self._has_children = bool(finding.reply.news.status.children)
            now = time.monotonic()
            self._childless_until = now + min(_CHILDLESS_S, (now - asked_at) / _CHILDREN_ASKING_SHARE)
        return self._has_children

    async def expects_children(self) -> bool:
        return time.monotonic() < self._made_at + _NEXT_STEP_S or await self.has_children()

    async def renewals(self) -> Renewals:
        pauses_s = growing_pauses_s()
        while (renewals := await self._snapshot.renewals()) is None:
            await asyncio.sleep(next(pauses_s))
        return renewals

    def _tell_node(self) -> None:
        self._node.awaits_home(self._bag, bool(self.awaited or self.awaited_software))
        self._steps.request()

    async def _bring_private(self, blob: Blob) -> Path:
        """A pack holds files that no task asked for, so it goes when the bag is forgotten."""
        self._collector.drop_with(self._bag, blob)
        return await self.bring(blob)

    async def _try(self, question: HomeQuestion, is_current: SnapshotTest | None) -> HomeAnswer | None:
        # The snapshot has the packages as they were when the bag was submitted.
        prefers_snapshot = time.monotonic() < self._absent_until or is_software_address(question.file)
        if prefers_snapshot and (answer := await self._from_snapshot(question, is_current)):
            return answer
        if found := await self._finder.ask(question):
            self._absent_until = -math.inf
            return await self._with_blob(*found)
        self._absent_until = time.monotonic() + _ABSENCE_S
        return await self._from_snapshot(question, is_current)

    async def _from_snapshot(self, question: HomeQuestion, is_current: SnapshotTest | None) -> HomeAnswer | None:
        answer = await self._snapshot.answer(question) if self._has_snapshots else None
        return await self._with_blob(answer) if answer and (is_current is None or is_current(answer)) else None

    async def _with_blob(self, answer: HomeAnswer, source: Sequence[int] | None = None) -> HomeAnswer | None:
        """`source` leads to the agent that gave the answer, and keeps the blob pinned until it is told."""
        if (blob := blob_of(answer)) is None:
            return answer
        try:
            await self.bring(blob, source or ())
        except LookupError:
            return None
        finally:
            if source is not None:
                self._unpinning.start(self._finder.unpin(source, blob))
        if answer.HasField("file"):
            self._collector.cache([blob])
        return answer
