"""Imports Snakemake once, which takes far longer than a short job, and forks a process for each job.

A job's process ends as any Python program does. That of `multiprocessing` would skip a Snakefile's exit handlers.
"""

import gc
import importlib
import logging
import os
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from snakemake import cli
from snakemake.exceptions import print_exception
from snakemake.logging import logger

from snakemake_executor_plugin_bagflow.invocation import Invocation

_SNAKEMAKE_FOLDER = os.path.dirname(cli.__file__)  # also the start of its interfaces' folders
_ABOUT_THE_WORKFLOW = ("Exiting because a job execution failed", "WorkflowError:\nAt least one job did not complete")


def serve(connection: Connection) -> None:
    """Answers each request with the job's exit status, until the worker has gone."""
    cli.get_argument_parser()  # this imports the plug-ins
    gc.freeze()
    while True:
        try:
            invocation, directory, variables, search_path = connection.recv()
        except EOFError:
            return
        if (pid := os.fork()) == 0:
            connection.close()
            _adopt(invocation, directory, variables, search_path)
            with tempfile.TemporaryDirectory(prefix="snakemake-sources-") as source_cache:
                sys.exit(0 if _run(invocation, Path(directory, ".snakemake"), Path(source_cache)) else 1)
        connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _adopt(invocation: Invocation, directory: str, variables: dict[str, str], search_path: list[str]) -> None:
    """Become what `python -m snakemake` would be if the worker started it now."""
    os.chdir(os.path.join(directory, invocation.directory))
    os.environ.clear()
    os.environ.update(variables | invocation.variables)
    os.environ.pop("SNAKEMAKE_PROFILE", None)  # its settings are in the invocation
    sys.argv[:] = ["snakemake", *invocation.words]
    sys.path[:] = [os.getcwd(), *search_path]
    importlib.invalidate_caches()
    # Python reseeds its own generator in a forked process, but not NumPy's.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _run(invocation: Invocation, state: Path, source_cache: Path) -> bool:
    try:
        for name, content in invocation.downloads.items():
            (source_cache / name).parent.mkdir(parents=True, exist_ok=True)
            (source_cache / name).write_bytes(content)
        parser, arguments = cli.parse_args(invocation.words)
        vars(arguments).update(invocation.options, runtime_source_cache_path=source_cache)
        # These would otherwise move to a temporary directory, along with the job's records.
        arguments.conda_prefix = arguments.conda_prefix or state / "conda"
        arguments.apptainer_prefix = arguments.apptainer_prefix or state / "singularity"
        arguments.shadow_prefix = arguments.shadow_prefix or state
        if not arguments.verbose:
            logger.addFilter(_is_about_the_job)
        return bool(cli.args_to_api(arguments, parser))
    except Exception as error:
        print_exception(error)
        return False


def _is_about_the_job(record: logging.LogRecord) -> bool:
    """The main process tells of the progress, and of whether the workflow goes on after a failure."""
    if not record.pathname.startswith(_SNAKEMAKE_FOLDER):  # a Snakefile has Snakemake's `logger` too
        return record.funcName != "<module>"  # which the main process has run already
    return record.levelno >= logging.ERROR and not record.getMessage().startswith(_ABOUT_THE_WORKFLOW)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
