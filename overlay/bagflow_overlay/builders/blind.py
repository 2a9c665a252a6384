"""The baseline: random neighbours, whatever their latency."""

from bagflow_overlay.builders.base import Builder
from bagflow_overlay.local import Local

# Each link has two ends, so the mean degree is about that of the other builders.
_CHOSEN = 4


class RandomBuilder(Builder):
    def __init__(self, local: Local) -> None:
        super().__init__(local)
        self._chosen: set[int] = set()

    def choose(self, now: float) -> set[int]:
        local = self.local
        self._chosen = {peer for peer in self._chosen if peer in local.links.open or peer in local.dialling}
        if len(self._chosen) < _CHOSEN:
            strangers = [peer for peer in local.strangers(now) if not peer.full]
            for peer in local.rng.sample(strangers, min(len(strangers), _CHOSEN - len(self._chosen))):
                if local.dial(peer.id, peer.addresses):
                    self._chosen.add(peer.id)
        return self._chosen if len(self._chosen) == _CHOSEN else set(local.links.open)
