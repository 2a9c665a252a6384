"""The log that one keeper writes, and the part of the bag that is safe to show."""

import copy
from collections import deque
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.lifecycle.invariants import ensure, ensure_none
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.state import SET_OF_ENDING, BagState
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.versions import Keepership, Version, keepership_of
from bagflow_common.tasksets import pack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import EncodedBody, Entry, Head, Result, Task

# Only the head records these endings.
_WITHOUT_RESULT = {bag_pb2.TASK_STATE_CANCELLED, bag_pb2.TASK_STATE_SKIPPED}


class Journal:
    """Writes a keeper's entries, and applies each to `safe_state` once the copies have it."""

    def __init__(self, context: Context, replica: Replica, keepership: Keepership) -> None:
        self.safe_state = copy.deepcopy(replica.state) if replica.state.version else BagState()
        self.keepership = keepership
        self._horizon = replica.state.horizon
        self._context = context
        self._replica = replica
        self._unsafe: dict[Keepership, deque[tuple[Head, int]]] = {}

    def raise_horizon(self, horizon: int) -> None:
        """The next entry will say that the tasks up to this number may have been released."""
        self._horizon = max(self._horizon, horizon)

    def write(self, head: Head, tasks: Sequence[Task] = (), results: Sequence[Result] = ()) -> None:
        state = self._replica.state
        head.stamp.term, head.stamp.keeper = self.keepership
        head.stamp.number = state.version.get(self.keepership, 0) + 1
        head.round = max(state.round, head.retry.round)
        head.recorded_unix_s = self._context.now + self._context.unix_offset_s
        head.horizon = min(self._horizon, max(state.total, head.total))
        ended: dict[int, list[int]] = {}
        for result in results:
            ended.setdefault(result.state, []).append(result.task)
        for task_state, kind in SET_OF_ENDING.items():
            if task_state in ended:
                setattr(head, kind, pack(BitMap(ended[task_state])))
        if not _WITHOUT_RESULT.isdisjoint(ended):
            results = [result for result in results if result.state not in _WITHOUT_RESULT]
        body = EncodedBody(
            tasks=list(map(Task.SerializeToString, tasks)), results=list(map(Result.SerializeToString, results))
        ).SerializeToString()
        entry = Entry(head=head, body=body)
        self._replica.add([entry])
        self.await_safety([head], len(body))
        self._context.wake(self._replica.bag)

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

    def check_invariants(self) -> None:
        state, shown, bag = self._replica.state, self.safe_state, self._replica.bag
        for log, number in state.version.items():
            known = shown.version.get(log, 0) + len(self._unsafe.get(log, ()))
            ensure(known == number, f"the journal knows {known} of the {number} entries of term {log.term}", bag)
        ensure_none(shown.succeeded - state.succeeded, "its success is shown but is not in the log", bag)
        if shown.version == state.version:
            ensure_none(shown.finished ^ state.finished, "its end depends on the order of the entries", bag)
