"""What came of applying results, in words for the user."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bagflow.errors import StorageError
from bagflow.results.steps import Problem
from bagflow_common.text import counted

_LINES_SHOWN = 10


@dataclass(slots=True)
class Applied:
    """What came of applying one result. Paths are relative to the directory, or absolute outside it."""

    task: int
    paths: list[bytes] = field(default_factory=list)  # where the task's files are
    restored: list[bytes] = field(default_factory=list)  # the files that had gone missing and were put back
    problems: list[Problem] = field(default_factory=list)
    failure: str = ""  # why no change was made; another try may work

    def error(self) -> StorageError | None:
        summary = Summary()
        summary.add([self])
        if (error := summary.error()) and not self.failure and all(problem.aside for problem in self.problems):
            error.conflicts = {os.fsdecode(problem.path): os.fsdecode(problem.aside) for problem in self.problems}
        return error


class _Lines:
    """Counts the lines that tasks add to one list, and keeps the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._counts: dict[int, int] = {}  # by task
        self._first: list[tuple[int, str]] = []

    def replace(self, task: int, lines: Sequence[str]) -> None:
        """A task's lines replace its earlier lines, since a retry reports the task again."""
        if task in self._counts:
            self.count -= self._counts.pop(task)
            self._first = [entry for entry in self._first if entry[0] != task]
        if lines:
            self.count += len(lines)
            self._counts[task] = len(lines)
            self._first += [(task, line) for line in lines[: _LINES_SHOWN - len(self._first)]]

    def under(self, heading: str) -> list[str]:
        rest = [f"and {self.count - len(self._first):,} more"] * (self.count > len(self._first))
        return ["\n  ".join([heading, *(line for _, line in self._first), *rest])] if self.count else []


class Summary:
    """Collects the conflicts and failures of many results into a few lines."""

    def __init__(self) -> None:
        self._conflicts, self._set_aside, self._restored, self._failures = _Lines(), _Lines(), _Lines(), _Lines()

    def add(self, outcomes: Iterable[Applied]) -> None:
        for outcome in outcomes:
            task = outcome.task
            self._failures.replace(task, [f"task {task}: {outcome.failure}"] if outcome.failure else [])
            self._set_aside.replace(task, [_line(task, each) for each in outcome.problems if not each.is_conflict])
            if conflicts := [_line(task, each) for each in outcome.problems if each.is_conflict]:
                self._conflicts.replace(task, conflicts)
            if outcome.restored:
                self._restored.replace(task, [_printable(path) for path in outcome.restored])

    def notes(self) -> list[str]:
        """What the user should know, though nothing went wrong."""
        return [
            *self._restored.under(f"put back {counted(self._restored.count, 'file')}:"),
            *self._set_aside.under(f"set aside {counted(self._set_aside.count, 'file')}:"),
        ]

    def error(self) -> StorageError | None:
        files = counted(self._conflicts.count, "file")
        paragraphs = [
            *self._conflicts.under(f"could not change {files} as the tasks did; nothing is lost:"),
            *self._failures.under("could not bring back the files of these tasks:"),
        ]
        return StorageError("\n".join(paragraphs)) if paragraphs else None


def _line(task: int, problem: Problem) -> str:
    where = f"; the task's version is {_printable(problem.aside)}" if problem.aside else ""
    return f"{_printable(problem.path)} of task {task}: {problem.reason}{where}"


def _printable(path: bytes) -> str:
    name = os.fsdecode(path)
    return name if name.isprintable() else repr(name)
