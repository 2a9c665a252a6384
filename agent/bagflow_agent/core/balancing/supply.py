"""The tree down which a large bag is dealt out, so that each task travels by few hops and never back.

Each agent names one neighbour as its supplier. It and the agents that it supplies in turn are a branch.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter

from bagflow_agent.core.balancing.contact import Contact
from bagflow_agent.core.balancing.estimates import Estimates
from bagflow_agent.core.balancing.measurements import MAX_COUNT, MAX_FIGURE, OTHER_SITE_RTT_S, Offer
from bagflow_proto.v1.scheduling_pb2 import Supply

# A way from the keeper is as long as its trips take, plus this much for each hop.
HOP_S = 0.1
# An agent changes its supplier only for a way that is shorter by this much.
MIN_SHORTCUT_S = HOP_S / 4
# An agent that has lost its way takes no other for this long. By then those behind it know, so no loop forms.
HOLD_DOWN_S = 2.0
MAX_COVERED = 64

_away_s = attrgetter("away_s")


class SupplyLine:
    """This agent's place in the tree."""

    def __init__(self) -> None:
        self.supplier: Contact | None = None
        self.has_reserve = False  # the keeper still holds tasks back
        self._distance_s = math.inf  # infinite outside the tree
        self._covered: set[int] = set()  # the neighbours of the agents before this one
        self._lost_at = -math.inf

    def lead(self, has_reserve: bool) -> None:
        """This agent is the keeper. A bag that never has a reserve gets no tree."""
        self.supplier, self.has_reserve = None, has_reserve
        if has_reserve or self._distance_s < math.inf:
            self._distance_s = 0.0
            self._covered.clear()

    def follow(self, contacts: Sequence[Contact], now: float) -> None:
        # Those that this agent supplies are further off than it is, and so never qualify.
        ways_s = {
            contact: contact.supply.distance_s + contact.one_way_s + HOP_S
            for contact in contacts
            if contact.supply is not None and contact.supply.distance_s < min(self._distance_s, MAX_FIGURE / 2)
        }
        if not ways_s or now < self._lost_at + HOLD_DOWN_S:
            if self._distance_s < math.inf:
                self._lost_at = now
            self.supplier, self._distance_s, self.has_reserve = None, math.inf, False
            return
        best = min(ways_s, key=ways_s.__getitem__)
        if self.supplier is None or ways_s[best] < ways_s.get(self.supplier, math.inf) - MIN_SHORTCUT_S:
            self.supplier, self._covered = best, set(best.covered[:MAX_COVERED])
        self._distance_s, self.has_reserve = ways_s[self.supplier], self.supplier.has_reserve

    def supplies(self, contact: Contact) -> bool:
        """Until a neighbour has named its supplier, it counts on this agent unless an earlier one reaches it."""
        if contact.supply is not None and (contact.has_reserve or self._distance_s):
            return contact.supply.is_yours
        return self.has_reserve and contact.peer not in self._covered

    def is_news(self, contact: Contact, is_theirs: bool) -> bool:
        told = contact.told_supply
        if told is None or self._distance_s == math.inf:
            return told is not None or self._distance_s < math.inf
        is_moved = abs(told.distance_s - self._distance_s) > HOP_S / 2
        return is_moved or (told.has_reserve, told.is_yours) != (self.has_reserve, is_theirs)

    def word_for(self, contact: Contact, is_theirs: bool, linked: Sequence[Contact]) -> Supply | None:
        if self._distance_s == math.inf:
            return None
        supply = Supply(distance_s=self._distance_s, has_reserve=self.has_reserve, is_yours=is_theirs)
        if contact.told_supply is None:
            supply.covered.extend([*(it.peer for it in linked), *sorted(self._covered)][:MAX_COVERED])
        return supply


def branch_offers(offers: Sequence[Offer], estimates: Estimates, now: float) -> list[Offer]:
    """Many agents as two large ones: those at the site of the nearest, and the rest."""
    fit = [offer for offer in offers if offer.slots]
    # One that other work holds up would make the rest look slow.
    members = sorted([it for it in fit if it.blocked_s <= it.task_s(estimates.unit_s)] or fit, key=_away_s)
    if len(members) < 2:
        return members
    near = bisect_right(members, members[0].away_s + OTHER_SITE_RTT_S / 2, key=_away_s)
    return [_merged(group, estimates, now) for group in (members[:near], members[near:]) if group]


def _merged(members: Sequence[Offer], estimates: Estimates, now: float) -> Offer:
    """It goes by the path of the first."""
    if len(members) == 1:
        return members[0]
    slots, held, rate, speed, away_s, home_s = 0, 0.0, 0.0, 0.0, 0.0, 0.0
    for member in members:
        slots += member.slots
        held += member.held_at(now, estimates)
        rate += member.slots / member.task_s(estimates.unit_s)
        speed += member.slots * member.speed
        away_s += member.slots * member.away_s
        home_s += member.slots * member.home_s
    offer = Offer(
        path=members[0].path,
        slots=min(slots, MAX_COUNT),
        held=min(held, MAX_FIGURE / 2),
        speed=speed / slots,
        load=0.0,
        blocked_s=min(member.blocked_s for member in members),
        away_s=away_s / slots,
        home_s=home_s / slots,
        at=now,
    )
    if estimates.known:
        offer.measured_s, offer.certainty = min(slots / rate, MAX_FIGURE / 2), 1.0
    return offer
