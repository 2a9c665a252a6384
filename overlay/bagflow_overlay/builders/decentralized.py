"""Each agent keeps its three nearest peers, and two far ones at sites that its own site lacks."""

from collections import Counter

from bagflow_overlay.actions import Probe
from bagflow_overlay.builders.base import Builder
from bagflow_overlay.latency import SAME_SITE_S, clearly_differ, clearly_shorter
from bagflow_overlay.local import Local
from bagflow_overlay.view import Peer

NEAR = 3
FAR = 2
# A probe costs a TLS handshake. An agent may spend this many on a search, and then earns them slowly.
_PROBE_BUDGET = 40.0
_PROBES_PER_S = 1 / 20
_PROBES_AT_ONCE = 3
# Estimates are rough, so a stranger that seems somewhat further than the near peers is still worth a probe.
_HOPE_RATIO = 1.5
_HOPE_S = 0.02
# Agents of one site choose at the same time and may collide again. The limit makes that end.
_FAR_SWAPS = 4


class DecentralizedBuilder(Builder):
    def __init__(self, local: Local) -> None:
        super().__init__(local)
        self._near: dict[int, float] = {}  # the round trip to each when it was chosen
        self._far: list[int] = []
        self._probing: set[int] = set()
        self._probes_left = _PROBE_BUDGET
        self._earned_at: float | None = None
        self._far_swaps_left = _FAR_SWAPS

    def choose(self, now: float) -> set[int]:
        strangers = self.local.strangers(now)
        self._keep_nearest_links()
        self._choose_far(strangers)
        self._seek_nearer([peer for peer in strangers if peer.id not in self.local.dialling], now)
        return {*self._near, *self._far}

    def probed(self, peer: int) -> None:
        self._probing.discard(peer)

    def _keep_nearest_links(self) -> None:
        links = self.local.links.open
        near = {peer: rtt_s for peer, rtt_s in self._near.items() if peer in links}
        if any(clearly_differ(links[peer].rtt.floor_s, rtt_s) for peer, rtt_s in near.items()):
            # The network has changed, so what was measured of strangers is void.
            self.local.view.forget_distances()
            self._probes_left = _PROBE_BUDGET
            near = {peer: links[peer].rtt.floor_s for peer in near}
        others = [link for link in links.values() if link.id not in near and link.greeted]
        for link in sorted(others, key=lambda link: link.rtt.floor_s):
            if len(near) == NEAR:
                worst = max(near, key=lambda peer: links[peer].rtt.floor_s)
                if not clearly_shorter(link.rtt.floor_s, links[worst].rtt.floor_s):
                    break
                del near[worst]
            near[link.id] = link.rtt.floor_s
        self._near = near

    def _seek_nearer(self, strangers: list[Peer], now: float) -> None:
        local, view = self.local, self.local.view
        if self._earned_at is not None:
            self._probes_left = min(self._probes_left + (now - self._earned_at) * _PROBES_PER_S, _PROBE_BUDGET)
        self._earned_at = now

        rtts_s = [local.links.open[peer].rtt.floor_s for peer in self._near]
        if len(rtts_s) == NEAR and max(rtts_s) < SAME_SITE_S:
            return
        coming = local.dialling.union(link.id for link in local.links.open.values() if not link.greeted)
        rtts_s += [view.measured_s.get(peer, float("inf")) for peer in coming if peer not in self._far]
        rtts_s.sort()
        for peer in sorted(strangers, key=lambda peer: view.rtt_s(peer, local.position)):
            rtt_s = view.rtt_s(peer, local.position)
            measured = peer.id in view.measured_s
            if len(rtts_s) < NEAR or (measured and clearly_shorter(rtt_s, rtts_s[NEAR - 1])):
                if local.dial(peer.id, peer.addresses):
                    rtts_s = sorted([*rtts_s, rtt_s])
            elif rtt_s > _HOPE_RATIO * rtts_s[NEAR - 1] + _HOPE_S:
                break
            elif not measured:
                self._probe(peer)

    def _probe(self, peer: Peer) -> None:
        if self._probes_left >= 1 and len(self._probing) < _PROBES_AT_ONCE and peer.id not in self._probing:
            self._probes_left -= 1
            self._probing.add(peer.id)
            self.local.actions.append(Probe(peer.addresses, peer.id))

    def _choose_far(self, strangers: list[Peer]) -> None:
        local, links = self.local, self.local.links.open
        self._far = [peer for peer in self._far if peer not in self._near and (peer in links or peer in local.dialling)]
        if len(self._far) == FAR and not self._far_swaps_left:
            return
        reached = self._sites_reached()
        if len(self._far) == FAR:
            if not all(peer in links for peer in self._far):
                return
            worst = max(self._far, key=lambda peer: reached[links[peer].peer.site])
            strangers = [peer for peer in strangers if not reached[peer.site]]
            if reached[links[worst].peer.site] < 2 or not strangers:
                return
            self._far_swaps_left -= 1
            self._far.remove(worst)

        # A link that this agent dialled and no longer counts as near saves a dial.
        spare = [link.peer for link in links.values() if link.id not in self._near and link.id not in self._far]
        candidates = strangers + [peer for peer in spare if links[peer.id].dialled and links[peer.id].greeted]
        local.rng.shuffle(candidates)
        while candidates and len(self._far) < FAR:
            peer = min(candidates, key=lambda peer: reached[peer.site] - (peer.id in links) / 2)
            candidates.remove(peer)
            if peer.id in links or local.dial(peer.id, peer.addresses):
                self._far.append(peer.id)
                reached[peer.site] += 1

    def _sites_reached(self) -> Counter[int]:
        """How many links lead to each site from this agent and its neighbours at the same site."""
        reached = Counter({self.local.site: 1 << 16})
        for link in self.local.links.open.values():
            reached[link.peer.site] += 1
            if link.rtt.floor_s < SAME_SITE_S:
                reached.update(link.linked_sites)
        return reached
