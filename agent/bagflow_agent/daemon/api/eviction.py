"""Chooses the bags that a full agent forgets, to make room for a new one."""

import heapq

from bagflow_agent.core.node import Node
from bagflow_proto.limits import MAX_BAGS


def bags_to_evict(node: Node) -> list[str] | None:
    """The oldest that must go before one more bag fits. None if too few may go.

    Only a bag's keeper may evict it, since a copy may not yet know of a retry.
    """
    if (excess := len(node.replicas) + 1 - MAX_BAGS) <= 0:
        return []
    kept = [(bag, replica.state) for bag, replica in node.replicas.items() if node.keeper(bag)]
    evictable = [(state.created_unix_s, bag) for bag, state in kept if state.may_expire]
    return [bag for _, bag in heapq.nsmallest(excess, evictable)] if len(evictable) >= excess else None
