"""Gives each of Snakemake's jobs to a `bagflow.Executor` as one call, and reports how it ended."""

import contextlib
import functools
import logging
import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.real import RealExecutor
from snakemake_interface_executor_plugins.settings import ExecMode

import bagflow
from snakemake_executor_plugin_bagflow.conflicts import DeclaredFiles
from snakemake_executor_plugin_bagflow.invocation import describe_job, members_of
from snakemake_executor_plugin_bagflow.needs import NeedsPlanner
from snakemake_executor_plugin_bagflow.worker import run_job


class Executor(RealExecutor):
    """Futures say when a job has ended, so it has none of the polling of Snakemake's `RemoteExecutor`."""

    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError(
                "--immediate-submit does not work with bagflow, as Snakemake must stay to serve the jobs' files."
            )
        self._opened = contextlib.ExitStack()
        self._is_cancelled = False

    def run_job(self, job: Any) -> None:
        job_info = SubmittedJobInfo(job)
        try:
            pool, planner = self._mesh
            needs = planner.needs_of(job)
            invocation = describe_job(self.workflow, job, self.common_settings, needs["cores"])
            self.workflow.async_run(self._clear_outputs(job))
            self.report_job_submission(job_info)
            future = pool.options(**needs).submit(run_job, invocation)
        except bagflow.Error as error:
            raise WorkflowError(f"bagflow: {_with_our_options(error)}") from None
        future.add_done_callback(functools.partial(self._report, job_info))

    def shutdown(self) -> None:
        self._opened.close()

    def cancel(self) -> None:
        self._is_cancelled = True
        # A pool whose `with` block is interrupted stops its running calls too.
        with contextlib.suppress(KeyboardInterrupt), self._opened:
            raise KeyboardInterrupt

    @property
    def cores(self) -> int | None:
        cores: int | None = self.workflow.resource_settings.cores
        return cores

    def get_exec_mode(self) -> ExecMode:
        return ExecMode.REMOTE

    def get_python_executable(self) -> str:
        return sys.executable

    @functools.cached_property
    def _mesh(self) -> "tuple[bagflow.Executor, NeedsPlanner]":
        """Opened for the first job, since Snakemake makes an executor even if there is nothing to do."""
        settings = self.executor_settings
        connect = bagflow.AsyncClient(settings and settings.connect).address
        labels = settings.require.split(",") if settings and settings.require else []
        self._pass_on_warnings()
        pool = bagflow.Executor(
            connect,
            slots=None if connect or self.cores == sys.maxsize else self.cores,
            require=labels if connect else None,
            setup=self.workflow.remote_execution_settings.precommand,
        )
        self._opened.enter_context(pool)
        return pool, NeedsPlanner(pool, labels if connect else [], is_temporary=not connect)

    async def _clear_outputs(self, job: Any) -> None:
        """As a local run does. A job in a mirror that deleted them itself could leave no file in its agent's /tmp."""
        from snakemake.io import is_flagged  # Snakemake imports its plug-ins while it is being imported

        for member in members_of(job):
            await member.check_protected_output()
            if not member.is_norun:
                await member.remove_existing_output()
            for output in member.output:
                if is_flagged(output, "update") and await output.exists():
                    self.workflow.persistence.backup_output(Path(output))  # or a failure would delete it

    def _pass_on_warnings(self) -> None:
        handler, notes = _PassingOn(self.logger), logging.getLogger("bagflow")
        notes.addHandler(handler)
        self._opened.callback(notes.removeHandler, handler)

    def _report(self, job_info: SubmittedJobInfo, future: Future[str | None]) -> None:
        if self._is_cancelled:
            return
        try:
            failure = self._failure_of(job_info.job, future)
        except BaseException as error:
            failure = f"bagflow: {error or type(error).__name__}"
        if failure is None:
            self.report_job_success(job_info)
        else:
            if job_info.job.is_group():  # Snakemake drops the message of a group's error
                self.logger.error(failure)
            self.report_job_error(job_info, msg=failure)

    def _failure_of(self, job: Any, future: Future[str | None]) -> str | None:
        try:
            return future.result()
        except bagflow.StorageError as error:
            declared = DeclaredFiles(job)
            if not (error.conflicts and declared.take_versions(error.conflicts)):
                raise
            # Jobs may all write a file that no rule declares, such as R's Rplots.pdf. A local run allows that too.
            for path, version in error.conflicts.items():
                if not declared.includes(path):
                    self.logger.warning(f"bagflow: {path} has changed meanwhile, so {job.name}'s version is {version}")
            return cast(str | None, error.result)


class _PassingOn(logging.Handler):
    """Puts bagflow's warnings, such as that no agent meets a job's needs, in Snakemake's log."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logging.WARNING)
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        self._logger.warning(f"bagflow: {record.getMessage().removeprefix('bagflow: ')}")


def _with_our_options(error: Exception) -> str:
    return str(error).replace("--connect", "--bagflow-connect")
