"""A shepherd's side of a lease. It needs nothing from the agent, which may be frozen.

A task whose lease has lapsed is paused, not killed. The lease can then be short, while the keeper waits much longer
before it gives up the task's work.
"""

import math
import select
import signal
import socket
import time
from collections.abc import Callable

from bagflow_agent.execution.launching import trees

# A paused task keeps its memory and its locks. It is given up after this long, or after as long as it had run.
LONGEST_PAUSE_S = 600.0
_LONGEST_WAIT_S = 3600.0  # poll takes an int of milliseconds
_REAP_S = 0.05


class LeaseEnforcer:
    """Pauses a task's processes while its lease has lapsed."""

    def __init__(self, agent: socket.socket, hear_agent: Callable[[], None], is_stopping: Callable[[], bool]) -> None:
        self.until = math.inf  # by the monotonic clock, which all processes of a machine share
        self.paused_s = 0.0  # of the current task
        self.is_forfeit = False  # the current task was killed in a pause
        self._agent = agent
        self._hear_agent = hear_agent
        self._is_stopping = is_stopping
        self._began_at = 0.0

    @property
    def has_lapsed(self) -> bool:
        return self.until <= time.monotonic()

    def begin_task(self) -> None:
        self.paused_s, self.is_forfeit, self._began_at = 0.0, False, time.monotonic()

    def enforce(self, group: int) -> float:
        """Call this before each wait while a task has processes, and wait no longer than the seconds returned.

        If the lease has lapsed, the processes are paused until it is renewed. If the task is stopped meanwhile,
        they are killed without a SIGTERM, whose handler might remove what another run has written since.
        """
        if self.has_lapsed and not self.is_forfeit:
            self._sit_out(group)
        return _REAP_S if self.is_forfeit else self.until - time.monotonic()

    def _sit_out(self, group: int) -> None:
        paused_at = time.monotonic()
        paused = _pause_tree(group)
        give_up_at = paused_at + max(LONGEST_PAUSE_S, paused_at - self._began_at - self.paused_s)
        news = select.poll()
        news.register(self._agent, select.POLLIN)
        self.is_forfeit = True  # also if the agent hangs up
        try:
            while self.has_lapsed and not self._is_stopping() and (left_s := give_up_at - time.monotonic()) > 0:
                if news.poll(min(left_s, _LONGEST_WAIT_S) * 1000):
                    self._hear_agent()
            self.is_forfeit = self.has_lapsed or self._is_stopping()
        finally:
            self.paused_s += time.monotonic() - paused_at
            # Children go on first, so that no parent sees one stopped.
            for pid in [*reversed(paused), -group]:
                trees.send_signal(pid, signal.SIGKILL if self.is_forfeit else signal.SIGCONT)


def _pause_tree(group: int) -> list[int]:
    """Returns the processes, parents first. One may fork before its signal arrives, so look until none is new."""
    trees.send_signal(-group, signal.SIGSTOP)
    paused: dict[int, None] = {}
    while new := [process.pid for process in trees.own_descendants() if process.pid not in paused]:
        for pid in new:
            trees.send_signal(pid, signal.SIGSTOP)
            paused[pid] = None
    return list(paused)
