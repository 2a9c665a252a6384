"""What the overlay asks of a builder."""

import abc

from bagflow_overlay.links import Neighbour
from bagflow_overlay.local import LocalState
from bagflow_proto.v1.overlay_pb2 import OverlayMessage


class Builder(abc.ABC):
    """A rule for choosing neighbours. The overlay drops the links that neither end's builder wants."""

    plan_serial = 0
    seeks = False
    favours_near = True

    def __init__(self, local: LocalState) -> None:
        local.view.favour_near(self.favours_near)
        self.local = local

    @abc.abstractmethod
    def choose(self, now: float) -> set[int]:
        """Dial what is missing, and return the peers that this agent wants links to."""

    def receive(self, link: Neighbour, message: OverlayMessage, now: float) -> bool:
        """Take the builder's own part of a message. True if there is reason to choose again."""
        return False

    def probed(self, peer: int) -> None:
        """A probe has ended."""
        return

    def missed(self, peer: int) -> None:
        """A dial did not find the peer."""
        return

    def expects(self, peer: int) -> bool:
        """Whether the peer may take one of the last places, which are otherwise kept for near peers."""
        return False
