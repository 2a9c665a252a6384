"""A bounded, ever-changing sample of the agents that can be dialled."""

import math
import random
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from bagflow_overlay.vivaldi import Position
from bagflow_proto.v1.overlay_pb2 import Contact

VIEW_SIZE = 56
_NEAREST_KEPT = 24
_RANDOM_KEPT = 20
# What was learnt by dialling outlives the view, so that gossip does not cause the same dial again.
_REMEMBERED = 256
# Gossip about an agent that nobody has heard for this long is dropped: it has probably left.
_MAX_AGE_S = 60.0
_POSITION_WEIGHT = 0.4
_FIRST_AVOID_S = 5.0
_MAX_AVOID_S = 3600.0


@dataclass(slots=True)
class KnownAgent:
    """Another agent, as gossip or a heartbeat last described it."""

    id: int
    addresses: Sequence[str]
    position: Position
    site: int
    seen_at: float
    full: bool = False
    # Bounds on the round trip to it, from triangles with neighbours that have measured it.
    least_s: float = 0.0
    most_s: float = math.inf


def guess_s(gap_s: float, least_s: float, most_s: float) -> float:
    """Ranks strangers for a probe. It errs on the near side, and trusts triangles more than coordinates."""
    if gap_s <= least_s:
        return least_s
    return least_s + _POSITION_WEIGHT * ((gap_s if gap_s < most_s else most_s) - least_s)


def _remember(memory: dict[int, float], peer: int, value: float) -> None:
    memory.pop(peer, None)
    memory[peer] = value
    if len(memory) > _REMEMBERED:
        del memory[next(iter(memory))]


class View:
    """The agents that this one has heard of, the round trips to some, and which of them to leave alone for now."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self.favours_near = True  # in whom to remember, recommend, admit and keep
        self.peers: dict[int, KnownAgent] = {}
        self.measured_s: dict[int, float] = {}
        self.missed_at = -math.inf  # when a dial or a probe last found nobody
        self._avoided_until: dict[int, float] = {}
        self._avoided_for_s: dict[int, float] = {}

    def favour_near(self, favours_near: bool) -> None:
        self.favours_near = favours_near

    def forget(self, peer: int) -> None:
        self.peers.pop(peer, None)

    def learn(self, peer: KnownAgent) -> None:
        if not peer.addresses:
            return
        known = self.peers.get(peer.id)
        if known is None:
            self.peers[peer.id] = peer
            return
        known.least_s, known.most_s = max(known.least_s, peer.least_s), min(known.most_s, peer.most_s)
        if peer.seen_at > known.seen_at:
            known.position, known.site, known.seen_at = peer.position, peer.site, peer.seen_at
            known.full = peer.full

    def measure(self, peer: int, site: int, rtt_s: float) -> None:
        _remember(self.measured_s, peer, rtt_s)
        if site not in self.measured_s:
            _remember(self.measured_s, site, rtt_s)

    def measured(self, peer: KnownAgent) -> float:
        """The round trip to an agent, or failing that to its site; 0 if neither is known."""
        return self.measured_s.get(peer.id) or self.measured_s.get(peer.site, 0.0)

    def forget_distances(self) -> None:
        self.measured_s.clear()
        for peer in self.peers.values():
            peer.least_s, peer.most_s = 0.0, math.inf

    def avoid(self, peer: int, now: float, *, unreachable: bool = False) -> None:
        """Leave alone an agent that was unreachable or full, for longer each time."""
        span_s = min(4 * self._avoided_for_s.get(peer, _FIRST_AVOID_S / 4), _MAX_AVOID_S)
        _remember(self._avoided_for_s, peer, span_s)
        _remember(self._avoided_until, peer, now + span_s)
        if unreachable:
            self.forget(peer)
            self.missed_at = now

    def avoids(self, peer: int, now: float) -> bool:
        return self._avoided_until.get(peer, now) > now

    def has_hope(self, now: float) -> bool:
        """Whether dialling strangers is likely to get this agent a link."""
        return now - self.missed_at > _MAX_AGE_S and bool(self.strangers((), now))

    def strangers(self, linked: Container[int], now: float) -> list[KnownAgent]:
        """The agents that are worth a dial or a probe."""
        until = self._avoided_until
        return [peer for id_, peer in self.peers.items() if id_ not in linked and until.get(id_, now) <= now]

    def nearest_first(self, peers: Iterable[KnownAgent], here: Position) -> list[tuple[float, int, KnownAgent]]:
        """The peers, each with its measured or guessed round trip. One agent's measurement stands for its site."""
        measured = self.measured_s.get
        return sorted(
            [
                (
                    measured(peer.id)
                    or measured(peer.site)
                    or guess_s(here.gap_s(peer.position), peer.least_s, peer.most_s),
                    peer.id,
                    peer,
                )
                for peer in peers
            ]
        )

    def sample(self, count: int) -> list[KnownAgent]:
        return self._rng.sample(list(self.peers.values()), min(count, len(self.peers)))

    def trim(self, here: Position, now: float) -> None:
        """Keep the nearest agents and a random choice of the rest."""
        peers = [peer for peer in self.peers.values() if now - peer.seen_at < _MAX_AGE_S]
        if len(peers) > VIEW_SIZE and not self.favours_near:
            peers = self._rng.sample(peers, _NEAREST_KEPT + _RANDOM_KEPT)
        elif len(peers) > VIEW_SIZE:
            peers = [peer for _, _, peer in self.nearest_first(peers, here)]
            peers[_NEAREST_KEPT:] = self._rng.sample(peers[_NEAREST_KEPT:], _RANDOM_KEPT)
        if len(peers) < len(self.peers):
            self.peers = {peer.id: peer for peer in peers}

    def to_wire(self, peer: KnownAgent, now: float) -> Contact:
        return Contact(
            id=peer.id,
            addresses=peer.addresses,
            position=peer.position.to_wire(),
            site=peer.site,
            rtt_s=self.measured(peer),
            full=peer.full,
            age_s=now - peer.seen_at,
        )
