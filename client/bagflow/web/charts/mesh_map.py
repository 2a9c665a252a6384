"""The picture of the mesh: sites around an ellipse, their agents inside them, and the links between."""

import functools
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bagflow.inspecting.records import Link, Peer
from bagflow.web.watching.mesh import Snapshot

COLOUR_COUNT = 8  # in the style sheet
_MAX_SITES = 10
_MAX_LINKS, _MAX_STREAMS, _MAX_LABELS = 700, 90, 10
_LATENCY_STEPS_MS = (3, 30, 120)
_RATE_STEPS_PER_S = (0.05, 1, 8, 100)
_MAX_ON_ONE_RING = 9
_TITLE_HEIGHT = 44
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


class Canvas(NamedTuple):
    """The size of a picture, and the least room between two of its sites."""

    width: int
    height: int
    gap: int


WIDE, NARROW = Canvas(860, 560, 96), Canvas(360, 540, 52)


class Site(NamedTuple):
    """A disc of agents. Points are complex numbers, here and below."""

    name: str
    centre: complex
    radius: float
    title: complex
    running: int
    slots: int
    agent_count: int


class Node(NamedTuple):
    """An agent, whose ring shows how many of its slots are busy."""

    peer: Peer
    site: str
    centre: complex
    radius: float
    is_named: bool


class Curve(NamedTuple):
    """A link, or a stream of tasks or results along one. `level` grows with its latency or its rate."""

    key: str
    path: str
    level: int
    kind: str = ""


class Label(NamedTuple):
    """The median round trip between two sites."""

    centre: complex
    rtt_ms: float


def site_colours(sites: Mapping[str, Sequence[str]]) -> dict[str, int]:
    return {site: position % COLOUR_COUNT for position, site in enumerate(sites)}


class MeshMap:
    """Sites stand in the order of their names, so none moves as round trips waver. Their links run in bundles."""

    def __init__(self, snapshot: Snapshot, canvas: Canvas) -> None:
        self.canvas, self._snapshot = canvas, snapshot
        groups = _largest(snapshot.sites)
        self._site_of = {name: site for site, names in groups.items() for name in names}
        rtts_ms = defaultdict[tuple[str, ...], list[float]](list)
        for link in snapshot.overview.links:
            rtts_ms[tuple(sorted((self._site_of[link.a], self._site_of[link.b])))].append(link.rtt_ms)
        self._rtts_ms = {pair: statistics.median(each) for pair, each in rtts_ms.items() if pair[0] != pair[1]}
        self.sites: dict[str, Site] = {}
        self.nodes: dict[str, Node] = {}
        centres, most = _site_centres(len(groups), canvas)
        largest = max(map(len, groups.values()), default=1)
        for site, centre in zip(groups, centres, strict=True):
            self._place(site, groups[site], centre, most * (0.66 + 0.34 * math.sqrt(len(groups[site]) / largest)))

    @property
    def links(self) -> list[Curve]:
        """Those between sites come first, if there are too many."""
        links = sorted(self._snapshot.overview.links, key=lambda it: self._site_of[it.a] == self._site_of[it.b])
        return [Curve("", self._path(it.a, it.b), _latency_level(it)) for it in links[:_MAX_LINKS]]

    @property
    def streams(self) -> list[Curve]:
        """The busiest, in an order that does not change with their rates."""
        if not any(bag.state == "running" for bag in self._snapshot.overview.bags):
            return []  # rates take some time to fade
        rates = [
            (rate, kind, ends)
            for ends, flow in self._snapshot.flows.items()
            for kind, rate in zip(("tasks", "results"), flow, strict=True)
            if rate >= _RATE_STEPS_PER_S[0]
        ]
        rates.sort(key=lambda it: (self._site_of[it[2][0]] == self._site_of[it[2][1]], it[1] != "tasks", -it[0]))
        return [
            Curve(f"{kind} {a} {b}", self._path(a, b), sum(rate >= step for step in _RATE_STEPS_PER_S), kind)
            for rate, kind, (a, b) in sorted(rates[:_MAX_STREAMS], key=lambda it: it[1:])
        ]

    @property
    def labels(self) -> list[Label]:
        """Each is as near the middle of its bundle as there is room, or is left out. Of many, only some are kept."""
        labels: list[Label] = []
        sites = self.sites.values()
        for (a, b), rtt_ms in sorted(self._rtts_ms.items()):
            for share in (0.5, 0.3, 0.7):
                point = _between(*self._gates(a, b), share)
                taken = [*(label.centre for label in labels), *(site.title for site in sites)]
                is_free = all(abs((point - it).real) > 62 or abs((point - it).imag) > 28 for it in taken)
                if is_free and all(abs(point - site.centre) > site.radius + 12 for site in sites):
                    labels.append(Label(point, rtt_ms))
                    break
        return labels[:: 1 + (len(labels) - 1) // _MAX_LABELS] if labels else []

    def _place(self, site: str, names: Sequence[str], centre: complex, radius: float) -> None:
        peers = [self._snapshot.peers[name] for name in names]
        is_low = centre.imag > self.canvas.height / 2 + 1
        title = centre + 1j * (radius + _TITLE_HEIGHT / 2) * (1 if is_low else -1)
        running, slots = sum(peer.running for peer in peers), sum(peer.slots for peer in peers)
        self.sites[site] = Site(site, centre, radius, title, running, slots, len(peers))
        offsets, room = _agent_offsets(len(peers))
        is_named = len(peers) <= _MAX_ON_ONE_RING and radius * room >= 27
        size = min(24.0 if len(self._snapshot.sites) == 1 else 18.0, radius * room * (0.56 if is_named else 0.72))
        for peer, offset in zip(peers, offsets, strict=True):
            point = centre + radius * offset - 6j * is_named
            self.nodes[peer.name] = Node(peer, self._snapshot.site_of[peer.name], point, size, is_named)

    def _gates(self, a: str, b: str) -> tuple[complex, complex]:
        """Where the straight line between two sites leaves them."""
        here, there = self.sites[a], self.sites[b]
        heading = (there.centre - here.centre) / abs(there.centre - here.centre)
        return here.centre + heading * here.radius, there.centre - heading * there.radius

    def _path(self, a: str, b: str) -> str:
        start, end = self.nodes[a].centre, self.nodes[b].centre
        if self._site_of[a] == self._site_of[b]:
            return f"M{_xy(start)}L{_xy(end)}"
        gates = self._gates(self._site_of[a], self._site_of[b])
        bends = (_between(_between(*gates, it), _between(start, end, it), 0.1) for it in (0.3, 0.7))
        return f"M{_xy(start)}C{' '.join(map(_xy, bends))} {_xy(end)}"


def _largest(sites: Mapping[str, list[str]]) -> dict[str, list[str]]:
    if len(sites) <= _MAX_SITES:
        return dict(sites)
    kept = set(sorted(sites, key=lambda site: -len(sites[site]))[: _MAX_SITES - 1])
    others = [name for site, names in sites.items() if site not in kept for name in names]
    return {site: names for site, names in sites.items() if site in kept} | {
        f"({len(sites) - len(kept)} others)": others
    }


@functools.cache
def _site_centres(count: int, canvas: Canvas) -> tuple[list[complex], float]:
    """The centres, and the largest radius with which sites there keep apart."""
    is_tall = canvas.height > canvas.width
    first_angle = math.pi * (1.5 if is_tall else 1.25 if count == 4 else 1)
    points = [_polar(first_angle + 2 * math.pi * position / count) for position in range(count)]
    xs, ys = _spread([point.real for point in points]), _spread([point.imag for point in points])
    radius = min(canvas.width / 2 - 12, canvas.height / 2 - _TITLE_HEIGHT - 4, 250 if count == 1 else 160)
    while True:
        reach_x, reach_y = canvas.width / 2 - max(radius + 12, 52), canvas.height / 2 - radius - _TITLE_HEIGHT - 4
        centres = [
            complex(canvas.width / 2 + x * reach_x, canvas.height / 2 + y * reach_y)
            for x, y in zip(xs, ys, strict=True)
        ]
        gap = canvas.gap * min(1.0, 0.2 + 3.2 / max(1, count))
        if radius <= 12 or all(abs(a - b) >= 2 * radius + gap for a, b in itertools.combinations(centres, 2)):
            return centres, radius
        radius -= 2


def _spread(values: list[float]) -> list[float]:
    """Stretched to reach from -1 to 1."""
    low, high = min(values, default=0.0), max(values, default=0.0)
    return [2 * (value - low) / (high - low) - 1 if high - low > 1e-6 else 0.0 for value in values]


def _agent_offsets(count: int) -> tuple[Iterator[complex], float]:
    """Places in a disc of radius 1, on a ring or like a sunflower's seeds, and the radius that each has to itself."""
    if count == 1:
        return iter([0j]), 0.8
    if count <= _MAX_ON_ONE_RING:
        ring, turn = 0.42 + 0.03 * count, math.pi if count == 2 else -math.pi / 2 + math.pi / 4 * (count == 4)
        places = (ring * _polar(turn + 2 * math.pi * position / count) for position in range(count))
        return places, min(1 - ring, ring * math.sin(math.pi / count))
    room = 0.76 / math.sqrt(count)
    return ((0.95 - room) * math.sqrt((it + 0.5) / count) * _polar(it * _GOLDEN_ANGLE) for it in range(count)), room


def _latency_level(link: Link) -> int:
    return sum(link.rtt_ms >= step for step in _LATENCY_STEPS_MS)


def _polar(angle: float) -> complex:
    return complex(math.cos(angle), math.sin(angle))


def _between(start: complex, end: complex, share: float) -> complex:
    return start + share * (end - start)


def _xy(point: complex) -> str:
    return f"{point.real:.0f} {point.imag:.0f}"
