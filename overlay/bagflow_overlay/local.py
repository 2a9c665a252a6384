"""What one agent knows of the mesh, and how builders change it."""

import random
from collections.abc import Sequence

from bagflow_overlay.actions import Action, Dial
from bagflow_overlay.latency import SAME_SITE_S, clearly_shorter
from bagflow_overlay.links import FAR_DEGREE, MAX_DEGREE, LinkTable, Neighbour
from bagflow_overlay.pulse import PulseTracker
from bagflow_overlay.view import KnownAgent, View
from bagflow_overlay.vivaldi import Position
from bagflow_proto.v1.agent_pb2 import AgentInfo

# A site's name travels this far, so the name of an agent that has left soon fades.
_MAX_SITE_HOPS = 6
_REPLAYS = 8


class LocalState:
    """The state that the overlay shares with its builder."""

    def __init__(self, me: AgentInfo, rng: random.Random, now: float) -> None:
        self.me = me
        self.rng = rng
        self.actions: list[Action] = []
        self.links = LinkTable(self.actions)
        self.view = View(rng)
        self.pulse = PulseTracker(me, now)
        self.position = Position()
        self.site = me.id
        self.site_hops = 0
        self.dialling: set[int] = set()

    @property
    def degree(self) -> int:
        """The number of links, with those that are being dialled."""
        return len(self.links.open) + len(self.dialling)

    def strangers(self, now: float) -> list[KnownAgent]:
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

    def correct_position(self, other: Position, rtt_s: float) -> None:
        self.position = self.position.corrected(other, rtt_s, self.rng)

    def refine_position(self) -> None:
        """Replay some remembered round trips against the latest news of those agents.

        Links alone are too few, and mostly too short, to place an agent on the map of the whole mesh.
        """
        measured = self.view.measured
        known = [peer for peer in self.view.peers.values() if measured(peer) > SAME_SITE_S]
        for peer in self.rng.sample(known, min(len(known), _REPLAYS)):
            self.correct_position(peer.position, measured(peer))

    def name_site(self) -> None:
        """A site is named by the least id among its agents."""
        names = [
            (link.peer.site, link.site_hops + 1)
            for link in self.links.open.values()
            if link.rtt.floor_s < SAME_SITE_S and link.site_hops < _MAX_SITE_HOPS
        ]
        self.site, self.site_hops = min([(self.me.id, 0), *names])
