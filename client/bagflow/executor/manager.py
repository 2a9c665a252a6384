"""Takes calls from any thread, sends a window of them ahead, and settles them as results come."""

import asyncio
import concurrent.futures
import contextlib
import functools
import marshal
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bagflow.api.loop import BackgroundLoop
from bagflow.connecting.target import MeshTarget
from bagflow.errors import Error
from bagflow.executor.backlog import Backlog, BrokenExecutor
from bagflow.executor.bag import CallBag, WorkerOptions
from bagflow.executor.calls import Call, CallFuture
from bagflow.executor.cancelling import Cancellations
from bagflow.executor.output import CallOutput
from bagflow.pickling.outcomes import load_outcome
from bagflow.pickling.packer import Packer
from bagflow_common.background import cancel_all
from bagflow_common.calls import client_link, lending
from bagflow_common.calls.encryption import Cipher, NoCipher
from bagflow_common.calls.loading.initializer import InitializerFailed
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Result

if TYPE_CHECKING:
    from bagflow.executor.resuming.resumer import Resumer

_MAX_APPENDS_AT_ONCE = 4
_MAX_DOWNLOADS_AT_ONCE = 4
# A survey asks every agent, so the pauses between surveys grow.
_FIRST_SURVEY_S = 2.0
_LAST_SURVEY_S = 30.0
_FIRST_START_S = 5.0  # far more than a temporary agent takes to start its first call


class CallManager:
    """Moves one Executor's calls between the user's threads and the bag."""

    def __init__(self, target: MeshTarget, spec: BagSpec, workers: WorkerOptions) -> None:
        self.packer = Packer(Cipher() if target.address else NoCipher())
        self.backlog = Backlog(lambda: self._soon(self._advance))
        self._sent = self.backlog.sent
        self._appends: set[asyncio.Task[None]] = set()
        self._jobs: set[asyncio.Task[None]] = set()  # the Executor ends only once these have
        self._is_uploading = False
        self._unapplied: dict[int, Result] = {}  # results with files to bring back, in the order of their arrival
        self._file_errors: dict[int, Error] = {}
        self._downloads = asyncio.Semaphore(_MAX_DOWNLOADS_AT_ONCE)
        self._outputs: dict[int, CallOutput] = {}  # of the calls that have shown some
        self._done = asyncio.Event()
        # Callbacks may block or run a loop of their own, so they get a thread.
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "bagflow-callbacks", self._note_callback_thread)
        self._callback_thread: threading.Thread | None = None

        self._pid = os.getpid()
        self._timeout_s = spec.timeout_s
        self._is_temporary = not target.address
        self.bag = CallBag(target, spec, self.packer, workers, self._answer)
        self.resumer: Resumer | None = None
        self._background = BackgroundLoop()
        self._cancellations = Cancellations(
            self.backlog, self.bag, self._background, self._appends, self._spawn, self._abandon
        )
        try:
            if spec.name:
                from bagflow.executor.resuming import resumer  # most Executors never need it

                self.resumer = resumer.Resumer(spec, self.packer, self.bag.generations, workers)
            self._background.run(self.bag.open(self.resumer.earlier_bags if self.resumer else ()))
        except BaseException:
            if self.resumer:
                self.resumer.close()
            self._background.close()
            raise
        self.finished = self._background.submit(self._serve())

    # On the user's threads

    def submit(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> CallFuture:
        future = CallFuture(self._cancellations)
        error = None
        if self.resumer:
            with self.backlog.changed:
                generation = self.admit()
            if self.resumer.settle_if_saved(future, self.resumer.callee(function, generation), args, kwargs):
                return future
        try:
            future.payload, future.blobs = self.packer.pack(function, args, kwargs)
        except Exception as raised:
            error = raised
        with self.backlog.lock:
            future.generation = self.admit()
            if error is None:
                self.backlog.add(future)
        if error is not None and future.claim():
            future.settle(None, error, 0)
        return future

    def withdraw(self, is_unwanted: Callable[[Call], bool]) -> None:
        """Cancel such calls, unless they have started."""
        self._soon(lambda: self._cancellations.withdraw(is_unwanted))
        self._soon(self._advance)

    def catch_up(self) -> bool:
        """Returns whether later calls will run as those of a new Executor would."""
        with self.backlog.changed:
            return not (self.backlog.is_closing or self.backlog.failure) and self.bag.catch_up()

    def count_slots(self) -> int:
        return self.bag.slots or self._background.run(self.bag.count_slots())

    def close(self) -> None:
        """Take no more calls, and end once the others are settled."""
        if os.getpid() == self._pid:
            self.backlog.close()

    def abort(self) -> None:
        """Cancel everything, running or not."""
        self._soon(self._done.set)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid or self.finished.done():
            self.backlog.is_closing = True
            return
        wait = wait and not self._background.is_current and threading.current_thread() is not self._callback_thread
        # This thread keeps the last handle on the loop, so that it is the one that joins the loop's thread.
        with contextlib.closing(BackgroundLoop()):
            if cancel_futures:
                self._cancel_all()
            self.close()
            if wait:
                try:
                    self.finished.result()
                except KeyboardInterrupt:
                    self.abort()
                    self.finished.result()
                    raise
                self._callbacks.shutdown()
                for thread in self.backlog.feeder_threads:
                    thread.join(0.1)  # a stopped feeder may be blocked in its input for ever

    def admit(self) -> int:
        """Returns the generation of a call that is about to be added. The caller holds `backlog.changed`."""
        self.backlog.check_open()
        if os.getpid() != self._pid:
            raise Error("an Executor cannot be used in a forked process; start that with 'spawn', and make one there")
        return self.bag.describe_surroundings()

    def _cancel_all(self) -> None:
        # A standard pool has a worker free for its first call, and so runs it. Temporary agents do the same.
        for call in self.backlog.close_and_empty(spare_first=self._is_temporary and not self.bag.total):
            call.abandon()
        self._soon(self._advance)
        self.withdraw(lambda call: not (self._is_temporary and call.number == 1))
        if self._is_temporary:
            self._soon(lambda: self._background.loop.call_later(_FIRST_START_S, self.withdraw, lambda call: True))

    def _soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended, and so has the bag
            self._background.loop.call_soon_threadsafe(callback)

    def _note_callback_thread(self) -> None:
        self._callback_thread = threading.current_thread()

    # On the loop's thread

    async def _serve(self) -> None:
        watchers = [asyncio.create_task(self._guard(watcher)) for watcher in (self._follow, self._survey)]
        try:
            await self._done.wait()
            self._cancellations.close()
            unfinished = [*self.backlog.close_and_empty(), *self._sent.values()]
            self._sent.clear()
            await cancel_all([*watchers, *self._jobs])
            if failure := self.backlog.failure:
                self._settle([(call, functools.partial(call.settle, None, failure, 0)) for call in unfinished])
            else:
                self._abandon(unfinished)
            await self.bag.close(cancel=bool(unfinished))
        finally:
            if self.resumer:
                self.resumer.close()
            lending.set_waiting(self, False)
            self._callbacks.shutdown(wait=False)
            self._background.close()

    async def _guard(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await work()
        except Exception as error:
            if isinstance(error, Error):
                self._break(str(error), None)
            else:
                self._break(f"internal error: {error!r}", error)

    def _break(self, reason: str, cause: BaseException | None) -> None:
        if not self._done.is_set():
            self.backlog.failure = BrokenExecutor(reason)
            self.backlog.failure.__cause__ = cause
            self._done.set()

    def _spawn(self, job: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        task = asyncio.create_task(self._guard(job))
        self._jobs.add(task)
        task.add_done_callback(self._end_job)
        return task

    def _end_job(self, task: asyncio.Task[None]) -> None:
        self._jobs.discard(task)
        self._appends.discard(task)
        self._advance()

    def _advance(self) -> None:
        """Send what there is room for. Calls that come while appends are under way gather into batches."""
        backlog = self.backlog
        with backlog.changed:
            # Appends take effect in order, so one sent behind an upload would only wait, and time out.
            while backlog.can_send and not (self._is_uploading or self._done.is_set()):
                if len(self._appends) >= _MAX_APPENDS_AT_ONCE:
                    break
                self._send(*backlog.take_batch())
            backlog.sender_will_look = backlog.can_send  # when an append ends
            if backlog.is_over and not self._jobs:
                self._done.set()
        if lending.channel and not self._is_temporary:
            lending.set_waiting(self, bool(self._sent))

    def _send(self, calls: list[Call], size_bytes: int) -> None:
        if not calls:
            self.backlog.stored(size_bytes)
            return
        first, append, blobs = self.bag.prepare(calls)
        for number, call in enumerate(calls, first):
            call.number, self._sent[number] = number, call
        self._is_uploading = bool(blobs)

        async def send() -> None:
            if error := await self.bag.append(append, blobs):
                self._conclude(range(first, first + len(calls)), lambda call: call.settle(None, error, 0))
            if blobs:
                self._is_uploading = False
            self.backlog.stored(size_bytes)

        self._appends.add(self._spawn(send))

    def _answer(self, question: bytes) -> bytes:
        """`client_link` describes what agents ask."""
        kind, *details = marshal.loads(question)
        if kind == client_link.READ:
            return marshal.dumps((*self.bag.generations.read(*details), self._cancellations.gate.greet_agent()))
        if kind == client_link.MAY_START:
            return marshal.dumps(self._cancellations.gate.consent(*details))
        if call := self._sent.get(details[0]):
            self._cancellations.gate.started.add(call.number)
            self._output_of(call).show_part(*details[1:])
        return marshal.dumps(None)

    def _output_of(self, call: Call) -> CallOutput:
        if call.number not in self._outputs:
            self._outputs[call.number] = CallOutput(call.context)
        return self._outputs[call.number]

    async def _follow(self) -> None:
        cancelled = b""
        async for news in self.bag.news():
            if news.results:
                self._take_results(news.results)
                self.backlog.resize_window(self.bag.slots, len(news.results))
            if news.cancelled != cancelled:
                cancelled, numbers = news.cancelled, unpack(news.cancelled)
                self._conclude([number for number in self._sent if number in numbers], lambda call: call.abandon())
            self._advance()

    def _take_results(self, results: Sequence[Result], are_applied: bool = False) -> None:
        deferred: list[tuple[Call, Callable[[], None]]] = []
        for result in results:
            call = self._sent.get(number := result.task)
            if call is None:  # a result may be reported twice
                continue
            if result.changes and not are_applied:
                if not self._unapplied:
                    self._spawn(self._apply_changes)
                self._unapplied.setdefault(result.task, result)
                continue
            value = result.value.inline
            if not value or result.HasField("stdout") or result.HasField("stderr"):
                self._spawn(functools.partial(self._download, result))
                continue
            del self._sent[number]
            if self._outputs:
                self._outputs.pop(number, None)
            if call.has_callbacks or self.resumer:
                outcome = self._open(call, result, value)
                deferred.append((call, functools.partial(call.settle, *outcome, len(value))))
            else:
                call.settle(*self._open(call, result, value), len(value))
        self._settle(deferred)

    async def _apply_changes(self) -> None:
        """What arrives while some files are being written makes up the next batch."""
        while results := list(self._unapplied.values()):
            self._file_errors.update(await self.bag.apply_changes(results))
            for result in results:
                del self._unapplied[result.task]
            self._take_results(results, are_applied=True)
            self._advance()

    async def _download(self, result: Result) -> None:
        async with self._downloads:
            if (call := self._sent.get(result.task)) is None:
                return
            try:
                streams = map(self.bag.chunks, (result.stdout, result.stderr))
                await self._output_of(call).show_rest(*streams)
                value = await self.bag.read(result.value)
                if self.resumer:
                    await self.resumer.saver.read_output(result, self.bag.chunks)
                outcome = self._open(call, result, value)
            except Error as error:
                value, outcome = b"", (None, error)
        size_bytes = len(value)
        self._conclude([result.task], lambda call: call.settle(*outcome, size_bytes))

    def _open(self, call: Call, result: Result, value: bytes) -> tuple[object, BaseException | None]:
        value = value and self.packer.cipher.decrypt(value)
        returned, raised = load_outcome(result, value, self._timeout_s)
        if self.resumer and result.state == TASK_STATE_SUCCEEDED:
            is_delivered = raised is None and result.task not in self._file_errors
            self.resumer.saver.add(call.ticket, result, value, returned, is_delivered)
        if type(raised) is InitializerFailed:
            self._break(str(raised), raised.__cause__)
            return None, self.backlog.failure or raised
        if self._file_errors and (file_error := self._file_errors.pop(result.task, None)):
            if raised is None:
                return None, file_error
            # Not by `add_note`, which a frozen dataclass refuses.
            vars(raised)["__notes__"] = [*getattr(raised, "__notes__", ()), str(file_error)]
        return returned, raised

    def _conclude(self, numbers: Sequence[int], settle: Callable[[Call], None]) -> None:
        calls = [self._sent.pop(number) for number in numbers if number in self._sent]
        for number in numbers:
            self._outputs.pop(number, None)
        self._settle([(call, functools.partial(settle, call)) for call in calls])

    def _abandon(self, calls: Sequence[Call]) -> None:
        self._settle([(call, call.abandon) for call in calls])

    def _settle(self, settlements: list[tuple[Call, Callable[[], None]]]) -> None:
        if self.resumer:
            self.resumer.saver.commit()
        for call, settle in settlements:
            if call.has_callbacks:
                self._callbacks.submit(settle)
            else:
                settle()
        self.backlog.announce()

    async def _survey(self) -> None:
        await self.bag.count_slots()
        pause_s = _FIRST_SURVEY_S
        while True:
            self.backlog.resize_window(self.bag.slots)
            self._advance()
            self.backlog.announce()
            await asyncio.sleep(pause_s)
            is_quiet = bool(self._sent) and time.monotonic() - self.backlog.finished_at > pause_s
            if is_quiet:
                await self.bag.warn_if_stuck()
            if is_quiet or self.backlog.is_full:
                await self.bag.count_slots()
                pause_s = min(2 * pause_s, _LAST_SURVEY_S)
