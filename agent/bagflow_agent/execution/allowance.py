"""What this agent may use of its machine."""

import contextlib
import functools
import math
import os
import re
import resource
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bagflow_common.environment.gpus import find_gpus

# Tasks get this limit back, since programs that use select() break under a higher one.
ORIGINAL_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_FILES_PER_SLOT = 2  # a shepherd's socket, and a Python worker's
_OTHER_FILES = 128  # the ledger, links, clients and transfers; a guess
_WANTED_OTHER_FILES = 4096
_TOOL_TIMEOUT_S = 10.0
_MIB = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Allowance:
    """The cores, memory, GPUs and time that an agent may use."""

    cores: int
    memory_bytes: int
    gpu_ids: tuple[str, ...] = ()
    lifetime_s: float | None = None
    gpu_variables: tuple[str, ...] = ("CUDA_VISIBLE_DEVICES",)  # in which a task is given its `gpu_ids`

    def share(self, number: int, count: int) -> "Allowance":
        """What falls to one of `count` agents on this machine, numbered from 1. Each has at least one core."""
        first, end = (math.ceil(len(self.gpu_ids) * edge / count) for edge in (number - 1, number))
        cores, memory_bytes = math.ceil(self.cores / count), self.memory_bytes // count
        return replace(self, cores=cores, memory_bytes=memory_bytes, gpu_ids=self.gpu_ids[first:end])


def detect_allowance(environment: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Allowance:
    """The least of what the machine, the CPU affinity, the cgroups and Slurm allow. `root` holds /proc and /sys."""
    cgroups = list(cgroup_directories(root))
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    slurm_cores = _number(environment.get("SLURM_CPUS_PER_TASK")) or _number(environment.get("SLURM_CPUS_ON_NODE"))
    cores = min(filter(None, [affinity, slurm_cores, *map(_cgroup_cores, cgroups)]))
    slurm_mib = _number(environment.get("SLURM_MEM_PER_NODE")) or (
        _number(environment.get("SLURM_MEM_PER_CPU")) * (slurm_cores or cores)
    )
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory_bytes = min(filter(None, [machine_bytes, slurm_mib * _MIB, *map(_cgroup_memory, cgroups)]))
    gpu_ids, gpu_variables = find_gpus(environment, root, functools.partial(_ask, environment))
    return Allowance(cores, memory_bytes, gpu_ids, _slurm_lifetime_s(environment), gpu_variables)


def usable_slots(wanted: int) -> int:
    """Raise the soft limit on open files, and say how many of the slots it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    desired = wanted * _FILES_PER_SLOT + _WANTED_OTHER_FILES
    raised = max(soft, desired if hard == resource.RLIM_INFINITY else min(desired, hard))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    return min(wanted, max(1, (soft - _OTHER_FILES) // _FILES_PER_SLOT))


def _number(text: str | None) -> int:
    """0 for what is absent or means no limit, such as `max` and `-1`."""
    return int(text) if text and text.strip().isdecimal() else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def cgroup_directories(root: Path) -> Iterator[Path]:
    """This process's cgroups, of both versions, and their ancestors, whose limits bind it too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _cgroup_cores(directory: Path) -> int:
    version_1 = f"{_read(directory / 'cpu.cfs_quota_us')} {_read(directory / 'cpu.cfs_period_us')}"
    quota_us, _, period_us = (_read(directory / "cpu.max") or version_1).partition(" ")
    return math.ceil(_number(quota_us) / (_number(period_us) or 1))


def _cgroup_memory(directory: Path) -> int:
    return _number(_read(directory / "memory.max") or _read(directory / "memory.limit_in_bytes"))


def _ask(environment: Mapping[str, str], *argv: str) -> str:
    """A tool's output, or nothing where it is missing or fails."""
    try:
        return subprocess.run(
            argv, env=environment, capture_output=True, text=True, check=True, timeout=_TOOL_TIMEOUT_S
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def _slurm_lifetime_s(environment: Mapping[str, str]) -> float | None:
    if end_unix_s := _number(environment.get("SLURM_JOB_END_TIME")):
        return max(0.0, end_unix_s - time.time())
    if not (job := _number(environment.get("SLURM_JOB_ID"))):
        return None
    # Older releases, such as 22.05, do not set the end time.
    time_left = _ask(environment, "squeue", "--noheader", f"--jobs={job}", "--format=%L")
    match = re.match(r"\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)\s", time_left)
    if not match:
        return None
    days, hours, minutes, seconds = map(_number, match.groups())
    return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
