"""What one agent knows of the mesh, and the means that builders have to change it."""

import random
from collections.abc import Sequence

from bagflow_overlay.actions import Action, Dial
from bagflow_overlay.latency import SAME_SITE_S
from bagflow_overlay.links import MAX_DEGREE, Links
from bagflow_overlay.pulse import PulseTracker
from bagflow_overlay.view import Peer, View
from bagflow_overlay.vivaldi import Position
from bagflow_proto.v1.agent_pb2 import AgentInfo

# A site's name travels this far, so the name of an agent that has left soon fades.
_MAX_SITE_HOPS = 6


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
        # With no link yet, one dial at a time: a crowd that joins at once all know the same few agents.
        if self.degree >= (MAX_DEGREE if self.links.open else 1):
            return False
        self.dialling.add(peer)
        self.actions.append(Dial(addresses, peer))
        return True

    def name_site(self) -> None:
        names = [
            (link.peer.site, link.site_hops + 1)
            for link in self.links.open.values()
            if link.rtt.floor_s < SAME_SITE_S and link.site_hops < _MAX_SITE_HOPS
        ]
        self.site, self.site_hops = min([(self.me.id, 0), *names])
