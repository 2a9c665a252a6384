"""Agents in Slurm jobs, one on each node. The nodes must see this Python and the key file, as on most clusters."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from bagflow.deploy.launches import LaunchRecord
from bagflow.deploy.providers.base import STOP_PATIENCE_S, AgentSpec, LaunchState, NotStarted, Provider, ProviderError
from bagflow.deploy.providers.machine import last_line
from bagflow_proto.limits import MIB

_TOOL_PATIENCE_S = 120.0
_QUEUE_FRESH_S = 1.0  # so that one call to the controller serves every launch
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_SCRIPT = """\
#!/bin/sh
# However the job was asked for, its one step has a task on each node, with all that the job has there.
# A step that asks for no GPUs inherits the job's number for each task, so that is turned into a total.
gpus=
for each in $(echo "$SLURM_GPUS_PER_TASK" | tr , ' '); do
    count=${{each##*:}}
    gpus="${{gpus:+$gpus,}}${{each%"$count"}}$((count * ${{SLURM_NTASKS:-$SLURM_JOB_NUM_NODES}}))"
done
[ -z "$gpus" ] || set -- --gpus="${{SLURM_GPUS:-$gpus}}" --gpu-bind=none
unset SLURM_NTASKS SLURM_NPROCS SLURM_EXACT SLURM_DISTRIBUTION SLURM_DIST_PLANESIZE SLURM_HOSTFILE \\
    SLURM_NTASKS_PER_NODE SLURM_NTASKS_PER_SOCKET SLURM_NTASKS_PER_CORE SLURM_NTASKS_PER_GPU SLURM_NTASKS_PER_TRES \\
    SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_TRES_PER_TASK SLURM_TRES_BIND \\
    SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK SLURM_GPU_BIND
# Slurm ends a job with SIGTERM. The agents then need this script to wait for them.
trap : TERM
# With sbatch's --signal=B:... only this script is warned. srun passes SIGUSR1 on, and the agents leave.
trap 'kill -USR1 "$step"' HUP INT USR1 USR2 XCPU
srun "$@" --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \\
    --export=ALL --cpu-bind=none --mpi=none --no-kill --kill-on-bad-exit=0 --wait=0 {on_node} &
step=$!
# A signal ends `wait` early.
until wait "$step"; do status=$?; kill -0 "$step" 2>/dev/null || exit "$status"; done
"""
# A job without GPUs has no variable that lists them, and its agent would then take all that the node has.
# The state directory is on the node's own disk, and is deleted since no later job would use it.
_ON_NODE = (
    '[ -n "$CUDA_VISIBLE_DEVICES$HIP_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES" ] || export CUDA_VISIBLE_DEVICES=; '
    "trap : HUP INT TERM USR1 USR2 XCPU; "
    'state=$(mktemp -d) || exit; "$@" --name="$SLURMD_NODENAME-$0" --state-dir="$state"; '
    'status=$?; rm -rf "$state"; exit $status'
)


class _Job(NamedTuple):
    """One line of `squeue`."""

    id: str
    state: str
    script: str


class SlurmProvider(Provider):
    """Submits each launch as one job, through Slurm's own commands."""

    def __init__(self) -> None:
        self._asking = threading.Lock()
        self._queues: dict[str, tuple[float, list[_Job]]] = {}
        self._cluster_name: str | None = None

    def start(self, launch: LaunchRecord, spec: AgentSpec) -> str:
        agent = [sys.executable, "-P", "-m", "bagflow", "agent", f"--key-file={launch.key_file}"]
        on_node = shlex.join(["/bin/sh", "-c", _ON_NODE, launch.id, *agent, *spec.agent_options()])
        if not shutil.which("sbatch"):
            raise NotStarted("sbatch is not on the PATH; use this command on a Slurm cluster's login node")
        try:
            cluster = self._default_cluster()
        except ProviderError as error:
            raise NotStarted(str(error)) from None
        launch.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        script, log = launch.directory / "job.sh", launch.directory / "log"
        script.write_text(_SCRIPT.format(on_node=on_node))
        # The user's options come later, and so override these.
        options = ["--job-name=bagflow", "--no-kill", f"--output={str(log).replace('%', '%%')}"]
        options += [f"--cpus-per-task={spec.slots}"] if spec.slots else []
        options += [f"--gres=gpu:{spec.gpus}"] if spec.gpus else []
        options += [f"--mem={-(-spec.memory_bytes // MIB)}M"] if spec.memory_bytes else []
        (launch.directory / "cluster").write_text(cluster)
        answer = _run("sbatch", "--parsable", *options, *spec.sbatch_options, str(script))
        job, _, launch.place = last_line(answer).partition(";")
        with self._asking:
            self._queues.clear()
        if not job.isdecimal():
            raise ProviderError("sbatch submitted no job")
        if not self._jobs(launch) and not log.exists():
            _run("scancel", *_cluster(launch), job)
            raise ProviderError("sbatch ran something else than the agents; give it options only, and no script")
        return f"submitted job {job}, which logs to {log}"

    def state(self, launch: LaunchRecord) -> LaunchState:
        states = {job.state for job in self._jobs(launch)}
        return LaunchState.GONE if not states else LaunchState.WAITING if states <= _WAITING else LaunchState.RUNNING

    def stop(self, launch: LaunchRecord) -> str:
        for job in self._jobs(launch):
            _run("scancel", *_cluster(launch), job.id)
        deadline = time.monotonic() + STOP_PATIENCE_S
        while self._jobs(launch):
            if time.monotonic() > deadline:
                raise ProviderError("its job is cancelled, but has not ended yet")
            time.sleep(_QUEUE_FRESH_S)
        log = launch.directory / "log"
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        shutil.rmtree(launch.directory, ignore_errors=True)
        return last_line("\n".join(line for line in lines if not line.startswith("srun: ")) or "\n".join(lines))

    def _jobs(self, launch: LaunchRecord) -> list[_Job]:
        """They are found by the script's path, since job ids are reused and the user may choose the name."""
        with self._asking:
            asked_at, jobs = self._queues.get(launch.place, (-_QUEUE_FRESH_S, []))
            if time.monotonic() - asked_at >= _QUEUE_FRESH_S:
                mine = ["--all", "--noheader", f"--user={os.getuid()}", "--format=%i|%T|%o"]
                lines = _run("squeue", *_cluster(launch), *mine).splitlines()
                jobs = [_Job(*line.split("|", 2)) for line in lines if line.count("|") >= 2]
                self._queues[launch.place] = time.monotonic(), jobs
        if own := [job for job in jobs if job.script.endswith(f"/{launch.id}/job.sh")]:
            return own
        # Clusters may share a home directory, and a job is not over because another cluster has never heard of it.
        with contextlib.suppress(FileNotFoundError):
            if not launch.place and (cluster := (launch.directory / "cluster").read_text()) != self._default_cluster():
                raise ProviderError(f"it was submitted to the cluster {cluster}; stop it from a login node there")
        return []

    def _default_cluster(self) -> str:
        if self._cluster_name is None:
            match = re.search(r"^ClusterName\s*=\s*(\S+)", _run("scontrol", "show", "config"), re.MULTILINE)
            self._cluster_name = match[1] if match else ""
        return self._cluster_name


def _cluster(launch: LaunchRecord) -> list[str]:
    return [f"--clusters={launch.place}"] if launch.place else []


def _run(*argv: str) -> str:
    # Such variables filter what these tools see, and a job that is not seen would pass for ended.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            argv, env=env, input="", capture_output=True, text=True, errors="replace", timeout=_TOOL_PATIENCE_S
        )
    except FileNotFoundError:
        raise ProviderError(f"{argv[0]} is not on the PATH; use this command on a Slurm cluster's login node") from None
    except subprocess.TimeoutExpired:
        raise ProviderError(f"{argv[0]} did not answer within {_TOOL_PATIENCE_S:g} s") from None
    if done.returncode:
        raise ProviderError("; ".join(done.stderr.strip().splitlines()[:3]) or f"{argv[0]} failed")
    return done.stdout
