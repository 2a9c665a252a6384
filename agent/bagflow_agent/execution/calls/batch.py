"""One `Start` of calls, from its first task to its last report."""

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from bagflow_agent.core.effects import RUN_BUDGET_S, Ran, Start
from bagflow_agent.execution.calls.parents import BatchParents, with_parent_values, would_miss_files
from bagflow_agent.execution.calls.process import WorkerProcess, describe_death
from bagflow_agent.execution.calls.watching import forward_output, read_printed
from bagflow_agent.execution.launching.messages import PartialOutput
from bagflow_agent.execution.mirror.mirror import Mirror, TaskFiles
from bagflow_agent.execution.results import fail, failure, timeout_error, to_data, to_result
from bagflow_agent.execution.services import Services
from bagflow_common.calls import frames
from bagflow_common.calls.client_link import ClientLink, generation_of
from bagflow_common.calls.encryption import OVERHEAD_BYTES, Cipher
from bagflow_common.files.directories import Unfit
from bagflow_proto.limits import MAX_INLINE_BYTES
from bagflow_proto.v1.bag_pb2 import (
    TASK_STATE_CANCELLED,
    TASK_STATE_FAILED,
    TASK_STATE_LOST,
    TASK_STATE_SUCCEEDED,
    Data,
    Result,
    Task,
)

# A time-out counts from when the function is entered. Importing what it needs gets this much more.
LOADING_ALLOWANCE_S = 120.0
_MAX_INLINE_VALUE_BYTES = MAX_INLINE_BYTES - OVERHEAD_BYTES
_SUCCESSES = (frames.SUCCEEDED, frames.KEPT)


class CallBatch:
    """Runs the calls of one `Start` in a worker, and reports what became of each."""

    def __init__(self, start: Start, services: Services) -> None:
        self.start = start
        self.tasks = deque(start.tasks)  # neither answered nor given back
        self.is_stopped = False
        self._blobs = services.blobs
        self._agent_id = services.agent_id
        self.parents = BatchParents(start.tasks, services.blobs)
        self._files = Data.FILES_UNCHANGED  # in a mirror: by the calls so far, on which later ones may build
        self._leases = services.leases
        self._report = services.blame.report
        self._results: list[Result] = []
        self._unstarted: list[int] = []
        self._unfit: Unfit | None = None
        self._worker: WorkerProcess | None = None
        self._entered_at: float | None = None  # of the current call, where there is a time-out
        self._budget: asyncio.TimerHandle | None = None
        self._is_overdue = False
        self._is_interrupted = False  # the mirror could not show something to the call that is running
        self._is_spoiled = False  # the worker or its mirror holds something of a call that does not count
        self._cipher: Cipher
        self.lacks_named_directory = False
        self.generation = generation_of(start.tasks[0])
        self._given_back = 0
        self._began_unix_s: float | None = None  # when the worker got the calls
        self._forwarding: asyncio.Task[None] | None = None
        self._lends_cores = False
        self._begin_budget()

    def started(self) -> list[int]:
        """The calls that have started, or that the worker may start without the agent's word."""
        if self._began_unix_s is None:
            return []
        return [task.number for task in self.start.tasks[: len(self.start.tasks) - self._given_back]]

    def take_back_unstarted(self) -> None:
        """Take back the calls that the worker has and has not started."""
        if self._worker is not None:
            self._end_budget()

    async def await_consent(self, client: ClientLink) -> None:
        """Cancel the gated calls that the client no longer wants. The wait does not count against the budget."""
        self._cancel_budget()
        numbers = [task.number for task in self.tasks]
        self._cancel_all_but(set(await client.may_start(numbers)))
        self._begin_budget()

    def give_up_on_missing_values(self) -> None:
        self._send_back({task.number: lacked for task in self.tasks if (lacked := self.parents.lacked_by(task))})

    def peek(self, task: int, stderr: bool, offset: int) -> PartialOutput:
        if self._only_running() != task:
            return PartialOutput()
        return PartialOutput(self._began_unix_s, self._read(task, frames.STDERR if stderr else frames.STDOUT, offset))

    def watch_if_long(self, client: ClientLink, long_s: float) -> None:
        task = self._only_running()
        if task and self._forwarding is None and abs(time.time() - (self._began_unix_s or 0.0)) >= long_s:
            self._forwarding = asyncio.create_task(forward_output(client, task, functools.partial(self._read, task)))

    def stop(self) -> None:
        self.is_stopped = True
        if self._worker is not None:
            self._worker.wake()

    def refuse(self, unfit: Unfit) -> None:
        if self.start.last_resort:
            self.fail_first(str(unfit))
        else:
            self._unfit = unfit

    def fail_first(self, error: str) -> None:
        self._results.append(failure(self.tasks.popleft().number, error))

    def end(self) -> None:
        self._cancel_budget()
        self._give_back(len(self.tasks))
        news = Ran(self.start.run, self._results, self._unstarted)
        if unfit := self._unfit:
            news.unfit, news.may_wait, news.only_some = str(unfit), unfit.may_wait, unfit.only_some
        self._report(news)

    async def run_on(self, worker: WorkerProcess, cipher: Cipher, blobs: dict[str, frames.BytesOrFile]) -> bool:
        """Returns whether the worker is fit for another batch."""
        timeout_s = self.start.spec.timeout_s
        self._cipher = cipher
        if self.parents:
            self._send_back({task.number: [] for task in self.tasks if would_miss_files(task, bool(worker.mirror))})
        # The files of an attempt that is repeated never reach the client, so no later call may build on them.
        most = 1 if worker.mirror and self.start.spec.attempts > 1 else min(len(self.tasks), worker.calls_left)
        payloads = self._payloads(int(most)) if self.tasks else []
        delivered = self.parents.deliver(list(self.tasks)[: len(payloads)], cipher) if self.parents else []
        if self.parents and not (payloads := payloads[: len(delivered)]):
            return True
        if worker.mirror:
            worker.mirror.link.on_trouble = self._interrupt
            worker.mirror.begin(_with_words(self.tasks, with_parent_values(payloads, delivered), blobs))
        begun = worker.begin(payloads, blobs, delivered, self.start.spec.id, bool(timeout_s), self.start.last_resort)
        self._give_back(len(self.tasks) - begun)
        self._worker, began_at, self._began_unix_s = worker, time.monotonic(), time.time()
        alarm: asyncio.TimerHandle | None = None
        error = ""
        try:
            while not (self.is_stopped or self._is_interrupted or error or worker.ended.done()):
                if worker.is_waiting != self._lends_cores:
                    self._lends_cores = worker.is_waiting
                    self._report(Ran(self.start.run, ended=False, lends_cores=worker.is_waiting))
                if timeout_s:
                    left_s = timeout_s - (self._running_s(self._entered_at) if self._entered_at else 0)
                    alarm = asyncio.get_running_loop().call_later(max(left_s, 0.001), worker.wake)
                await worker.wait()
                if alarm is not None:
                    alarm.cancel()
                if await self._take_replies(worker):
                    self._give_back(worker.withdraw_tickets() if self.tasks else 0)
                    size_bytes = worker.memory.end()
                    if self._results:
                        self._results[-1].memory_bytes = size_bytes
                    return not self._is_spoiled
                if self._is_overdue:
                    self._report_so_far()
                if timeout_s and self._running_s(self._entered_at or began_at + LOADING_ALLOWANCE_S) >= timeout_s:
                    error = timeout_error(timeout_s)
            await self._end_worker(worker, error)
            return False
        finally:
            self._worker = None
            if self._forwarding is not None:
                self._forwarding.cancel()

    def _only_running(self) -> int | None:
        """The call whose output is in the worker's spools. With several calls left, that could change at any time."""
        return self.tasks[0].number if self._worker is not None and len(self.tasks) == 1 else None

    def _read(self, task: int, stream: str, offset: int) -> bytes:
        worker = self._worker
        return read_printed(worker.folder, stream, offset) if worker and self._only_running() == task else b""

    def _cancel_all_but(self, wanted: Container[int]) -> None:
        unwanted = (task.number for task in self.tasks if task.number not in wanted)
        self._results += (Result(task=number, state=TASK_STATE_CANCELLED) for number in unwanted)
        self.tasks = deque(task for task in self.tasks if task.number in wanted)

    def _send_back(self, lacked: dict[int, list[bytes]]) -> None:
        """These calls cannot have all that their parents made. Their client will send them again."""
        if lacked:
            self._results += (_sent_back(number, digests) for number, digests in lacked.items())
            self.tasks = deque(task for task in self.tasks if task.number not in lacked)

    def _interrupt(self) -> None:
        self._is_interrupted = True
        if self._worker is not None:
            self._worker.wake()

    def _payloads(self, most: int) -> list[bytes]:
        """Of the first calls, as far as they are of one generation."""
        values = [task.values[:] or [b""] for task in itertools.islice(self.tasks, most)]
        if max(map(len, values)) > 1:
            values = list(itertools.takewhile(lambda each: each[1:] == values[0][1:], values))
        return self._cipher.decrypt_small([each[0] for each in values])

    def _running_s(self, since: float) -> float:
        """Time in which the worker was paused for want of a lease does not count."""
        return time.monotonic() - since - self._leases.paused_s(self.start.run)

    async def _end_worker(self, worker: WorkerProcess, error: str) -> None:
        """End the worker, and account for the call that it was running."""
        self._give_back(worker.withdraw_tickets())
        overdue = self.tasks[0].number if error and self.tasks else None
        worker.kill()
        outcome = await asyncio.shield(worker.ended)
        if await self._take_replies(worker) or not self.tasks:
            return
        number = self.tasks[0].number
        if self.is_stopped or outcome.forfeit or overdue not in (None, number):
            self.tasks.popleft()
            return
        ending = await self._end_in_mirror(worker.mirror) if worker.mirror else TaskFiles()
        if ending is None:
            return
        self.tasks.popleft()
        result = await to_result(number, outcome, self._blobs)
        result.changes.extend(ending.changes)
        result.state, result.error = TASK_STATE_FAILED, error or describe_death(outcome)
        for of_the_worker in ("started_unix_s", "seconds", "max_rss_bytes", *(["signal"] if error else [])):
            result.ClearField(of_the_worker)
        if self._entered_at is not None:
            result.seconds = time.monotonic() - self._entered_at
            result.started_unix_s = time.time() - result.seconds
        for data, name in ((result.stdout, frames.STDOUT), (result.stderr, frames.STDERR)):
            with contextlib.suppress(OSError):  # it may have died before it made its spools
                path = worker.folder / name
                if size_bytes := path.stat().st_size:
                    content = path.read_bytes() if size_bytes <= MAX_INLINE_BYTES else str(path)
                    data.CopyFrom(await to_data(self._blobs, content))
        self._results.append(result)

    async def _take_replies(self, worker: WorkerProcess) -> bool:
        """Returns whether the batch has ended."""
        for reply in worker.take_replies():
            kind = reply[0]
            if kind == frames.BATCH_ENDED:
                return True
            if kind == frames.STARTED:
                self._entered_at = reply[1]
            elif kind == frames.CANNOT_LOAD and not self.start.last_resort:
                self._unfit, self._is_spoiled = Unfit(reply[3]), worker.mirror is not None
            elif kind == frames.LACKS_VALUE:
                if worker.mirror and await self._end_in_mirror(worker.mirror) is None:
                    return True
                digest = bytes.fromhex(Path(reply[4]).name)
                self._blobs.delete([digest], math.inf)
                self._results.append(_sent_back(self.tasks.popleft().number, [digest]))
            else:
                self._entered_at = None
                worker.calls_left -= 1
                _, started_unix_s, seconds, error, value, stdout, stderr = reply
                result = Result()  # assigning its fields is quicker than passing them
                has_succeeded = kind in _SUCCESSES
                if worker.mirror:
                    shown = (value, stdout) if kind == frames.SUCCEEDED else (stdout,) * has_succeeded
                    paths_or_bytes = (str(worker.folder / each) if isinstance(each, str) else each for each in shown)
                    if (ending := await self._end_in_mirror(worker.mirror, *paths_or_bytes)) is None:
                        return True
                    result.changes.extend(changes := ending.changes)
                    value = worker.mirrored_reads.attach(value, ending.footprint, has_succeeded)
                    self._is_spoiled |= bool(changes) and not has_succeeded and self.start.spec.attempts > 1
                    self._files = Data.FILES_CHANGED if changes else self._files
                result.task = self.tasks.popleft().number
                result.started_unix_s, result.seconds = started_unix_s, seconds
                if has_succeeded:
                    result.state = TASK_STATE_SUCCEEDED
                else:
                    result.state, result.error = TASK_STATE_FAILED, error
                if type(value) is bytes and 0 < len(value) <= _MAX_INLINE_VALUE_BYTES and not stdout and not stderr:
                    result.value.inline = self._cipher.encrypt(value)
                else:
                    await self._attach(result, worker, kind == frames.KEPT, value, stdout, stderr)
                if worker.mirror:
                    result.value.files = self._files
                self._results.append(result)
        return False

    async def _end_in_mirror(self, mirror: Mirror, *shown: frames.BytesOrFile) -> TaskFiles | None:
        """What the first call did in the mirror, or None if it saw a wrong view, which ends the batch."""
        ending = await mirror.end(self.tasks[0])
        for content in shown:
            ending.trouble = ending.trouble or await mirror.check_output(content)
        self._is_spoiled |= mirror.is_damaged or bool(ending.trouble)
        if not ending.trouble:
            return ending
        if self._worker is not None:
            self._worker.withdraw_tickets()
        self.refuse(Unfit(ending.trouble, only_some=True))
        return None

    async def _attach(
        self, result: Result, worker: WorkerProcess, is_kept: bool, value: frames.BytesOrFile, *printed: Any
    ) -> None:
        try:
            if isinstance(value, bytes):
                value = value and self._cipher.encrypt(value)
            elif is_kept:
                result.value.remote.blob.CopyFrom(self._blobs.adopt_value(worker.folder / value, self.start.spec.id))
                result.value.remote.holders.append(self._agent_id)
                value = b""
            else:
                value = await asyncio.to_thread(self._encrypt_file, worker.folder / value)
            for field, content in zip(("value", "stdout", "stderr"), (value, *printed), strict=True):
                if content:
                    content = str(worker.folder / content) if isinstance(content, str) else content
                    getattr(result, field).CopyFrom(await to_data(self._blobs, content))
        except OSError as error:
            result.ClearField("value")
            fail(result, f"cannot keep its result in {self._blobs.root}: {error.strerror}")

    def _encrypt_file(self, plain: Path) -> str:
        encrypted = plain.with_suffix(".encrypted")
        try:
            self._cipher.encrypt_file(plain, encrypted)
        except OSError:
            encrypted.unlink(missing_ok=True)
            raise
        finally:
            plain.unlink(missing_ok=True)
        return encrypted.name

    def _begin_budget(self) -> None:
        if len(self.tasks) > 1:
            self._budget = asyncio.get_running_loop().call_later(RUN_BUDGET_S, self._end_budget)

    def _cancel_budget(self) -> None:
        if self._budget is not None:
            self._budget.cancel()

    def _end_budget(self) -> None:
        self._is_overdue = True
        if self._worker is None:
            self._give_back(len(self.tasks) - 1)
            self._report_so_far()
        else:
            self._give_back(self._worker.withdraw_tickets())
            self._worker.wake()

    def _give_back(self, count: int) -> None:
        self._given_back += count
        self._unstarted[:0] = reversed([self.tasks.pop().number for _ in range(count)])

    def _report_so_far(self) -> None:
        if self._results or self._unstarted:
            news = Ran(self.start.run, self._results, self._unstarted, ended=False)
            self._results, self._unstarted = [], []
            self._report(news)


def _sent_back(number: int, lost_values: list[bytes]) -> Result:
    error = "a parent's value is lost" if lost_values else "a parent's files have yet to reach the client"
    return Result(
        task=number, state=TASK_STATE_LOST, lost_values=lost_values, error=f"{error}, so the call is sent again"
    )


def _with_words(tasks: Iterable[Task], payloads: list[bytes], blobs: dict[str, frames.BytesOrFile]) -> list[Task]:
    """A mirror tells a file in /tmp from a scratch file by whether the task's values name it."""
    common = [content for content in blobs.values() if isinstance(content, bytes) and b"tmp" in content]
    return [
        Task(number=task.number, values=[payload, *common] if b"tmp" in payload else common, outside=task.outside)
        for task, payload in zip(tasks, payloads, strict=False)
    ]
