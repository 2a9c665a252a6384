"""The centralized builder's picture of the mesh: who is in it, at which sites, and how far apart."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from bagflow_overlay.latency import SAME_SITE_S, clearly_differ
from bagflow_overlay.view import KnownAgent
from bagflow_overlay.wire import MAX_LISTED, check_addresses, check_spans, peer_from_wire
from bagflow_proto.v1.overlay_pb2 import OverlayPlan, Sighting

# An agent that has failed to dial this many others is taken to be behind a firewall.
_FIREWALLED_AFTER = 3


@dataclass(slots=True)
class MappedAgent:
    """What one agent last reported of its measurements."""

    peer: KnownAgent
    number: int
    rtts_s: dict[int, float]
    linked: list[int]
    unreachable: list[int]


def _reach(start: int, edges: Callable[[int], Iterable[int]]) -> list[int]:
    found, seen = [start], {start}
    for vertex in found:
        for other in edges(vertex):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return sorted(found)


class MeshMap:
    """The agents that the root can reach by the reported links, grouped into sites."""

    def __init__(self, root: int, sightings: Mapping[int, MappedAgent]) -> None:
        # An agent has left once no chain of links leads to it.
        present = _reach(root, lambda agent: filter(sightings.__contains__, sightings[agent].linked))
        self.members = {agent: sightings[agent] for agent in present}
        self._rtts_s: dict[int, dict[int, float]] = {agent: {} for agent in present}
        # A link's round trip is fresh, so it replaces that of an old probe.
        pairs = [(agent, other) for agent in present for other in sightings[agent].rtts_s]
        pairs += [(agent, other) for agent in present for other in sightings[agent].linked]
        for agent, other in pairs:
            if other in self.members and other != agent:
                self._rtts_s[agent][other] = self._rtts_s[other][agent] = sightings[agent].rtts_s[other]

        self.sites: dict[int, list[int]] = {}
        self.site_of: dict[int, int] = {}
        for agent in present:
            if agent not in self.site_of:
                self.sites[agent] = _reach(agent, self._site_mates)
                self.site_of.update(dict.fromkeys(self.sites[agent], agent))
        self.site_rtts_s: dict[int, dict[int, float]] = {site: {} for site in self.sites}
        for agent, rtts_s in self._rtts_s.items():
            row = self.site_rtts_s[self.site_of[agent]]
            for other, rtt_s in rtts_s.items():
                if (site := self.site_of[other]) != self.site_of[agent]:
                    row[site] = min(rtt_s, row.get(site, math.inf))

    def _site_mates(self, agent: int) -> list[int]:
        return [other for other, rtt_s in self._rtts_s[agent].items() if rtt_s < SAME_SITE_S]

    def rtt_s(self, one: int, other: int) -> float:
        """The round trip as measured between their sites, or else as estimated from their coordinates."""
        if self.site_of[one] == self.site_of[other]:
            return 0.0
        measured_s = self.site_rtts_s[self.site_of[one]].get(self.site_of[other])
        return measured_s or self.members[one].peer.position.rtt_s(self.members[other].peer.position)

    def linked(self, one: int, other: int) -> bool:
        return other in self.members[one].linked

    def can_link(self, one: int, other: int) -> bool:
        return self.linked(one, other) or self._can_dial(one, other) or self._can_dial(other, one)

    def _can_dial(self, dialler: int, listener: int) -> bool:
        unreachable = self.members[dialler].unreachable
        if listener in unreachable or not self.members[listener].peer.addresses:
            return False
        return sum(agent in self.members for agent in unreachable) < _FIREWALLED_AFTER

    def outdates(self, earlier: "MeshMap") -> bool:
        """Whether a new plan is due, because the members have changed or some round trip clearly has."""
        return self.members.keys() != earlier.members.keys() or any(
            clearly_differ(rtt_s, earlier._rtts_s[agent][other])
            if other in earlier._rtts_s[agent]
            else rtt_s < SAME_SITE_S / 2 and earlier.site_of[agent] != earlier.site_of[other]
            for agent, rtts_s in self._rtts_s.items()
            for other, rtt_s in rtts_s.items()
        )


def member_from_wire(sighting: Sighting, now: float) -> MappedAgent:
    peers, rtts_s = sighting.peers[:], sighting.rtts_s[:]
    if len(peers) != len(rtts_s) or max(len(peers), len(sighting.unreachable)) > MAX_LISTED:
        raise ValueError("a sighting's lists are too long or do not match")
    check_spans(*rtts_s)
    return MappedAgent(
        peer_from_wire(sighting.agent, now),
        sighting.number,
        dict(zip(peers, rtts_s, strict=True)),
        peers[: sighting.links],
        sighting.unreachable[:],
    )


def assignment_from_wire(plan: OverlayPlan, agent: int, max_degree: int) -> dict[int, list[str]]:
    """The neighbours that a plan gives an agent, with their addresses."""
    ids = plan.ids[:]
    if len(ids) != len(plan.members):
        raise ValueError("a plan's ids and members do not match")
    places = plan.members[ids.index(agent)].neighbours[:] if agent in ids else []
    if len(places) > max_degree or any(place >= len(ids) or ids[place] in (0, agent) for place in places):
        raise ValueError("a plan gives an agent impossible neighbours")
    return {ids[place]: check_addresses(plan.members[place].addresses[:]) for place in places}
