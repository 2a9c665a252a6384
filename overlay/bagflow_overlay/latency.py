"""Round trips: filtering samples, and telling a real difference from noise."""

from collections import deque

# Agents this close are at one site. A heartbeat that waits behind ten others, at each end, is late by 3 ms.
SAME_SITE_S = 0.004
MAX_RTT_S = 60.0
_MIN_RTT_S = 1e-6
# So many samples outvote three slow ones, and follow a real change in about five seconds.
_WINDOW = 7
# A gain must be several times the jitter of a wide-area path, so that equal links never trade places.
_CLEAR_RATIO = 0.75
_RISE_OVER_SCATTER = 3


def clearly_below_s(rtt_s: float) -> float:
    """What a round trip must be under to count as better than `rtt_s`."""
    return min(rtt_s * _CLEAR_RATIO, rtt_s - SAME_SITE_S)


def clearly_shorter(rtt_s: float, than_s: float) -> bool:
    return rtt_s < clearly_below_s(than_s)


def clearly_differ(one_s: float, other_s: float) -> bool:
    return clearly_shorter(one_s, other_s) or clearly_shorter(other_s, one_s)


class RttFilter:
    """The latest samples of one link."""

    __slots__ = ("_samples_s", "floor_s", "median_s")

    def __init__(self, first_s: float) -> None:
        self._samples_s: deque[float] = deque(maxlen=_WINDOW)
        self.median_s = 0.0  # what a message can expect
        self.floor_s = 0.0  # without queues, so that a busy peer does not seem to have moved away
        self.add(first_s)

    def add(self, sample_s: float) -> None:
        self._samples_s.append(min(max(sample_s, _MIN_RTT_S), MAX_RTT_S))
        ordered = sorted(self._samples_s)
        self.median_s = ordered[(len(ordered) - 1) // 2]
        # A longer path delays all samples alike. Queues scatter them, so a rise with much scatter is ignored.
        if not 0 < ordered[0] - self.floor_s < _RISE_OVER_SCATTER * (ordered[-2:][0] - ordered[0]):
            self.floor_s = ordered[0]
