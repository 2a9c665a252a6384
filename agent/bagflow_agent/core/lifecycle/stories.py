"""Records what happens to every task, so that a failed check can retell how one task got where it is."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from pyroaring import BitMap

from bagflow_agent.core.lifecycle.table import Event, State

REMEMBERED_TRANSITIONS = 200_000


class Transition(NamedTuple):
    """One event that moved some tasks from one state to another."""

    at: float
    agent: str
    bag: str
    tasks: BitMap
    event: Event
    source: State
    target: State


class Stories:
    """The latest transitions of all the nodes that share this record. The daemon keeps none."""

    def __init__(self) -> None:
        self._transitions: deque[Transition] = deque(maxlen=REMEMBERED_TRANSITIONS)

    def record(
        self, at: float, agent: str, bag: str, tasks: Iterable[int], event: Event, source: State, target: State
    ) -> None:
        self._transitions.append(Transition(at, agent, bag, BitMap(tasks), event, source, target))

    def of(self, bag: str, task: int) -> list[Transition]:
        return [it for it in self._transitions if it.bag == bag and task in it.tasks]

    def tell(self, bag: str, task: int) -> list[str]:
        return [f"{it.at:10.3f} s  {it.agent}  {it.event}: {it.source} -> {it.target}" for it in self.of(bag, task)]
