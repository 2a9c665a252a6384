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
# An agent that is turned away has this long to join through the agents that the refusal recommends.
_REFERRAL_S = 4.0


@dataclass(slots=True)
class Redial:
    """A dial that is repeated until it gives a link."""

    dial: Dial
    since: float
    due_at: float  # infinite while a dial or the link that it made is undecided
    refusals: int = 0
    refuser: Pulse | None = None  # of the agent that refused; getting it shows that this agent has joined another way


class Redialler:
    """Decides when to dial each seed and each lost peer again."""

    def __init__(self, seeds: Sequence[str], rng: random.Random, now: float) -> None:
        self._seeds = list(dict.fromkeys(seeds))
        self._behind_seed: dict[str, int] = {}  # the peer that each last led to
        self._rng = rng
        self._redials: list[Redial] = []
        self.rejoin(now)

    @property
    def due_at(self) -> float:
        return min((redial.due_at for redial in self._redials), default=math.inf)

    def rejoin(self, now: float) -> None:
        listed = [redial.dial.addresses[0] for redial in self._redials if not redial.dial.peer]
        self._redials += [Redial(Dial([seed]), now, now) for seed in self._seeds if seed not in listed]

    def led_to(self, redial: Redial, peer: int) -> None:
        self._behind_seed |= {seed: peer for seed in self._seeds if seed in redial.dial.addresses}

    def lost(self, peer: int, addresses: Sequence[str], now: float) -> None:
        self.found(peer)
        # A tunnel or a forwarded port is not among the peer's own addresses, and may be the only way to it.
        detours = [seed for seed, behind in self._behind_seed.items() if behind == peer and seed not in addresses]
        addresses = [*detours, *addresses]
        if addresses:
            self._redials.append(Redial(Dial(list(addresses), peer), now, now))
        lost = [redial for redial in self._redials if redial.dial.peer]
        if len(lost) > _MAX_LOST:
            # A random peer is given up, since the oldest may be the only way across a long partition.
            self.done(self._rng.choice(lost[:-1]))

    def found(self, peer: int) -> None:
        self._redials = [redial for redial in self._redials if redial.dial.peer != peer]

    def redial_of(self, dial: Dial | None) -> Redial | None:
        return next((redial for redial in self._redials if redial.dial is dial), None)

    def done(self, redial: Redial) -> None:
        self._redials = [other for other in self._redials if other is not redial]

    def failed(self, redial: Redial, now: float) -> None:
        trying_s = now - redial.since
        if redial.dial.peer and trying_s > _GIVE_UP_S:
            self.done(redial)
        longest_s = _MAX_WAIT_S if redial.dial.peer else _MAX_SEED_WAIT_S
        redial.due_at = now + min(_FIRST_WAIT_S + _WAIT_SHARE * trying_s, longest_s) * self._rng.uniform(0.75, 1)

    def refused(self, redial: Redial, refuser: Pulse, now: float) -> None:
        redial.refusals += 1
        redial.refuser = refuser
        redial.due_at = now + _REFERRAL_S

    def hurry(self, now: float) -> None:
        """The agents that a refusal recommended were of no use, so ask the refuser again at once."""
        for redial in self._redials:
            if redial.refusals == 1 and redial.refuser and redial.due_at < math.inf:
                redial.due_at = now

    def take_due(self, pulse: PulseTracker, now: float) -> list[Dial]:
        dials = []
        for redial in [redial for redial in self._redials if redial.due_at <= now]:
            if redial.refuser and pulse.has_had(redial.refuser):
                self.done(redial)
            else:
                redial.due_at, redial.refuser = math.inf, None
                dials.append(redial.dial)
        return dials
