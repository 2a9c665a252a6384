"""Runs a task in a directory of its own, with the files that the user declared."""

import asyncio
import contextlib
import hashlib
from collections import deque
from collections.abc import Sequence

from bagflow_agent.core.effects import Start
from bagflow_agent.execution.commands.plans import CommandPlan
from bagflow_agent.execution.commands.shepherding import JobRunner
from bagflow_agent.execution.mirror.home import TaskView, Withheld
from bagflow_agent.execution.results import fail
from bagflow_agent.execution.services import Services, fetch_patiently
from bagflow_agent.execution.workspace import NO_ROOM, Workspace, common_directories, missing_blobs
from bagflow_common.errors import BadInput
from bagflow_common.files.directories import Unfit
from bagflow_common.templates.patterns import render_patterns
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, File, Result, Task


class PrivateRunner:
    """Fills a new directory with a task's declared inputs, runs the task there, and collects its outputs."""

    def __init__(self, start: Start, services: Services, job_runner: JobRunner, variables: dict[bytes, bytes]) -> None:
        self._start = start
        self._services = services
        self._job_runner = job_runner
        self._variables = variables
        self._fetching: asyncio.Future[list[File]] | None = None

    def stop(self) -> None:
        if self._fetching is not None:
            self._fetching.cancel()

    async def run(self, plan: CommandPlan, task: Task, view: TaskView | None) -> list[Result]:
        """Returns at most one result. Raises BadInput, or Unfit after giving the task back."""
        workspace = Workspace(self._services.work_dir, self._services.blobs)
        try:
            return await self._run_in(workspace, plan, task, view)
        finally:
            if workspace.exists:
                await asyncio.to_thread(workspace.remove)

    async def _run_in(self, workspace: Workspace, plan: CommandPlan, task: Task, view: TaskView | None) -> list[Result]:
        command = self._start.spec.command
        job = plan.job(task, self._start.slot, self._variables)
        outputs = render_patterns(command.outputs, command, task.values, task.number)
        try:
            inputs = await self._fill(workspace, task, outputs, view)
        except Unfit:
            self._job_runner.give_back(task)
            raise
        results: list[Result] = []
        tracing = self._services.tracers.borrow(self._start.spec, [job], workspace.path, plan.setup.environment)
        has_files = command.inputs or command.outputs or task.inputs or self._start.spec.inheritance.inputs
        # `--workdir private` with no declared file is the way out for programs that cannot be trapped.
        async with tracing if has_files else contextlib.nullcontext() as tracer:
            await self._job_runner.execute(tracer, plan, deque([task]), [job], workspace.path, results)
        for result in results:
            if view and self._start.spec.name:
                result.inputs_digest = _digest_of(inputs)
            # A failed task's outputs may be half written, and must not appear under their final names.
            if result.state == TASK_STATE_SUCCEEDED or not outputs:
                try:
                    # Only rank 0 has to write the outputs.
                    may_lack = self._start.rank is not None and self._start.rank.number > 0
                    result.files.extend(await asyncio.to_thread(workspace.collect, outputs, may_lack))
                except BadInput as error:
                    fail(result, str(error))
                except OSError as error:
                    fail(result, f"cannot keep its files in {self._services.blobs.root}: {error}")
        return results

    async def _fill(self, workspace: Workspace, task: Task, outputs: list[bytes], view: TaskView | None) -> list[File]:
        """Returns the inputs, with the program."""
        command = self._start.spec.command
        program = command.program if command.HasField("program") else None
        inputs = [*command.inputs, *task.inputs]
        try:
            if task.round and not view:
                files = await self._services.homes.of(self._start.spec).repaired(task, [*inputs, command.program])
                inputs, program = list(files[:-1]), program and files[-1]
            inputs += [program] if program else []
            if view or any(file.HasField("blob") for file in inputs):
                self._fetching = asyncio.create_task(self._fetch(inputs, view))
                await asyncio.wait([self._fetching])
                if self._fetching.cancelled():
                    return inputs
                inputs = self._fetching.result()
            name = command.program.path or self._start.spec.inheritance.program
            program = next((file for file in reversed(inputs) if file.path == name), None)
            others = [file for file in inputs if file.path != name]
            await asyncio.to_thread(workspace.fill, program, others, outputs, common_directories(command))
            return inputs
        except Withheld as refusal:
            raise BadInput(str(refusal)) from refusal
        except (OSError, LookupError) as error:
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise Unfit(f"too little room for the inputs in {self._services.work_dir}: {error.strerror}") from error
            raise BadInput(f"cannot set up its directory: {error}") from error

    async def _fetch(self, inputs: list[File], view: TaskView | None) -> list[File]:
        services = self._services
        inputs = list(await view.inputs(inputs)) if view else inputs
        if missing := await asyncio.to_thread(missing_blobs, inputs, services.blobs, services.work_dir):
            await fetch_patiently(services.fetch, self._start.spec.id, missing)
        return inputs


def _digest_of(files: Sequence[File]) -> bytes:
    from bagflow_common.files.inherited.declared import inputs_digest

    regular = (file for file in files if file.HasField("blob") or file.HasField("inline"))
    return inputs_digest({file.path: file.blob.digest or hashlib.sha256(file.inline).digest() for file in regular})
