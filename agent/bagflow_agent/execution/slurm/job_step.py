"""Keeps tasks from taking themselves for ranks of the `srun` or `mpiexec` that started their agent.

Libraries read these variables unasked. One that finds itself to be rank 1 writes no results, or waits for rank 0.
"""

import os
import re
import shlex
import shutil
from collections.abc import MutableMapping
from pathlib import Path

from bagflow_common.errors import BadInput

_OF_AN_MPI_RANK = re.compile(
    r"PMI_|PMIX_(?!MCA_|INSTALL_)|MPI_LOCAL|HYDI_|OMPI_(COMM_WORLD_|UNIVERSE_SIZE|APP_CTX_|NUM_APP_CTX|FIRST_RANKS)"
    r"|OMPI_MCA_(ess|pmix$|orte_(ess_|hnp_uri|local_daemon_uri|launch$|app_num|num_nodes|.*session_dir))"
)
# The agent's place in the step, and the step's shape, which a task's own `srun` would take for options.
_OF_A_SLURM_STEP = re.compile(
    r"SLURM_(STEP|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|SRUN_|LAUNCH_NODE_|PTY_|PMI|MPI_TYPE|EXPORT_ENV|EXACT"
    r"|NTASKS|NPROCS|TASKS_PER_NODE|DISTRIBUTION|DIST_|(CPU|MEM|GPU|TRES)_BIND|TRES_PER_|GPUS$|GPUS_PER_)"
)
# Open MPI would take any job for its own allocation, and refuse other hosts.
_WITHOUT_SLURM = {f"{launcher}_MCA_{part}": "^slurm" for launcher in ("OMPI", "PRTE") for part in ("ras", "plm")}


def leave_step(environment: MutableMapping[str, str], state_dir: Path) -> None:
    """Remove the step's variables, and make the job's describe only this node. A batch script is no step."""
    is_in_slurm_step = "SLURM_STEP_ID" in environment and "SLURMD_NODENAME" in environment
    for name in list(environment):
        if _OF_AN_MPI_RANK.match(name) or (is_in_slurm_step and _OF_A_SLURM_STEP.match(name)):
            del environment[name]
    if not is_in_slurm_step:
        return
    node = environment["SLURMD_NODENAME"]
    if environment.get("SLURM_JOB_NUM_NODES") != "1":
        _keep_srun_on(node, environment, state_dir / "bin")
    environment.update(SLURM_JOB_NODELIST=node, SLURM_NODELIST=node, SLURM_JOB_NUM_NODES="1", SLURM_NNODES="1")
    environment["SLURM_JOB_CPUS_PER_NODE"] = environment.get("SLURM_CPUS_ON_NODE", "1")
    environment["SLURM_OVERLAP"] = "1"  # or `srun` waits for the processors that the agent's step holds
    for name, value in _WITHOUT_SLURM.items():
        environment.setdefault(name, value)


def _keep_srun_on(node: str, environment: MutableMapping[str, str], directory: Path) -> None:
    """Left alone, every task's `srun` picks the job's first node. No variable sets the option that prevents it."""
    path = environment.get("PATH", os.defpath)
    if not (srun := shutil.which("srun", path=path)):
        return
    job, option = shlex.quote(environment.get("SLURM_JOB_ID", "")), shlex.quote(f"--nodelist={node}")
    script = f'#!/bin/sh\n[ "$SLURM_JOB_ID" = {job} ] && set -- {option} "$@"\nexec {shlex.quote(srun)} "$@"\n'
    try:
        directory.mkdir(exist_ok=True)
        (directory / "srun").write_bytes(os.fsencode(script))
        (directory / "srun").chmod(0o700)
    except OSError as error:
        raise BadInput(f"cannot write in {directory}: {error.strerror}") from None
    environment["PATH"] = f"{directory}:{path}"
