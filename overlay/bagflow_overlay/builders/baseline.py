"""The baseline: random neighbours, whatever their latency."""

from bagflow_overlay.builders.base import Builder
from bagflow_overlay.links import FAR_DEGREE
from bagflow_overlay.local import LocalState

# Each link has two ends, so the mean degree is about that of the other builders.
_CHOSEN = 4
# Near agents are heard of first, so each early choice is made again within this time, once gossip has mixed.
_REDRAW_S = (6.0, 14.0)


class RandomBuilder(Builder):
    """Chooses links without regard to latency, for comparison with the other builders."""

    favours_near = False

    def __init__(self, local: LocalState) -> None:
        super().__init__(local)
        self._chosen: list[int] = []
        self._redraws_at: list[float] | None = None

    def choose(self, now: float) -> set[int]:
        local, links = self.local, self.local.links.open
        self._chosen = [peer for peer in self._chosen if peer in links or peer in local.dialling]
        if self._redraws_at is None and links:
            self._redraws_at = sorted(now + local.rng.uniform(*_REDRAW_S) for _ in range(_CHOSEN))
        redraws = bool(self._redraws_at and self._redraws_at[0] <= now)
        if redraws and self._redraws_at:
            del self._redraws_at[0], self._chosen[:1]
        if len(self._chosen) < _CHOSEN:
            peers = [peer for peer in local.strangers(now) if not peer.full]
            if redraws:
                # The present neighbours are candidates too, or the draw would be biased against near agents.
                peers += [link.peer for link in links.values() if link.id not in self._chosen]
            for peer in local.rng.sample(peers, min(len(peers), _CHOSEN - len(self._chosen))):
                if peer.id in links or local.dial(peer.id, peer.addresses):
                    self._chosen.append(peer.id)
        # An agent with too few choices keeps all its links, unless that leaves no room to dial.
        return set(self._chosen if len(self._chosen) == _CHOSEN or len(links) >= FAR_DEGREE else links)
