"""Which of a bag's tasks the keeper lets out, and which it must let out again."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import ReadTasks
from bagflow_agent.core.keeping.claims import Claims
from bagflow_agent.core.leases.patience import Patience
from bagflow_agent.core.log.issues import needs_leases
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.timing import TAKEOVER_S
from bagflow_common.tasksets import span
from bagflow_proto.v1.bag_pb2 import Task

SUSPECT, SUSPECT_ALONE = 1, 2


class Window:
    def __init__(self, context: Context, replica: Replica, unreleased: BitMap) -> None:
        state = replica.state
        self.waiting = (unreleased | span(state.horizon + 1, state.total)) & state.unfinished
        self.frontier = state.horizon  # the highest task that may be out
        self._context = context
        self._replica = replica
        self._reissued = BitMap()
        self._in_hand: list[Task] = []
        self._reading = False
        self._size = self._context.tuning.window_tasks
        self.claims = Claims()
        self.patience = Patience()
        # The last keeper's holders have already spent a takeover's wait of their leases.
        self.claims.postpone(state.unfinished - self.waiting, context.now - TAKEOVER_S)

    @property
    def unreleased(self) -> BitMap:
        """The tasks of which no agent can have a copy."""
        return self.waiting - self._reissued

    def restart_leases(self) -> None:
        self.claims.postpone(self._replica.state.unfinished - self.waiting, self._context.now)

    def claim(self, tasks: BitMap) -> None:
        self.claims.hold(tasks, self._context.now)
        self._take_back(tasks)

    def claim_reissued(self, tasks: BitMap) -> None:
        """Their holder may not run them without a permit."""
        self.claims.postpone(tasks, self._context.now)
        self._take_back(tasks)

    def taken(self) -> BitMap:
        return self.claims.taken(self._context.now)

    def assure(self) -> BitMap:
        """Give a lease to every task that is in good hands. Returns the others."""
        return self._replica.state.unfinished - self.unreleased - self.claims.assure(self._context.now)

    def unclaimed(self) -> BitMap:
        """The tasks that are out, and that nobody has claimed for a lease."""
        return self._replica.state.unfinished - self.waiting - self.claims.claimed(self._context.now)

    def reissue(self, tasks: BitMap) -> None:
        self._reissued |= tasks
        self.waiting |= tasks

    def reopen(self, tasks: BitMap) -> None:
        self._reissued -= tasks
        self.waiting |= tasks

    def appended(self, tasks: Sequence[Task]) -> None:
        """New tasks are kept in hand, which saves reading them back, if they are next and there is room."""
        is_next = not self._reading and len(self._in_hand) == len(self.waiting)
        self.waiting.add_range(tasks[0].number, tasks[-1].number + 1)
        if is_next and len(self._in_hand) < self._size:
            self._hold(tasks[: self._context.tuning.window_tasks])

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        self._reading = False
        self._hold(tasks)

    @property
    def next_task(self) -> int:
        """0 if none is at hand."""
        return self._in_hand[0].number if self._in_hand else 0

    def can_release(self, queued: int, upto: int) -> bool:
        return 0 < self.next_task <= upto and self._room(queued) > 0

    def release(self, queued: int, upto: int) -> list[Task]:
        state = self._replica.state
        released: list[Task] = []
        if self.can_release(queued, upto):
            self.waiting -= state.finished
            room = self._room(queued)
            room = next((at for at, task in enumerate(self._in_hand[:room]) if task.number > upto), room)
            taken, self._in_hand = self._in_hand[:room], self._in_hand[room:]
            numbers = BitMap()
            for task in taken:
                if task.number in self.waiting and task.number not in numbers:
                    numbers.add(task.number)
                    released.append(task)
            self._prepare(released, numbers)
        if self.waiting and not self._in_hand and not self._reading:
            self._reading = True
            self._context.outbox.ask(ReadTasks(self._replica.bag, list(self.waiting[: self._size])))
        return released

    def _take_back(self, tasks: BitMap) -> None:
        if self._reissued:
            self.waiting -= tasks & self._reissued
            self._reissued -= tasks

    def _hold(self, tasks: Sequence[Task]) -> None:
        sample = tasks[:: len(tasks) // 8 + 1]
        task_bytes = max((task.ByteSize() for task in sample), default=1)
        self._size = max(2, min(self._context.tuning.window_tasks, self._context.tuning.window_bytes // task_bytes))
        self._in_hand += tasks

    def _room(self, queued: int) -> int:
        state = self._replica.state
        room = self._size - queued if queued <= self._size // 2 else 0
        if state.spec.max_running:
            out = state.total - self.waiting.union_cardinality(state.finished)
            room = min(room, state.spec.max_running - out)
        return max(room, 0)

    def _prepare(self, tasks: list[Task], numbers: BitMap) -> None:
        if not tasks:
            return
        state = self._replica.state
        awaits_permit = needs_leases(state.spec) and not state.spec.at_most_once
        if state.round or self._reissued or state.spec.at_most_once or state.issues.tasks:
            for task in tasks:
                task.round, task.issue = state.round, state.issues.of(task.number)
                if state.spec.at_most_once:
                    task.suspicion = SUSPECT
                elif task.number in self._reissued:
                    task.suspicion = SUSPECT_ALONE if task.number in state.marks["permitted"] else SUSPECT
                    task.reissued, task.starts = awaits_permit, self.patience.starts_of(task.number)
        self.waiting -= numbers
        self.claims.hold(numbers - self._reissued if awaits_permit else numbers, self._context.now)
        self.claim_reissued(numbers)
        self.frontier = max(self.frontier, numbers.max())
