"""Commits a bag's results, by way of its graph if it has one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from bagflow_agent.core.keeping.beacons import Beacons
from bagflow_agent.core.keeping.tasks.results import PendingResults
from bagflow_agent.core.keeping.tasks.voiding import Voiding
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.bag_pb2 import Head, Result, Task

if TYPE_CHECKING:
    from bagflow_agent.core.keeping.graph.graph import TaskGraph


class Recorder:
    """Builds the graph once a task has parents, and has early results looked at again whenever it learns more."""

    def __init__(
        self,
        context: Context,
        replica: Replica,
        journal: Journal,
        window: Window,
        results: PendingResults,
        voiding: Voiding,
        beacons: Beacons,
    ) -> None:
        self.graph: TaskGraph | None = None
        self._context = context
        self._replica = replica
        self._journal = journal
        self._window = window
        self._results = results
        self._voiding = voiding
        self._beacons = beacons

    def appended(self, tasks: Sequence[Task]) -> None:
        if (graph := self._graph_if_needed()) is not None:
            graph.append(tasks)

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        if (graph := self._graph_if_needed()) is None:
            self._window.tasks_read(tasks)
        else:
            graph.tasks_read(tasks)
            self._reconsider()

    def values_read(self, results: Sequence[Result]) -> None:
        if self.graph is not None:
            self.graph.values_read(results)
            self._reconsider()

    def merged(self, heads: Sequence[Head]) -> None:
        if self.graph is not None:
            self.graph.merged(heads)
            self._reconsider()

    def step(self, may_commit: bool) -> bool:
        """Returns whether it has committed results."""
        if (graph := self._graph_if_needed()) is not None:
            graph.step()
        if not (may_commit and self._results.commit(graph.sort_results if graph else None)):
            return False
        self._window.settle()
        if graph is not None:
            graph.step()
        return True

    def check_invariants(self) -> None:
        self._results.check_invariants()
        if self.graph is not None:
            self.graph.check_invariants()

    def _graph_if_needed(self) -> "TaskGraph | None":
        if self.graph is None and self._replica.state.dependent:
            # Most agents never see a graph, and start sooner without its code.
            from bagflow_agent.core.keeping.graph.graph import TaskGraph

            self.graph = TaskGraph(self._context, self._replica, self._journal, self._window, self._voiding)
            self._beacons.await_results()
        return self.graph

    def _reconsider(self) -> None:
        self._results.reconsider()
        self._context.wake(self._replica.bag)
