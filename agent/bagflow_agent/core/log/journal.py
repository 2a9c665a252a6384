"""The log that one keeper writes, and the part of the bag that is safe to show."""

import copy
from collections import deque
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import Fetch
from bagflow_agent.core.entries import batches, blobs_of
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.versions import Keepership, Version, keepership_of
from bagflow_common.tasksets import pack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Body, Entry, Head, Result, Task

_SET_OF_STATE = {
    bag_pb2.TASK_STATE_SUCCEEDED: "succeeded",
    bag_pb2.TASK_STATE_FAILED: "failed",
    bag_pb2.TASK_STATE_LOST: "lost",
    bag_pb2.TASK_STATE_CANCELLED: "cancelled",
}


class Journal:
    def __init__(self, context: Context, replica: Replica, keepership: Keepership) -> None:
        self.safe_state = copy.deepcopy(replica.state)
        self.horizon = replica.state.horizon
        self._context = context
        self._replica = replica
        self._keepership = keepership
        self._unsafe: dict[Keepership, deque[tuple[Head, int]]] = {}
        self._accepted: dict[int, Result] = {}
        self._awaiting_blobs: dict[int, Result] = {}
        self._tasks_awaiting_blobs = BitMap()
        self._names_blobs = False

    def write(self, head: Head, tasks: Sequence[Task] = (), results: Sequence[Result] = ()) -> None:
        state = self._replica.state
        head.stamp.term, head.stamp.keeper = self._keepership
        head.stamp.number = state.version.get(self._keepership, 0) + 1
        head.round = max(state.round, head.retry.round)
        head.recorded_unix_s = self._context.now + self._context.unix_offset_s
        head.horizon = min(self.horizon, max(state.total, head.total))
        ended: dict[int, list[int]] = {}
        for result in results:
            ended.setdefault(result.state, []).append(result.task)
        for task_state, kind in _SET_OF_STATE.items():
            if task_state in ended:
                setattr(head, kind, pack(BitMap(ended[task_state])))
        if bag_pb2.TASK_STATE_CANCELLED in ended:
            results = [result for result in results if result.state != bag_pb2.TASK_STATE_CANCELLED]
        body = Body(tasks=tasks, results=results).SerializeToString()
        entry = Entry(head=head, body=body)
        self._replica.add([entry])
        self.await_safety([head], len(body))

    def await_safety(self, heads: Sequence[Head], size_bytes: int = 0) -> None:
        for head in heads:
            self._unsafe.setdefault(keepership_of(head.stamp), deque()).append((head, size_bytes))

    def advance(self, safe: Version) -> list[tuple[Head, int]]:
        """Show what has become safe. Returns those heads, each with the size of its body."""
        shown = []
        for log, unsafe in self._unsafe.items():
            while unsafe and unsafe[0][0].stamp.number <= safe.get(log, 0):
                shown.append(unsafe.popleft())
                self.safe_state.apply(shown[-1][0])
        return shown

    def accept(self, results: Sequence[Result]) -> None:
        """Take in results. One that names blobs waits for them, while its holder goes on claiming it."""
        any_blobs = bool(blobs_of(results=results))
        for result in results:
            blobs = blobs_of(results=[result]) if any_blobs else None
            if not blobs:
                if result.issue > self._accepted.setdefault(result.task, result).issue:
                    self._accepted[result.task] = result
            elif self._counts(result) and result.task not in self._tasks_awaiting_blobs:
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

    def unwritten_results(self) -> list[Result]:
        return [*self._accepted.values(), *self._awaiting_blobs.values()]

    @property
    def has_accepted(self) -> bool:
        return bool(self._accepted)

    def commit_results(self) -> bool:
        """Returns whether it did. Results gather while the disk is busy, so quick ones make large groups."""
        if not self._accepted or self._replica.is_writing:
            return False
        results = [result for result in self._accepted.values() if self._counts(result)]
        self._accepted.clear()
        if self._replica.state.issues.tasks:
            for result in results:
                result.ClearField("issue")
        for batch, _ in batches(results, self._context.tuning.batch_bytes):
            self.write(Head(blobs=blobs_of(results=batch) if self._names_blobs else None), results=batch)
        self._names_blobs = False
        return True

    def _counts(self, result: Result) -> bool:
        state = self._replica.state
        if not 1 <= result.task <= state.total or result.task in state.finished or result.state not in _SET_OF_STATE:
            return False
        # A later run may be rewriting the files of this one, and would be stopped half-way if this one counted.
        if result.issue < state.issues.of(result.task) and needs_leases(state.spec):
            return False
        return result.state == bag_pb2.TASK_STATE_SUCCEEDED or not state.is_outdated(result.task, result.round)
