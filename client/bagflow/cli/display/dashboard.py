"""What `top` shows. However large the mesh, it fits the screen: the rows that matter most come first."""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from bagflow.explaining.obstacles import obstacles_of
from bagflow.records import Link, links_of, status_of
from bagflow.text import counted, duration, excerpt
from bagflow.transport.remote import finished_count, is_running
from bagflow_proto.v1.client_pb2 import BagStatus, Peer

_RATE_REFRESHES = 6  # a rate is taken over so many
_ENDED_BAGS_SHOWN = 3
_NEAREST_SITES = 4
_NARROWEST_NAME = 8
_GAP = "  "
_NO_SITE = "-"
_OBSTACLE_NOTES = {"keeper": "no keeper", "grantor": "no grantor", "unfit": "fits nowhere", "paused": "paused"}


class _Section(NamedTuple):
    noun: str
    header: Sequence[str]  # the first column names the row, and the last takes whatever room is left
    items: Sequence[Any]
    row: Callable[[Any], Sequence[str]]


class Dashboard:
    def __init__(self) -> None:
        self.trouble = ""
        self._bags: Sequence[BagStatus] = ()
        self._peers: Sequence[Peer] = ()
        self._counts: deque[tuple[float, dict[str, int]]] = deque(maxlen=_RATE_REFRESHES)
        self._sites: dict[str, list[Peer]] = {}
        self._rtts_s: dict[str, dict[str, list[float]]] = {}  # of the links from site to site
        self._links: list[Link] = []

    @property
    def agent_count(self) -> int:
        return len(self._peers)

    def update(self, bags: Sequence[BagStatus], peers: Sequence[Peer], now: float) -> None:
        self.trouble, self._bags, self._peers = "", bags, peers
        self._counts.append((now, {bag.bag: finished_count(bag) for bag in bags}))
        self._links = links_of(peers)
        self._sites, self._rtts_s = defaultdict(list), defaultdict(lambda: defaultdict(list))
        for peer in peers:
            self._sites[_site(peer)].append(peer)
        site_of = {peer.agent.name: _site(peer) for peer in peers}
        for link in self._links:
            for here, there in ((link.a, link.b), (link.b, link.a)):
                self._rtts_s[site_of[here]][site_of[there]].append(link.rtt_ms / 1000)

    def render(self, width: int, height: int | None, encoding: str) -> Text:
        """With no height, every row. Only `Text` reaches the terminal, so nothing in a name is taken for markup."""
        sections = [section for section in self._sections() if section.items]
        lines = [(line, "bold") for line in self._summary()]
        wanted = [len(section.items) for section in sections]
        shares = wanted if height is None else _share_out(height - len(lines) - 2 * len(sections), wanted)
        for section, share in zip(sections, shares, strict=True):
            shown = section.items if share == len(section.items) else section.items[: max(0, share - 1)]
            rows = [[_shown(cell, encoding) for cell in row] for row in (section.header, *map(section.row, shown))]
            header, *body = _align(rows, width)
            lines += [("", ""), (header.ljust(width), "reverse"), *((line, "") for line in body)]
            if hidden := len(section.items) - len(shown):
                lines.append((f"and {counted(hidden, f'more {section.noun}')}", "dim"))
        texts = (Text(_cut(_shown(line, encoding), width), style) for line, style in lines[:height])
        return Text("\n", no_wrap=True, overflow="crop").join(texts)

    def _summary(self) -> list[str]:
        peers = self._peers
        running, queued = sum(peer.running for peer in peers), sum(peer.queued for peer in peers)
        size = f"{counted(len(peers), 'agent')}, {counted(sum(peer.agent.slots for peer in peers), 'slot')}"
        rates = [rate for bag in self._bags if (rate := self._rate(bag)) is not None]
        work = f"{size}: {running:,} running, {queued:,} queued" + f", {_figure(sum(rates))} tasks/s" * bool(rates)
        if self.trouble:
            return [work, f"OUT OF DATE: {self.trouble}"]
        rtts_s = [link.rtt_ms / 1000 for link in self._links]
        links = counted(len(rtts_s), "link")
        if rtts_s:
            low, middle, high = (duration(pick(rtts_s)) for pick in (min, statistics.median, max))
            links += f", round trips {low} to {high}, median {middle}"
        return [work, links]

    def _sections(self) -> list[_Section]:
        running = sorted(filter(is_running, self._bags), key=lambda bag: -bag.spec.priority)
        ended = [bag for bag in reversed(self._bags) if not is_running(bag)][:_ENDED_BAGS_SHOWN]
        sites = sorted(self._sites, key=lambda site: (-sum(peer.agent.slots for peer in self._sites[site]), site))
        agents = sorted(self._peers, key=lambda peer: (not peer.storage_trouble, -peer.running, peer.agent.name))
        return [
            _Section(
                "bag",
                ("BAG", "DONE", "TOTAL", "RUN", "FAIL", "TASKS/S", "ETA", "STATE"),
                running + ended,
                self._bag_row,
            ),
            _Section(
                "site",
                ("SITE", "AGENTS", "RUN/SLOTS", "QUEUED", "LINKS TO"),
                [] if sites == [_NO_SITE] else sites,
                self._site_row,
            ),
            _Section(
                "agent", ("AGENT", "RUN/SLOTS", "QUEUED", "SPEED", "LOAD", "LINKS", "RTT", "SITE"), agents, _agent_row
            ),
        ]

    def _rate(self, bag: BagStatus) -> float | None:
        seen = [(at, counts[bag.bag]) for at, counts in self._counts if bag.bag in counts]
        if len(seen) < 2 or not is_running(bag):
            return None
        (then, before), (now, after) = seen[0], seen[-1]
        return max(0, after - before) / (now - then)  # `retry` takes results back

    def _bag_row(self, bag: BagStatus) -> list[str]:
        status, rate = status_of(bag, bag.spec.name), self._rate(bag)
        obstacles = obstacles_of(bag, () if status.running else self._peers)
        notes = (_OBSTACLE_NOTES[obstacle.kind] for obstacle in obstacles if obstacle.kind in _OBSTACLE_NOTES)
        counts = finished_count(bag), status.total, status.running, status.failed + status.lost
        return [
            status.name or status.bag,
            *(f"{count:,}" for count in counts),
            "-" if rate is None else _figure(rate),
            "-" if status.eta_s is None else duration(max(1, round(status.eta_s))),
            next(notes, status.state),
        ]

    def _site_row(self, site: str) -> list[str]:
        peers = self._sites[site]
        others = sorted((statistics.median(each), name) for name, each in self._rtts_s[site].items() if name != site)
        return [
            site,
            f"{len(peers):,}",
            f"{sum(peer.running for peer in peers):,}/{sum(peer.agent.slots for peer in peers):,}",
            f"{sum(peer.queued for peer in peers):,}",
            ", ".join(f"{name} {duration(rtt_s)}" for rtt_s, name in others[:_NEAREST_SITES])
            + ", ..." * (len(others) > _NEAREST_SITES),
        ]


def _site(peer: Peer) -> str:
    return peer.agent.labels.get("site") or _NO_SITE


def _agent_row(peer: Peer) -> list[str]:
    return [
        peer.agent.name,
        f"{peer.running}/{peer.agent.slots}",
        f"{peer.queued:,}",
        f"{peer.agent.speed:.2f}",
        f"{peer.load:.0%}",
        str(len(peer.links)),
        duration(statistics.median(link.rtt_s for link in peer.links)) if peer.links else "-",
        f"STORAGE: {peer.storage_trouble}" if peer.storage_trouble else _site(peer),
    ]


def _figure(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"


def _share_out(room: int, wanted: Sequence[int]) -> list[int]:
    """Equal shares, of which those who want less leave the rest to the others."""
    shares = [0] * len(wanted)
    for served, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[index] = max(0, min(wanted[index], room // (len(wanted) - served)))
        room -= shares[index]
    return shares


def _align(rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """Figures are never cut, so names give way. A table of rich's would take several times as long to lay out."""
    name_width, *figure_widths, last_width = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    room = width - sum(figure_widths) - len(_GAP) * (len(figure_widths) + 1)
    name_width = min(name_width, max(_NARROWEST_NAME, room - last_width, room // 2))
    return [
        _GAP.join(
            [set_cell_size(_abridged(name, name_width), name_width), *map(str.rjust, figures, figure_widths), last]
        )
        for name, *figures, last in rows
    ]


def _shown(text: str, encoding: str) -> str:
    return excerpt(text, 1000).encode(encoding, "backslashreplace").decode(encoding)


def _abridged(name: str, width: int) -> str:
    """Names of one family differ at the end, so the middle goes."""
    if cell_len(name) <= width:
        return name
    end = set_cell_size(name[::-1], (width - 2) // 2).rstrip()[::-1]
    return _cut(name, width - cell_len(end)) + end


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(0, width - 2)) + ".."
