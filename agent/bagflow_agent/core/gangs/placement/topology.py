"""Reads the shape of the network from the agents' labels."""

from collections.abc import Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from bagflow_agent.core.gangs.placement.terms import Candidate
from bagflow_common.errors import BadInput
from bagflow_common.units import parse_size, shorten

Point = tuple[int, ...]

MAX_TORUS_POINTS = 4096
DEFAULT_UPLINK_BYTES_PER_S = 125e6  # gigabit Ethernet
# Agents without a site are told apart where the sorted round trips jump by both of these. A guess.
SITE_GAP_S = 0.005
SITE_GAP_RATIO = 2.0


class Topology(Enum):
    SITES = "sites"
    STAR = "star"
    TORUS = "torus"


class Site(NamedTuple):
    agents: Sequence[Candidate]
    bandwidth_bytes_per_s: float
    used_bytes_per_s: float


def check_labels(labels: Mapping[str, str]) -> None:
    """Raises BadInput for a label that placement reads and cannot understand."""
    if "uplink" in labels:
        try:
            bandwidth = parse_size(labels["uplink"])
        except BadInput as error:
            raise BadInput(f"the label uplink is in bytes a second: {error}") from None
        if not bandwidth:
            raise BadInput("the label uplink must be above 0")
    if labels.get("topology", "star") not in ("sites", "star"):
        raise BadInput(
            f"the label topology is sites or star, not {shorten(labels['topology'])}; "
            "a torus has the labels torus=X,Y,Z and torus-size=X,Y,Z"
        )
    if labels.get("topology") == "star" and not labels.get("site"):
        raise BadInput("the label topology=star needs the label site=NAME beside it")
    if ("torus" in labels) != ("torus-size" in labels):
        raise BadInput("the labels torus=X,Y,Z and torus-size=X,Y,Z go together")
    if "torus" in labels and not torus_place(labels):
        raise BadInput(
            f"the labels torus={shorten(labels['torus'])} and torus-size={shorten(labels['torus-size'])} must be "
            f"three whole numbers each, counting from 0 to below the size, with {MAX_TORUS_POINTS:,} points at most"
        )


def topology_of(agents: Sequence[Candidate]) -> Topology:
    """A torus or a star needs every agent to agree. Anything else is sites."""
    if agents and all("torus" in agent.labels for agent in agents):
        tori = {(place := torus_place(agent.labels)) and (place[1], agent.labels.get("site")) for agent in agents}
        if len(tori) == 1 and None not in tori:
            return Topology.TORUS
    if agents and all(agent.labels.get("topology") == "star" for agent in agents):
        return Topology.STAR
    return Topology.SITES


def torus_place(labels: Mapping[str, str]) -> tuple[Point, Point] | None:
    """The agent's point, and the size of its torus."""
    return _torus_place(labels.get("torus", ""), labels.get("torus-size", ""))


@lru_cache(maxsize=MAX_TORUS_POINTS)
def _torus_place(point_text: str, size_text: str) -> tuple[Point, Point] | None:
    try:
        x, y, z = map(int, point_text.split(","))
        width, depth, height = map(int, size_text.split(","))
    except ValueError:
        return None
    fits = 0 <= x < width and 0 <= y < depth and 0 <= z < height and width * depth * height <= MAX_TORUS_POINTS
    return ((x, y, z), (width, depth, height)) if fits else None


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
