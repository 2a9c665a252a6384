"""How fast files come over each link: measured from real transfers, and until then guessed from latency."""

from collections.abc import Mapping

from bagflow_agent.core.balancing.measurements import OTHER_SITE_RTT_S
from bagflow_overlay.links import Neighbour
from bagflow_proto.limits import KIB, MIB

# A transfer that goes through a relay, or that waits for its source to get the bytes, says nothing of one link.
BEYOND = 0
# Guesses: what a file of a few megabytes achieves on a LAN, and has in flight on a longer link.
# The second is cautious, since a task that waits for a slow link holds its slot.
FASTEST_GUESS_BYTES_PER_S = 40.0 * MIB
WINDOW_BYTES = 128 * KIB
# Fewer bytes measure the latency, and older seconds fade.
MIN_SAMPLE_BYTES = 256 * KIB
MEMORY_S = 20.0
# A neighbour is near if its round trip and its bandwidth are within these factors of the best.
NEAR_RTT_RATIO = 3
NEAR_BANDWIDTH_RATIO = 8


class Bandwidth:
    """A fading average of the transfers over each link."""

    def __init__(self) -> None:
        self._totals: dict[int, tuple[float, float]] = {}  # bytes and seconds

    def transferred(self, peer: int, size_bytes: int, seconds: float) -> None:
        old_bytes, old_s = self._totals.get(peer, (0.0, 0.0))
        kept = MEMORY_S / (MEMORY_S + seconds)
        self._totals[peer] = old_bytes * kept + size_bytes, old_s * kept + seconds

    def forget(self, peer: int) -> None:
        self._totals.pop(peer, None)

    def measured(self, peer: int) -> float | None:
        size_bytes, seconds = self._totals.get(peer, (0.0, 0.0))
        return size_bytes / seconds if seconds and (size_bytes >= MIN_SAMPLE_BYTES or seconds > 1) else None

    def rates(self, neighbours: Mapping[int, Neighbour]) -> dict[int, float]:
        """Bytes a second from each neighbour. Links to other sites tend to share one uplink."""
        distant = [peer for peer, neighbour in neighbours.items() if neighbour.rtt_s > OTHER_SITE_RTT_S]
        uplink = min(filter(None, map(self.measured, distant)), default=0.0)
        return {
            peer: self.measured(peer) or (uplink if peer in distant else 0.0) or guess(neighbour.rtt_s)
            for peer, neighbour in neighbours.items()
        }


def guess(rtt_s: float) -> float:
    return min(FASTEST_GUESS_BYTES_PER_S, WINDOW_BYTES / max(rtt_s, 1e-6))


def near_neighbours(neighbours: Mapping[int, Neighbour], rates: Mapping[int, float]) -> list[int]:
    most_rtt_s = max(OTHER_SITE_RTT_S, NEAR_RTT_RATIO * min((it.rtt_s for it in neighbours.values()), default=0.0))
    close = [peer for peer, neighbour in neighbours.items() if neighbour.rtt_s <= most_rtt_s]
    return [peer for peer in close if rates[peer] * NEAR_BANDWIDTH_RATIO >= max(rates[other] for other in close)]
