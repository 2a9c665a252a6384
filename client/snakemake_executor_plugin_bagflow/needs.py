"""Turns a job's threads and resources into what it needs of an agent."""

import math
import time
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

import bagflow

_GPU_RESOURCES = ("gpu", "gpus", "nvidia_gpu")
_MB = 1000**2
_PEERS_FRESH_S = 5.0
# Each set of needs is a bag, and a pool has at most 1,000. A rule may compute its memory from each input's size.
_EXACT_SETS = 100


class NeedsPlanner:
    """Fits jobs to a pool's agents, of which only those with the `labels` count."""

    def __init__(self, pool: "bagflow.Executor", labels: list[str], *, is_temporary: bool) -> None:
        self._pool = pool
        self._labels = set(labels)
        self._is_temporary = is_temporary
        self._exact_sets: set[tuple[object, ...]] = set()
        self._peers: list[bagflow.Peer] = []
        self._peers_expire_s = -math.inf

    def needs_of(self, job: Any) -> dict[str, Any]:
        """The keywords for `Executor.options`."""
        cores = max(job.threads, 1)
        memory_bytes = round(_amount(job, "mem_mb") * _MB)
        gpus = max(_amount(job, name) for name in _GPU_RESOURCES)
        estimate_s = 60 * _amount(job, "runtime")
        if cores > 1 or memory_bytes or gpus:
            agents = self._agents()
            if self._is_temporary and agents:  # no other agent will join, and a local run would start the job
                memory_bytes, gpus = min(memory_bytes, agents[0].memory_bytes), min(gpus, agents[0].gpus)
            fitting = [agent for agent in agents if agent.memory_bytes >= memory_bytes and agent.gpus >= gpus]
            # Threads are an upper limit, which a local run lowers to the machine's cores too.
            cores = min(cores, max((agent.slots for agent in fitting), default=cores))
        exact = (cores, memory_bytes, gpus, estimate_s)
        if len(self._exact_sets) < _EXACT_SETS:
            self._exact_sets.add(exact)
        elif exact not in self._exact_sets:
            memory_bytes, estimate_s = self._rounded_memory(memory_bytes, cores, gpus), _power_above(estimate_s, 2)
        return {"cores": cores, "memory": memory_bytes or None, "gpus": gpus, "estimate": estimate_s or None}

    def _rounded_memory(self, memory_bytes: int, cores: int, gpus: float) -> int:
        """Rounded up, but not past the largest agent that could run the job."""
        rounded = math.ceil(_power_above(memory_bytes, 2**0.5))
        sizes = (agent.memory_bytes for agent in self._agents() if agent.slots >= cores and agent.gpus >= gpus)
        largest = max(sizes, default=0)
        return min(rounded, largest) if largest >= memory_bytes else rounded

    def _agents(self) -> "list[bagflow.Peer]":
        if time.monotonic() >= self._peers_expire_s:
            self._peers = [
                peer
                for peer in self._pool.peers()
                if peer.slots and self._labels <= {f"{key}={value}" for key, value in peer.labels.items()}
            ]
            self._peers_expire_s = time.monotonic() + _PEERS_FRESH_S
        return self._peers


def _amount(job: Any, resource: str) -> float:
    """0 if the job does not ask for the resource, or if Snakemake can tell how much only once the job runs."""
    value = job.resources.get(resource)
    if value is None or str(value) == "<TBD>":
        return 0
    try:
        # Workflows for Slurm put a model before the number, as in "a100:2".
        return max(float(str(value).rpartition(":")[2]), 0)
    except ValueError:
        raise WorkflowError(f"The resource {resource} of {job.name} must be a number, not {value!r}.") from None


def _power_above(amount: float, base: float) -> float:
    return math.pow(base, math.ceil(math.log(amount, base))) if amount else 0
