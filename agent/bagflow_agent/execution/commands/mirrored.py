"""Runs a task in a mirror of the submitter's files."""

import contextlib
from collections import deque

from bagflow_agent.effects import Start
from bagflow_agent.execution.commands.shepherding import Shepherding
from bagflow_agent.execution.directories import Unfit
from bagflow_agent.execution.means import Means
from bagflow_agent.execution.mirror.mirror import Ending, Mirror
from bagflow_agent.execution.plans import Plan
from bagflow_agent.execution.results import fail, failure
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result, Task


class Mirrored:
    def __init__(self, start: Start, means: Means, shepherding: Shepherding, variables: dict[bytes, bytes]) -> None:
        self._start = start
        self._means = means
        self._shepherding = shepherding
        self._variables = variables

    async def run(self, plan: Plan, task: Task) -> list[Result]:
        """At most one result. Raises BadInput, and Unfit once the task is among the unstarted."""
        start, shepherding, results = self._start, self._shepherding, list[Result]()
        async with contextlib.AsyncExitStack() as stack:
            try:
                borrowing = self._means.mirrors.borrow(start.spec, task.round, plan.directory is not None)
                mirror = await stack.enter_async_context(borrowing)
            except Unfit:
                shepherding.unstarted.append(task.number)
                raise
            ending = await self._execute(mirror, plan, task, results)
        if not ending.trouble:
            for result in results:
                await self._complete(result, ending)
            return results
        if shepherding.is_stopped:
            return []
        if start.last_resort or start.spec.at_most_once:
            return [failure(task.number, ending.trouble)]
        shepherding.unstarted.append(task.number)
        raise Unfit(ending.trouble, only_some=True)

    async def _execute(self, mirror: Mirror, plan: Plan, task: Task, results: list[Result]) -> Ending:
        job = plan.job(task, self._start.slot, self._variables | mirror.variables)
        mirror.link.on_trouble = self._shepherding.interrupt
        mirror.begin([task], b"\0".join([plan.words(task, self._start.slot), *task.values, *self._start.spec.env]))
        try:
            await self._shepherding.execute(mirror.launcher, plan, deque([task]), [job], mirror.directory, results)
        except Unfit:
            # The program or the directory may have seemed to be missing only for some trouble.
            self._shepherding.unstarted.remove(task.number)
            if (ending := await mirror.end(task)).trouble:
                return ending
            self._shepherding.unstarted.append(task.number)
            raise
        finally:
            mirror.link.on_trouble = lambda: None
        ending = await mirror.end(task)
        if results and results[0].state == TASK_STATE_SUCCEEDED and not ending.trouble:
            stdout = results[0].stdout
            path = str(self._means.blobs.path(stdout.blob.digest)) if stdout.HasField("blob") else ""
            ending.trouble = await mirror.betrays(path or stdout.inline)
        return ending

    async def _complete(self, result: Result, ending: Ending) -> None:
        result.changes.extend(ending.changes)
        if ending.footprint is not None and result.state == TASK_STATE_SUCCEEDED:
            result.footprint.SetInParent()
            result.footprint.MergeFrom(ending.footprint)
            try:
                await self._means.mirrors.of(self._start.spec).compactor.compact(result)
            except OSError as error:
                fail(result, f"cannot keep the list of its files in {self._means.blobs.root}: {error.strerror}")
