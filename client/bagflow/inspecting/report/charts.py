"""The report's charts."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from bagflow.inspecting.report.drawing import (
    COLOURS,
    HALF_INCHES,
    INK,
    MUTED,
    RED,
    WIDE_INCHES,
    new_chart,
)
from bagflow.inspecting.report.geography import find_sites, lay_out
from bagflow.inspecting.report.history import BagHistory, Floats, Spans
from bagflow.inspecting.report.wording import clipped, rounded_time, time_unit

# Past these, a bar for each task would be thinner than a pixel.
_MAX_BARS = 5_000
_MAX_LANES = 300
# The layout takes cubic time.
_MAX_AGENTS_DRAWN = 1_000
_MAX_ROWS = 1_000
_MAX_NAMES = 40
_TIME_BINS = 500
_SHORTEST_S = 1e-6
_FAINTEST = 0.15  # so that tasks of microseconds leave a mark
_OTHERS = "(others)"
_BLUES = LinearSegmentedColormap.from_list("blues", ["#f4f7fc", COLOURS[0]])
_LINK_SHADES = LinearSegmentedColormap.from_list("links", ["#344054", "#a9b4c4", "#f2c078"])


class Charts:
    """Draws the figures of one history. All but `overlay` need some task to have run."""

    def __init__(self, history: BagHistory) -> None:
        self.history = history
        self.sites = find_sites(history)
        self.slots = {agent: slots for agent in self.sites if (slots := history.slots(agent))}
        self._groups = self._largest(self.sites)
        self._colours = dict(zip(dict.fromkeys(self._groups.values()), COLOURS, strict=False))
        self._edges_s = np.linspace(*history.period_s, _TIME_BINS + 1)
        self._unit, self._unit_s = time_unit(history.period_s[1])
        self.has_bars = sum(map(len, history.spans.values())) <= _MAX_BARS and (
            sum(max(1, slots // history.cores) for slots in self.slots.values()) <= _MAX_LANES
        )
        self.is_overlay_sampled = len(history.agents) > _MAX_AGENTS_DRAWN
        self.has_several_sites = len(self._colours) > 1

    def overlay(self) -> Figure:
        figure, axes = new_chart(HALF_INCHES, 4.0)
        members = [name for name in self.sites if name in self.history.agents]
        names = members[:: math.ceil(len(members) / _MAX_AGENTS_DRAWN)]
        drawn = set(names)
        links = [link for link in self.history.links if link.a in drawn and link.b in drawn]
        points = lay_out(names, links)
        place = dict(zip(names, points, strict=True))
        is_crowded = len(names) > _MAX_NAMES
        if links:
            rtts_ms = np.maximum([link.rtt_ms for link in links], 0.01)
            lines = LineCollection(
                [(place[link.a], place[link.b]) for link in links],
                array=rtts_ms,
                cmap=_LINK_SHADES,
                norm=LogNorm(rtts_ms.min() / 3, rtts_ms.max() * 3),
                linewidths=0.5 if is_crowded else 0.9,
                rasterized=is_crowded,
                zorder=1,
            )
            axes.add_collection(lines)
            ticks = LogLocator(subs=(1, 3))
            key = figure.colorbar(lines, ticks=ticks, format="{x:g}", label="round trip, ms", shrink=0.7, aspect=30)
            key.minorticks_off()
        colours = [self._colour(name) for name in names]
        axes.scatter(
            points[:, 0], points[:, 1], s=14 if is_crowded else 70, c=colours, edgecolors="white", linewidths=0.6
        )
        for name in () if is_crowded else names:
            # Each name points away from its site, where the other names are.
            middle = np.mean([place[other] for other in names if self.sites[other] == self.sites[name]], axis=0)
            angle = np.arctan2(*(place[name] - middle + (0, 1e-9))[::-1])
            x, y = np.cos(angle), np.sin(angle)
            align = ("right", "center", "left")[round(x) + 1]
            offset = (6 * x, 9 * y)
            axes.annotate(clipped(name), place[name], offset, textcoords="offset points", ha=align, va="center", size=7)
        axes.set_aspect("equal", adjustable="datalim")
        axes.margins(0.15)
        axes.set_axis_off()
        self._add_legend(figure, names, columns=3)
        return figure

    def flow(self) -> Figure:
        """Hand-overs between sites or, where there is only one, between agents."""
        groups = self._groups if self.has_several_sites else self._largest({agent: agent for agent in self.sites})
        index = {group: position for position, group in enumerate(dict.fromkeys(groups.values()))}
        moves, ran = np.zeros((len(index), len(index)), dtype=int), Counter[str]()
        for (giver, receiver), tasks in self.history.moves.items():
            moves[index[groups[giver]], index[groups[receiver]]] += tasks
        for agent, tasks in self.history.ran.items():
            ran[groups[agent]] += tasks
        figure, axes = new_chart(HALF_INCHES, 4.0)
        most = max(1, moves.max())
        axes.pcolormesh(moves, cmap=_BLUES, vmin=0, vmax=most, edgecolors="white", linewidth=2)
        is_tight = len(index) > 4
        for (row, column), count in np.ndenumerate(moves):
            colour = "white" if count > 0.6 * most else INK if count else MUTED
            size = 7 if is_tight else 11
            axes.text(column + 0.5, row + 0.5, f"{count:,}", ha="center", va="center", color=colour, fontsize=size)
        middles = np.arange(len(index)) + 0.5
        axes.set_yticks(middles, [clipped(group, 18) for group in index])
        labels = [f"{clipped(group, 14)}\nran {ran[group]:,}" for group in index]
        axes.set_xticks(middles, labels, rotation=90 if is_tight else 0)
        axes.set(xlabel="to", ylabel="from", ylim=(len(index), 0), frame_on=False)
        axes.tick_params(length=0)
        return figure

    def timeline(self) -> Figure:
        agents = list(self.slots)
        figure, axes = new_chart(WIDE_INCHES, min(7.5, 1.3 + 0.24 * max(len(agents), 4)))
        if self.has_bars:
            self._draw_bars(axes, agents)
        else:
            self._draw_shades(axes, agents)
        named = range(0, len(agents), math.ceil(len(agents) / _MAX_NAMES))
        axes.set_yticks([row + 0.5 for row in named], [clipped(agents[row]) for row in named])
        axes.set_ylim(len(agents), 0)
        self._set_time_axis(axes)
        return figure

    def utilization(self) -> Figure:
        figure, axes = new_chart(WIDE_INCHES, 2.7)
        busy = {group: np.zeros(_TIME_BINS) for group in self._colours}
        for agent, spans in self.history.spans.items():
            busy[self._groups[agent]] += spans.mean_running(self._edges_s) * self.history.cores
        total_slots, below = sum(self.slots.values()), np.zeros(_TIME_BINS)
        for group, slots in busy.items():
            above = below + 100 * slots / total_slots
            axes.stairs(above, self._edges_s / self._unit_s, baseline=below, fill=True, color=self._colours[group])
            below = above
        axes.set(ylim=(0, max(100, below.max())), ylabel=f"busy, of {total_slots:,} slots")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.0f}%"))
        axes.grid(axis="y")
        self._set_time_axis(axes)
        self._add_legend(figure, list(self.history.spans), columns=len(COLOURS))
        return figure

    def run_times(self) -> Figure:
        figure, axes = new_chart(HALF_INCHES, 2.8)
        seconds, failed = np.maximum(self.history.tasks.seconds, _SHORTEST_S), self.history.tasks.failed
        low_s, high_s = seconds.min() * 0.95, seconds.max() * 1.05
        is_wide = high_s > 30 * low_s
        edges_s = (np.geomspace if is_wide else np.linspace)(low_s, high_s, 41)
        axes.hist([seconds[~failed], seconds[failed]], list(edges_s), stacked=True, color=[COLOURS[0], RED], rwidth=0.9)
        if is_wide:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: rounded_time(seconds)))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.set_ylabel("tasks")
        axes.grid(axis="y")
        return figure

    def _draw_bars(self, axes: Axes, agents: Sequence[str]) -> None:
        bars: list[Floats] = []
        colours: list[str] = []
        for row, agent in enumerate(agents):
            if spans := self.history.spans.get(agent):
                lanes = _lanes(spans)
                height = 0.86 / max(lanes.max() + 1, self.slots[agent] // self.history.cores)
                top, left, right = (
                    row + 0.07 + lanes * height,
                    spans.starts_s / self._unit_s,
                    spans.ends_s / self._unit_s,
                )
                right = np.maximum(right, left + np.ptp(self._edges_s) / self._unit_s / 1000)  # or it would not show
                corners = [(left, top), (right, top), (right, top + height), (left, top + height)]
                bars.extend(np.transpose(corners, (2, 0, 1)))
                colours += [RED if failed else self._colour(agent) for failed in spans.failed]
        is_dense = max(map(len, self.history.spans.values())) > _TIME_BINS
        axes.add_collection(
            PolyCollection(
                bars, facecolors=colours, edgecolors="white", linewidths=0 if is_dense else 0.3, rasterized=True
            )
        )

    def _draw_shades(self, axes: Axes, agents: Sequence[str]) -> None:
        """A row is one agent, or the mean of several where there are more agents than pixels."""
        rows = min(len(agents), _MAX_ROWS)
        inks, sharers = np.zeros((rows, _TIME_BINS, 3)), np.zeros((rows, 1, 1))
        has_failure = np.zeros((rows, _TIME_BINS), dtype=bool)
        for position, agent in enumerate(agents):
            row = position * rows // len(agents)
            sharers[row] += 1
            if spans := self.history.spans.get(agent):
                share = np.clip(spans.mean_running(self._edges_s) * self.history.cores / self.slots[agent], 0, 1)
                share = np.maximum(share, _FAINTEST * (np.histogram(spans.starts_s, self._edges_s)[0] > 0))
                inks[row] += share[:, None] * (1 - np.array(to_rgb(self._colour(agent))))
                has_failure[row] |= np.histogram(spans.ends_s[spans.failed], self._edges_s)[0] > 0
        # Failures take only a strip of a row, so that many of them do not hide how busy it was.
        strips = max(1, min(4, _MAX_ROWS // rows))
        pixels = np.repeat(1 - inks / sharers, strips, axis=0)
        pixels[strips - 1 :: strips][has_failure] = to_rgb(RED)
        first, last = self._edges_s[[0, -1]] / self._unit_s
        axes.imshow(pixels.clip(0, 1), extent=(first, last, len(agents), 0), aspect="auto", interpolation="nearest")
        if len(agents) <= _MAX_NAMES:
            axes.hlines(range(1, len(agents)), first, last, colors="white", linewidths=1.5)

    def _set_time_axis(self, axes: Axes) -> None:
        axes.set(xlim=self._edges_s[[0, -1]] / self._unit_s, xlabel=f"time since the submission, {self._unit}")

    def _colour(self, agent: str) -> str:
        return self._colours[self._groups[agent]]

    def _add_legend(self, figure: Figure, agents: Sequence[str], columns: int) -> None:
        present = {self._groups[agent] for agent in agents}
        shown = {group: colour for group, colour in self._colours.items() if group in present}
        if self.has_several_sites:
            patches = [Patch(color=colour) for colour in shown.values()]
            labels = [clipped(group, 16) for group in shown]
            figure.legend(patches, labels, loc="outside upper left", ncols=columns, handlelength=0.9, columnspacing=1.2)

    def _largest(self, groups: Mapping[str, str]) -> dict[str, str]:
        """Each agent's group, with those that did least merged so that the colours suffice."""
        tasks = Counter(dict.fromkeys(groups.values(), 0))
        for agent, spans in self.history.spans.items():
            tasks[groups[agent]] += len(spans)
        kept = dict(tasks.most_common(len(COLOURS) - (len(tasks) > len(COLOURS))))
        in_order = sorted(groups, key=lambda agent: groups[agent] not in kept)
        return {agent: groups[agent] if groups[agent] in kept else _OTHERS for agent in in_order}


def _lanes(spans: Spans) -> Floats:
    """For each span, a lane in which it overlaps no other."""
    lanes, starts_s, ends_s = np.zeros(len(spans)), spans.starts_s, spans.ends_s
    free_at: list[tuple[float, int]] = []
    for span in np.argsort(starts_s):
        lane = heapq.heappop(free_at)[1] if free_at and free_at[0][0] <= starts_s[span] + _SHORTEST_S else len(free_at)
        heapq.heappush(free_at, (ends_s[span], lane))
        lanes[span] = lane
    return lanes
