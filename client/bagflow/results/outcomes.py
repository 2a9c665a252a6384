"""What came of applying results, in words for the user."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from bagflow.errors import StorageError
from bagflow.results.steps import Problem

_SHOWN = 10


@dataclass(slots=True)
class Outcome:
    """Paths are relative to the directory, or absolute outside it."""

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
        self.first: list[str] = []

    def add(self, line: str) -> None:
        self.count += 1
        if len(self.first) < _SHOWN:
            self.first.append(line)

    def under(self, heading: str) -> list[str]:
        rest = [f"and {self.count - len(self.first):,} more"] * (self.count > len(self.first))
        return ["\n  ".join([heading, *self.first, *rest])] if self.count else []

    def files(self) -> str:
        return f"{self.count:,} file{'s' * (self.count != 1)}"


class Summary:
    def __init__(self) -> None:
        self._conflicts, self._set_aside, self._restored, self._failures = _Lines(), _Lines(), _Lines(), _Lines()

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            for problem in outcome.problems:
                line = f"{_shown(problem.path)} of task {outcome.task}: {problem.reason}"
                line += f"; the task's version is {_shown(problem.aside)}" if problem.aside else ""
                (self._conflicts if problem.is_conflict else self._set_aside).add(line)
            for path in outcome.restored:
                self._restored.add(_shown(path))
            if outcome.failure:
                self._failures.add(f"task {outcome.task}: {outcome.failure}")

    def notes(self) -> list[str]:
        """What the user should know, though nothing went wrong."""
        return [
            *self._restored.under(f"put back {self._restored.files()}:"),
            *self._set_aside.under(f"set aside {self._set_aside.files()}:"),
        ]

    def error(self) -> StorageError | None:
        paragraphs = [
            *self._conflicts.under(f"could not change {self._conflicts.files()} as the tasks did; nothing is lost:"),
            *self._failures.under("could not bring back the files of these tasks:"),
        ]
        return StorageError("\n".join(paragraphs)) if paragraphs else None


def _shown(path: bytes) -> str:
    name = os.fsdecode(path)
    return name if name.isprintable() else repr(name)
