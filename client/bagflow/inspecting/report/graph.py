"""The steps of a pipeline or of a graph of calls, and the longest path through their tasks."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Deeper graphs have neighbouring steps merged.
MAX_STEPS_SHOWN = 30


class Run(NamedTuple):
    """When and where a task ran."""

    started_s: float
    seconds: float
    agent: str


@dataclass(slots=True)
class Step:
    """A bag of a pipeline, or the tasks at one depth of a graph."""

    name: str
    after: str = ""
    tasks: int = 0
    succeeded: int = 0
    skipped: int = 0
    started_s: float = math.inf
    ended_s: float = -math.inf
    busy_s: float = 0.0

    def absorb(self, other: "Step") -> None:
        self.tasks += other.tasks
        self.succeeded += other.succeeded
        self.skipped += other.skipped
        self.busy_s += other.busy_s
        self.started_s, self.ended_s = min(self.started_s, other.started_s), max(self.ended_s, other.ended_s)


class Link(NamedTuple):
    """One task on the longest path."""

    step: int
    task: int
    run: Run


@dataclass(slots=True)
class TaskGraph:
    """Gathers finished tasks, each after its parents, in a few dozen bytes apiece. `add` returns a task's place."""

    steps: list[Step] = field(default_factory=list)
    task_names: Sequence[str] = ()  # by number from 1, if tasks have names
    _path_s: "array[float]" = field(default_factory=lambda: array("d"))  # the longest that ends with each task
    _times_s: "array[float]" = field(default_factory=lambda: array("d"))  # two for each
    _facts: "array[int]" = field(default_factory=lambda: array("i"))  # four for each
    _agents: dict[str, int] = field(default_factory=dict)

    def add(self, step: int | None, task: int, parents: Sequence[int], state: str, run: Run | None) -> int:
        """`parents` are places. Without a `step`, the task's is one beyond that of its deepest parent."""
        if step is None:
            step = 1 + max((self._facts[4 * parent] for parent in parents), default=-1)
            if step == len(self.steps):
                self.steps.append(Step(str(step + 1)))
        own = self.steps[step]
        own.tasks += 1
        own.succeeded += state == "succeeded"
        own.skipped += state == "skipped"
        if run:
            own.started_s = min(own.started_s, run.started_s)
            own.ended_s = max(own.ended_s, run.started_s + run.seconds)
            own.busy_s += run.seconds
        before = self.longest_of(parents)
        self._path_s.append((self._path_s[before] if parents else 0.0) + (run.seconds if run else 0.0))
        self._times_s.extend(run[:2] if run else (0.0, 0.0))
        self._facts.extend((step, task, before, self._agents.setdefault(run.agent, len(self._agents)) if run else -1))
        return len(self._path_s) - 1

    def longest_of(self, places: Sequence[int]) -> int:
        """The place at which the longest path ends, or -1 if there are none."""
        return max(places, key=self._path_s.__getitem__, default=-1)

    def longest_path(self) -> list[Link]:
        """The chain of tasks that took the most time in all, without those that did not run."""
        path, agents, place = [], list(self._agents), self.longest_of(range(len(self._path_s)))
        while place >= 0:
            started_s, seconds = self._times_s[2 * place : 2 * place + 2]
            step, task, place, agent = self._facts[4 * place : 4 * place + 4]
            if agent >= 0:
                path.append(Link(step, task, Run(started_s, seconds, agents[agent])))
        return path[::-1]

    @property
    def steps_per_row(self) -> int:
        return math.ceil(len(self.steps) / MAX_STEPS_SHOWN)

    def rows(self) -> list[Step]:
        if (size := self.steps_per_row) == 1:
            return self.steps
        rows = []
        for group in (self.steps[start : start + size] for start in range(0, len(self.steps), size)):
            rows.append(Step(" to ".join(dict.fromkeys((group[0].name, group[-1].name)))))
            for step in group:
                rows[-1].absorb(step)
        return rows
