"""What a task may ask for, and whether an agent has it. Clients and agents must judge that alike."""

from bagflow_proto.limits import MIB
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs

RANKS_FEATURE = "ranks"  # what an agent lists among its features if it can run tasks of several ranks
RANK_PATTERNS = ("none", "master-worker", "all-to-all", "mesh2d")


def cores_of(needs: Needs) -> int:
    return needs.cores or 1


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
        return f"has {agent.gpus} GPUs, and a task needs {needs.gpus}"
    for key, value in sorted(needs.labels.items()):
        if agent.labels.get(key) != value:
            return f"lacks the label {key}={value}"
    if spec.HasField("calls") and spec.calls.python != agent.python:
        return f"runs {agent.python}, and the function comes from {spec.calls.python}"
    if missing := [feature for feature in spec.features if feature not in agent.features]:
        return f"runs bagflow {agent.version}, which lacks {', '.join(missing)}"
    return ""


def tasks_at_once(needs: Needs, agent: AgentInfo) -> int:
    wants = ((agent.slots, cores_of(needs)), (agent.memory_bytes, needs.memory_bytes), (agent.gpus, needs.gpus))
    return min(has // need for has, need in wants if need)
