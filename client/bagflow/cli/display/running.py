"""What `results --running` prints."""

from __future__ import annotations

from collections.abc import Sequence

import bagflow
from bagflow.cli.display import tables

_FIELDS = ("agent", "seconds", "overdue")


def print_running(tasks: Sequence[bagflow.RunningTask], columns: Sequence[str], *, as_json: bool, as_csv: bool) -> None:
    if as_json:
        tables.print_json(tasks)
    elif as_csv:
        names = [f"values.{name}" if name in ("task", *_FIELDS) or name.isdigit() else name for name in columns]
        tables.print_csv(["task", *names, *_FIELDS])
        for it in tasks:
            tables.print_csv([it.task, *map(it.values.get, columns), *(getattr(it, field) for field in _FIELDS)])
    else:
        tables.TextTable("TASK AGENT SECONDS OVERDUE VALUES").print(
            [it.task, it.agent, f"{it.seconds:.1f}", "yes" if it.overdue else "no", " ".join(it.values.values())]
            for it in tasks
        )
