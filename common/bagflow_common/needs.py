"""What a task may ask for, and whether an agent has it. Clients and agents must judge that alike."""

from bagflow_common.errors import require
from bagflow_common.text import binary_size, counted
from bagflow_proto.limits import ANY_RESOURCE, MIB
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs

RANKS_FEATURE = "ranks"  # what an agent lists among its features if it can run tasks of several ranks
RANK_PATTERNS = ("none", "master-worker", "all-to-all", "mesh2d")
WHOLE_GPU = 1_000_000  # shares are counted in millionths, rounded down, so that thirds fit too


def cores_of(needs: Needs) -> int:
    return needs.cores or 1


def gpu_share_of(needs: Needs) -> int:
    return needs.gpu_millionths or WHOLE_GPU


def describe_gpus(needs: Needs) -> str:
    return f"{needs.gpu_millionths / WHOLE_GPU:.3g} of a GPU" if needs.gpu_millionths else counted(needs.gpus, "GPU")


def describe_needs(needs: Needs) -> str:
    """What a task takes beside one core. Empty if nothing."""
    parts = [f"{needs.cores} cores"] * (needs.cores > 1)
    parts += [f"{binary_size(needs.memory_bytes)} of memory"] * bool(needs.memory_bytes)
    parts += [describe_gpus(needs)] * bool(needs.gpus)
    return ", ".join([*parts, *(f"{name}={amount}" for name, amount in sorted(needs.resources.items()))])


def resources_taken(needs: Needs, agent: AgentInfo) -> dict[str, int]:
    if not needs.resources:
        return {}
    return {ANY_RESOURCE: 1} if ANY_RESOURCE in agent.resources else dict(sorted(needs.resources.items()))


def check_needs(spec: BagSpec) -> None:
    """Raises ValueError for what no client sends."""
    needs = spec.needs
    require(not needs.gpu_millionths or (needs.gpus == 1 and needs.gpu_millionths < WHOLE_GPU), "a GPU share is amiss")
    require(all(needs.resources.values()), "a task takes none of a resource")
    require(0 <= spec.max_fails_percent <= 100, "the limit on failures is out of range")


def why_unfit(spec: BagSpec, agent: AgentInfo) -> str:
    """Why the agent can never run the bag's tasks; empty if it can."""
    needs = spec.needs
    if not agent.slots:
        return "has no slots"
    if cores_of(needs) > agent.slots:
        return f"has {agent.slots} cores, and a task needs {needs.cores}"
    if needs.memory_bytes > agent.memory_bytes:
        return f"has {agent.memory_bytes // MIB} MiB of memory, and a task needs {needs.memory_bytes // MIB} MiB"
    if needs.gpus > agent.gpus:
        return f"has {agent.gpus} GPUs, and a task needs {describe_gpus(needs)}"
    for name, amount in resources_taken(needs, agent).items():
        if amount > (has := agent.resources.get(name, 0)):
            return f"has {has:,} of the resource {name}, and a task needs {amount:,}"
    for key, value in sorted(needs.labels.items()):
        if agent.labels.get(key) != value:
            return f"lacks the label {key}={value}"
    if spec.HasField("calls") and spec.calls.python != agent.python:
        return f"runs {agent.python}, and the function comes from {spec.calls.python}"
    if missing := [feature for feature in spec.features if feature not in agent.features]:
        return f"runs bagflow {agent.version}, which lacks {', '.join(missing)}"
    return ""


def tasks_at_once(needs: Needs, agent: AgentInfo) -> int:
    gpu_shares = agent.gpus * (WHOLE_GPU // gpu_share_of(needs))
    wants = [(agent.slots, cores_of(needs)), (agent.memory_bytes, needs.memory_bytes), (gpu_shares, needs.gpus)]
    wants += [(agent.resources.get(name, 0), amount) for name, amount in resources_taken(needs, agent).items()]
    return min(has // need for has, need in wants if need)
