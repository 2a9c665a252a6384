"""Takes in the results that holders report, and commits those that count."""

from collections.abc import Callable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import Fetch
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import batches, blobs_of
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import Head, Result

# Sorts results, by task, into those to write and those to ask about again. It drops the others.
SortResults = Callable[[dict[int, Result]], tuple[list[Result], dict[int, Result]]]


class PendingResults:
    """The results that the keeper has received and not yet written."""

    def __init__(self, context: Context, replica: Replica, journal: Journal) -> None:
        self._context = context
        self._replica = replica
        self._journal = journal
        self._accepted: dict[int, Result] = {}  # by task
        self._awaiting_blobs: dict[int, Result] = {}  # by ticket
        self._tasks_awaiting_blobs = BitMap()
        self._early: dict[int, Result] = {}  # by task; they came before their parents' results
        self._names_blobs = False
        self._commit_at = -NEVER

    @property
    def wake_at(self) -> float:
        return self._commit_at if self._accepted and self._context.now < self._commit_at else NEVER

    def all(self) -> list[Result]:
        return [*self._accepted.values(), *self._awaiting_blobs.values(), *self._early.values()]

    def accept(self, results: Sequence[Result]) -> None:
        """A result that names blobs waits until they are here. Meanwhile its holder goes on claiming the task."""
        any_blobs = bool(blobs_of(results=results))
        for result in results:
            blobs = blobs_of(results=[result]) if any_blobs else None
            if not blobs:
                if result.issue > self._accepted.setdefault(result.task, result).issue:
                    self._accepted[result.task] = result
            elif self._replica.state.counts(result) and result.task not in self._tasks_awaiting_blobs:
                ticket = self._context.new_ticket()
                self._awaiting_blobs[ticket] = result
                self._tasks_awaiting_blobs.add(result.task)
                self._context.outbox.ask(Fetch(self._replica.bag, ticket, blobs))

    def fetched(self, ticket: int, ok: bool) -> None:
        if (result := self._awaiting_blobs.pop(ticket, None)) is not None:
            self._tasks_awaiting_blobs.discard(result.task)
            if ok:
                self._accepted[result.task] = result
                self._names_blobs = True

    def reconsider(self) -> None:
        """More is known of the parents of the results that came early."""
        self._accepted, self._early = self._early | self._accepted, {}

    def commit(self, sort_results: SortResults | None) -> bool:
        """Returns whether it did. Results gather while the disk is busy, so quick tasks make large commits."""
        if not self._accepted or self._replica.is_writing or self._context.now < self._commit_at:
            return False
        results = list(filter(self._replica.state.counts, self._accepted.values()))
        self._accepted.clear()
        if sort_results is not None:
            early = {task: result for task, result in self._early.items() if self._replica.state.counts(result)}
            results, self._early = sort_results(early | {result.task: result for result in results})
        if self._replica.state.issues.tasks:
            for result in results:
                result.ClearField("issue")
        for batch, _ in batches(results, self._context.tuning.batch_bytes):
            self._journal.write(Head(blobs=blobs_of(results=batch) if self._names_blobs else None), results=batch)
        self._names_blobs &= bool(self._early)
        return True

    def delay_next_commit(self, eta_s: float) -> None:
        """There is no delay near the bag's end, or while new tasks may be waiting for these results."""
        state, tuning = self._replica.state, self._context.tuning
        is_unhurried = state.closed and not state.spec.max_running and eta_s > tuning.far_from_end_s
        if is_unhurried and min(len(state.finished), len(state.unfinished)) > tuning.far_from_end_tasks:
            self._commit_at = self._context.now + tuning.commit_gap_s

    def check_invariants(self) -> None:
        is_indexed = len(self._awaiting_blobs) == len(self._tasks_awaiting_blobs)
        ensure(is_indexed, "the results that await blobs are not one for each task", self._replica.bag)
