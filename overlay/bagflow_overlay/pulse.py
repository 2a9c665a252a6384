"""Shows which links an agent needs in order to stay connected to the mesh.

The root counts up, and heartbeats spread the count. The neighbour that first brought an agent its
newest count is its parent. A parent had the count earlier, so parents form a tree, and any link
outside that tree can go without splitting the mesh.
"""

from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.overlay_pb2 import Pulse

# A count crosses a link within one heartbeat, so this allows for a dozen hops at their slowest.
_ROOT_TIMEOUT_S = 24.0


class PulseTracker:
    """The newest count of the best root that this agent has heard of, and the neighbour that brought it."""

    def __init__(self, me: AgentInfo, now: float) -> None:
        self._own_rank = (2 * (not me.addresses) + me.short_lived, me.id)
        self._own_count = 0
        self._rank = self._own_rank
        self._count = 0
        self._counted_at = now
        self._expired = (self._own_rank, 0)
        self.root = me.id
        self.parent = 0  # none at the root

    def hear(self, peer: int, pulse: Pulse, now: float) -> None:
        rank = (pulse.tier, pulse.root)
        if rank > self._rank or pulse.root == self._own_rank[1] or pulse.age_s > _ROOT_TIMEOUT_S:
            return
        if rank == self._rank and pulse.count <= self._count:
            return
        if rank == self._expired[0] and pulse.count <= self._expired[1]:
            return
        self._rank, self._count, self._counted_at = rank, pulse.count, now - pulse.age_s
        self.root, self.parent = pulse.root, peer

    def tick(self, now: float) -> None:
        if self.parent and now - self._counted_at > _ROOT_TIMEOUT_S:
            self._expired = (self._rank, self._count)
            self._rank, self.root, self.parent = self._own_rank, self._own_rank[1], 0
        if not self.parent:
            self._own_count += 1
            self._count, self._counted_at = self._own_count, now

    def has_had(self, pulse: Pulse) -> bool:
        return pulse.root == self.root and pulse.count <= self._count

    def to_wire(self, now: float) -> Pulse:
        return Pulse(tier=self._rank[0], root=self.root, count=self._count, age_s=now - self._counted_at)
