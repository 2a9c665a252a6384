"""What one agent and one neighbour know of each other's work on a bag."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from bagflow_agent.core.balancing.estimates import Estimates
from bagflow_agent.core.balancing.measurements import Offer, read_offer
from bagflow_proto.v1.scheduling_pb2 import Load, Supply

# A report is due when the neighbour's picture is off by this share.
TOLERANCE = 0.25
# A neighbour's idea of the run time may be far off, so the neighbour is told once this agent has measured it.
CERTAINTY_STEP = 0.5
# A difference worth less time than this, or than a quarter of the round trip, is not worth a frame.
MIN_NEWS_S = 0.002
# A frame costs 0.3 ms. After a burst, reports to a dozen neighbours take at most 7% of a core.
REPORT_BURST = 12
REPORT_EVERY_S = 0.05
MIN_REPORT_GAP_S = 0.001
# The news of an agent that was full and still is can wait for this share of a task.
BUSY_GAP = 0.2
MAX_BUSY_GAP_S = 0.25
# If no report counts a hand-over within this time, the neighbour has since dropped the bag and begun afresh.
TRANSIT_S = 5.0


class Transit(NamedTuple):
    """Tasks that were given to an agent, and that no report from it has counted yet."""

    sent: int  # tasks over this link so far, these included
    agent: int
    tasks: int
    at: float


class Contact:
    """One neighbour's latest offers, and the offers that it was last told, so that only news is sent."""

    def __init__(self, peer: int, estimates: Estimates) -> None:
        self.peer = peer
        self._estimates = estimates
        self.offers: list[Offer] = []
        self.one_way_s = 0.0
        self.unread: tuple[Load, float] | None = None
        self.told: list[Offer] | None = None  # None until the first decision
        self.has_reported = False
        self.supply: Supply | None = None  # its place in the tree of supply
        self.told_supply: Supply | None = None
        self.covered: Sequence[int] = ()
        self.owes_report = self.wants_report = False
        self.taken_for_idle_at = math.inf  # unless it has reported by then
        self._received = 0
        self._sent = 0
        self._transit: deque[Transit] = deque()
        self._knows_run_time = False  # the neighbour has had a report that estimates the run time
        self._told_at = -math.inf
        self._budget_at = -math.inf  # when the burst allowance is whole again

    def introduce(self, assumed: Offer, rtt_s: float, ask_for_s: float, now: float) -> None:
        """The neighbour assumes this offer of this agent, and counts as idle unless it reports within `ask_for_s`."""
        self.one_way_s, self.told = rtt_s / 2, [assumed]
        self.wants_report = ask_for_s > 0
        self.owes_report |= self.wants_report or not assumed.slots
        self.taken_for_idle_at = now + ask_for_s + rtt_s if self.wants_report else now

    def take_for_idle(self, assumed: Offer) -> None:
        self.offers, self.taken_for_idle_at = [assumed], math.inf

    def heard(self, load: Load, now: float) -> None:
        self.unread = load, now
        self.owes_report |= load.wants_report
        if load.HasField("supply"):
            self.covered = load.supply.covered[:] or self.covered

    def read(self, me: int, rtt_s: float) -> None:
        """Take in the latest report, and add the hand-overs that it crossed."""
        assert self.unread is not None
        load, now = self.unread
        self.unread, self.taken_for_idle_at, self.one_way_s = None, math.inf, rtt_s / 2
        self.offers = [
            read_offer(offer, self.peer, self.one_way_s, now, self._estimates)
            for offer in load.offers
            if me not in offer.path
        ]
        self.has_reported, self.supply = True, None
        if load.HasField("supply"):
            # It is copied, since a part of a frame would keep the whole frame in memory.
            self.supply = Supply()
            self.supply.CopyFrom(load.supply)
        transit = self._transit
        while transit and (transit[0].sent <= load.received or transit[0].at < now - TRANSIT_S):
            transit.popleft()
        if not transit:
            self._sent = load.received
        for unit in transit:
            for offer in self.offers:
                if offer.path[-1] == unit.agent:
                    offer.held += unit.tasks

    def gave(self, offer: Offer, count: int, now: float) -> None:
        offer.add(count, now, self._estimates)
        self._sent += count
        while self._transit and self._transit[0].at < now - TRANSIT_S:
            self._transit.popleft()
        self._transit.append(Transit(self._sent, offer.path[-1], count, now))

    def took(self, count: int, now: float) -> None:
        self._received += count
        if self.told and len(self.told) == 1 and not self.told[0].path:
            self.told[0].add(count, now, self._estimates)  # as the giver did
        else:
            self.owes_report = True

    def misjudges(self, told: Offer, actual: Offer, now: float) -> bool:
        """Whether what the neighbour makes of `told` is far enough from the truth to matter."""
        slots = actual.slots
        if slots != told.slots:
            return True
        if not slots:
            return actual.blame != told.blame
        if actual.certainty > told.certainty + CERTAINTY_STEP:
            return True
        estimates = self._estimates
        # A neighbour takes a queue to drain only if it knows the run time and was told of no other bag in the way.
        if not actual.held and told.held > slots and (told.blocked_s or not self._knows_run_time):
            return True
        task_s = actual.task_s(estimates.unit_s)
        news_s = max(MIN_NEWS_S, self.one_way_s / 2)
        error_s = abs(task_s - told.task_s(estimates.unit_s))
        if error_s > TOLERANCE * task_s and error_s * max(1.0, actual.held / slots) > MIN_NEWS_S * estimates.known:
            return True
        if abs(actual.blocked_s - told.blocked_s) > max(news_s, task_s / 2, min(actual.blocked_s, told.blocked_s) / 2):
            return True
        held, believed = actual.held_at(now, estimates), told.held_at(now, estimates)
        error = abs(held - believed)
        if error < 1 or error < TOLERANCE * abs(believed - slots):
            return False
        if held >= slots and believed >= slots and error < slots / 2:
            return False
        return not estimates.known or max(1.0, error / slots) * task_s > news_s

    @property
    def has_reserve(self) -> bool:
        return self.supply is not None and self.supply.has_reserve

    @property
    def is_supplied_here(self) -> bool:
        return self.supply is not None and self.supply.is_yours

    @property
    def has_idle_slot(self) -> bool:
        return bool(self.offers) and len(self.offers[0].path) == 1 and self.offers[0].held <= self.offers[0].slots - 1

    def may_report_at(self, own: Offer | None) -> float:
        gap_s = max(MIN_REPORT_GAP_S, self.one_way_s / 2)
        if own and self.told and own.held >= own.slots > 0 and self.told[0].held >= own.slots:
            gap_s = max(gap_s, min(BUSY_GAP * self._estimates.task_s, MAX_BUSY_GAP_S))
        return max(self._told_at + gap_s, self._budget_at - REPORT_BURST * REPORT_EVERY_S)

    def report(self, offers: Sequence[Offer], supply: Supply | None, now: float) -> Load:
        load = Load(received=self._received, wants_report=self.wants_report, supply=supply)
        self.told_supply = supply
        for offer in offers:
            offer.write(load.offers.add(), now, self._estimates)
        self._estimates.tell(load)
        self.told = [offer.copy() for offer in offers]
        self.owes_report = self.wants_report = False
        self._told_at, self._knows_run_time = now, self._estimates.known
        self._budget_at = max(self._budget_at, now) + REPORT_EVERY_S
        return load
