"""The centralized builder's picture of the mesh: who is in it, at which sites, and how far apart."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from bagflow_overlay.latency import SAME_SITE_S, clearly_differ
from bagflow_overlay.view import Peer

# An agent that has failed to dial this many others is taken to be behind a firewall.
_WALLED_IN = 3


@dataclass(slots=True)
class Member:
    """One agent's latest sighting."""

    peer: Peer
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


class Survey:
    def __init__(self, root: int, sightings: Mapping[int, Member]) -> None:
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
                self.sites[agent] = _reach(agent, self._next_door)
                self.site_of.update(dict.fromkeys(self.sites[agent], agent))
        self.site_rtts_s: dict[int, dict[int, float]] = {site: {} for site in self.sites}
        for agent, rtts_s in self._rtts_s.items():
            row = self.site_rtts_s[self.site_of[agent]]
            for other, rtt_s in rtts_s.items():
                if (site := self.site_of[other]) != self.site_of[agent]:
                    row[site] = min(rtt_s, row.get(site, math.inf))

    def _next_door(self, agent: int) -> list[int]:
        return [other for other, rtt_s in self._rtts_s[agent].items() if rtt_s < SAME_SITE_S]

    def rtt_s(self, one: int, other: int) -> float:
        """As measured between their sites, or else as their coordinates have it."""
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
        return sum(agent in self.members for agent in unreachable) < _WALLED_IN

    def outdates(self, earlier: "Survey") -> bool:
        """Whether enough has changed for a new plan: its members, or clearly a round trip."""
        return self.members.keys() != earlier.members.keys() or any(
            clearly_differ(rtt_s, earlier._rtts_s[agent][other])
            if other in earlier._rtts_s[agent]
            else rtt_s < SAME_SITE_S / 2 and earlier.site_of[agent] != earlier.site_of[other]
            for agent, rtts_s in self._rtts_s.items()
            for other, rtt_s in rtts_s.items()
        )
