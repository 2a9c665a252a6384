"""A holder's side of leases: until when each of its tasks may run."""

from collections import deque
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.bags.tasksets import unpack
from bagflow_agent.bags.timing import LEASE_S, NEVER
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.peer_pb2 import Assurance

# A lease ends this much sooner here than at the keeper: for a beacon's quickest trip, and to pause the processes.
MARGIN_S = 0.5
# The keeper's clock is compared with this agent's over so long, which outlasts any wait in a link's buffer.
CLOCK_MEMORY_S = 2 * LEASE_S


@dataclass(slots=True)
class _Assured:
    until: float
    doubted: BitMap
    issue: int


class Assurances:
    def __init__(self) -> None:
        self._recent: deque[_Assured] = deque()  # newest first
        self._keeper = 0
        self._offsets: deque[tuple[float, float]] = deque()  # the keeper's time, and how far ahead ours then was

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
        self._recent.appendleft(_Assured(until, unpack(assurance.doubted), assurance.issue))

    def until(self, task: Task) -> float:
        """A task that awaits its permit, or got it after the beacon was sent, is covered by the permit."""
        for assured in self._recent:
            if task.number not in assured.doubted or task.reissued or task.issue > assured.issue:
                return assured.until
        return -NEVER

    @property
    def doubts_any(self) -> bool:
        return not self._recent or bool(self._recent[0].doubted)
