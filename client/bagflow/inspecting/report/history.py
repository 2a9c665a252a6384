"""What a report shows, whether it comes from a real mesh or a simulated one."""

import heapq
import itertools
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagflow.inspecting.records import FailureGroup, Link
from bagflow.inspecting.report.graph import TaskGraph

Floats = NDArray[np.float64]
SLOWEST_SHOWN = 8


class AgentFacts(NamedTuple):
    """What the charts need to know of an agent."""

    slots: int
    site: str | None


class TaskSpan(NamedTuple):
    """When and where the attempt ran that gave a task its result."""

    seconds: float
    task: str
    agent: str
    started_s: float  # since the submission
    has_succeeded: bool
    values: Sequence[bytes]


class Spans:
    """The times of many tasks' spans, packed into 17 bytes each."""

    def __init__(self) -> None:
        self._starts_s, self._seconds, self._failed = array("d"), array("d"), array("b")

    def __len__(self) -> int:
        return len(self._starts_s)

    def add(self, span: TaskSpan) -> None:
        self._starts_s.append(span.started_s)
        self._seconds.append(span.seconds)
        self._failed.append(not span.has_succeeded)

    @property
    def starts_s(self) -> Floats:
        return np.frombuffer(self._starts_s)

    @property
    def seconds(self) -> Floats:
        return np.frombuffer(self._seconds)

    @property
    def ends_s(self) -> Floats:
        return self.starts_s + self.seconds

    @property
    def failed(self) -> NDArray[np.bool_]:
        return np.frombuffer(self._failed, dtype=np.bool_)

    def quantile_s(self, share: float) -> float:
        return float(np.quantile(self.seconds, share))

    def most_at_once(self) -> int:
        ended = np.searchsorted(np.sort(self.ends_s), np.sort(self.starts_s), side="right")
        return int((np.arange(1, len(self) + 1) - ended).max(initial=1))

    def mean_running(self, edges_s: Floats) -> Floats:
        return mean_running(self.starts_s, self.ends_s, np.ones(len(self)), edges_s)


def mean_running(starts_s: Floats, ends_s: Floats, weights: Floats, edges_s: Floats) -> Floats:
    """The exact mean number of running tasks between each two edges, where a span stands for `weights` tasks."""
    busy_s = _time_since(starts_s, weights, edges_s) - _time_since(ends_s, weights, edges_s)
    return np.diff(busy_s) / np.diff(edges_s)


def _time_since(events_s: Floats, weights: Floats, moments_s: Floats) -> Floats:
    """At each moment, the weighted sum of the ages of the events before it."""
    order = np.argsort(events_s)
    before = np.searchsorted(events_s[order], moments_s)
    counts, sums_s = (np.concatenate(([0.0], np.cumsum(it[order])))[before] for it in (weights, weights * events_s))
    ages_s: Floats = counts * moments_s - sums_s
    return ages_s


@dataclass(slots=True)
class BagHistory:
    """A bag's agents, counts and spans, gathered task by task."""

    title: str
    subtitle: str
    agents: dict[str, AgentFacts]
    links: Sequence[Link]
    counts: dict[str, int]  # of tasks, by state
    columns: Sequence[str]
    cores: int = 1  # of each task, or of each of its ranks
    ended_s: float = 0.0  # when the bag ended, if that is after its last span
    notes: list[str] = field(default_factory=list)
    failures: list[FailureGroup] = field(default_factory=list)
    other_failures: int = 0  # in none of those groups
    graph: TaskGraph = field(default_factory=TaskGraph)  # with the steps before the bag
    tasks: Spans = field(default_factory=Spans)
    ran: Counter[str] = field(default_factory=Counter)  # tasks, by the agent that their result names
    spans: dict[str, Spans] = field(default_factory=dict)  # by agent, with a span for each rank
    moves: Counter[tuple[str, str]] = field(default_factory=Counter)  # by giver and receiver
    slowest: list[TaskSpan] = field(default_factory=list)  # a heap

    def add(self, span: TaskSpan, route: Sequence[str], ranks: Sequence[str] = ()) -> None:
        """`route` names the agents that passed the task on, and `ranks` the agent of each rank."""
        self.tasks.add(span)
        self.ran[span.agent] += 1
        for agent in ranks or [span.agent]:  # a rank holds its slots until the whole task has ended
            if agent not in self.spans:
                self.spans[agent] = Spans()
            self.spans[agent].add(span)
        if route:
            self.moves.update(itertools.pairwise([*route, span.agent]))
        if len(self.slowest) < SLOWEST_SHOWN:
            heapq.heappush(self.slowest, span)
        elif span.seconds > self.slowest[0].seconds:
            heapq.heapreplace(self.slowest, span)

    def slots(self, agent: str) -> int:
        """An agent that has left is taken to have had as many slots as it was seen to use."""
        known = self.agents[agent].slots if agent in self.agents else 0
        return known or (self.spans[agent].most_at_once() * self.cores if agent in self.spans else 0)

    @property
    def period_s(self) -> tuple[float, float]:
        """The time that the charts cover. It begins before 0 only where an agent's clock is behind the keeper's."""
        first_s = min([0.0, *(float(spans.starts_s.min()) for spans in self.spans.values())])
        return first_s, max(
            [first_s + 1e-6, self.ended_s, *(float(spans.ends_s.max()) for spans in self.spans.values())]
        )
