"""Keeps the overlay from dropping the links to the agents that hold the same bags."""

from collections import Counter

from bagflow_overlay.overlay import Overlay


class Pins:
    """The neighbours that each bag needs. A change costs the same however many bags there are."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._peers: dict[str, list[int]] = {}
        self._counts = Counter[int]()

    def set(self, bag: str, peers: list[int]) -> None:
        if peers != (old := self._peers.get(bag, [])):
            self._peers[bag] = peers
            if not peers:
                del self._peers[bag]
            self._counts.update(peers)
            self._counts -= Counter(old)
            self._overlay.pin(set(self._counts))
