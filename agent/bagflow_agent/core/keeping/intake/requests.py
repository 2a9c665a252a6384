"""Turns a client's requests into entries of the bag's log."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.keeping.tasks.halting import cancelled_in_queues, fails_left
from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of, numbers_of
from bagflow_agent.core.shared.timing import CLIENT_LEASE_S, LEASE_S, NEVER
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.parents import check_parents
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.limits import MAX_TASKS_PER_BAG
from bagflow_proto.v1.bag_pb2 import Head, Result, Retry, Task
from bagflow_proto.v1.client_pb2 import Append, Cancel


class ClientRequests:
    """Records what a bag's client asks for, and notices when a client on which the bag depends has gone."""

    def __init__(
        self,
        context: Context,
        replica: Replica,
        journal: Journal,
        window: Window,
        running: RunningTasks,
        has_client: bool,
    ) -> None:
        self._context = context
        self._state = replica.state
        self._journal = journal
        self._window = window
        self._running = running
        self._unstarted = BitMap()  # cancelled by --max-fails since the last retry
        self._client_gone_at = context.now + CLIENT_LEASE_S
        self._touched_at = context.now if has_client else -NEVER

    @property
    def has_client(self) -> bool:
        return self._needs_client and self._touched_at + LEASE_S > self._context.now

    @property
    def wake_at(self) -> float:
        return self._client_gone_at if self._needs_client else NEVER

    def touch(self, lease_s: float, now: float) -> None:
        self._client_gone_at, self._touched_at = now + lease_s, now

    def note_results(self, results: Sequence[Result]) -> None:
        if self._state.spec.max_fails or self._state.spec.max_fails_percent:
            self._unstarted |= cancelled_in_queues(filter(self._state.counts, results))

    def stalled(self) -> None:
        self._client_gone_at = max(self._client_gone_at, self._context.now + CLIENT_LEASE_S)

    def step(self) -> None:
        if self.wake_at <= self._context.now:
            # The blocks of a streamed bag have gone with its client.
            stranded = self._state.unfinished if self._state.spec.command.is_streamed else BitMap()
            self._write(Head(abandoned=True, cancelled=pack(stranded)))
        # Merged entries may have added tasks to a bag that was cancelled.
        if self._state.stopped and self._state.active:
            self._write(Head(cancelled=pack(self._state.unfinished)))
        if fails_left(self._state, self._journal.safe_state) == 0:
            spared = BitMap() if self._state.spec.halt.stops_running else self._window.out
            if unwanted := self._state.unfinished - spared:
                self._write(Head(cancelled=pack(unwanted)))

    def append(self, append: Append, is_resigning: bool) -> None:
        """Tasks that the bag has already are skipped, since a client repeats what goes unanswered."""
        state = self._state
        tasks = [task for task in append.tasks if task.number > state.total]
        total = state.total + len(tasks)
        if tasks and state.closed:
            raise Refused("the bag was cancelled" if state.stopped else "the bag has ended and takes no more tasks")
        if total > MAX_TASKS_PER_BAG:
            raise Refused(f"a bag holds at most {MAX_TASKS_PER_BAG:,} tasks")
        if is_resigning or (tasks and tasks[0].number > state.total + 1) or append.total > total:
            raise OutOfOrder
        if [task.number for task in tasks] != list(range(state.total + 1, total + 1)):
            raise Refused("tasks must be numbered consecutively")
        seal = append.seal if append.HasField("seal") and state.seal is None else None
        if tasks or seal is not None:
            reused = [result for result in append.reused if state.total < result.task <= total]
            blobs = blobs_of(tasks, reused, snapshot=() if seal is None else seal.snapshot)
            self._write(Head(total=total, seal=seal, blobs=blobs, dependent=self._dependent(tasks)), tasks, reused)

    def cancel(self, cancel: Cancel) -> None:
        state = self._state
        try:
            tasks = unpack(cancel.tasks) & state.unfinished if cancel.tasks else state.unfinished
        except ValueError:
            raise Refused("the tasks to cancel are not a valid set") from None
        # A parent's retry would revive the skipped tasks of a bag that has ended.
        if state.active or (state.spec.after and state.skipped and not (cancel.tasks or state.stopped)):
            self._write(Head(cancelled=pack(tasks), stopped=not cancel.tasks))

    def retry(self, retry: Retry) -> None:
        """A retry also makes this agent the grantor, if the bag was waiting for another."""
        state, me, window = self._state, self._context.me, self._window
        if retry.only_snapshot:
            self._write(Head(retry=Retry(round=state.round + 1, snapshot=retry.snapshot), blobs=retry.snapshot))
            return
        tasks, grantor = state.finished - state.succeeded, None
        if state.awaits_grantor(me):
            tasks |= window.unclaimed() & state.marks["permitted"]
            grantor = state.next_grantor(me.ledger, me.name)
        if tasks or state.active:
            head = Head(retry=retry, grantor=grantor, blobs=blobs_of(snapshot=retry.snapshot))
            head.retry.round, head.retry.tasks = state.round + 1, pack(tasks)
            if state.spec.HasField("halt"):
                head.retry.succeeded_before = len(state.succeeded)
            leased = BitMap()
            if needs_leases(state.spec):
                # A cancelled task may be running without the keeper's knowledge, so it waits for its lease to end.
                leased = state.cancelled & window.claims.claimed(self._context.now) - self._unstarted
                self._unstarted.clear()
                self._running.stop_waiting_for(state.cancelled)
            self._write(head)
            window.reopen(tasks - leased)

    @property
    def _needs_client(self) -> bool:
        state = self._state
        return not state.closed or (state.spec.dies_with_client and state.active and not state.abandoned)

    def _dependent(self, tasks: Sequence[Task]) -> bytes:
        """The set of the tasks that have parents."""
        dependent = [task for task in tasks if task.after]
        if dependent and self._state.spec.HasField("ranks"):
            raise Refused("a task with ranks cannot have parents in its own bag")
        try:
            for task in dependent:
                check_parents(task)
                task.ClearField("parent_values")
        except ValueError as error:
            raise Refused(str(error)) from None
        return pack(numbers_of(dependent))

    def _write(self, head: Head, tasks: Sequence[Task] = (), reused: Sequence[Result] = ()) -> None:
        self._journal.raise_horizon(self._window.wanted_horizon)
        self._journal.write(head, tasks, reused)
        if tasks:
            self._window.append(tasks)
        if head.cancelled:
            self._window.settle()
