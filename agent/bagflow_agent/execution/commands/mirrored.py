"""Runs tasks in a mirror of the submitter's files."""

import contextlib

from bagflow_agent.core.effects import Start
from bagflow_agent.execution.launcher import ShepherdLink
from bagflow_agent.execution.launching.messages import JobOutcome
from bagflow_agent.execution.mirror.mirror import Mirror, TaskFiles
from bagflow_agent.execution.results import discard_output, fail
from bagflow_agent.execution.services import Services
from bagflow_common.files.directories import Unfit
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result, Task


class MirrorObserver:
    """The `FileObserver` of a batch that runs in a mirror. It drops the outcome of a task that saw a wrong view."""

    def __init__(self, start: Start, services: Services, mirror: Mirror) -> None:
        self.unfit: Unfit | None = None
        self._start = start
        self._services = services
        self._mirror = mirror
        self._files = TaskFiles()
        self._is_stopped = False

    def stop(self) -> None:
        """A shepherd that waits for one of the home's files cannot hear an order to stop, so end that wait."""
        self._is_stopped = True
        self._mirror.stop_waiting()

    def shepherd(self) -> contextlib.AbstractAsyncContextManager[ShepherdLink]:
        return self._mirror.launcher.shepherd()

    async def take(self, task: Task, outcome: JobOutcome) -> JobOutcome | None:
        self._files = await self._mirror.end(task)
        trouble = self._files.trouble or (
            await self._mirror.check_output(outcome.stdout) if outcome.exit_code == 0 else ""
        )
        if not trouble:
            return outcome
        self._files = TaskFiles()
        await discard_output(outcome)
        if self._is_stopped:
            return JobOutcome(stopped=True)
        if self._start.last_resort or self._start.spec.at_most_once:
            return JobOutcome(error=trouble, started_unix_s=outcome.started_unix_s, seconds=outcome.seconds)
        self.unfit = Unfit(trouble, only_some=True)
        return None

    async def complete(self, result: Result) -> None:
        result.changes.extend(self._files.changes)
        result.is_isolated = self._files.is_isolated
        if self._files.footprint is not None and result.state == TASK_STATE_SUCCEEDED:
            result.footprint.SetInParent()
            result.footprint.MergeFrom(self._files.footprint)
            try:
                await self._services.mirrors.of(self._start.spec).compactor.compact(result)
            except OSError as error:
                fail(result, f"cannot keep the list of its files in {self._services.blobs.root}: {error.strerror}")
