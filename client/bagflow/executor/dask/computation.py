"""Submits the groups of one computation as calls, a bounded distance ahead of those that have ended."""

import heapq
import logging
import queue
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

from dask.utils import key_split

from bagflow.executor.calls import CallFuture
from bagflow.executor.dask import worker
from bagflow.executor.dask.callbacks import Callbacks
from bagflow.executor.dask.groups import Group
from bagflow.executor.dask.remote import Remote, value_of
from bagflow.executor.dask.steps import Step
from bagflow.executor.manager import CallManager
from bagflow_proto.limits import KIB

# Beyond a few for each slot, unfinished calls may weigh this much. One weighs more if it carries data, which the
# client holds until it is sent, or if its value will wait on an agent's disk for the client to store it.
_CALLS_PER_SLOT = 4
_MAX_WEIGHT = 4096
_BYTES_PER_WEIGHT = 32 * KIB
_STORED_WEIGHT = _MAX_WEIGHT // 16

_log = logging.getLogger("bagflow")

Submit = Callable[..., Future[Any]]


class Computation:
    """Runs on the thread that has asked for the result, and so do the steps that stay on the client."""

    def __init__(
        self,
        manager: CallManager,
        submitter: Callable[[Any], Submit],
        slots: int,
        groups: Sequence[Group],
        wanted: Collection[Step],
        callbacks: Callbacks,
    ) -> None:
        """`submitter` gives the `submit` for a step's options."""
        self._manager, self._submitter, self._slots = manager, submitter, slots
        self._wanted, self._callbacks = wanted, callbacks
        self._runner = worker.current_runner()
        self._values: dict[Step, object] = {}  # each is here or `Remote`, and stays until its last reader has it
        self._shared: dict[Step, object] = {}  # those from here that are packed already
        self._readers = Counter(step for group in groups for step in group.inputs)
        self._readers.update(list(wanted))
        self._unsent_parents = {group: len(group.parents) for group in groups}
        self._unfinished_parents = dict(self._unsent_parents)
        self._sendable = sorted((group.position, group) for group in groups if not group.parents)  # a heap
        self._blocked: set[Group] = set()  # until their parents have ended
        self._runnable_here: deque[Group] = deque()
        self._sent: dict[CallFuture, tuple[Group, int]] = {}  # with their weights
        self._weight = 0
        self._ended: queue.SimpleQueue[CallFuture] = queue.SimpleQueue()
        self._has_warned = False

    def run(self) -> dict[Step, object]:
        """Returns the wanted values, each as it is or as a `Remote`."""
        try:
            while self._runnable_here or self._sendable or self._sent:
                if self._runnable_here:
                    self._run_here(self._runnable_here.popleft())
                elif self._sendable and self._has_room() and self._ended.empty():
                    self._dispatch(heapq.heappop(self._sendable)[1])
                else:
                    self._collect(self._ended.get())
            return {step: self._values.get(step, step.value) for step in self._wanted}
        finally:
            if self._sent:
                self._manager.interrupt(list(self._sent))
            # A traceback keeps this object, and its futures would keep their values on the mesh.
            self._ended = queue.SimpleQueue()
            for holder in (self._values, self._shared, self._sent):
                holder.clear()

    def _has_room(self) -> bool:
        if self._callbacks.want_values:  # they take the time from a task's submission
            return len(self._sent) < self._slots
        return len(self._sent) < _CALLS_PER_SLOT * self._slots or self._weight < _MAX_WEIGHT

    def _dispatch(self, group: Group) -> None:
        if (group.runs_here or self._callbacks.want_values) and self._unfinished_parents[group]:
            self._blocked.add(group)
        elif group.runs_here:
            self._runnable_here.append(group)
        elif (error := self._send(group)) is not None:
            self._warn_of_unpicklable(group, error)
            group.runs_here = True
            self._dispatch(group)

    def _send(self, group: Group) -> BaseException | None:
        """Returns why the group cannot be pickled, if so."""
        submit = self._submitter(group.steps[0].options)
        try:
            arguments = list(map(self._argument, group.inputs))
        except Exception as error:
            return error
        program, outputs = group.program()
        future = submit(self._runner, program, arguments, outputs)
        assert isinstance(future, CallFuture)
        if future.was_refused:
            return future.exception()
        weight = 1 + sum(blob.size_bytes for blob in future.blobs if blob.data) // _BYTES_PER_WEIGHT
        weight += _STORED_WEIGHT * any(child.steps[0].is_store for child in group.children)
        self._sent[future] = group, weight
        self._weight += weight
        future.announce_to(self._ended)
        self._callbacks.note_start(group.steps)
        self._pass_on(group, [Remote(future, position) for position in range(len(outputs))])
        return None

    def _argument(self, step: Step) -> object:
        if step in self._shared:
            return self._shared[step]
        value = self._values.get(step, step.value)
        if self._readers[step] == 1 or type(value) in (Remote, int, float, bool, type(None)):
            return value
        self._shared[step] = shared = Remote(self._manager.graph.constant((value,)), 0)
        return shared

    def _run_here(self, group: Group) -> None:
        self._callbacks.note_start(group.steps)
        program, outputs = group.program()
        values = worker.run(program, [value_of(self._values.get(step, step.value)) for step in group.inputs], outputs)
        self._pass_on(group, values)
        self._end(group, values)

    def _pass_on(self, group: Group, values: Sequence[object]) -> None:
        self._values.update(zip(group.outputs, values, strict=True))
        for step in group.inputs:
            self._readers[step] -= 1
            if not self._readers[step]:
                self._values.pop(step, None)
                self._shared.pop(step, None)
        for child in group.children:
            self._unsent_parents[child] -= 1
            if not self._unsent_parents[child]:
                if child.runs_here:
                    self._blocked.add(child)
                else:
                    heapq.heappush(self._sendable, (child.position, child))

    def _collect(self, future: CallFuture) -> None:
        group, weight = self._sent.pop(future)
        self._weight -= weight
        if (error := future.exception()) is not None:
            raise error
        self._end(group, future.result() if self._callbacks.want_values else ())

    def _end(self, group: Group, values: Sequence[object]) -> None:
        self._callbacks.note_end(group.steps, dict(zip(group.outputs, values, strict=False)))
        for child in group.children:
            self._unfinished_parents[child] -= 1
            if not self._unfinished_parents[child] and child in self._blocked:
                self._blocked.remove(child)
                if child.runs_here:
                    self._runnable_here.append(child)
                else:
                    heapq.heappush(self._sendable, (child.position, child))

    def _warn_of_unpicklable(self, group: Group, error: BaseException) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = key_split(group.steps[0].key)
            _log.warning("bagflow: tasks such as %r run in this process, as they cannot be pickled: %s", name, error)
