"""Which agents take the ranks of a task. See docs/design/placement.md."""

from bagflow_agent.core.gangs.placement.placer import plan
from bagflow_agent.core.gangs.placement.terms import Candidate, Choice, Never, Pattern, Placement, Request, Wait
from bagflow_agent.core.gangs.placement.topology import Topology, topology_of

__all__ = [
    "Candidate",
    "Choice",
    "Never",
    "Pattern",
    "Placement",
    "Request",
    "Topology",
    "Wait",
    "plan",
    "topology_of",
]
