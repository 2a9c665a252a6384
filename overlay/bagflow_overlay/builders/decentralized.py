"""Each agent keeps its three nearest peers, and two far ones at sites that its own site lacks."""

import math
from collections import Counter

from bagflow_overlay.actions import RttProbe
from bagflow_overlay.builders.base import Builder
from bagflow_overlay.latency import SAME_SITE_S, clearly_below_s, clearly_differ, clearly_shorter
from bagflow_overlay.links import Neighbour
from bagflow_overlay.local import LocalState
from bagflow_overlay.view import KnownAgent

NEAR = 3
FAR = 2
_ADJACENT_SITES = 2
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
# On overloaded machines the probes themselves change the latencies, so new searches must become rare.
_FORGET_PAUSE_S = 15.0
_MAX_FORGET_PAUSE_S = 600.0


class DecentralizedBuilder(Builder):
    """Chooses this agent's links from its own probes and from gossip."""

    def __init__(self, local: LocalState) -> None:
        super().__init__(local)
        self._near: dict[int, float] = {}  # the round trip to each when it was chosen
        self.mates: list[int] = []  # the near peers at this site
        self._far: list[int] = []
        self._probing: set[int] = set()
        self._probes_left = float(_PROBES_AT_ONCE)
        self._earned_at = self._changed_at = self._dialled_at = -math.inf
        self._forgot_at, self._forget_pause_s = -math.inf, _FORGET_PAUSE_S
        self._far_swaps_left = _FAR_SWAPS

    def choose(self, now: float) -> set[int]:
        self._keep_nearest_links(now)
        self._choose_far(now)
        self._seek_nearer(now, links_outside=True)
        return {*self._near, *self._far}

    def scout(self, now: float) -> None:
        """Go on measuring likely near peers, but link only to those at this site."""
        self._far.clear()
        self._keep_nearest_links(now)
        self._seek_nearer(now, links_outside=False)

    def probed(self, peer: int) -> None:
        self._probing.discard(peer)

    def _keep_nearest_links(self, now: float) -> None:
        local, links = self.local, self.local.links.open
        then_and_now_s = [(rtt_s, links[peer].rtt.floor_s) for peer, rtt_s in self._near.items() if peer in links]
        if now >= self._forgot_at + self._forget_pause_s and any(clearly_differ(*pair) for pair in then_and_now_s):
            # The network has changed, so the measurements of strangers are out of date.
            local.view.forget_distances()
            is_again = now < self._forgot_at + 2 * self._forget_pause_s
            self._forget_pause_s = min(2 * self._forget_pause_s, _MAX_FORGET_PAUSE_S) if is_again else _FORGET_PAUSE_S
            self._forgot_at = now
            self._near = {peer: links[peer].rtt.floor_s for peer in self._near if peer in links}
            self._changed_at = now

        def rank(link: Neighbour) -> tuple[float, bool]:
            rtt_s, new = link.rtt.floor_s, link.id not in self._near
            return (0.0 if rtt_s < SAME_SITE_S else rtt_s if new else clearly_below_s(rtt_s)), new

        ranked = sorted((link for link in links.values() if link.greeted), key=rank)
        self.mates = [link.id for link in ranked if link.rtt.floor_s < SAME_SITE_S][:NEAR]
        by_site: dict[int, int] = {}
        for link in ranked:
            if link.rtt.floor_s >= SAME_SITE_S and link.id not in self._far:
                by_site.setdefault(link.peer.site, link.id)
        chosen = self.mates + list(by_site.values())[: self._outsiders_wanted()]
        near = {peer: self._near.get(peer, links[peer].rtt.floor_s) for peer in chosen}
        if near.keys() != self._near.keys() or (links and not near):
            self._changed_at = now
        self._near = near

    def _outsiders_wanted(self) -> int:
        """How many near links should lead to other sites. The agent whose id names the site always has some."""
        return max(NEAR - len(self.mates), _ADJACENT_SITES if self.local.site == self.local.me.id else 0)

    def _seek_nearer(self, now: float, *, links_outside: bool) -> None:
        local, view, links = self.local, self.local.view, self.local.links.open
        rate = _IDLE_PROBES_PER_S + _SEARCH_PROBES_PER_S / (1 + ((now - self._changed_at) / _SEARCH_S) ** 4)
        self._probes_left = min(self._probes_left + (now - self._earned_at) * rate, _PROBES_AT_ONCE)
        self._earned_at = now
        wanted = self._outsiders_wanted()
        self.seeks = wanted > 0 and self._probes_left >= 1
        if not wanted:
            return

        coming = local.dialling.union(link.id for link in links.values() if not link.greeted).difference(self._far)
        rtts_s = [links[peer].rtt.floor_s for peer in self._near]
        rtts_s += [view.measured_s.get(peer, 0.0) for peer in coming]
        mates = sum(rtt_s < SAME_SITE_S for rtt_s in rtts_s)
        worst_s = sorted([rtt_s for rtt_s in rtts_s if rtt_s >= SAME_SITE_S] + [math.inf] * wanted)[wanted - 1]
        sites = {links[peer].peer.site for peer in self._near}
        may_swap = links_outside and now - self._dialled_at > _SWAP_PAUSE_S
        for rtt_s, _, peer in view.nearest_first(local.strangers(now), local.position):
            if rtt_s > _HOPE_RATIO * worst_s + _HOPE_S:
                break
            if not view.measured(peer):
                self._probe(peer)
            elif rtt_s < SAME_SITE_S:
                if mates < NEAR and local.dial(peer.id, peer.addresses):
                    mates += 1
            elif may_swap and peer.site not in sites and clearly_shorter(rtt_s, worst_s):
                may_swap = not local.dial(peer.id, peer.addresses)
                self._dialled_at = now

    def _probe(self, peer: KnownAgent) -> None:
        if self._probes_left >= 1 and len(self._probing) < _PROBES_AT_ONCE and peer.id not in self._probing:
            self._probes_left -= 1
            self._probing.add(peer.id)
            self.local.actions.append(RttProbe(peer.addresses, peer.id))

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
