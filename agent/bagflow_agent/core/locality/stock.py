"""The large files that one agent has at hand, and how long others would take to get there."""

from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow_agent.core.locality.bandwidth import FASTEST_GUESS_BYTES_PER_S
from bagflow_proto.limits import KIB, MIB

# Fetching a smaller file costs a round trip more than it costs bandwidth, and prefetching hides that.
WORTH_PLACING_BYTES: float = 32 * KIB
# The guess is for a short transfer. A long one has time to get more bytes in flight.
LONG_TRANSFER_BYTES = 2 * MIB
LONG_TRANSFER_GAIN = 4


def key_of(digest: bytes) -> int:
    """Two of 50,000 files may share a key, which at worst misplaces one task."""
    return int.from_bytes(digest[:4])


@dataclass(slots=True)
class Stock:
    """The large files that one agent has, or that a near neighbour of it has, and the rates at which it fetches."""

    own: BitMap = field(default_factory=BitMap)
    near: BitMap = field(default_factory=BitMap)
    near_bytes_per_s: float = FASTEST_GUESS_BYTES_PER_S
    far_bytes_per_s: float = FASTEST_GUESS_BYTES_PER_S
    link_bytes_per_s: float = FASTEST_GUESS_BYTES_PER_S  # from the agent that keeps this record
    is_measured: bool = False  # otherwise the far rate is a guess

    def fetch_s(self, key: int, size_bytes: int, mine: BitMap) -> float:
        """`mine` is what the agent that keeps this record could send."""
        if key in self.own:
            return 0.0
        bytes_per_s = self.near_bytes_per_s if key in self.near else self.far_bytes_per_s
        if size_bytes >= LONG_TRANSFER_BYTES and not self.is_measured:
            bytes_per_s = min(self.near_bytes_per_s, LONG_TRANSFER_GAIN * bytes_per_s)
        return size_bytes / (max(bytes_per_s, self.link_bytes_per_s) if key in mine else bytes_per_s)
