"""One `Start` of commands, from its first task to its last report."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from bagflow_agent.core.effects import RUN_BUDGET_S, Ran, Start
from bagflow_agent.execution.commands.fixed import check_fixed_directory
from bagflow_agent.execution.commands.mirrored import MirrorObserver
from bagflow_agent.execution.commands.plans import CommandPlan
from bagflow_agent.execution.commands.private import PrivateRunner
from bagflow_agent.execution.commands.shepherding import FileObserver, JobRunner
from bagflow_agent.execution.environment import gpu_environment
from bagflow_agent.execution.launching.messages import Job, PartialOutput
from bagflow_agent.execution.mirror.end_of_task import END_OF_TASK
from bagflow_agent.execution.mirror.home import TaskView, Withheld
from bagflow_agent.execution.mpi.ranks import rank_environment
from bagflow_agent.execution.results import failure
from bagflow_agent.execution.services import Services
from bagflow_agent.execution.software.preparation import BagSoftware
from bagflow_common.errors import BadInput
from bagflow_common.files.directories import Unfit
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory, Result, Task


class CommandRun:
    """Chooses the directory in which a `Start`'s tasks run, runs them there, and reports their results."""

    def __init__(self, start: Start, services: Services) -> None:
        self._start = start
        self._services = services
        self._variables = gpu_environment(services.allowance, start.gpus)
        self._waiting = deque(start.tasks)
        self._results: list[Result] = []
        self._job_runner = JobRunner(start, services, lambda: self._report(ended=False))
        self._private = PrivateRunner(start, services, self._job_runner, self._variables)
        self._mirrored: MirrorObserver | None = None
        self._views: dict[int, TaskView] = {}  # of the tasks that have ancestors
        self._software = services.software.of(start.spec, start.tasks)
        self._preparing: asyncio.Task[object] | None = None

    def stop(self) -> None:
        self._job_runner.stop()
        self._private.stop()
        if self._mirrored is not None:
            self._mirrored.stop()
        if self._preparing is not None:
            self._preparing.cancel()

    async def peek(self, number: int, stderr: bool, offset: int) -> PartialOutput:
        return await self._job_runner.peek(number, stderr, offset)

    async def perform(self, get_plan: Callable[[BagSpec, BagSoftware], Awaitable[CommandPlan]]) -> None:
        try:
            if self._software.is_ready or await self._unless_stopped(self._software.prepare()):
                plan = await get_plan(self._start.spec, self._software)
                with contextlib.ExitStack() as stack:
                    if piped := self._job_runner.piped:
                        stack.callback(piped.close)
                    if rank := self._start.rank:
                        self._variables |= stack.enter_context(rank_environment(rank, self._services.work_dir))
                    await self._run(plan)
        except Unfit as unfit:
            self._report(ended=True, unfit=unfit)
        else:
            self._report(ended=True)

    async def _run(self, plan: CommandPlan) -> None:
        spec = self._start.spec
        if spec.inheritance.ancestors and not (await self._unless_stopped(self._inherit()) and self._waiting):
            return
        if spec.command.is_piped and not (await self._unless_stopped(self._fetch_blocks()) and self._waiting):
            return
        is_declared = any(not file.implied for task in self._waiting for file in task.inputs)
        if is_declared or (plan.directory is None and not plan.needs_mirror):
            if await self._complete_software():
                await self._run_in_private(plan)
            return
        sees_all = spec.command.directory.kind == Directory.KIND_FIXED
        sees_all = sees_all or await self._services.mirrors.of(spec).sharing.has_all_named(self._waiting)
        # A shared directory has the changes of an ancestor that ran in a mirror only once a client has applied them.
        lacks_changes = spec.command.directory.kind != Directory.KIND_FIXED and any(
            view.is_pending() for view in self._views.values()
        )
        if not sees_all or plan.directory is None or plan.needs_mirror or lacks_changes:
            await self._run_in_mirror(plan, is_shared=plan.directory is not None and not lacks_changes)
        elif await self._complete_software():
            await self._run_in_shared(plan, plan.directory)

    async def _inherit(self) -> None:
        """Find what each task's ancestors changed. A task that cannot be shown that fails."""
        spec = self._start.spec
        for task in list(self._waiting):
            try:
                view = await self._services.homes.inherited_by(spec, task)
                if spec.command.directory.kind == Directory.KIND_FIXED:
                    check_fixed_directory(spec, task, view)
                self._views[task.number] = view
            except Withheld as refusal:
                self._waiting.remove(task)
                self._results.append(failure(task.number, str(refusal)))

    async def _fetch_blocks(self) -> None:
        assert self._job_runner.piped is not None
        failures: list[Result] = []
        await self._job_runner.piped.fetch(list(self._waiting), failures)
        failed = {result.task for result in failures}
        self._waiting = deque(task for task in self._waiting if task.number not in failed)
        self._results += failures

    async def _complete_software(self) -> bool:
        """False if the run was stopped meanwhile."""
        if not (self._software.is_complete or await self._unless_stopped(self._software.complete())):
            return False
        self._variables |= await self._software.complete()
        return True

    async def _unless_stopped(self, step: Coroutine[Any, Any, object]) -> bool:
        """Whether the step was finished."""
        preparing = self._preparing = asyncio.create_task(step)
        if self._job_runner.is_stopped:
            preparing.cancel()
        await asyncio.wait([preparing])
        if not preparing.cancelled():
            preparing.result()
        return not preparing.cancelled()

    async def _run_in_shared(self, plan: CommandPlan, directory: bytes) -> None:
        spec, services = self._start.spec, self._services
        # Later steps can go on without this machine only if it is known what the tasks wrote here.
        may_pass_files = spec.command.is_lacked and not (spec.name or spec.dies_with_client)
        passes_files = may_pass_files and await services.homes.expects_later_steps(spec)
        tasks, jobs = self._take_jobs(plan, self._variables)
        async with services.tracers.borrow(spec, jobs, directory, plan.setup.environment, passes_files) as tracer:
            observer: FileObserver | None = tracer
            if tracer and spec.command.is_lacked:
                from bagflow_agent.execution.commands.copying import CopyingObserver

                observer = CopyingObserver(tracer, spec, services)
            await self._job_runner.execute(observer, plan, tasks, jobs, directory, self._results)

    async def _run_in_mirror(self, plan: CommandPlan, *, is_shared: bool) -> None:
        start, newest_round = self._start, max(task.round for task in self._waiting)
        async with self._services.mirrors.borrow(start.spec, newest_round, is_shared, self._software) as mirror:
            tasks, jobs = self._take_jobs(plan, self._variables | mirror.variables)
            if not tasks:
                return
            self._mirrored = mirrored = MirrorObserver(start, self._services, mirror)
            mirror.link.on_trouble = self._job_runner.interrupt
            mirror.begin(tasks, [plan.words(task, start.slot) for task in tasks], self._views)
            try:
                await self._job_runner.execute(
                    mirrored, plan, tasks, jobs, mirror.directory, self._results, END_OF_TASK
                )
            finally:
                self._mirrored, mirror.link.on_trouble = None, lambda: None
            mirror.is_damaged |= bool(tasks)  # tasks are left only if the shepherd was lost before their reset
        if mirrored.unfit:
            raise mirrored.unfit

    def _take_jobs(self, plan: CommandPlan, variables: dict[bytes, bytes]) -> tuple[deque[Task], list[Job]]:
        tasks, jobs = deque[Task](), []
        for task in self._waiting:
            try:
                jobs.append(plan.job(task, self._start.slot, variables))
                tasks.append(task)
            except BadInput as error:
                self._results.append(failure(task.number, str(error)))
        self._waiting.clear()
        return tasks, jobs

    async def _run_in_private(self, plan: CommandPlan) -> None:
        budget = asyncio.get_running_loop().call_later(RUN_BUDGET_S, self._report, False)
        try:
            while self._waiting and not self._job_runner.is_stopped:
                task = self._waiting.popleft()
                try:
                    self._results.extend(await self._private.run(plan, task, self._views.get(task.number)))
                except BadInput as error:
                    self._results.append(failure(task.number, str(error)))
        finally:
            budget.cancel()

    def _report(self, ended: bool, unfit: Unfit | None = None) -> None:
        """Report the tasks that have finished, and give back those that still wait."""
        unstarted = self._job_runner.take_unstarted() + [task.number for task in self._waiting]
        for result in self._results if self._views else ():
            if view := self._views.get(result.task):
                result.inherited.extend(view.parents_results())
        news = Ran(self._start.run, self._results[:], unstarted, ended)
        if unfit:
            news.unfit, news.may_wait, news.only_some = str(unfit), unfit.may_wait, unfit.only_some
        self._results.clear()
        self._waiting.clear()
        if ended or news.results or news.unstarted:
            self._services.blame.report(news, self._job_runner.signalled, is_rank=self._start.rank is not None)
            if self._job_runner.is_stopped:
                self._services.blame.excuse(news.run)
