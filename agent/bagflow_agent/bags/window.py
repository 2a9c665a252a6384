"""Which of a bag's tasks the keeper lets out, and which it must let out again."""

from collections import deque
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.bags.context import Context
from bagflow_agent.bags.replica import Replica
from bagflow_agent.bags.tasksets import span
from bagflow_agent.bags.timing import BEACON_S, LEASE_S, TAKEOVER_S
from bagflow_agent.effects import ReadTasks
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Task

# The keeper tops its own queue up to this. Work only flows to shorter queues, so the tasks that
# are out grow with the mesh and not with the bag.
WINDOW_TASKS = 8192
WINDOW_BYTES = 16 * MIB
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
        self._size = WINDOW_TASKS
        self._claims: deque[tuple[float, BitMap]] = deque()
        # The last keeper's holders have already spent a takeover's wait of their leases.
        self._claims.append((context.now - TAKEOVER_S, state.unfinished - self.waiting))

    def restart_leases(self) -> None:
        self.claim(self._replica.state.unfinished - self.waiting)

    def claim(self, tasks: BitMap) -> None:
        now = self._context.now
        if not self._claims or self._claims[-1][0] <= now:
            self._claims.append((now + BEACON_S / 4, BitMap()))
        self._claims[-1][1].update(tasks)
        if self._reissued:
            self.waiting -= tasks & self._reissued
            self._reissued -= tasks

    def unclaimed(self) -> BitMap:
        """The tasks that are out, and that nobody has claimed for a lease."""
        while self._claims and self._claims[0][0] + LEASE_S <= self._context.now:
            self._claims.popleft()
        return self._replica.state.unfinished - BitMap.union(self.waiting, *(tasks for _, tasks in self._claims))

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
            self._hold(tasks[:WINDOW_TASKS])

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        self._reading = False
        self._hold(tasks)

    def can_release(self, queued: int) -> bool:
        return bool(self._in_hand) and self._room(queued) > 0

    def release(self, queued: int) -> list[Task]:
        state = self._replica.state
        released: list[Task] = []
        if self.can_release(queued):
            self.waiting -= state.finished
            room = self._room(queued)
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

    def _hold(self, tasks: Sequence[Task]) -> None:
        sample = tasks[:: len(tasks) // 8 + 1]
        task_bytes = max((task.ByteSize() for task in sample), default=1)
        self._size = max(2, min(WINDOW_TASKS, WINDOW_BYTES // task_bytes))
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
        if state.round or self._reissued or state.spec.at_most_once:
            for task in tasks:
                task.round = state.round
                if state.spec.at_most_once:
                    task.suspicion = SUSPECT
                elif task.number in self._reissued:
                    task.suspicion = SUSPECT_ALONE if task.number in state.marks["permitted"] else SUSPECT
        self.waiting -= numbers
        self._reissued -= numbers
        self.claim(numbers)
        self.frontier = max(self.frontier, numbers.max())
