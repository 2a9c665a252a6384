"""A whole mesh at one moment."""

from collections.abc import Sequence

from bagflow.inspecting.obstacles import is_stalled, obstacles_of
from bagflow.inspecting.records import Obstacle, links_of, peers_of, status_of
from bagflow_proto.v1.client_pb2 import BagStatus, Peer


class Overview:
    """What `Client.overview` returns, and `bagflow top` shows."""

    def __init__(self, peers: Sequence[Peer], bags: Sequence[BagStatus]) -> None:
        self.bags = [status_of(bag, bag.spec) for bag in bags]  # oldest first
        self.peers = peers_of(peers)
        self.links = links_of(peers)
        self.priorities = {bag.bag: bag.spec.priority for bag in bags}  # by bag id
        self.storage_troubles = {peer.agent.name: peer.storage_trouble for peer in peers if peer.storage_trouble}
        self._peers = peers
        self._bags = {bag.bag: bag for bag in bags}

    def obstacles(self, bag_id: str) -> list[Obstacle]:
        """What holds a bag up. It asks the mesh nothing, and says less than `Bag.explain`."""
        return obstacles_of(bag := self._bags[bag_id], self._peers if is_stalled(bag) else ())
