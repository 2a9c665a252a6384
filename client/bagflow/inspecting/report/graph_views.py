"""The report's chart and tables of steps."""

import math
from collections.abc import Iterator

from matplotlib.figure import Figure

from bagflow.inspecting.report.drawing import (
    COLOURS,
    INK,
    WIDE_INCHES,
    new_chart,
)
from bagflow.inspecting.report.graph import TaskGraph
from bagflow.inspecting.report.wording import clipped, rounded_time, time_unit

_LINKS_SHOWN = 20
_MAX_BARS = 2000


class GraphViews:
    """Shows a graph of two or more steps."""

    def __init__(self, graph: TaskGraph) -> None:
        self.path = graph.longest_path()
        self.path_s = sum(link.run.seconds for link in self.path)
        self._graph = graph
        self._rows = graph.rows()
        self._first_s = min(row.started_s for row in self._rows)
        self.elapsed_s = max(row.ended_s for row in self._rows) - self._first_s

    def step_rows(self) -> Iterator[list[str]]:
        for step in self._rows:
            counts = (step.tasks, step.succeeded, step.tasks - step.succeeded - step.skipped, step.skipped)
            times_s = (step.started_s - self._first_s, step.ended_s - self._first_s, step.busy_s)
            times = [rounded_time(it) if it else "0" for it in times_s] if step.started_s < math.inf else [""] * 3
            yield [step.name, step.after, *(f"{count:,}" if count else "" for count in counts), *times]

    def path_rows(self) -> Iterator[list[str]]:
        """A long path is shown by its longest tasks."""
        longest = sorted(range(len(self.path)), key=lambda index: -self.path[index].run.seconds)[:_LINKS_SHOWN]
        for index in sorted(longest):
            step, task, run = self.path[index]
            before = self.path[index - 1].run
            waited = rounded_time(max(0.0, run.started_s - before.started_s - before.seconds)) if index else ""
            name = self._graph.task_names[task - 1] if self._graph.task_names else str(task)
            yield [self._graph.steps[step].name, name, run.agent, waited, rounded_time(run.seconds)]

    def chart(self) -> Figure:
        figure, axes = new_chart(WIDE_INCHES, 0.9 + 0.28 * max(4, len(self._rows)))
        unit, unit_s = time_unit(self.elapsed_s)
        thinnest_s = self.elapsed_s / 1000
        for row, step in enumerate(self._rows):
            if step.started_s < math.inf:
                width_s = max(thinnest_s, step.ended_s - step.started_s)
                axes.barh(row, width_s / unit_s, 0.7, (step.started_s - self._first_s) / unit_s, color=COLOURS[4])
        drawn = self.path[:: math.ceil(len(self.path) / _MAX_BARS)]
        starts = [(link.run.started_s - self._first_s) / unit_s for link in drawn]
        ends = [start + max(thinnest_s, link.run.seconds) / unit_s for start, link in zip(starts, drawn, strict=True)]
        rows = [link.step // self._graph.steps_per_row for link in drawn]
        axes.hlines(rows, starts, ends, color=INK, linewidth=4, rasterized=True)
        axes.set_yticks(range(len(self._rows)), [clipped(step.name) for step in self._rows])
        axes.set(ylim=(len(self._rows) - 0.4, -0.6), xlabel=f"since the first task started, {unit}")
        axes.grid(axis="x")
        return figure
