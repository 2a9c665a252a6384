"""One agent's part in the overlay: events and time in, actions out."""

import math
import random
from collections.abc import Mapping, Sequence

from bagflow_overlay import gossip, wire
from bagflow_overlay.actions import Action, Dial, RttProbe, Say
from bagflow_overlay.builders.base import Builder
from bagflow_overlay.builders.baseline import RandomBuilder
from bagflow_overlay.builders.centralized import CentralizedBuilder
from bagflow_overlay.builders.decentralized import DecentralizedBuilder
from bagflow_overlay.latency import SAME_SITE_S
from bagflow_overlay.links import (
    CALM_AFTER_S,
    CALM_HEARTBEAT_S,
    HEARTBEAT_S,
    MAX_DEGREE,
    MAX_LINKS,
    LinkStage,
    Neighbour,
)
from bagflow_overlay.local import LocalState
from bagflow_overlay.pruning import prune
from bagflow_overlay.redial import Redialler
from bagflow_overlay.view import VIEW_SIZE, KnownAgent
from bagflow_overlay.vivaldi import position_from_wire
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED, OVERLAY_KIND_RANDOM, AgentInfo, OverlayKind
from bagflow_proto.v1.overlay_pb2 import Goodbye, Heartbeat, OverlayMessage

_BUILDERS: dict[int, type[Builder]] = {OVERLAY_KIND_CENTRALIZED: CentralizedBuilder, OVERLAY_KIND_RANDOM: RandomBuilder}
# News is acted on this much later, so that a burst of it costs one decision.
_REVIEW_DELAY_S = 0.05
# Dials and probes take a few round trips, and there is little to decide before they end.
_REVIEW_RTTS = 3
# A step that comes later than this was held up by the agent itself.
_STALL_S = 0.25
# A joiner that is turned away this often, or cannot reach the agents that it is sent to, insists.
_PATIENT_REFUSALS = 2
_KNOWN_ADDRESSES = 8


class Overlay:
    """Keeps an agent's links alive with heartbeats, admits and drops links, and redials those that break."""

    def __init__(self, me: AgentInfo, seeds: Sequence[str], kind: OverlayKind, rng: random.Random, now: float) -> None:
        self._local = LocalState(me, rng, now)
        self._links = self._local.links
        self._redialler = Redialler(seeds, rng, now)
        self._kind = kind
        self._builder = _BUILDERS.get(kind, DecentralizedBuilder)(self._local)
        self.neighbours: Mapping[int, Neighbour] = self._links.open
        self.pinned: set[int] = set()
        self.wake_at = now
        self._due_at = now
        self._beat_at = now + HEARTBEAT_S * rng.random()
        self._beat_revision = -1
        self._calm_at = math.inf
        self._review_at = math.inf
        self._reviewed_at = -math.inf
        self._owed: dict[int, None] = {}  # peers to send a heartbeat ahead of time
        self._told_root = me.id

    @property
    def kind(self) -> OverlayKind:
        return self._kind

    def adopt(self, kind: OverlayKind) -> None:
        """Take on the kind of overlay that the mesh turns out to use."""
        if kind != self._kind:
            self._kind = kind
            self._builder = _BUILDERS.get(kind, DecentralizedBuilder)(self._local)

    def pin(self, peers: set[int]) -> None:
        """Keep the links to these peers, and no longer those to the peers that were pinned before."""
        self.pinned = peers

    @property
    def revision(self) -> int:
        return self._links.revision

    @property
    def known_count(self) -> int:
        """How many other agents it knows of: nearly all of a small mesh, and a sample of a large one."""
        return max(len(self.neighbours), len(self._local.view.peers))

    def known_addresses(self) -> list[str]:
        """Where other agents listen: one address of each before a second of any."""
        peers = {peer: link.peer for peer, link in self.neighbours.items()} | self._local.view.peers
        ranked = [(rank, address) for peer in peers.values() for rank, address in enumerate(peer.addresses)]
        ranked.sort(key=lambda entry: entry[0])
        return list(dict.fromkeys(address for _, address in ranked))[:_KNOWN_ADDRESSES]

    def estimate_rtt_s(self, peer_id: int) -> float | None:
        if link := self._links.all.get(peer_id):
            return link.rtt_s
        view = self._local.view
        peer = view.peers.get(peer_id)
        return view.measured_s.get(peer_id) or (self._local.position.rtt_s(peer.position) if peer else None)

    def link_up(self, peer: AgentInfo, dial: Dial | None, rtt_s: float, now: float) -> None:
        if replaced := self._links.all.get(peer.id):
            self._links.forget(replaced)
            if replaced.redial:
                self._redialler.done(replaced.redial)
        link = self._links.all[peer.id] = Neighbour(peer, rtt_s, now, dialled=dial is not None)
        insists = peer.id in self.pinned
        if redial := self._redialler.redial_of(dial):
            self._redialler.led_to(redial, peer.id)
            insists |= redial.refusals >= (_PATIENT_REFUSALS if self._local.view.has_hope(now) else 1)
        elif dial:
            self._dial_ended(dial, peer.id)
        link.dialled_for(redial, insists)
        if dial or self._has_room_for(link) or peer.id in self.pinned:
            self._admit(link, now)

    def link_down(self, peer_id: int, now: float) -> None:
        if link := self._links.all.get(peer_id):
            self._links.forget(link)
            self._ended(link, now, broke=link.stage is LinkStage.OPEN)

    def dial_failed(self, dial: Dial, reached: int, now: float) -> None:
        if redial := self._redialler.redial_of(dial):
            if reached:
                self._redialler.done(redial)
            else:
                self._redialler.failed(redial, now)
        else:
            self._dial_ended(dial, reached)
        if dial.peer and reached != dial.peer:
            self._local.view.avoid(dial.peer, now, unreachable=True)
            self._builder.missed(dial.peer)
        self._review_soon(now)

    def probed(self, probe: RttProbe, rtt_s: float | None, now: float) -> None:
        local = self._local
        self._builder.probed(probe.peer)
        if rtt_s is None:
            local.view.avoid(probe.peer, now, unreachable=True)
        else:
            peer = local.view.peers.get(probe.peer)
            local.view.measure(probe.peer, peer.site if peer else probe.peer, rtt_s)
            if peer:
                local.correct_position(peer.position, rtt_s)
        self._review_soon(now)

    def heard(self, peer_id: int, now: float) -> None:
        if link := self._links.all.get(peer_id):
            link.heard(now)

    def receive(self, peer_id: int, message: OverlayMessage, now: float) -> None:
        """Raises ValueError if the message is malformed."""
        link = self._links.all.get(peer_id)
        if link is None:
            return
        link.heard(now)
        if message.HasField("heartbeat"):
            self._hear_heartbeat(link, message.heartbeat, now)
        if message.contacts:
            self._hear_gossip(link, message, now)
        if self._builder.receive(link, message, now):
            self._review_soon(now)
        if message.HasField("goodbye"):
            self._hear_goodbye(link, message.goodbye, now)
        if self._local.actions:
            self.wake_at = min(self.wake_at, now)

    def step(self, now: float) -> list[Action]:
        if now < self.wake_at:
            return []
        local = self._local
        if now - self._due_at > _STALL_S:
            # The stall may have begun at any time since the last heartbeat.
            self._links.excuse(now - self._due_at + CALM_HEARTBEAT_S, now)
        for link in [link for link in self._links.all.values() if link.dead_at <= now]:
            broke = link.stage is LinkStage.OPEN
            self._links.close(link, Goodbye.REASON_SILENT, now, is_silent=broke)
            self._ended(link, now, broke=broke)
        beating = now >= self._beat_at
        if beating:
            if self._beat_revision != self.revision:
                self._beat_revision, self._calm_at = self.revision, now + CALM_AFTER_S
            self._beat_at = now + (HEARTBEAT_S if now < self._calm_at else CALM_HEARTBEAT_S)
            local.pulse.tick(now)
        if beating or now >= self._review_at:
            self._review(now)
        if beating or self._owed:
            self._send_heartbeats(now, everyone=beating)
        local.actions += self._redialler.take_due(local.pulse, now)

        dead_at = min([link.dead_at for link in self._links.all.values()], default=math.inf)
        self.wake_at = self._due_at = min(self._beat_at, self._review_at, self._redialler.due_at, dead_at)
        actions = local.actions[:]
        local.actions.clear()
        return actions

    def _review_soon(self, now: float) -> None:
        if self._review_at == math.inf:
            longest_s = max([link.rtt_s for link in self.neighbours.values()], default=0.0)
            self._review_at = max(now + _REVIEW_DELAY_S, self._reviewed_at + _REVIEW_RTTS * longest_s)
        self.wake_at = min(self.wake_at, self._review_at)

    def _review(self, now: float) -> None:
        local = self._local
        self._review_at = math.inf
        self._reviewed_at = now
        if not self.neighbours and not local.view.has_hope(now):
            self._redialler.hurry(now)
        local.name_site()
        local.refine_position()
        local.view.trim(local.position, now)
        for link in prune(local, self._builder.choose(now), self.pinned, now):
            if link.may_drop:
                self._owed[link.id] = None
        if local.pulse.root != self._told_root:
            self._told_root = local.pulse.root
            self._owed.update((peer, None) for peer, link in self.neighbours.items() if link.root != self._told_root)

    def _has_room_for(self, link: Neighbour) -> bool:
        return self._local.has_room_for(link, expected=self._builder.expects(link.id))

    def _admit(self, link: Neighbour, now: float) -> None:
        self._links.admit(link)
        self._owed[link.id] = None
        self.wake_at = min(self.wake_at, now)

    def _dial_ended(self, dial: Dial, reached: int) -> None:
        self._local.dialling.discard(dial.peer)
        if reached and reached != dial.peer:
            self._local.view.forget(dial.peer)

    def _ended(self, link: Neighbour, now: float, *, broke: bool) -> None:
        if link.redial:
            self._redialler.failed(link.redial, now)
        elif broke or (link.id in self.pinned and link.greeted):
            self._redialler.lost(link.id, link.peer.addresses, now)
        if broke:
            self._local.view.forget(link.id)
            self._local.view.avoid(link.id, now)
        if link.greeted and not self.neighbours:
            self._redialler.rejoin(now)
        self._review_soon(now)
        self.wake_at = min(self.wake_at, now)

    def _hear_heartbeat(self, link: Neighbour, beat: Heartbeat, now: float) -> None:
        local = self._local
        wire.check_heartbeat(beat)
        first, was_wanted = not link.greeted, link.wanted_there
        link.hear(beat, position_from_wire(beat.position), now)
        if link.stage is LinkStage.WAITING:
            if self._has_room_for(link) or (beat.insists and local.degree < MAX_LINKS):
                self._admit(link, now)
            else:
                refusal = OverlayMessage(goodbye=Goodbye(reason=Goodbye.REASON_FULL, pulse=local.pulse.to_wire(now)))
                self._add_contacts(refusal, gossip.introductions(local, link) + gossip.tips(local, link), now)
                self._links.say_goodbye(link, refusal, now)
                local.view.learn(link.peer)  # so that agents which join at once are told of each other
        if link.stage is not LinkStage.OPEN:
            return
        if first:
            if link.redial:
                self._redialler.done(link.redial)
            self._redialler.found(link.id)
            link.dialled_for(None, insists=False)
        local.correct_position(link.peer.position, link.rtt.floor_s)
        local.view.learn(link.peer)
        local.view.measure(link.id, link.peer.site, link.rtt.floor_s)
        if now >= link.on_trial_until:
            local.pulse.hear(link.id, beat.pulse, now)
        if first or link.may_drop_there or was_wanted > link.wanted_there or local.pulse.root != self._told_root:
            self._review_soon(now)

    def _hear_gossip(self, link: Neighbour, message: OverlayMessage, now: float) -> None:
        local = self._local
        if len(message.contacts) > wire.MAX_CONTACTS:
            raise ValueError(f"a message has more than {wire.MAX_CONTACTS} contacts")
        known = len(local.view.peers)
        for contact in message.contacts:
            peer = wire.peer_from_wire(contact, now)
            if contact.rtt_s:
                peer.least_s, peer.most_s = abs(link.rtt.floor_s - contact.rtt_s), link.rtt.floor_s + contact.rtt_s
                if link.rtt.floor_s < SAME_SITE_S < contact.rtt_s and not local.view.measured(peer):
                    local.view.measure(peer.id, peer.site, contact.rtt_s)
            if peer.id != local.me.id:
                local.view.learn(peer)
        # Heartbeats often bring one new contact, which is no reason to choose again unless there are few others.
        if len(local.view.peers) > known + (known > MAX_DEGREE):
            self._review_soon(now)
        if len(local.view.peers) > 4 * VIEW_SIZE:
            local.view.trim(local.position, now)

    def _hear_goodbye(self, link: Neighbour, goodbye: Goodbye, now: float) -> None:
        # An offer to drop the link may have lapsed while the goodbye was on its way.
        needed = link.stage is LinkStage.OPEN and link.id == self._local.pulse.parent
        self._links.close(link, Goodbye.REASON_UNSPECIFIED, now, is_silent=goodbye.reason == Goodbye.REASON_SILENT)
        if goodbye.reason == Goodbye.REASON_FULL:
            self._local.view.avoid(link.id, now)
            self._local.view.measure(link.id, link.peer.site, link.rtt.floor_s)
            if link.redial:
                self._redialler.refused(link.redial, goodbye.pulse, now)
                link.dialled_for(None, link.insisting)
        self._ended(link, now, broke=needed or goodbye.reason == Goodbye.REASON_SILENT)

    def _send_heartbeats(self, now: float, *, everyone: bool) -> None:
        local = self._local
        links = [link for link in self.neighbours.values() if everyone or link.id in self._owed]
        # Each message delays the next, so the short links, whose measurements would suffer most, go first.
        links.sort(key=lambda link: link.rtt_s)
        self._owed.clear()
        shared = Heartbeat(
            sent_s=now,
            position=local.position.to_wire(),
            site=local.site,
            site_hops=local.site_hops,
            linked_sites=[link.peer.site for link in self.neighbours.values()],
            pulse=local.pulse.to_wire(now),
            seeks=self._builder.seeks,
            plan=self._builder.plan_serial,
        )
        for link in links:
            message = OverlayMessage(heartbeat=shared)
            link.address(message.heartbeat, now)
            self._add_contacts(message, gossip.for_heartbeat(local, link), now)
            local.actions.append(Say(link.id, message))

    def _add_contacts(self, message: OverlayMessage, peers: list[KnownAgent], now: float) -> None:
        message.contacts.extend([self._local.view.to_wire(peer, now) for peer in peers])
