"""Chooses the bags that a full agent forgets, to make room for a new one."""

import itertools

from bagflow_agent.core.node import Node
from bagflow_proto.limits import MAX_BAGS


def bags_to_evict(node: Node) -> list[str] | None:
    """The oldest that must go before one more bag fits. None if too few may go.

    Only the agent that answers for a bag may evict it, since a copy may not yet know of a retry.
    """
    if (excess := len(node.replicas) + 1 - MAX_BAGS) <= 0:
        return []
    evictable = (bag for bag, replica in node.replicas.items() if replica.state.may_expire and node.answers_for(bag))
    oldest = list(itertools.islice(evictable, excess))
    return oldest if len(oldest) == excess else None
