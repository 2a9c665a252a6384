"""Sends a window of one bag's calls ahead, and answers its agents."""

import asyncio
import marshal
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from bagflow.executor.bags.backlog import Backlog
from bagflow.executor.bags.bag import Batch, CallBag
from bagflow.executor.bags.cancelling import Cancellations
from bagflow.executor.bags.receiver import BagReceiver, GraphResults, Saving
from bagflow.executor.bags.surroundings import Surroundings
from bagflow.executor.calls import Call
from bagflow.executor.jobs import Jobs
from bagflow.transport.session import Session
from bagflow_common.calls import client_link
from bagflow_proto.v1.bag_pb2 import BagSpec

_MAX_APPENDS_AT_ONCE = 4
# A survey asks every agent, so the pauses between surveys grow.
_FIRST_SURVEY_S = 2.0
_LAST_SURVEY_S = 30.0


class GraphCalls(GraphResults, Protocol):
    """Holds the calls that have parents until they may be sent."""

    def note_end(self, call: Call) -> None:
        """From any thread: a call of the graph was cancelled, or failed without a result."""

    async def give_up_recalled(self, call: Call) -> bool:
        """Whether the call was waiting to be sent again. If so it never will be, and the caller must settle it."""

    def has_ready(self, sender: "BagSender") -> bool: ...

    def has_followers(self, sender: "BagSender") -> bool: ...

    def add_ready(self, sender: "BagSender", batch: Batch, most: int) -> None: ...

    def add_with_followers(self, sender: "BagSender", batch: Batch, calls: Sequence[Call], may_follow: bool) -> None:
        """Add calls from the backlog, and among them those that can follow their parents to the mesh."""


class BagSender:
    """One set of needs within an Executor, with the parts that serve its bag. It is its calls' `Origin`."""

    def __init__(
        self,
        spec: BagSpec,
        session: Session,
        surroundings: Surroundings,
        jobs: Jobs,
        changed: threading.Condition,
        graph: GraphCalls,
        saver: Saving | None,
    ) -> None:
        self.graph = graph
        self.backlog = Backlog(changed, jobs)
        self.bag = CallBag(spec, session, surroundings, self._answer)
        self.receiver = BagReceiver(self.bag, self.backlog, jobs, surroundings.packer.cipher, graph, saver)
        self._appends: set[asyncio.Task[None]] = set()
        self.cancellations = Cancellations(self.backlog, self.bag, jobs, self._appends, self._abandon)
        self.has_started = self.cancellations.has_started
        self.note_end = graph.note_end
        self._generations, self._jobs = surroundings.generations, jobs
        self._is_uploading = False

    @property
    def has_waiting(self) -> bool:
        return self.backlog.has_unsent or self.graph.has_ready(self)

    def cancel(self, call: Call) -> None:
        is_recalled = call.node is not None and not call.number and not self._jobs.background.is_current
        if is_recalled and self._jobs.run(self.graph.give_up_recalled(call)):
            call.abandon()
        else:
            self.cancellations.cancel(call)

    def advance(self, most: int | None) -> None:
        """Send what there is room for, but no more than `most` calls. The caller holds `backlog.changed`.

        Calls that come while appends are under way gather into batches.
        """
        backlog = self.backlog
        # Appends take effect in order, so one sent behind an upload would only wait, and time out.
        while len(self._appends) < _MAX_APPENDS_AT_ONCE and not self._is_uploading:
            if not (self.has_waiting or self.graph.has_followers(self)):
                break
            batch = Batch(self.bag.spec.id)
            room = backlog.room if most is None else min(backlog.room, most)
            self.graph.add_ready(self, batch, room)
            calls, size_bytes = backlog.take_batch(room - len(batch.calls))
            self.graph.add_with_followers(self, batch, calls, may_follow=most is None)
            if batch.calls:
                most = most and most - len(batch.calls)
                self._send(batch, size_bytes)
            elif size_bytes:  # of calls that were cancelled
                backlog.stored(size_bytes)
            else:
                break
        backlog.note_look()

    def _send(self, batch: Batch, size_bytes: int) -> None:
        if batch.request.append.tasks[0].number == 1:
            self._jobs.watch(self.receiver.follow)
            self._jobs.watch(self._survey)
        self.backlog.sent.update({call.number: call for call in batch.calls})
        self._is_uploading = is_uploading = bool(batch.unsent_blobs)
        numbers = range(self.bag.total - len(batch.calls) + 1, self.bag.total + 1)
        request, blobs = batch.request, list(batch.unsent_blobs.values())

        async def send() -> None:
            try:
                if error := await self.bag.append(request, blobs):
                    self.receiver.conclude(numbers, lambda call: call.fail(error))
            finally:
                self._appends.discard(task)
            if is_uploading:
                self._is_uploading = False
            self.backlog.stored(size_bytes)

        self._appends.add(task := self._jobs.spawn(send))

    def _abandon(self, calls: Sequence[Call]) -> None:
        self.receiver.settle([(call, call.abandon) for call in calls])

    def _answer(self, question: bytes) -> bytes:
        """`client_link` describes what agents ask."""
        kind, *details = marshal.loads(question)
        gate = self.cancellations.gate
        if kind == client_link.READ:
            return marshal.dumps((*self._generations.read(*details), gate.greet_agent()))
        if kind == client_link.MAY_START:
            return marshal.dumps(gate.consent(*details))
        if call := self.backlog.sent.get(details[0]):
            gate.started.add(call.number)
            self.receiver.show_part(call, *details[1:])
        return marshal.dumps(None)

    async def _survey(self) -> None:
        bag, backlog = self.bag, self.backlog
        await bag.count_slots()
        pause_s = _FIRST_SURVEY_S
        while True:
            backlog.resize_window(bag.slots)
            if self.has_waiting or backlog.sent:
                self._jobs.advance()
                backlog.announce()
            await asyncio.sleep(pause_s)
            is_quiet = bool(backlog.sent) and time.monotonic() - backlog.finished_at > pause_s
            if is_quiet:
                await bag.warn_if_stuck()
            if is_quiet or backlog.is_full:
                await bag.count_slots()
                pause_s = min(2 * pause_s, _LAST_SURVEY_S)
