"""What `top` shows. However large the mesh, it fits the screen: the rows that matter most come first."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from bagflow import Overview, Peer, Status
from bagflow_common.rates import TotalRates, rate_figure
from bagflow_common.text import counted, duration, excerpt

_ENDED_BAGS_SHOWN = 3
_NEAREST_SITES = 4
_WARNINGS_SHOWN = 3
_NARROWEST_NAME = 8
_GAP = "  "
_NO_SITE = "-"
_HEALTH_KINDS = ("failing", "withheld", "overdue")


class _Section(NamedTuple):
    """One table of the dashboard."""

    noun: str
    header: Sequence[str]  # the first column names the row, and the last takes whatever room is left
    items: Sequence[Any]
    row: Callable[[Any], Sequence[str]]


class Dashboard:
    """Lays out the latest overview of a mesh, with rates taken from the overviews before it."""

    def __init__(self, overview: Overview, now: float) -> None:
        self._rates = TotalRates()
        self.update(overview, now)

    @property
    def refresh_s(self) -> float:
        return self._overview.refresh_s

    def update(self, overview: Overview, now: float) -> None:
        self._overview, self._trouble = overview, ""
        self._rates.add({bag.bag: bag.total - bag.pending for bag in overview.bags}, now)
        self._sites: dict[str, list[Peer]] = defaultdict(list)
        self._site_rtts_s: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._agent_rtts_s: dict[str, list[float]] = defaultdict(list)
        for peer in overview.peers:
            self._sites[_site(peer)].append(peer)
        site_of = {peer.name: _site(peer) for peer in overview.peers}
        for link in overview.links:
            for here, there in ((link.a, link.b), (link.b, link.a)):
                self._site_rtts_s[site_of[here]][site_of[there]].append(link.rtt_ms / 1000)
                self._agent_rtts_s[here].append(link.rtt_ms / 1000)

    def mark_out_of_date(self, cause: str = "") -> None:
        self._trouble = cause or self._trouble or "the mesh has not answered yet"

    def render(self, width: int, height: int | None, encoding: str) -> Text:
        """With no height, every row. Only `Text` reaches the terminal, so nothing in a name is taken for markup."""
        sections = [section for section in self._sections() if section.items]
        lines = [(line, "bold") for line in self._summary()] + [(line, "") for line in self._warnings()]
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
        peers = self._overview.peers
        running, queued = sum(peer.running for peer in peers), sum(peer.queued for peer in peers)
        size = f"{counted(len(peers), 'agent')}, {counted(sum(peer.slots for peer in peers), 'slot')}"
        rates = [rate for bag in self._overview.bags if (rate := self._rate(bag)) is not None]
        work = f"{size}: {running:,} running, {queued:,} queued" + f", {rate_figure(sum(rates))} tasks/s" * bool(rates)
        if self._trouble:
            return [work, f"OUT OF DATE: {self._trouble}"]
        rtts_s = [link.rtt_ms / 1000 for link in self._overview.links]
        links = counted(len(rtts_s), "link")
        if rtts_s:
            low, middle, high = (duration(pick(rtts_s)) for pick in (min, statistics.median, max))
            links += f", round trips {low} to {high}, median {middle}"
        return [work, links]

    def _warnings(self) -> list[str]:
        overview = self._overview
        warnings = [
            f"{bag.name or bag.bag}: {obstacle.message}"
            for bag in overview.bags
            if bag.state == "running"
            for obstacle in overview.obstacles(bag.bag)
            if obstacle.kind in _HEALTH_KINDS
        ]
        return warnings[:_WARNINGS_SHOWN]

    def _sections(self) -> list[_Section]:
        (running, ended), troubles = self._overview.ranked_bags(), self._overview.storage_troubles
        sites = sorted(self._sites, key=lambda site: (-sum(peer.slots for peer in self._sites[site]), site))
        agents = sorted(self._overview.peers, key=lambda peer: (peer.name not in troubles, -peer.running, peer.name))
        return [
            _Section(
                "bag",
                ("BAG", "DONE", "TOTAL", "RUN", "FAIL", "TASKS/S", "ETA", "STATE"),
                running + ended[:_ENDED_BAGS_SHOWN],
                self._bag_row,
            ),
            _Section(
                "site",
                ("SITE", "AGENTS", "RUN/SLOTS", "QUEUED", "LINKS TO"),
                [] if sites == [_NO_SITE] else sites,
                self._site_row,
            ),
            _Section(
                "agent",
                ("AGENT", "RUN/SLOTS", "QUEUED", "SPEED", "LOAD", "LINKS", "RTT", "SITE"),
                agents,
                self._agent_row,
            ),
        ]

    def _rate(self, bag: Status) -> float | None:
        return self._rates.per_s(bag.bag) if bag.state == "running" else None

    def _bag_row(self, bag: Status) -> list[str]:
        rate = self._rate(bag)
        return [
            bag.name or bag.bag,
            *(f"{count:,}" for count in (bag.total - bag.pending, bag.total, bag.running, bag.failed + bag.lost)),
            "-" if rate is None else rate_figure(rate),
            "-" if bag.eta_s is None else duration(max(1, round(bag.eta_s))),
            _state_of(bag, self._overview.condition(bag)),
        ]

    def _agent_row(self, peer: Peer) -> list[str]:
        rtts_s, trouble = self._agent_rtts_s[peer.name], self._overview.storage_troubles.get(peer.name)
        return [
            peer.name,
            f"{peer.running}/{peer.slots}",
            f"{peer.queued:,}",
            f"{peer.speed:.2f}",
            f"{peer.load:.0%}",
            str(len(rtts_s)),
            duration(statistics.median(rtts_s)) if rtts_s else "-",
            f"STORAGE: {trouble}" if trouble else _site(peer),
        ]

    def _site_row(self, site: str) -> list[str]:
        peers = self._sites[site]
        others = sorted(
            (statistics.median(each), name) for name, each in self._site_rtts_s[site].items() if name != site
        )
        return [
            site,
            f"{len(peers):,}",
            f"{sum(peer.running for peer in peers):,}/{sum(peer.slots for peer in peers):,}",
            f"{sum(peer.queued for peer in peers):,}",
            ", ".join(f"{name} {duration(rtt_s)}" for rtt_s, name in others[:_NEAREST_SITES])
            + ", ..." * (len(others) > _NEAREST_SITES),
        ]


def _site(peer: Peer) -> str:
    return peer.labels.get("site") or _NO_SITE


def _share_out(room: int, wanted: Sequence[int]) -> list[int]:
    """Divide the room equally. What one section does not want goes to the others."""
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


def _state_of(bag: Status, condition: str) -> str:
    is_blocked = 0 < bag.blocked == bag.pending
    counts = {"blocked": 0 if is_blocked else bag.blocked, "skipped": bag.skipped}
    return ", ".join([condition, *(f"{count:,} {what}" for what, count in counts.items() if count)])
