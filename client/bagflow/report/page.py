"""Puts the page together. It has no script, and its policy forbids the browser to fetch anything."""

import html
import os
from collections.abc import Sequence
from importlib import resources

import numpy as np

from bagflow.errors import InputError
from bagflow.report.charts import MAX_AGENTS_DRAWN, Charts
from bagflow.report.drawing import as_svg, clipped, house_style, rounded_time
from bagflow.report.history import History
from bagflow_common.text import counted

_CELL_CHARACTERS = 300
_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · bagflow</title>
<style>
{style}</style>
</head>
<body>
<h1>{title}</h1>
<p>{subtitle}</p>
{notes}
<dl>{figures}</dl>
<main>
{sections}
</main>
</body>
</html>
"""
_HEADINGS = {
    "overlay": "Overlay",
    "flow": "Flow of work",
    "timeline": "Timeline",
    "utilization": "Utilization",
    "run-times": "Run times",
    "slowest": "Slowest tasks",
    "failures": "Failures",
}


def write_page(history: History, path: str | os.PathLike[str]) -> None:
    page = render(history)
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None


def render(history: History) -> str:
    charts = Charts(history)
    with house_style():
        bodies = {"overlay": _overlay(charts), "failures": _failures(history)}
        bodies |= _views_of_runs(charts) if history.work else {}
    empty = _paragraph("No task of this bag has run to its end.")
    return _PAGE.format(
        title=_text(history.title),
        subtitle=_text(history.subtitle),
        style=resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8"),
        notes="".join(f'<p class="note">{_text(note)}</p>' for note in history.notes),
        figures="".join(
            f'<div class="{name}"><dt>{name}</dt><dd>{value}</dd></div>' for name, value in _figures(charts).items()
        ),
        sections="\n".join(
            f'<section id="{key}"><h2>{heading}</h2>{bodies.get(key, empty)}</section>'
            for key, heading in _HEADINGS.items()
        ),
    )


def _figures(charts: Charts) -> dict[str, str]:
    history = charts.history
    figures = {"tasks": f"{sum(history.counts.values()):,}"}
    figures |= {state: f"{count:,}" for state, count in history.counts.items() if count or state == "succeeded"}
    if history.work:
        first_s, last_s = history.span_s
        busy_s = sum(work.seconds.sum() for work in history.work.values()) * history.cores
        figures["elapsed"] = rounded_time(last_s - first_s)
        figures["utilization"] = f"{busy_s / ((last_s - first_s) * sum(charts.slots.values())):.0%}"
        figures["agents used"] = f"{len(history.work):,}"
    return figures


def _overlay(charts: Charts) -> str:
    agents, links = len(charts.history.members), len(charts.history.links)
    if not agents:
        return _paragraph("The agents that ran the bag are gone.")
    caption = f"{counted(agents, 'agent')} and {counted(links, 'link')}."
    caption += " A sample is drawn." * (agents > MAX_AGENTS_DRAWN) + " Distance grows with latency." * bool(links)
    return _paragraph(caption) + as_svg(charts.overlay())


def _views_of_runs(charts: Charts) -> dict[str, str]:
    history = charts.history
    median_s, high_s = np.quantile(history.tasks.seconds, [0.5, 0.95])
    between = "sites, and within each" if charts.has_several_sites else "agents"
    marks = "A bar is a task." if charts.has_bars else "The deeper the colour, the more of an agent's slots were busy."
    slowest = [
        [run.task, rounded_time(run.seconds), run.agent, _values(history.columns, run.values)]
        for run in sorted(history.slowest, key=lambda run: -run.seconds)
    ]
    return {
        "flow": _paragraph(f"Tasks handed over between {between}.") + as_svg(charts.flow())
        if history.moves
        else _paragraph("Every task ran on the agent that kept the bag."),
        "timeline": _paragraph(f"{marks} Failures are red.") + as_svg(charts.timeline()),
        "utilization": _paragraph("The share of slots that ran this bag's tasks.") + as_svg(charts.utilization()),
        "run-times": _paragraph(f"Half took at most {rounded_time(median_s)}, and 95% at most {rounded_time(high_s)}.")
        + as_svg(charts.run_times()),
        "slowest": _table(["Task", "Time", "Agent", "Values"], slowest),
    }


def _failures(history: History) -> str:
    if not history.failures:
        return _paragraph("No task failed.")
    rows = []
    for group in history.failures:
        heading = [f"{group.count:,}", group.cause, group.advice]
        for example in group.examples:
            which = f"task {example.task}" + (f" on {example.agent}" if example.agent else "")
            rows.append([*heading, which, example.command or "", example.last_words or ""])
            heading = [""] * len(heading)
    others = history.counts["failed"] + history.counts["lost"] - sum(group.count for group in history.failures)
    table = _table(["Tasks", "Cause", "What to try", "Example", "Its command", "Its last words"], rows)
    return table + (_paragraph(f"{others:,} more had other causes.") if others > 0 else "")


def _values(columns: Sequence[str], values: Sequence[bytes]) -> str:
    pairs = zip(columns, map(os.fsdecode, values), strict=False)
    return " ".join(value if column.isdigit() else f"{column}={value}" for column, value in pairs)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A column with nothing in it has no heading."""
    head = "".join(f"<th>{_text(name) * any(cells)}</th>" for name, *cells in zip(header, *rows, strict=True))
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def _text(text: str) -> str:
    return html.escape(clipped(text, _CELL_CHARACTERS))
