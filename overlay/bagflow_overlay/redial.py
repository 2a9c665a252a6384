"""Addresses that must be reached: those to join through, and peers whose links broke."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_overlay.actions import Dial
from bagflow_overlay.pulse import PulseTracker
from bagflow_proto.v1.overlay_pb2 import Pulse

_FIRST_WAIT_S = 0.1
# The wait is this share of the time spent trying, so healing takes a fraction of the outage.
_WAIT_SHARE = 0.25
_MAX_SEED_WAIT_S = 5.0
_MAX_WAIT_S = 60.0
_GIVE_UP_S = 24 * 3600.0
_MAX_LOST = 24
# After being turned away, the time to get in through one of the agents that came with the refusal.
_REFERRAL_S = 4.0


@dataclass(slots=True)
class Errand:
    dial: Dial
    since: float
    due_at: float  # infinite while a dial or the link that it made is undecided
    refusals: int = 0
    refuser: Pulse | None = None  # an agent that gets this pulse has found another way in


class Redialler:
    def __init__(self, seeds: Sequence[str], rng: random.Random, now: float) -> None:
        self._seeds = list(dict.fromkeys(seeds))
        self._behind_seed: dict[str, int] = {}  # the peer that each last led to
        self._rng = rng
        self._errands: list[Errand] = []
        self.rejoin(now)

    @property
    def due_at(self) -> float:
        return min((errand.due_at for errand in self._errands), default=math.inf)

    def rejoin(self, now: float) -> None:
        listed = [errand.dial.addresses[0] for errand in self._errands if not errand.dial.peer]
        self._errands += [Errand(Dial([seed]), now, now) for seed in self._seeds if seed not in listed]

    def led_to(self, errand: Errand, peer: int) -> None:
        self._behind_seed |= {seed: peer for seed in self._seeds if seed in errand.dial.addresses}

    def lost(self, peer: int, addresses: Sequence[str], now: float) -> None:
        self.found(peer)
        # A tunnel or a forwarded port is not among the peer's own addresses, and may be the only way to it.
        detours = [seed for seed, behind in self._behind_seed.items() if behind == peer and seed not in addresses]
        addresses = [*detours, *addresses]
        if addresses:
            self._errands.append(Errand(Dial(list(addresses), peer), now, now))
        lost = [errand for errand in self._errands if errand.dial.peer]
        if len(lost) > _MAX_LOST:
            # Not simply the oldest: it may be the only way across a long partition.
            self.done(self._rng.choice(lost[:-1]))

    def found(self, peer: int) -> None:
        self._errands = [errand for errand in self._errands if errand.dial.peer != peer]

    def errand_of(self, dial: Dial | None) -> Errand | None:
        return next((errand for errand in self._errands if errand.dial is dial), None)

    def done(self, errand: Errand) -> None:
        self._errands = [other for other in self._errands if other is not errand]

    def failed(self, errand: Errand, now: float) -> None:
        trying_s = now - errand.since
        if errand.dial.peer and trying_s > _GIVE_UP_S:
            self.done(errand)
        longest_s = _MAX_WAIT_S if errand.dial.peer else _MAX_SEED_WAIT_S
        errand.due_at = now + min(_FIRST_WAIT_S + _WAIT_SHARE * trying_s, longest_s) * self._rng.uniform(0.75, 1)

    def refused(self, errand: Errand, refuser: Pulse, now: float) -> None:
        errand.refusals += 1
        errand.refuser = refuser
        errand.due_at = now + _REFERRAL_S

    def hurry(self, now: float) -> None:
        """The agents that came with a refusal are of no use: ask again."""
        for errand in self._errands:
            if errand.refusals == 1 and errand.refuser and errand.due_at < math.inf:
                errand.due_at = now

    def take_due(self, pulse: PulseTracker, now: float) -> list[Dial]:
        dials = []
        for errand in [errand for errand in self._errands if errand.due_at <= now]:
            if errand.refuser and pulse.has_had(errand.refuser):
                self.done(errand)
            else:
                errand.due_at, errand.refuser = math.inf, None
                dials.append(errand.dial)
        return dials
