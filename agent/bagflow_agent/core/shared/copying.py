"""How many copies a bag has, and which agents should hold them."""

from bagflow_proto.v1.agent_pb2 import AgentInfo

COPIES = 2
# An agent that declined is not asked again for this long.
DECLINED_S = 30.0


def drawbacks(agent: AgentInfo, keeper: AgentInfo) -> tuple[bool, bool, bool]:
    """From the worst: the agent dies with the keeper's machine, it will soon leave, nobody can dial it."""
    return agent.host == keeper.host, agent.short_lived, not agent.addresses
