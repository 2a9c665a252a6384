"""Virtual time."""

import gc
import heapq
from collections.abc import Callable
from itertools import count
from typing import Any


class Clock:
    """Calls things in order of time, and those that tie in the order in which they were asked for."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    def call_at(self, at: float, function: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._due, (at, next(self._order), function, arguments))

    def run(self, until: float, done: Callable[[], bool] = lambda: False) -> None:
        due, collects = self._due, gc.isenabled()
        # A mesh makes few cycles, and searching a large one for them would take a twelfth of the time.
        gc.disable()
        try:
            while due and due[0][0] <= until:
                self.now, _, function, arguments = heapq.heappop(due)
                function(*arguments)
                if done():
                    return
            self.now = until
        finally:
            if collects:
                gc.enable()
