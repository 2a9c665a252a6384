"""Follows one bag's results, brings back their files and output, and settles their calls."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bagflow.errors import Error, StorageError
from bagflow.executor.bags.backlog import Backlog
from bagflow.executor.bags.bag import CallBag
from bagflow.executor.calls import Call
from bagflow.executor.jobs import Jobs, Settlement
from bagflow.executor.output import CallOutput
from bagflow.pickling.outcomes import Outcome, load_outcome
from bagflow_common.calls.encryption import Cipher
from bagflow_common.calls.loading.initializer import InitializerFailed
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Data, Result

_MAX_DOWNLOADS_AT_ONCE = 4


class GraphResults(Protocol):
    """Takes over the calls that have parents or children, or whose values stay on the mesh."""

    def admits(self, call: Call, result: Result) -> bool:
        """Whether the result counts. One that cannot be judged yet is handed back later."""

    def conclude(self, call: Call, result: Result, outcome: Outcome) -> None: ...

    def skipped(self, call: Call) -> None: ...

    def ignore(self, result: Result) -> None:
        """No call waits for this result, whose value is on the mesh."""


class Saving(Protocol):
    """Where a named Executor keeps its successes."""

    async def read_output(self, result: Result, chunks: Any) -> None: ...

    def add(self, ticket: Any, result: Result, pickled: bytes, value: object, is_delivered: bool) -> bytes: ...

    def commit(self) -> None: ...


class BagReceiver:
    """All of it runs on the loop's thread."""

    def __init__(
        self, bag: CallBag, backlog: Backlog, jobs: Jobs, cipher: Cipher, graph: GraphResults, saver: Saving | None
    ) -> None:
        self._bag, self._backlog, self._jobs, self._cipher = bag, backlog, jobs, cipher
        self._graph, self._saver = graph, saver
        self._sent = backlog.sent
        self._unapplied: dict[int, Result] = {}  # results with files to bring back, in the order of their arrival
        self._file_errors: dict[int, StorageError] = {}
        self._downloads = asyncio.Semaphore(_MAX_DOWNLOADS_AT_ONCE)
        self._outputs: dict[int, CallOutput] = {}  # of the calls that have shown some

    async def follow(self) -> None:
        cancelled = skipped = b""
        async for news in self._bag.news():
            if news.results:
                self.take(news.results)
                self._backlog.resize_window(self._bag.slots, len(news.results))
            if news.cancelled != cancelled:
                cancelled = news.cancelled
                self.conclude(self._sent_among(cancelled), lambda call: call.abandon())
            if news.skipped != skipped:
                skipped = news.skipped
                for number in self._sent_among(skipped):
                    if call := self._sent.get(number):
                        self._graph.skipped(call)
            self._jobs.advance()

    def show_part(self, call: Call, *part: Any) -> None:
        if output := self._output_of(call):
            output.show_part(*part)

    def take(self, results: Sequence[Result], are_applied: bool = False) -> None:
        deferred: list[Settlement] = []
        for result in results:
            call = self._sent.get(number := result.task)
            if call is None:  # a result may be reported twice
                if result.value.HasField("remote"):
                    self._graph.ignore(result)
                continue
            if call.node is not None and not self._graph.admits(call, result):
                continue
            if result.changes and not are_applied:
                if not self._unapplied:
                    self._jobs.spawn(self._apply_changes)
                self._unapplied.setdefault(result.task, result)
                continue
            value = result.value.inline
            if not value or result.HasField("stdout") or result.HasField("stderr"):
                self._jobs.spawn(functools.partial(self._download, result))
                continue
            del self._sent[number]
            if self._outputs:
                self._outputs.pop(number, None)
            outcome = self._open(call, result, value)
            if call.node is not None:
                self._graph.conclude(call, result, outcome)
                continue
            call.outcome, call.payload, call.blobs = value if outcome[1] is None else outcome[1], b"", ()
            if call.has_callbacks or self._saver:
                deferred.append((call, functools.partial(call.settle, *outcome, len(value))))
            else:
                call.settle(*outcome, len(value))
        self.settle(deferred)

    def conclude(self, numbers: Sequence[int], settle: Callable[[Call], None]) -> None:
        calls = [self._sent.pop(number) for number in numbers if number in self._sent]
        for number in numbers:
            self._outputs.pop(number, None)
        self.settle([(call, functools.partial(settle, call)) for call in calls])

    def settle(self, settlements: Sequence[Settlement]) -> None:
        if self._saver:
            self._saver.commit()
        self._jobs.settle(settlements)
        self._backlog.announce()

    def _sent_among(self, tasks: bytes) -> list[int]:
        numbers = unpack(tasks)
        return [number for number in self._sent if number in numbers]

    def _output_of(self, call: Call) -> CallOutput | None:
        if call.number not in self._outputs and call.context is not None:
            self._outputs[call.number] = CallOutput(call.context)
        return self._outputs.get(call.number)

    async def _apply_changes(self) -> None:
        """What arrives while some files are being written makes up the next batch."""
        while results := list(self._unapplied.values()):
            self._file_errors.update(await self._bag.apply_changes(results))
            for result in results:
                del self._unapplied[result.task]
            self.take(results, are_applied=True)
            self._jobs.advance()

    async def _download(self, result: Result) -> None:
        async with self._downloads:
            if (call := self._sent.get(result.task)) is None:
                return
            try:
                if output := self._output_of(call):
                    await output.show_rest(*map(self._bag.chunks, (result.stdout, result.stderr)))
                value = await self._bag.read(result.value)
                if self._saver:
                    await self._saver.read_output(result, self._bag.chunks)
                outcome = self._open(call, result, value)
            except Error as error:
                value, outcome = b"", (None, error)
        self._outputs.pop(result.task, None)
        if self._sent.pop(result.task, None) is None:
            self._graph.ignore(result)
        elif call.node is not None or result.value.HasField("remote"):
            self._graph.conclude(call, result, outcome)
        else:
            call.outcome = Data.FromString(result.value.SerializeToString()) if outcome[1] is None else outcome[1]
            call.payload, call.blobs = b"", ()
            self.settle([(call, functools.partial(call.settle, *outcome, len(value)))])

    def _open(self, call: Call, result: Result, value: bytes) -> Outcome:
        if value or not (result.state == TASK_STATE_SUCCEEDED and result.value.HasField("remote")):
            value = value and self._cipher.decrypt(value)
            returned, raised = load_outcome(result, value, self._bag.spec.timeout_s)
        else:
            returned = raised = None
        if self._saver and result.state == TASK_STATE_SUCCEEDED:
            is_delivered = raised is None and result.task not in self._file_errors
            call.digest = self._saver.add(call.ticket, result, value, returned, is_delivered)
        if type(raised) is InitializerFailed:
            self._jobs.fail(str(raised), raised.__cause__)
            return None, self._jobs.failure or raised
        if self._file_errors and (file_error := self._file_errors.pop(result.task, None)):
            if raised is None:
                file_error.result = returned
                return None, file_error
            # Not by `add_note`, which a frozen dataclass refuses.
            vars(raised)["__notes__"] = [*getattr(raised, "__notes__", ()), str(file_error)]
        return returned, raised
