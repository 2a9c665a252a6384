"""What one agent knows of the mesh, and the means that builders have to change it."""

import random
from collections.abc import Sequence

from bagflow_overlay.actions import Action, Dial
from bagflow_overlay.latency import SAME_SITE_S, clearly_shorter
from bagflow_overlay.links import FAR_DEGREE, MAX_DEGREE, Links, Neighbour
from bagflow_overlay.pulse import PulseTracker
from bagflow_overlay.view import Peer, View
from bagflow_overlay.vivaldi import Position
from bagflow_proto.v1.agent_pb2 import AgentInfo

# A site's name travels this far, so the name of an agent that has left soon fades.
_MAX_SITE_HOPS = 6
_REPLAYS = 8


class Local:
    def __init__(self, me: AgentInfo, rng: random.Random, now: float) -> None:
        self.me = me
        self.rng = rng
        self.actions: list[Action] = []
        self.links = Links(self.actions)
        self.view = View(rng)
        self.pulse = PulseTracker(me, now)
        self.position = Position()
        self.site = me.id
        self.site_hops = 0
        self.dialling: set[int] = set()

    @property
    def degree(self) -> int:
        """Counting the links that are being dialled."""
        return len(self.links.open) + len(self.dialling)

    def strangers(self, now: float) -> list[Peer]:
        return self.view.strangers(self.dialling.union(self.links.all), now)

    def dial(self, peer: int, addresses: Sequence[str]) -> bool:
        """Ask for a link, if there is room for it."""
        if self.degree >= MAX_DEGREE:
            return False
        self.dialling.add(peer)
        self.actions.append(Dial(addresses, peer))
        return True

    def has_room_for(self, link: Neighbour, *, expected: bool) -> bool:
        if self.degree < (MAX_DEGREE if expected or (link.greeted and link.is_lifeline) else FAR_DEGREE):
            return True
        further = sum(clearly_shorter(link.rtt.floor_s, other.rtt.floor_s) for other in self.links.open.values())
        return self.view.favours_near and self.degree < MAX_DEGREE and 2 * further >= self.degree

    def refine_position(self) -> None:
        """Replay some remembered round trips against the latest news of those agents.

        Links alone are too few, and mostly too short, to place an agent on the map of the whole mesh.
        """
        measured = self.view.measured
        known = [peer for peer in self.view.peers.values() if measured(peer) > SAME_SITE_S]
        for peer in self.rng.sample(known, min(len(known), _REPLAYS)):
            self.position = self.position.corrected(peer.position, measured(peer), self.rng)

    def name_site(self) -> None:
        names = [
            (link.peer.site, link.site_hops + 1)
            for link in self.links.open.values()
            if link.rtt.floor_s < SAME_SITE_S and link.site_hops < _MAX_SITE_HOPS
        ]
        self.site, self.site_hops = min([(self.me.id, 0), *names])
