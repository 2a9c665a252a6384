"""One `Start` of commands, from its first task to its last report."""

import asyncio
import contextlib
import itertools
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from bagflow_agent.effects import RUN_BUDGET_S, Ran, Start
from bagflow_agent.errors import BadInput
from bagflow_agent.execution.directories import Unfit
from bagflow_agent.execution.environment import gpu_environment
from bagflow_agent.execution.footprints.tracers import Tracer
from bagflow_agent.execution.launcher import Launcher, ShepherdLink, ShepherdLost
from bagflow_agent.execution.launching.messages import Batch, Glimpse, Job, Outcome, Peek
from bagflow_agent.execution.means import Means, fetch_patiently
from bagflow_agent.execution.mirror.mirror import Ending, Mirror
from bagflow_agent.execution.patterns import render_pattern
from bagflow_agent.execution.plans import Plan
from bagflow_agent.execution.ranks import rank_environment
from bagflow_agent.execution.results import discard_output, fail, failure, to_result
from bagflow_agent.execution.workspace import NO_ROOM, Workspace, common_directories, missing_blobs
from bagflow_proto.v1.bag_pb2 import TASK_STATE_CANCELLED, TASK_STATE_SUCCEEDED, Directory, File, Result, Task


class Run:
    def __init__(self, start: Start, means: Means) -> None:
        self._start = start
        self._means = means
        self._variables = gpu_environment(means.allowance, start.gpus)
        self._waiting = deque(start.tasks)
        self._results: list[Result] = []
        self._unstarted: list[int] = []
        self._signalled: set[int] = set()
        self._is_stopped = False
        self._shepherd: ShepherdLink | None = None
        self._tracer: Tracer | None = None
        self._offered: list[Task] = []  # to that shepherd
        self._fetching: asyncio.Future[None] | None = None

    def stop(self) -> None:
        self._is_stopped = True
        if self._shepherd is not None:
            self._shepherd.stop()
        if self._fetching is not None:
            self._fetching.cancel()

    async def peek(self, number: int, stderr: bool, offset: int) -> Glimpse:
        for job, task in enumerate(self._offered):
            if task.number == number and self._shepherd is not None:
                return await self._shepherd.peek(Peek(job, stderr, offset))
        return Glimpse()

    async def perform(self, get_plan: Callable[[], Awaitable[Plan]]) -> None:
        try:
            plan = await get_plan()
            with contextlib.ExitStack() as stack:
                if rank := self._start.rank:
                    self._variables |= stack.enter_context(rank_environment(rank, self._means.work_dir))
                await self._run(plan)
        except Unfit as unfit:
            self._report(ended=True, unfit=unfit)
        else:
            self._report(ended=True)

    async def _run(self, plan: Plan) -> None:
        spec = self._start.spec
        is_declared = any(not file.implied for task in self._waiting for file in task.inputs)
        if is_declared or (plan.directory is None and not plan.is_away):
            await self._run_one_by_one(plan, self._run_in_private)
            return
        sees_all = spec.command.directory.kind == Directory.KIND_FIXED
        sees_all = sees_all or await self._means.mirrors.of(spec).sharing.has_all_named(self._waiting)
        if sees_all and plan.directory is not None:
            await self._run_in_shared(plan, plan.directory)
        else:
            await self._run_one_by_one(plan, self._run_in_mirror)

    def _report(self, ended: bool, unfit: Unfit | None = None) -> None:
        """Tell what has finished, and give back whatever still waits."""
        news = Ran(self._start.run, self._results[:], self._unstarted + [task.number for task in self._waiting], ended)
        if unfit:
            news.unfit, news.may_wait, news.only_some = str(unfit), unfit.may_wait, unfit.only_some
        for told in (self._results, self._unstarted, self._waiting):
            told.clear()
        if ended or news.results or news.unstarted:
            self._means.blame.report(news, self._signalled, is_rank=self._start.rank is not None)
            if self._is_stopped:
                self._means.blame.excuse(news.run)

    async def _run_in_shared(self, plan: Plan, directory: bytes) -> None:
        tasks, jobs = deque[Task](), []
        for task in self._waiting:
            try:
                jobs.append(plan.job(task, self._start.slot, self._variables))
                tasks.append(task)
            except BadInput as error:
                self._results.append(failure(task.number, str(error)))
        self._waiting.clear()
        tracing = self._means.tracers.borrow(self._start.spec, jobs, directory, plan.setup.environment)
        async with tracing as self._tracer:
            await self._execute(self._tracer or self._means.launcher, plan, tasks, jobs, directory, self._results)

    async def _execute(
        self,
        launcher: Launcher | Tracer,
        plan: Plan,
        tasks: deque[Task],
        jobs: list[Job],
        directory: bytes,
        results: list[Result],
    ) -> None:
        """Have a shepherd run the jobs. It keeps to the budget, and says which it will not start."""
        try:
            async with launcher.shepherd() as shepherd:
                if self._is_stopped:
                    self._unstarted += [task.number for task in tasks]
                    return
                self._shepherd, self._offered = shepherd, list(tasks)
                with self._means.leases.enforced(self._start.run, shepherd, directory == plan.directory):
                    shepherd.begin(plan.setup, Batch(jobs, directory, self._start.spec.timeout_s, RUN_BUDGET_S))
                    unfit = await self._follow(shepherd, plan, tasks, results)
        except ShepherdLost as error:
            if self._shepherd is None:
                self._unstarted += [task.number for task in tasks]
                raise Unfit(str(error)) from error
            # Of several tasks, any may have run. Like those of a dead agent, they are reissued one by one.
            if len(tasks) == 1:
                result = failure(tasks[0].number, str(error))
                result.signal = signal.SIGKILL
                results.append(result)
            return
        finally:
            self._shepherd = None
        if unfit:
            raise unfit

    async def _follow(
        self, shepherd: ShepherdLink, plan: Plan, tasks: deque[Task], results: list[Result]
    ) -> Unfit | None:
        unfit, offered, rank = None, len(tasks), self._start.rank
        while True:
            progress = await shepherd.progress()
            self._unstarted += reversed([tasks.pop().number for _ in range(offered - progress.started)])
            offered = progress.started
            for outcome in itertools.starmap(Outcome, progress.outcomes):
                number = tasks.popleft().number
                if self._tracer and not await self._tracer.take():
                    self._unstarted.insert(0, number)
                    await discard_output(outcome)
                elif outcome.stopped and rank is None:
                    await discard_output(outcome)
                elif outcome.bad_directory or (outcome.bad_program and plan.has_one_program):
                    self._unstarted.insert(0, number)
                    is_fixed = self._start.spec.command.directory.kind == Directory.KIND_FIXED
                    unfit = Unfit(outcome.error, may_wait=outcome.bad_directory and is_fixed)
                else:
                    if outcome.signalled:
                        self._signalled.add(number)
                    results.append(await to_result(number, outcome, self._means.blobs, len(rank.hosts) if rank else 1))
                    if self._tracer:
                        await self._tracer.complete(results[-1])
                    if outcome.stopped:
                        results[-1].state = TASK_STATE_CANCELLED
            if progress.ended:
                return unfit
            self._report(ended=False)

    async def _run_one_by_one(self, plan: Plan, run: Callable[[Plan, Task], Awaitable[None]]) -> None:
        budget = asyncio.get_running_loop().call_later(RUN_BUDGET_S, self._report, False)
        try:
            while self._waiting and not self._is_stopped:
                task = self._waiting.popleft()
                try:
                    await run(plan, task)
                except BadInput as error:
                    self._results.append(failure(task.number, str(error)))
        finally:
            budget.cancel()

    async def _run_in_mirror(self, plan: Plan, task: Task) -> None:
        start, results = self._start, list[Result]()
        async with contextlib.AsyncExitStack() as stack:
            try:
                borrowing = self._means.mirrors.borrow(start.spec, task.round, plan.directory is not None)
                mirror = await stack.enter_async_context(borrowing)
            except Unfit:
                self._unstarted.append(task.number)
                raise
            ending = await self._execute_in_mirror(mirror, plan, task, results)
        if self._is_stopped and ending.trouble:
            return
        if not ending.trouble:
            for result in results:
                await self._add_ending(result, ending)
            self._results += results
        elif start.last_resort or start.spec.at_most_once:
            self._results.append(failure(task.number, ending.trouble))
        else:
            self._unstarted.append(task.number)
            raise Unfit(ending.trouble, only_some=True)

    async def _execute_in_mirror(self, mirror: Mirror, plan: Plan, task: Task, results: list[Result]) -> Ending:
        job = plan.job(task, self._start.slot, self._variables | mirror.variables)
        mirror.link.on_trouble = lambda: self._shepherd.stop() if self._shepherd else None
        mirror.begin([task], b"\0".join([*job[0], *task.values]))
        try:
            await self._execute(mirror.launcher, plan, deque([task]), [job], mirror.directory, results)
        except Unfit:
            # The program or the directory may have seemed to be missing only for that trouble.
            if not (ending := await mirror.end(task)).trouble:
                raise
            self._unstarted.remove(task.number)
            return ending
        finally:
            mirror.link.on_trouble = lambda: None
        ending = await mirror.end(task)
        for result in results:
            if result.state == TASK_STATE_SUCCEEDED and not ending.trouble:
                stdout = result.stdout
                path = str(self._means.blobs.path(stdout.blob.digest)) if stdout.HasField("blob") else ""
                ending.trouble = await mirror.betrays(path or stdout.inline)
        if ending.trouble and task.number in self._unstarted:
            self._unstarted.remove(task.number)
        return ending

    async def _add_ending(self, result: Result, ending: Ending) -> None:
        result.changes.extend(ending.changes)
        if ending.footprint is not None and result.state == TASK_STATE_SUCCEEDED:
            result.footprint.SetInParent()
            result.footprint.MergeFrom(ending.footprint)
            try:
                await self._means.mirrors.of(self._start.spec).compactor.compact(result)
            except OSError as error:
                fail(result, f"cannot keep the list of its files in {self._means.blobs.root}: {error.strerror}")

    async def _run_in_private(self, plan: Plan, task: Task) -> None:
        workspace = Workspace(self._means.work_dir, self._means.blobs)
        try:
            await self._run_in(workspace, plan, task)
        finally:
            if workspace.exists:
                await asyncio.to_thread(workspace.remove)

    async def _run_in(self, workspace: Workspace, plan: Plan, task: Task) -> None:
        command = self._start.spec.command
        job = plan.job(task, self._start.slot, self._variables)
        outputs = [render_pattern(output, command.columns, task.values, task.number) for output in command.outputs]
        try:
            await self._fill(workspace, task, outputs)
        except Unfit:
            self._unstarted.append(task.number)
            raise
        results: list[Result] = []
        await self._execute(self._means.launcher, plan, deque([task]), [job], workspace.path, results)
        for result in results:
            # A failed task's outputs may be half written, and must not appear under their final names.
            if result.state == TASK_STATE_SUCCEEDED or not outputs:
                try:
                    # Only rank 0 has to write the outputs.
                    may_lack = self._start.rank is not None and self._start.rank.number > 0
                    result.files.extend(await asyncio.to_thread(workspace.collect, outputs, may_lack))
                except BadInput as error:
                    fail(result, str(error))
                except OSError as error:
                    fail(result, f"cannot keep its files in {self._means.blobs.root}: {error}")
            self._results.append(result)

    async def _fill(self, workspace: Workspace, task: Task, outputs: list[bytes]) -> None:
        command = self._start.spec.command
        program = command.program if command.HasField("program") else None
        inputs = [*command.inputs, *task.inputs]
        try:
            if task.round:
                files = await self._means.homes.of(self._start.spec).repaired(task, [*inputs, command.program])
                inputs, program = list(files[:-1]), program and files[-1]
            if files := [file for file in (*inputs, program) if file and file.HasField("blob")]:
                self._fetching = asyncio.create_task(self._fetch(files))
                await asyncio.wait([self._fetching])
                if self._fetching.cancelled():
                    return
                self._fetching.result()
            await asyncio.to_thread(workspace.fill, program, inputs, outputs, common_directories(command))
        except (OSError, LookupError) as error:
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise Unfit(f"too little room for the inputs in {self._means.work_dir}: {error.strerror}") from error
            raise BadInput(f"cannot set up its directory: {error}") from error

    async def _fetch(self, files: Sequence[File]) -> None:
        means = self._means
        if missing := await asyncio.to_thread(missing_blobs, files, means.blobs, means.work_dir):
            await fetch_patiently(means.fetch, self._start.spec.id, missing)
