"""Describes how to start the Snakemake that runs one job, or one group of jobs, on an agent."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from snakemake_interface_executor_plugins.settings import SharedFSUsage
from snakemake_interface_executor_plugins.utils import format_cli_arg


class Invocation(NamedTuple):
    """Its paths are relative where they can be, since an agent without user namespaces can show no others."""

    directory: str
    words: list[str]
    # Values for options, in place of what `words` gives. Snakemake's own quoting would change or refuse
    # wildcards and settings that have commas, quotes or backslashes.
    options: dict[str, Any]
    variables: dict[str, str]
    # What Snakemake has downloaded, such as included Snakefiles, by its path in the cache of sources.
    downloads: dict[str, bytes]
    # bagflow reads these. An agent that shares the working directory must also share them, or else use a mirror.
    outside_paths: list[str]
    # The files that the job writes from their start, relative to the worker's directory.
    fresh_files: list[str]


def describe_job(workflow: Any, job: Any, common_settings: Any, cores: int) -> Invocation:
    """`cores` is what the job gets, which may be less than its threads."""
    start = workflow.workdir_init  # a `workdir:` directive leads on from there
    factory, storage = workflow.spawned_job_args_factory, workflow.storage_settings
    config = workflow.config_settings
    general = factory.general_args(common_settings).replace(format_cli_arg("--config", config.config_args), "", 1)
    # The job has a cache of sources of its own, since ~/.cache belongs to its agent.
    source_cache = os.path.join(workflow.sourcecache.runtime_cache_path, "")
    inputs = [str(path) for path in job.get_wait_for_files() if not path.startswith(source_cache)]
    sources = [str(workflow.main_snakefile), *map(str, workflow.overwrite_configfiles or ())]
    snakefile, *configfiles = (_relative(path, start) for path in sources)

    words = [f"--snakefile={snakefile}", *shlex.split(general), "--mode=remote", "--scheduler=greedy"]
    words += ["--quiet", "progress", "rules", "host", "--allowed-rules", *job.rules]
    words += [f"--attempt={job.attempt}", *_limits(workflow, job, cores)]
    words += [f"--local-groupid={job.jobid}"] if job.is_group() else ["--force-use-threads"]
    options = {
        "target_jobs": [spec._replace(wildcards_dict=dict(spec.wildcards_dict)) for spec in job.get_target_spec()],
        "config": config.config_args,
        "configfile": list(map(Path, configfiles)),
        "replace_workflow_config": config.replace_workflow_config,
        "wait_for_files": inputs,
        "latency_wait": workflow.execution_settings.latency_wait,
        # A single job leaves its temporary files to the main process, which first checks that they were made.
        "unneeded_temp_files": set(map(str, workflow.dag.get_unneeded_temp_files(job) if job.is_group() else ())),
        "notemp": storage.notemp,
        "all_temp": storage.all_temp,
        "omit_flags": storage.omit_flags,
        # The job's own records are thrown away. Those in `.snakemake` are the main process's alone.
        "shared_fs_usage": set(storage.shared_fs_usage) - {SharedFSUsage.PERSISTENCE},
        "scheduler_solver_path": None,
    }
    if workflow.overwrite_workdir is not None:  # `--directory` overrides a `workdir:` directive
        options["directory"] = Path()
    # The mere option would give each rule 1 GB of `mem`, by which wrappers size their programs' heaps.
    if list(workflow.resource_settings._parsed_default_resources.keys()) == ["tmpdir"]:  # noqa: SLF001
        options["default_resources"] = None
    paths = map(os.path.abspath, [start, *sources, *inputs, *products_of(job)])
    here = os.path.join(os.getcwd(), "")
    outside_paths = [path for path in paths if not (path + os.sep).startswith(here)]
    variables = dict(factory.envvars())
    downloads, fresh_files = _downloads(Path(source_cache)), fresh_files_of(job)
    return Invocation(os.path.relpath(start), words, options, variables, downloads, outside_paths, fresh_files)


def members_of(job: Any) -> list[Any]:
    return list(job) if job.is_group() else [job]


def products_of(job: Any) -> list[str]:
    """A group's own `products` leaves out the files that pass between its members."""
    return [str(path) for member in members_of(job) for path in member.products()]


def fresh_files_of(job: Any) -> list[str]:
    """Its products that are plain files, and keep nothing of an earlier version."""
    from snakemake.io import is_flagged  # Snakemake imports its plug-ins while it is being imported

    products = (path for member in members_of(job) if not member.is_norun for path in member.products())
    flags = ("update", "directory", "pipe", "service")
    return [_relative(str(path), os.curdir) for path in products if not any(is_flagged(path, flag) for flag in flags)]


def _limits(workflow: Any, job: Any, cores: int) -> list[str]:
    """With these, the job's own Snakemake arrives at the threads and resources that were granted."""
    settings = workflow.resource_settings
    # Rules may compute their threads from `workflow.cores`, so the user's number must stay.
    has_cores = settings.cores not in (None, sys.maxsize)
    words = [f"--cores={settings.cores if has_cores else max(job.threads, 1)}"]
    if cores < job.threads:
        words.append(f"--max-threads={cores}")
    # `--resources` caps what a rule asks for, and how many jobs of a group run at once.
    capped = [name for name in workflow.global_resources.keys() if not name.startswith("_")]  # noqa: SIM118
    if amounts := [f"{name}={amount}" for name in capped if isinstance(amount := job.resources.get(name), int)]:
        words += ["--resources", *amounts]
    return words


def _downloads(source_cache: Path) -> dict[str, bytes]:
    """The folder `file` has only copies of local sources."""
    paths = (path for folder in source_cache.iterdir() if folder.name != "file" for path in folder.rglob("*"))
    return {str(path.relative_to(source_cache)): path.read_bytes() for path in paths if path.is_file()}


def _relative(path: str, start: str) -> str:
    return os.path.relpath(path, start) if os.path.isabs(path) else path
