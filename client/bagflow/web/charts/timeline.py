"""A bag's timeline: a bar for each run while there are few, and otherwise how many ran at each site."""

import heapq
import math
from typing import NamedTuple

import numpy as np

from bagflow.inspecting.report.geography import GONE, natural_order
from bagflow.inspecting.report.history import mean_running
from bagflow.web.charts.mesh_map import site_colours
from bagflow.web.watching.mesh import Snapshot
from bagflow_proto.v1.browsing_pb2 import RunSample
from bagflow_proto.v1.client_pb2 import BagStatus

WIDTH, HEIGHT = 1000, 100  # of the drawing, which the page stretches
_MAX_BARS, _MAX_AGENTS, _MAX_LANES = 1200, 32, 160
_BINS = 125
_MAX_BANDS = 8
_MAX_TICKS = 6
_THINNEST_BAR = 1.5
_TICK_STEPS_S = (
    *(0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440)),
)


class Bar(NamedTuple):
    """One run."""

    task: int
    state: str
    seconds: float
    left: float
    width: float
    lane: int


class AgentRow(NamedTuple):
    """An agent's runs, in as many lanes as it ran tasks at once."""

    name: str
    colour: int | None
    lanes: int
    bars: list[Bar]


class Band(NamedTuple):
    """A site's running tasks, stacked on those of the sites before it."""

    site: str
    colour: int | None
    path: str


class Timeline:
    """It has `rows` or `bands`, or neither if no task has started. Time begins with the first start."""

    def __init__(self, sample: RunSample, status: BagStatus, status_unix_s: float, snapshot: Snapshot) -> None:
        self.rows: list[AgentRow] = []
        self.bands: list[Band] = []
        self._snapshot, self._colours = snapshot, site_colours(snapshot.sites)
        positions = {name: position for position, name in enumerate(sample.agent_names)}
        live = [(share.agent, each) for share in status.shares for each in share.running_details]
        self._agents = np.array([*sample.agents, *(positions.setdefault(name, len(positions)) for name, _ in live)])
        self._names = list(positions)
        if not len(self._agents):
            return
        starts = np.array([*sample.started_unix_s, *(status_unix_s - each.seconds for _, each in live)])
        self.began_unix_s = float(starts.min())
        self._starts_s = starts - self.began_unix_s
        self._seconds = np.array([*sample.seconds, *(each.seconds for _, each in live)])
        self._weights = np.array([*sample.weights, *[1.0] * len(live)])
        self.length_s = max(1e-3, float((self._starts_s + self._seconds).max()))
        self.is_sampled = bool((self._weights != 1).any())
        if not self.is_sampled and len(starts) <= _MAX_BARS and len(positions) <= _MAX_AGENTS:
            states = [*("failed" if failed else "succeeded" for failed in sample.failed), *["running"] * len(live)]
            self.rows = self._agent_rows([*sample.tasks, *(each.task for _, each in live)], states)
        if not 0 < sum(row.lanes for row in self.rows) <= _MAX_LANES:
            self.rows, (self.bands, self.top) = [], self._site_bands()
            places = (np.array(sample.failures_unix_s) - self.began_unix_s) / self.length_s
            self.failures = (np.unique((places * _BINS).clip(0, _BINS - 1).astype(int)) * WIDTH // _BINS).tolist()

    @property
    def ticks(self) -> list[tuple[str, float]]:
        """The place of each as a percentage, and its time."""
        days_s = 86400 * math.ceil(self.length_s / 86400 / _MAX_TICKS)
        step_s = next((step for step in _TICK_STEPS_S if self.length_s / step <= _MAX_TICKS), days_s)
        times_s = (count * step_s for count in range(int(0.95 * self.length_s / step_s) + 1))
        return [(f"{100 * time_s / self.length_s:.2f}%", time_s) for time_s in times_s]

    def _agent_rows(self, tasks: list[int], states: list[str]) -> list[AgentRow]:
        bars: dict[str, list[Bar]] = {name: [] for name in self._names}
        busy: dict[str, list[tuple[float, int]]] = {name: [] for name in self._names}  # heaps of lanes by their end
        scale = WIDTH / self.length_s
        for at in np.argsort(self._starts_s, kind="stable"):
            name, start_s, seconds = self._names[self._agents[at]], float(self._starts_s[at]), float(self._seconds[at])
            lanes = busy[name]
            # A running task's start is known only roughly, so it may seem to begin before its slot was free.
            slack_s = 0.5 if states[at] == "running" else 1e-3
            lane = heapq.heappop(lanes)[1] if lanes and lanes[0][0] <= start_s + slack_s else len(lanes)
            heapq.heappush(lanes, (math.inf if states[at] == "running" else start_s + seconds, lane))
            width = max(_THINNEST_BAR, seconds * scale - 1)
            bars[name].append(Bar(tasks[at], states[at], seconds, min(start_s * scale, WIDTH - width), width, lane))
        site_of = self._snapshot.site_of
        names = [*(name for name in site_of if name in bars), *sorted(bars.keys() - site_of.keys(), key=natural_order)]
        return [AgentRow(it, self._colours.get(site_of.get(it, GONE)), len(busy[it]), bars[it]) for it in names]

    def _site_bands(self) -> tuple[list[Band], float]:
        """The bands, and the number of tasks at the top of the chart."""
        sites = np.array([self._snapshot.site_of.get(name, GONE) for name in self._names], dtype=object)
        edges_s, running = np.linspace(0, self.length_s, _BINS + 1), {}
        for site in (*self._snapshot.sites, GONE):
            if (its := (sites == site)[self._agents]).any():
                starts_s = self._starts_s[its]
                running[site] = mean_running(starts_s, starts_s + self._seconds[its], self._weights[its], edges_s)
        if len(running) > _MAX_BANDS:
            smallest = sorted(running, key=lambda site: -running[site].sum())[_MAX_BANDS - 1 :]
            running[f"({len(smallest)} others)"] = np.sum([running.pop(site) for site in smallest], axis=0)
        heights = np.cumsum([np.zeros(_BINS), *running.values()], axis=0)
        top = _round_up(float(heights.max()))
        xs, ys = np.linspace(0, WIDTH, _BINS), HEIGHT * (1 - heights / top)
        lines = [[f"{x:.0f} {y:.1f}" for x, y in zip(xs, each, strict=True)] for each in ys]
        bands = [
            Band(site, self._colours.get(site), f"M{' '.join([*lines[at + 1], *reversed(lines[at])])}Z")
            for at, site in enumerate(running)
        ]
        return bands, top


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(max(value, 1e-3)))
    return next(step * power for step in (1, 2, 3, 4, 6, 8, 10, 12) if step * power >= value * 1.02)
