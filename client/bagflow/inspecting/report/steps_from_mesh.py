"""Reads the graph that a real bag is, or is the end of."""

from array import array
from collections.abc import Sequence

from bagflow.inspecting.records import TASK_STATES
from bagflow.inspecting.report.graph import Run, Step, TaskGraph
from bagflow.transport.remote import RemoteBag
from bagflow_common.text import listing
from bagflow_proto.v1.client_pb2 import Row


class GraphReader:
    """Takes the rows of one bag after another, each in task order and parents first."""

    def __init__(self, origin_unix_s: float) -> None:
        self.graph = TaskGraph()
        self._origin_unix_s = origin_unix_s
        self._places: dict[str, array[int]] = {}  # by bag and then by task; -1 for a task that has not finished
        self._own = array("i")
        self._step: int | None = None
        self._paired: list[array[int]] = []
        self._awaited: list[int] = []

    def begin(self, bag: RemoteBag, *, is_step: bool) -> None:
        """The bag is one step, or else its tasks are sorted into steps by their depth."""
        self._own = self._places[bag.id] = array("i", [-1])
        known = [(parent, self._places[parent.bag]) for parent in bag.spec.after if parent.bag in self._places]
        self._paired = [places for parent, places in known if parent.each]
        whole = [place for parent, places in known if not parent.each for place in places if place >= 0]
        self._awaited = [self.graph.longest_of(whole)] if whole else []
        if is_step:
            after = listing([f"{'each of ' * parent.each}{parent.name or parent.bag}" for parent in bag.spec.after])
            self._step = len(self.graph.steps)
            self.graph.steps.append(Step(bag.spec.name or bag.id, after if bag.spec.after else ""))

    def add(self, rows: Sequence[Row]) -> None:
        own = self._own
        for row in rows:
            result, number = row.result, row.task.number
            own.extend([-1] * (number - len(own)))
            places = [own[parent] for parent in row.task.after]
            places += (paired[number] for paired in self._paired if number < len(paired))
            has_run = result.HasField("started_unix_s") and not result.reused
            run = Run(result.started_unix_s - self._origin_unix_s, result.seconds, result.agent) if has_run else None
            parents = [*self._awaited, *(place for place in places if place >= 0)]
            own.append(self.graph.add(self._step, number, parents, TASK_STATES[result.state], run))
