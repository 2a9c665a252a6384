"""Ends the issue of tasks that went out ahead of their parents in vain."""

from collections import deque

from pyroaring import BitMap

from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.log.issues import issue_at
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.versions import Version, covers
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Head


class Voiding:
    """Like a permit, a void makes every holder drop the task and its result. Unlike one, it lets nobody start it.

    Any blocked task below the horizon may have gone out as a follower. One entry voids all of those that nobody claims,
    so they need not come back as suspects, each with a permit of its own, unless it happens to them again.
    """

    def __init__(
        self, context: Context, replica: Replica, journal: Journal, window: Window, running: RunningTasks
    ) -> None:
        self._context = context
        self._state = replica.state
        self._journal = journal
        self._window = window
        self._running = running
        self._wanted = BitMap()
        self._unsafe: deque[tuple[Version, int, BitMap]] = deque()  # each with the issue that it made
        self._started = BitMap()  # they were running when their agent was lost, so they stay suspects

    @property
    def is_busy(self) -> bool:
        return bool(self._wanted or self._unsafe)

    def void(self, tasks: BitMap) -> None:
        """Some agent still claims these tasks. Once it has dropped them, they are reissued like any others."""
        self._wanted |= tasks

    def step(self, may_void: bool, safe: Version) -> None:
        state, window = self._state, self._window
        while self._unsafe and covers(safe, self._unsafe[0][0]):
            _, issue, tasks = self._unsafe.popleft()
            window.take_back(BitMap([task for task in tasks if state.issues.of(task) == issue]))
        if not may_void or self._unsafe or state.spec.at_most_once:
            return
        if unheld := window.blocked_unclaimed - self._started:
            self._started.update(filter(self._running.starts_of, unheld))
            unheld = unheld - self._started - window.claims.taken(self._context.now)
        if unheld or self._wanted:
            tasks, self._wanted = unheld | self._wanted, BitMap()
            self._journal.write(head := Head(voided=pack(tasks - state.finished)))
            self._unsafe.append((dict(state.version), issue_at(head.stamp), unheld))
