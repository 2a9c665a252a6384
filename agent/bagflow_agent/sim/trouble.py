"""What goes wrong with the tasks of one simulated agent, while the agent itself goes on answering."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Trouble:
    """All times are seconds since the submission, and tasks that are already running are affected too."""

    slows_at_s: float = math.inf
    slowdown: float = 1.0  # how many times as long its tasks then take
    hangs_at_s: float = math.inf  # its tasks make no more progress
    fails_at_s: float = math.inf  # its tasks exit with status 1 at once
    recovers_at_s: float = math.inf  # all of that ends

    def end_s(self, start_s: float, work_s: float) -> float:
        """When a task ends that would take `work_s` on the healthy agent. Infinite if it hangs for good."""
        at_s = start_s
        changes_s = sorted({self.slows_at_s, self.hangs_at_s, self.fails_at_s, self.recovers_at_s, math.inf})
        for until_s in (change_s for change_s in changes_s if change_s > start_s):
            if self.fails(at_s):
                return at_s
            if pace := self._pace(at_s):
                if at_s + work_s / pace <= until_s:
                    return at_s + work_s / pace
                work_s -= (until_s - at_s) * pace
            at_s = until_s
        return at_s

    def fails(self, at_s: float) -> bool:
        return self.fails_at_s <= at_s < self.recovers_at_s

    def _pace(self, at_s: float) -> float:
        if at_s >= self.recovers_at_s:
            return 1.0
        if at_s >= self.hangs_at_s:
            return 0.0
        return 1 / self.slowdown if at_s >= self.slows_at_s else 1.0
