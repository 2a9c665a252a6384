"""A whole mesh at one moment."""

from collections.abc import Sequence

from bagflow.inspecting.obstacles import is_stalled, obstacles_of
from bagflow.inspecting.records import Obstacle, Status, links_of, peers_of, statuses_of
from bagflow_proto.v1.client_pb2 import BagStatus, Peer

_REFRESH_S = 2.0
# Each refresh asks every agent, and all the answers pass through one, so a large mesh is asked less often.
_REFRESH_S_PER_AGENT = 0.01
_REFRESH_S_PER_BAG = 0.001
_OBSTACLE_NOTES = {
    "failing": "paused",
    "keeper": "no keeper",
    "grantor": "no grantor",
    "unfit": "fits nowhere",
    "paused": "paused",
}


class Overview:
    """What `Client.overview` returns, and `bagflow top` shows."""

    def __init__(self, peers: Sequence[Peer], bags: Sequence[BagStatus]) -> None:
        self.bags = statuses_of(bags)  # oldest first
        self.peers = peers_of(peers)
        self.links = links_of(peers)
        self.priorities = {bag.bag: bag.spec.priority for bag in bags}  # by bag id
        self.storage_troubles = {peer.agent.name: peer.storage_trouble for peer in peers if peer.storage_trouble}
        self.refresh_s = max(_REFRESH_S, _REFRESH_S_PER_AGENT * len(peers), _REFRESH_S_PER_BAG * len(bags))
        self._peers = peers
        self._bags = {bag.bag: bag for bag in bags}

    def obstacles(self, bag_id: str) -> list[Obstacle]:
        """What holds a bag up. It asks the mesh nothing, and says less than `Bag.explain`."""
        return obstacles_of(bag := self._bags[bag_id], self._peers if is_stalled(bag) else ())

    def ranked_bags(self) -> tuple[list[Status], list[Status]]:
        """The running bags by priority, and the others, newest first."""
        running = sorted((bag for bag in self.bags if bag.state == "running"), key=lambda it: -self.priorities[it.bag])
        return running, [bag for bag in reversed(self.bags) if bag.state != "running"]

    def condition(self, bag: Status) -> str:
        """The bag's state, or a word or two for what holds it up."""
        notes = (_OBSTACLE_NOTES[each.kind] for each in self.obstacles(bag.bag) if each.kind in _OBSTACLE_NOTES)
        return next(notes, "blocked" if 0 < bag.blocked == bag.pending else bag.state)
