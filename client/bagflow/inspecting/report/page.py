"""Puts the page together. It has no script, and its policy forbids the browser to fetch anything."""

import os
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from bagflow.errors import InputError
from bagflow.inspecting.report.charts import Charts
from bagflow.inspecting.report.drawing import as_svg, house_style
from bagflow.inspecting.report.graph_views import GraphViews
from bagflow.inspecting.report.history import BagHistory
from bagflow.inspecting.report.templating import environment
from bagflow.inspecting.report.wording import rounded_time, values_line

_TEMPLATES = environment("bagflow.inspecting.report")
_TEMPLATES.filters["svg"] = lambda figure: Markup(as_svg(figure))  # matplotlib escapes the words in a chart


def write_page(history: BagHistory, path: str | os.PathLike[str]) -> None:
    page = render(history)
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def render(history: BagHistory) -> str:
    charts = Charts(history)
    slowest = [
        [span.task, rounded_time(span.seconds), span.agent, _values(history.columns, span.values)]
        for span in sorted(history.slowest, key=lambda span: -span.seconds)
    ]
    with house_style():
        return _TEMPLATES.get_template("report.html").render(
            title=history.title,
            subtitle=history.subtitle,
            history=history,
            charts=charts,
            figures=_figures(charts),
            slowest=slowest,
            graph=GraphViews(history.graph) if len(history.graph.steps) > 1 else None,
            failures=list(_failure_rows(history)),
        )


def _figures(charts: Charts) -> dict[str, str]:
    history = charts.history
    figures = {"tasks": f"{sum(history.counts.values()):,}"}
    figures |= {state: f"{count:,}" for state, count in history.counts.items() if count or state == "succeeded"}
    if history.spans:
        first_s, last_s = history.period_s
        busy_s = sum(spans.seconds.sum() for spans in history.spans.values()) * history.cores
        figures["elapsed"] = rounded_time(last_s - first_s)
        figures["utilization"] = f"{busy_s / ((last_s - first_s) * sum(charts.slots.values())):.0%}"
        figures["agents used"] = f"{len(history.spans):,}"
    return figures


def _failure_rows(history: BagHistory) -> Iterator[list[str]]:
    for group in history.failures:
        heading = [f"{group.count:,}", group.cause, group.advice]
        for example in group.examples:
            which = f"task {example.task}" + (f" on {example.agent}" if example.agent else "")
            yield [*heading, which, example.command or "", example.last_words or ""]
            heading = [""] * len(heading)


def _values(columns: Sequence[str], values: Sequence[bytes]) -> str:
    return values_line(dict(zip(columns, map(os.fsdecode, values), strict=False)))
