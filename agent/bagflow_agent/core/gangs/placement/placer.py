"""The one interface to every way of choosing agents."""

from collections.abc import Sequence

from bagflow_agent.core.gangs.placement import atcs, sites, star, torus
from bagflow_agent.core.gangs.placement.terms import Candidate, Choice, Never, Request
from bagflow_agent.core.gangs.placement.topology import Topology, topology_of


def plan(queue: Sequence[Request], agents: Sequence[Candidate]) -> list[Choice]:
    """A choice for each request. The queue has the oldest first, and its ranks are all of one size."""
    agents = [
        agent if 0 <= agent.room <= agent.capacity else agent._replace(room=agent.capacity if agent.room > 0 else 0)
        for agent in agents
        if agent.capacity > 0
    ]
    capacity = sum([agent.capacity for agent in agents])
    possible = [request for request in queue if request.ranks <= capacity]
    choices = iter(_plan(possible, agents) if possible else ())
    return [
        next(choices)
        if request.ranks <= capacity
        else Never(f"it has {request.ranks} ranks, and the agents have room for {capacity}")
        for request in queue
    ]


def _plan(queue: Sequence[Request], agents: Sequence[Candidate]) -> list[Choice]:
    topology = topology_of(agents)
    if topology is Topology.STAR:
        return sites.plan(queue, agents, star.split, star.pack)
    if topology is Topology.TORUS and (choices := torus.plan(queue, agents)):
        return choices
    return sites.plan(queue, agents, atcs.split)
