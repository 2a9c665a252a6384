"""Each agent keeps its three nearest peers, and two far ones at sites that its own site lacks."""

import math
from collections import Counter

from bagflow_overlay.actions import Probe
from bagflow_overlay.builders.base import Builder
from bagflow_overlay.latency import SAME_SITE_S, clearly_differ, clearly_shorter
from bagflow_overlay.local import Local
from bagflow_overlay.view import Peer

NEAR = 3
FAR = 2
# A probe costs a TLS handshake, so the rate falls off with the time since the near peers last changed.
_SEARCH_PROBES_PER_S = 6.0
_SEARCH_S = 8.0
_IDLE_PROBES_PER_S = 1 / 30
_PROBES_AT_ONCE = 4
# Estimates are rough, so a stranger that seems somewhat further than the near peers is still worth a probe.
_HOPE_RATIO = 1.5
_HOPE_S = 0.02
# Agents of one site choose at the same time and may collide again. The limit makes that end.
_FAR_SWAPS = 4
# Each nearer neighbour brings tips about still nearer ones. Waiting for those saves links that would not last.
_SWAP_PAUSE_S = 1.0


class DecentralizedBuilder(Builder):
    def __init__(self, local: Local) -> None:
        super().__init__(local)
        self._near: dict[int, float] = {}  # the round trip to each when it was chosen
        self._far: list[int] = []
        self._probing: set[int] = set()
        self._probes_left = float(_PROBES_AT_ONCE)
        self._earned_at = self._changed_at = self._dialled_at = -math.inf
        self._far_swaps_left = _FAR_SWAPS

    def choose(self, now: float) -> set[int]:
        self._keep_nearest_links(now)
        self._choose_far(now)
        self._seek_nearer(now, dials=True)
        return {*self._near, *self._far}

    def scout(self, now: float) -> None:
        """Go on measuring likely near peers, but leave the links alone."""
        self._far.clear()
        self._keep_nearest_links(now)
        self._seek_nearer(now, dials=False)

    def probed(self, peer: int) -> None:
        self._probing.discard(peer)

    def _keep_nearest_links(self, now: float) -> None:
        links = self.local.links.open
        near = {peer: rtt_s for peer, rtt_s in self._near.items() if peer in links}
        if any(clearly_differ(links[peer].rtt.floor_s, rtt_s) for peer, rtt_s in near.items()):
            # The network has changed, so what was measured of strangers is void.
            self.local.view.forget_distances()
            self._changed_at = now
            near = {peer: links[peer].rtt.floor_s for peer in near}
        others = [link for link in links.values() if link.id not in near and link.greeted]
        others = [link for link in others if link.id not in self._far or link.rtt.floor_s < SAME_SITE_S]
        for link in sorted(others, key=lambda link: link.rtt.floor_s):
            if len(near) == NEAR:
                worst = max(near, key=lambda peer: links[peer].rtt.floor_s)
                if not clearly_shorter(link.rtt.floor_s, links[worst].rtt.floor_s):
                    break
                del near[worst]
            near[link.id] = link.rtt.floor_s
        if near.keys() != self._near.keys():
            self._changed_at = now
        self._near = near

    def _seek_nearer(self, now: float, *, dials: bool) -> None:
        local, view = self.local, self.local.view
        rate = _IDLE_PROBES_PER_S + _SEARCH_PROBES_PER_S / (1 + ((now - self._changed_at) / _SEARCH_S) ** 4)
        self._probes_left = min(self._probes_left + (now - self._earned_at) * rate, _PROBES_AT_ONCE)
        self._earned_at = now

        rtts_s = [local.links.open[peer].rtt.floor_s for peer in self._near]
        if len(rtts_s) == NEAR and max(rtts_s) < SAME_SITE_S:
            self.seeks = False
            return
        self.seeks = self._probes_left >= 1
        coming = local.dialling.union(link.id for link in local.links.open.values() if not link.greeted)
        rtts_s += [view.measured_s.get(peer, math.inf) for peer in coming if peer not in self._far]
        rtts_s = sorted(rtts_s + [math.inf] * NEAR)[:NEAR]
        for rtt_s, _, peer in view.nearest_first(local.strangers(now), local.position):
            if rtt_s > _HOPE_RATIO * rtts_s[-1] + _HOPE_S:
                break
            if not view.measured(peer):
                self._probe(peer)
            elif (
                dials
                and clearly_shorter(rtt_s, rtts_s[-1])
                and self._may_dial(rtt_s, now)
                and local.dial(peer.id, peer.addresses)
            ):
                self._dialled_at = now
                rtts_s = sorted([*rtts_s, rtt_s])[:NEAR]

    def _may_dial(self, rtt_s: float, now: float) -> bool:
        return rtt_s < SAME_SITE_S or now - self._dialled_at > _SWAP_PAUSE_S

    def _probe(self, peer: Peer) -> None:
        if self._probes_left >= 1 and len(self._probing) < _PROBES_AT_ONCE and peer.id not in self._probing:
            self._probes_left -= 1
            self._probing.add(peer.id)
            self.local.actions.append(Probe(peer.addresses, peer.id))

    def _choose_far(self, now: float) -> None:
        local, links = self.local, self.local.links.open
        self._far = [peer for peer in self._far if peer not in self._near and (peer in links or peer in local.dialling)]
        if len(self._far) == FAR and not self._far_swaps_left:
            return
        reached = self._sites_reached()
        strangers = [peer for peer in local.strangers(now) if not peer.full]
        if len(self._far) == FAR:
            if not all(peer in links for peer in self._far):
                return
            worst = max(self._far, key=lambda peer: reached[links[peer].peer.site])
            strangers = [peer for peer in strangers if not reached[peer.site]]
            if reached[links[worst].peer.site] < 2 or not strangers:
                return
            self._far_swaps_left -= 1
            self._far.remove(worst)

        local.rng.shuffle(strangers)
        while strangers and len(self._far) < FAR:
            peer = min(strangers, key=lambda peer: reached[peer.site])
            strangers.remove(peer)
            if local.dial(peer.id, peer.addresses):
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
