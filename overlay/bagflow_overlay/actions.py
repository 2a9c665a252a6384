"""What an overlay asks of the node that owns it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from bagflow_proto.v1.overlay_pb2 import OverlayMessage


@dataclass(slots=True)
class Dial:
    """Open a link to whoever answers at one of the addresses.

    Answered by `link_up` or `dial_failed`, with this very object. Reaching oneself or an agent
    that is already linked is a failure that names the agent.
    """

    addresses: Sequence[str]
    peer: int = 0  # who is expected there; 0 for an address from --join


@dataclass(slots=True)
class Close:
    """Send what is queued for the link, then close it. No `link_down` follows."""

    peer: int
    is_silent: bool = False  # one end had stopped hearing the other


@dataclass(slots=True)
class RttProbe:
    """Measure the round trip to a stranger without linking. Answered by `probed`."""

    addresses: Sequence[str]
    peer: int


@dataclass(slots=True)
class Say:
    """Send a message to a neighbour."""

    peer: int
    message: OverlayMessage


Action: TypeAlias = Dial | Close | RttProbe | Say
