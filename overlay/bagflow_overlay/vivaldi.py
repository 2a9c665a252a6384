"""Network coordinates with heights (Dabek, Cox, Kaashoek and Morris, SIGCOMM 2004)."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from bagflow_overlay.latency import MAX_RTT_S

_AXES = 4
# The paper's gains for the position and for the error.
_MOVE_GAIN = 0.25
_ERROR_GAIN = 0.25
_MAX_ERROR = 1.5
_MIN_ERROR = 0.01
_MIN_HEIGHT_S = 1e-5
# Errors are relative to at least this, or a miss of 1 ms inside a site would wreck all confidence.
_ERROR_SCALE_S = 0.01


class Position(NamedTuple):
    """An agent's coordinates. The distance between two positions estimates the round trip."""

    point_s: Sequence[float] = (0.0,) * _AXES
    height_s: float = _MIN_HEIGHT_S  # the access link, which every path crosses
    error: float = _MAX_ERROR

    def rtt_s(self, other: "Position") -> float:
        return math.dist(self.point_s, other.point_s) + self.height_s + other.height_s

    def gap_s(self, other: "Position") -> float:
        """How unlike two positions are. Agents of one site share an access link, so their heights cancel."""
        return math.dist(self.point_s, other.point_s) + abs(self.height_s - other.height_s)

    def to_wire(self) -> list[float]:
        return [*self.point_s, self.height_s, self.error]

    def corrected(self, other: "Position", rtt_s: float, rng: random.Random) -> "Position":
        """Where this agent belongs after measuring `rtt_s` to an agent at `other`."""
        estimate_s = self.rtt_s(other)
        trust = self.error / (self.error + other.error)
        miss = abs(estimate_s - rtt_s) / max(rtt_s, _ERROR_SCALE_S)
        error = self.error + _ERROR_GAIN * trust * (miss - self.error)
        push_s = _MOVE_GAIN * trust * (rtt_s - estimate_s)

        away = [mine - theirs for mine, theirs in zip(self.point_s, other.point_s, strict=True)]
        if not any(away):
            away = [rng.gauss(0, rtt_s) for _ in away]
        heights_s = self.height_s + other.height_s
        stretch = push_s / (math.hypot(*away) + heights_s)
        return Position(
            [mine + stretch * axis for mine, axis in zip(self.point_s, away, strict=True)],
            max(self.height_s + stretch * heights_s, _MIN_HEIGHT_S),
            min(max(error, _MIN_ERROR), _MAX_ERROR),
        )


def position_from_wire(numbers: Sequence[float]) -> Position:
    values = numbers[:]
    # The norm is NaN or huge if any of the numbers is.
    if len(values) != _AXES + 2 or not math.hypot(*values) < 100 * MAX_RTT_S or values[-2] < 0 or values[-1] <= 0:
        raise ValueError("a network position is out of range")
    return Position(values[:_AXES], values[-2], values[-1])
