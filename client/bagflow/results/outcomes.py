"""What came of applying results, in words for the user."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bagflow.errors import StorageError
from bagflow.results.steps import Problem

_SHOWN = 10


@dataclass(slots=True)
class Applied:
    """What came of applying one result. Paths are relative to the directory, or absolute outside it."""

    task: int
    paths: list[bytes] = field(default_factory=list)  # where the task's files are
    restored: list[bytes] = field(default_factory=list)  # those that had gone missing and were put back
    problems: list[Problem] = field(default_factory=list)
    failure: str = ""  # why none of its changes was made; applying it again may work

    def error(self) -> StorageError | None:
        summary = Summary()
        summary.add([self])
        return summary.error()


class _Lines:
    """The first few of many."""

    def __init__(self) -> None:
        self.count = 0
        self._counts: dict[int, int] = {}  # by task
        self._first: list[tuple[int, str]] = []

    def replace(self, task: int, lines: Sequence[str]) -> None:
        """A task may be reported again, as after a retry."""
        if task in self._counts:
            self.count -= self._counts.pop(task)
            self._first = [entry for entry in self._first if entry[0] != task]
        if lines:
            self.count += len(lines)
            self._counts[task] = len(lines)
            self._first += [(task, line) for line in lines[: _SHOWN - len(self._first)]]

    def under(self, heading: str) -> list[str]:
        rest = [f"and {self.count - len(self._first):,} more"] * (self.count > len(self._first))
        return ["\n  ".join([heading, *(line for _, line in self._first), *rest])] if self.count else []

    def files(self) -> str:
        return f"{self.count:,} file{'s' * (self.count != 1)}"


class Summary:
    """Collects the conflicts and failures of many results into a few lines."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._conflicts, self._set_aside, self._restored, self._failures = _Lines(), _Lines(), _Lines(), _Lines()

    def add(self, outcomes: Iterable[Applied]) -> None:
        for outcome in outcomes:
            task = outcome.task
            self._failures.replace(task, [f"task {task}: {outcome.failure}"] if outcome.failure else [])
            self._set_aside.replace(task, [_line(task, each) for each in outcome.problems if not each.is_conflict])
            if conflicts := [_line(task, each) for each in outcome.problems if each.is_conflict]:
                self._conflicts.replace(task, conflicts)
            if outcome.restored:
                self._restored.replace(task, [_shown(path) for path in outcome.restored])

    def notes(self) -> list[str]:
        """What the user should know, though nothing went wrong."""
        return [
            *self.warnings,
            *self._restored.under(f"put back {self._restored.files()}:"),
            *self._set_aside.under(f"set aside {self._set_aside.files()}:"),
        ]

    def error(self) -> StorageError | None:
        paragraphs = [
            *self._conflicts.under(f"could not change {self._conflicts.files()} as the tasks did; nothing is lost:"),
            *self._failures.under("could not bring back the files of these tasks:"),
        ]
        return StorageError("\n".join(paragraphs)) if paragraphs else None


def _line(task: int, problem: Problem) -> str:
    where = f"; the task's version is {_shown(problem.aside)}" if problem.aside else ""
    return f"{_shown(problem.path)} of task {task}: {problem.reason}{where}"


def _shown(path: bytes) -> str:
    name = os.fsdecode(path)
    return name if name.isprintable() else repr(name)
