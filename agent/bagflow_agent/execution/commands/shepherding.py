"""Has a shepherd run some of a `Start`'s tasks, and turns its outcomes into results."""

import asyncio
import contextlib
import itertools
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from bagflow_agent.core.effects import RUN_BUDGET_S, Ran, Start
from bagflow_agent.execution.commands.piping import PipedTasks
from bagflow_agent.execution.commands.plans import CommandPlan
from bagflow_agent.execution.launcher import ShepherdLink, ShepherdLost
from bagflow_agent.execution.launching.messages import Job, JobBatch, JobOutcome, PartialOutput, Peek
from bagflow_agent.execution.results import discard_output, failure, to_result
from bagflow_agent.execution.services import Services
from bagflow_common.files.directories import Unfit
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, Directory, Result, Task


class FileObserver(Protocol):
    """Follows the files of a batch's tasks. It has a launcher of its own, whose processes are trapped."""

    def shepherd(self) -> AbstractAsyncContextManager[ShepherdLink]: ...

    async def take(self, task: Task, outcome: JobOutcome) -> JobOutcome | None:
        """The outcome that counts, or None if the task must start anew. Call this for each task, in order."""

    async def complete(self, result: Result) -> None:
        """Add the files of the task that was last given to `take` to its result."""


class JobRunner:
    """Hands one run's jobs to a shepherd, and notes which of them never started or were signalled."""

    def __init__(self, start: Start, services: Services, on_progress: Callable[[], None]) -> None:
        self._unstarted: list[int] = []
        self.signalled: set[int] = set()
        self.is_stopped = False
        self.piped = PipedTasks(start.spec, services) if start.spec.command.is_piped else None
        self._stopping = asyncio.Event()
        self._start = start
        self._services = services
        self._on_progress = on_progress
        self._shepherd: ShepherdLink | None = None
        self._offered: list[Task] = []  # the tasks that the shepherd was given

    def stop(self) -> None:
        self.is_stopped = True
        self._stopping.set()
        if self.piped is not None:
            self.piped.stop()
        self.interrupt()

    def give_back(self, task: Task) -> None:
        self._unstarted.append(task.number)

    def take_unstarted(self) -> list[int]:
        unstarted, self._unstarted = self._unstarted, []
        return unstarted

    def interrupt(self) -> None:
        """End the running task, which then gets no result."""
        if self._shepherd is not None:
            self._shepherd.stop()

    async def peek(self, number: int, stderr: bool, offset: int) -> PartialOutput:
        for job, task in enumerate(self._offered):
            if task.number == number and self._shepherd is not None:
                return await self._shepherd.peek(Peek(job, stderr, offset))
        return PartialOutput()

    async def execute(
        self,
        observer: FileObserver | None,
        plan: CommandPlan,
        tasks: deque[Task],
        jobs: list[Job],
        directory: bytes,
        results: list[Result],
        end_mark: bytes = b"",
    ) -> None:
        """The shepherd keeps to the budget, and says which jobs it will not start. Raises Unfit."""
        try:
            async with (observer or self._services.launcher).shepherd() as shepherd:
                if self._start.spec.delay_s:
                    await self._keep_delay(plan)
                if self.is_stopped:
                    self._unstarted += [task.number for task in tasks]
                    return
                self._shepherd, self._offered = shepherd, list(tasks)
                # A mirror writes through to those of a task's other directories that the agent shares.
                is_shared = directory == plan.directory or any(task.outside for task in tasks)
                with self._services.leases.enforced(self._start.run, shepherd, is_shared):
                    stdins = [self.piped.stdins[task.number] for task in tasks] if self.piped else ()
                    batch = JobBatch(jobs, directory, self._start.spec.timeout_s, RUN_BUDGET_S, end_mark, stdins)
                    shepherd.begin(plan.setup, batch)
                    unfit = await self._follow(shepherd, observer, plan, tasks, results, bool(end_mark))
        except ShepherdLost as error:
            if self._shepherd is None:
                self._unstarted += [task.number for task in tasks]
                raise Unfit(str(error)) from error
            # Any of several tasks may have run, so they are reissued one by one, like a dead agent's tasks.
            if len(tasks) == 1 and observer and not await observer.take(tasks[0], JobOutcome()):
                self._unstarted.append(tasks[0].number)
            elif len(tasks) == 1:
                result = failure(tasks[0].number, str(error))
                result.signal = signal.SIGKILL
                results.append(result)
            return
        finally:
            self._shepherd = None
        if unfit:
            raise unfit

    async def _keep_delay(self, plan: CommandPlan) -> None:
        """The keeper spaces the tasks that it releases, but a further attempt starts without it."""
        while not self.is_stopped and (wait_s := plan.next_start_at - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), wait_s)
        if not self.is_stopped:
            plan.next_start_at = time.monotonic() + self._start.spec.delay_s
            self._services.blame.report(Ran(self._start.run, ended=False, launched=True))

    async def _result_of(self, task: Task, outcome: JobOutcome) -> Result | None:
        if self.piped is not None:
            return await self.piped.result_of(task, outcome)
        rank = self._start.rank
        return await to_result(task.number, outcome, self._services.blobs, len(rank.hosts) if rank else 1)

    async def _follow(
        self,
        shepherd: ShepherdLink,
        observer: FileObserver | None,
        plan: CommandPlan,
        tasks: deque[Task],
        results: list[Result],
        is_mirrored: bool,
    ) -> Unfit | None:
        unfit, offered, rank = None, len(tasks), self._start.rank
        while True:
            progress = await shepherd.progress()
            self._unstarted += reversed([tasks.pop().number for _ in range(offered - progress.started)])
            offered = progress.started
            for reported in itertools.starmap(JobOutcome, progress.outcomes):
                task = tasks.popleft()
                number, outcome = task.number, await observer.take(task, reported) if observer else reported
                if outcome is None:
                    self._unstarted.insert(0, number)
                    await discard_output(reported)
                elif outcome.stopped and rank is None:
                    await discard_output(outcome)
                elif outcome.bad_directory or (outcome.bad_program and plan.has_one_program):
                    self._unstarted.insert(0, number)
                    is_fixed = self._start.spec.command.directory.kind == Directory.KIND_FIXED
                    unfit = Unfit(outcome.error, may_wait=outcome.bad_directory and is_fixed)
                elif (result := await self._result_of(task, outcome)) is not None:
                    if outcome.signalled:
                        self.signalled.add(number)
                    results.append(result)
                    if observer:
                        await observer.complete(results[-1])
                    if self._start.spec.name:
                        is_traced = results[-1].HasField("footprint")
                        results[-1].software = await plan.software.digest(is_traced, is_mirrored)
                    if outcome.stopped:
                        results[-1].state = TASK_STATE_CANCELLED
            if progress.ended:
                return unfit
            self._on_progress()
