"""The offers that an agent knows for one bag, and which of them it passes on.

Offers spread as path vectors, so a route never loops. An agent that cannot run the bag passes on the
best offers behind it. An agent that can, but is full, passes on only the nearest idle slots. To its
supplier, an agent tells of its whole branch instead.
"""

import math
from collections.abc import Mapping, Sequence

from bagflow_agent.core.balancing.contact import Contact
from bagflow_agent.core.balancing.estimates import Estimates
from bagflow_agent.core.balancing.measurements import OTHER_SITE_RTT_S, Offer, outlook
from bagflow_agent.core.balancing.situation import Situation
from bagflow_agent.core.balancing.supply import SupplyLine, branch_offers
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_overlay.links import Neighbour
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Policy
from bagflow_proto.v1.scheduling_pb2 import Load

# Twice the diameter of an overlay of a thousand agents.
MAX_HOPS = 16
# Idle slots further off than this are reached by way of nearer idle slots.
MAX_IDLE_HOPS = 5
RELAYED_OFFERS = 8
IDLE_OFFERS = 2
# To `adaptive`, a silent neighbour at another site stands for up to this many agents: it has neighbours too.
SITE_AGENTS = 3
NEW_BAG_S = 1.0
# With more branches than this, an agent tells its supplier only their sum, and shares out what it gets itself.
MAX_NAMED_BRANCHES = 16


class Neighbourhood:
    """The contacts of one bag's balancer, and the best offer of each agent that they tell of."""

    def __init__(self, spec: BagSpec, me: AgentInfo, estimates: Estimates) -> None:
        self._spec = spec
        self._me = me
        self._id = me.id
        self._estimates = estimates
        self._contacts: dict[int, Contact] = {}
        self._linked: list[Contact] = []
        self._checked: tuple[float, int] | None = None
        self._check_at = 0.0
        self.began_at = math.inf
        self._ways: dict[int, int] = {}  # the next hop to each branch
        self._home_s = 0.0
        self._names_branches = False  # its supplier chooses among those behind it
        self.line = SupplyLine()
        self.offers: list[Offer] = []  # for each agent, the one with the shortest way there

    @property
    def next_taken_for_idle_at(self) -> float:
        return min((contact.taken_for_idle_at for contact in self._linked), default=math.inf)

    def contact(self, peer: int) -> Contact:
        contact = self._contacts.get(peer)
        if contact is None:
            contact = self._contacts[peer] = Contact(peer, self._estimates)
        return contact

    def forget(self, peer: int) -> None:
        self._contacts.pop(peer, None)

    def refresh(self, neighbours: Mapping[int, Neighbour], here: Situation, now: float) -> None:
        linked = [self.contact(peer) for peer in neighbours]
        changed, self._home_s = linked != self._linked, here.home_s
        if changed:
            self._linked, self._checked = linked, None
        for contact in linked:
            if contact.told is None:
                self._introduce(contact, neighbours[contact.peer], now)
            if contact.taken_for_idle_at <= now:
                self._take_for_idle(contact, neighbours[contact.peer], here, now)
                changed = True
            if contact.unread is not None:
                contact.read(self._id, neighbours[contact.peer].rtt_s)
                changed = True
        if not here.is_keeper and (changed or here.leaving or self.line.supplier is None):
            self.line.follow([] if here.leaving else linked, now)
        if changed:
            self._gather(neighbours)

    def is_branch(self, offer: Offer, is_opening: bool) -> bool:
        """Whether the offer is of agents that count on this one for their supply. At a reserve's opening, all do."""
        contact = self._contacts[offer.path[0]]
        if contact.is_supplied_here:
            return True
        if len(offer.path) > 1 and contact.offers[0].slots and len(contact.offers[0].path) == 1:
            return False  # the neighbour only knows of its idle slots
        return is_opening or self.line.supplies(contact)

    def offer_behind(self, path: Sequence[int]) -> Offer | None:
        """The offer that this agent's supplier has given tasks to, if this agent only has to pass them on."""
        contact = self._contacts.get(path[0])
        if not (self._names_branches and contact and contact.offers):
            return None
        return next((offer for offer in contact.offers if offer.path[-1] == path[-1]), contact.offers[0])

    def reports(self, own: Offer | None, leaving: bool, now: float) -> tuple[list[tuple[int, Load]], float]:
        """The reports that are due, and when one that must wait can go."""
        mine = [] if own is None or leaving else [own]
        relays = own is None or not own.slots
        if leaving:
            beyond: list[Offer] = []
        elif own is None or relays:
            beyond = self._outlets(now)
        else:
            beyond = self._idle(own)
        loads, wake_at = [], math.inf
        # Most decisions follow a neighbour's report, which changes nothing that this agent has to say.
        state = (own.held, own.slots) if own and mine and not beyond else None
        unchanged = state is not None and state == self._checked and now < self._check_at
        if not unchanged:
            self._checked, self._check_at = state, now + self._estimates.task_s / 8
        line = self.line
        behind = self._behind(line.supplier, relays, now) if line.has_reserve and line.supplier else []
        for contact in self._linked:
            is_supplier = line.has_reserve and contact is line.supplier and bool(behind or not relays)
            is_due, offers = contact.owes_report or line.is_news(contact, is_supplier), mine
            if is_supplier:
                offers = mine + behind
                is_due = is_due or _is_branch_news(contact, offers, now)
            elif unchanged and not is_due:
                continue
            elif line.has_reserve and not relays:
                # While the reserve lasts, only an idle slot concerns the other neighbours.
                is_due = is_due or (not _stays_full(contact, mine) and self._is_news(contact, mine, [], relays, now))
            else:
                # A neighbour with idle slots of its own has no use for those of others.
                extra = beyond if beyond and (relays or not contact.has_idle_slot) else []
                if extra:
                    usable = [offer for offer in extra if contact.peer not in offer.path]
                    offers = mine + usable[: RELAYED_OFFERS if relays else IDLE_OFFERS]
                is_due = is_due or self._is_news(contact, offers, extra, relays, now)
            if not is_due:
                continue
            allowed_at = contact.may_report_at(own)
            if allowed_at > now:
                wake_at = min(wake_at, allowed_at)
                self._check_at = min(self._check_at, allowed_at)
                continue
            loads.append((contact.peer, contact.report(offers, line.word_for(contact, is_supplier, self._linked), now)))
        return loads, wake_at

    def _gather(self, neighbours: Mapping[int, Neighbour]) -> None:
        nearest: dict[int, Offer] = {}
        branches: dict[int, Offer] = {}
        for contact in self._linked:
            is_supplied_here = contact.is_supplied_here
            for offer in contact.offers:
                agent = offer.path[-1]
                if is_supplied_here:
                    # Several may count a silent agent as theirs. Only the way that was used knows what it has had.
                    if agent not in branches or self._ways.get(agent) == contact.peer:
                        branches[agent] = offer
                elif agent != contact.peer and agent in neighbours:
                    continue  # a neighbour's own word beats hearsay, also when it says that it cannot run the bag
                elif agent not in nearest or offer.away_s < nearest[agent].away_s:
                    nearest[agent] = offer
        self.offers = [*branches.values(), *nearest.values()]
        self._ways = {agent: offer.path[0] for agent, offer in branches.items()}

    def _behind(self, supplier: Contact, relays: bool, now: float) -> list[Offer]:
        """What the supplier is told of the rest of this agent's branch."""
        # Many would count the same silent agent. Only the keeper can tell, and only if it is given their names.
        has_guesses = supplier.supply is not None and supplier.supply.distance_s == 0
        has_guesses |= 2 * self._home_s < OTHER_SITE_RTT_S
        groups = [it.offers for it in self._linked if self.line.supplies(it) and (it.has_reported or has_guesses)]
        self._names_branches = not relays and len(groups) <= MAX_NAMED_BRANCHES
        if not self._names_branches:
            groups = [[offer for group in groups for offer in group]]
        return [offer for group in groups for offer in branch_offers(group, self._estimates, now)]

    def _is_news(
        self,
        contact: Contact,
        offers: Sequence[Offer],
        beyond: Sequence[Offer],
        relays: bool,
        now: float,
    ) -> bool:
        told = contact.told or []
        if not beyond:
            if len(told) != len(offers):
                return True
            return bool(told) and (bool(told[0].path) or contact.misjudges(told[0], offers[0], now))
        if len(offers) > len(told) and (relays or len(told) < 2):
            return True
        current = {offer.path: offer for offer in (*offers, *beyond)}
        for old in told:
            new = current.get(old.path)
            if new is None or contact.misjudges(old, new, now):
                return True
        if relays and offers:
            # An agent that ran dry matters even while those that were named go on as expected.
            best = next((offer for offer in offers if offer.slots), None)
            if best is not None and best.held < best.slots:
                return not any(old.held < old.slots for old in told)
        return False

    def _outlets(self, now: float) -> list[Offer]:
        """Best first. Then come agents that have not been heard from, and last those that have a blame."""

        def rank(offer: Offer) -> tuple[int, float]:
            if offer.slots:
                return 0, outlook(offer, self._estimates, now).finish_s(1)
            return 1 + bool(offer.blame), len(offer.path)

        ranked = sorted((offer for offer in self.offers if len(offer.path) < MAX_HOPS), key=rank)
        if ranked and ranked[0].slots:
            return [offer for offer in ranked if offer.slots] + [offer for offer in ranked if not offer.slots][:2]
        return ranked

    def _idle(self, own: Offer) -> list[Offer]:
        if own.held < own.slots and not own.blocked_s:
            return []
        # Slots so far off that a task would rather wait here are of no use to anyone behind this agent.
        reach_s = self._estimates.task_s / 4
        idle = [
            offer
            for offer in self.offers
            if offer.held <= offer.slots - 1
            and offer.away_s + offer.blocked_s < reach_s
            and len(offer.path) < MAX_IDLE_HOPS
        ]
        idle.sort(key=lambda offer: offer.away_s)
        return idle

    def _introduce(self, contact: Contact, neighbour: Neighbour, now: float) -> None:
        """Until they report, two agents take each other for idle, so that work can leave at once."""
        self.began_at = min(self.began_at, now)
        # Later links mostly come from rewiring, and lead to agents as busy as this one. So those are asked first.
        ask_for_s = NEW_BAG_S if now > self.began_at + NEW_BAG_S else 0.0
        contact.introduce(self._assumed(self._me, (), 0.0, 0.0, now), neighbour.rtt_s, ask_for_s, now)

    def _take_for_idle(self, contact: Contact, neighbour: Neighbour, here: Situation, now: float) -> None:
        one_way_s = contact.one_way_s
        offer = self._assumed(neighbour.info, (contact.peer,), one_way_s, here.home_s + one_way_s, now)
        if neighbour.rtt_s > OTHER_SITE_RTT_S and self._spec.policy.kind != Policy.KIND_VECTOR:
            offer.slots = round(offer.slots * min(SITE_AGENTS, max(1, here.known_agents / len(self._linked))))
        contact.take_for_idle(offer)

    def _assumed(self, info: AgentInfo, path: tuple[int, ...], away_s: float, home_s: float, now: float) -> Offer:
        slots = 0 if why_unfit(self._spec, info) else tasks_at_once(self._spec.needs, info)
        return Offer(path, slots, 0.0, usable_speed(info.speed), 0.0, 0.0, away_s, home_s, now)


def _is_branch_news(contact: Contact, offers: Sequence[Offer], now: float) -> bool:
    told = contact.told or []
    if [offer.path for offer in told] != [offer.path for offer in offers]:
        return True
    return any(contact.misjudges(old, new, now) for old, new in zip(told, offers, strict=True))


def _stays_full(contact: Contact, mine: Sequence[Offer]) -> bool:
    if not (mine and contact.told and len(contact.told) == 1):
        return False
    old, new = contact.told[0], mine[0]
    return old.slots == new.slots <= min(old.held, new.held)


def usable_speed(speed: float) -> float:
    return speed if 1e-6 < speed < 1e6 else 1.0
