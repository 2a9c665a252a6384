"""A holder's side of leases: until when each of its tasks may run."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.core.log.issues import Issues, needs_leases
from bagflow_agent.core.shared.entries import numbers_of
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import BagSpec, Task
from bagflow_proto.v1.peer_pb2 import Assurance, PermitReply

# A lease ends this much sooner here than at the keeper: for a beacon's quickest trip, and to pause the processes.
MARGIN_S = 0.5
# The keeper's clock is compared with this agent's over this long, which outlasts any wait in a link's buffer.
CLOCK_MEMORY_S = 2 * LEASE_S


@dataclass(slots=True)
class _Lease:
    """One beacon's lease, which covers all tasks but the doubted."""

    until: float
    doubted: BitMap
    issue: int


class HeldLeases:
    """The leases and permits of one bag's tasks on this agent."""

    def __init__(self, spec: BagSpec) -> None:
        self.issues = Issues()
        self.reissued = BitMap()  # the tasks that came here to await a permit, and have not had it here
        self._are_needed = needs_leases(spec)
        self._recent: deque[_Lease] = deque()  # newest first
        self._keeper = 0
        self._offsets: deque[tuple[float, float]] = deque()  # the keeper's time, and how far ahead ours then was

    def forget(self, settled: BitMap) -> None:
        self.issues.forget(settled)
        self.reissued -= settled

    def note_arrival(self, tasks: Sequence[Task]) -> None:
        if self.reissued:
            self.reissued -= numbers_of(tasks)
        if reissued := [task.number for task in tasks if task.reissued]:
            self.reissued.update(reissued)

    def take_permit(self, tasks: Sequence[Task], reply: PermitReply) -> None:
        self.reissued -= numbers_of(tasks)
        for task in tasks:
            task.permitted, task.reissued, task.issue = True, False, reply.issue

    def is_superseded(self, task: Task) -> bool:
        """Whether another holder has had a permit since. Of a task that awaits one, the keeper's answer will tell."""
        return task.issue < self.issues.of(task.number) and (task.permitted or not task.suspicion)

    def until(self, task: Task) -> float:
        """A task that awaits its permit, or got it after a beacon was sent, is covered by the permit."""
        if not self._are_needed:
            return NEVER
        for lease in () if self.issues.tasks and self.is_superseded(task) else self._recent:
            if task.number not in lease.doubted or task.reissued or task.issue > lease.issue:
                return lease.until
        return -NEVER

    @property
    def may_differ(self) -> bool:
        """Without faults, all of a bag's tasks here have the same lease."""
        return self._are_needed and (not self._recent or bool(self._recent[0].doubted) or bool(self.issues.tasks))

    def hear(self, keeper: int, assurance: Assurance, now: float) -> None:
        """A lease counts from when its beacon was sent, since one that waited for a frozen agent is old."""
        offsets, sent_s = self._offsets, assurance.sent_s
        if keeper != self._keeper:
            self._keeper = keeper
            offsets.clear()
        while offsets and offsets[-1][1] >= now - sent_s:
            offsets.pop()
        offsets.append((sent_s, now - sent_s))
        while offsets[0][0] + CLOCK_MEMORY_S < sent_s:
            offsets.popleft()
        while self._recent and self._recent[-1].until <= now:
            self._recent.pop()
        until = sent_s + offsets[0][1] + LEASE_S - MARGIN_S
        self._recent.appendleft(_Lease(until, unpack(assurance.doubted), assurance.issue))
