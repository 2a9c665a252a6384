"""Reads the shape of the network from the agents' labels."""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from bagflow_agent.core.gangs.placement.terms import Candidate
from bagflow_common.errors import BadInput
from bagflow_common.labels import torus_place
from bagflow_common.units import parse_size

DEFAULT_UPLINK_BYTES_PER_S = 125e6  # gigabit Ethernet
# Agents without a site are told apart where the sorted round trips jump by both of these. A guess.
SITE_GAP_S = 0.005
SITE_GAP_RATIO = 2.0


class Topology(Enum):
    """The shapes of network that placement knows."""

    SITES = "sites"
    STAR = "star"
    TORUS = "torus"


class Site(NamedTuple):
    """Agents that share an uplink."""

    agents: Sequence[Candidate]
    bandwidth_bytes_per_s: float
    used_bytes_per_s: float


def topology_of(agents: Sequence[Candidate]) -> Topology:
    """A torus or a star needs every agent to agree. Anything else is sites."""
    if agents and all("torus" in agent.labels for agent in agents):
        tori = {(place := torus_place(agent.labels)) and (place[1], agent.labels.get("site")) for agent in agents}
        if len(tori) == 1 and None not in tori:
            return Topology.TORUS
    if agents and all(agent.labels.get("topology") == "star" for agent in agents):
        return Topology.STAR
    return Topology.SITES


def sites_of(agents: Sequence[Candidate]) -> list[Site]:
    """Nearest first."""
    groups: dict[str | int, list[Candidate]] = {}
    ring, last_s = 0, 0.0
    for agent in sorted(agents, key=lambda agent: agent.rtt_s):
        name = agent.labels.get("site")
        if not name:
            ring += agent.rtt_s > max(last_s + SITE_GAP_S, last_s * SITE_GAP_RATIO)
            last_s = agent.rtt_s
        groups.setdefault(name or ring, []).append(agent)
    return [_site(members) for members in groups.values()]


def _site(agents: Sequence[Candidate]) -> Site:
    stated = {agent.labels.get("uplink", "") for agent in agents}
    bandwidth = min(filter(None, map(_bandwidth, stated)), default=DEFAULT_UPLINK_BYTES_PER_S)
    return Site(agents, bandwidth, sum(agent.uplink_bytes_per_s for agent in agents))


@lru_cache(maxsize=256)
def _bandwidth(text: str) -> float:
    """A peer of another version may not have checked its labels."""
    try:
        return parse_size(text)
    except BadInput:
        return 0
