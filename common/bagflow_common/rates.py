"""How fast things happen, from events or from running totals."""

import math
from collections import deque
from collections.abc import Mapping

_MEMORY_S = 8.0
_READINGS = 6
_MAX_GAP_S = 60.0


class EventRate:
    """Events a second, of which the older count less and less."""

    def __init__(self) -> None:
        self._per_s = self._at = 0.0

    def add(self, count: int, now: float) -> None:
        self._per_s, self._at = self.per_s(now) + count / _MEMORY_S, now

    def per_s(self, now: float) -> float:
        return self._per_s * math.exp((self._at - now) / _MEMORY_S)


class TotalRates:
    """The rates of several named totals, over their last few readings."""

    def __init__(self) -> None:
        self._readings: deque[tuple[float, Mapping[str, int]]] = deque(maxlen=_READINGS)

    def add(self, totals: Mapping[str, int], now: float) -> None:
        if self._readings and now - self._readings[-1][0] > _MAX_GAP_S:
            self._readings.clear()
        self._readings.append((now, totals))

    def per_s(self, name: str) -> float | None:
        """None until it has been read twice. A total that has fallen has the rate 0."""
        seen = [(at, totals[name]) for at, totals in self._readings if name in totals]
        if len(seen) < 2:
            return None
        (then, before), (now, after) = seen[0], seen[-1]
        return max(0, after - before) / (now - then)


def rate_figure(per_s: float) -> str:
    return f"{per_s:,.0f}" if per_s >= 10 else f"{per_s:.2f}"
