"""The measurement vector of one agent, and the one formula for when a task would finish there."""

import math
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

from bagflow_agent.core.balancing.estimates import SHORTEST_S, Estimates
from bagflow_proto.v1 import scheduling_pb2

# Bounds on what a peer may claim. They are far beyond real use, and keep the arithmetic finite.
MAX_FIGURE = 1e12
MAX_COUNT = 2**32 - 1
MIN_SPEED = 1e-9
MAX_BLAME_CHARS = 2000
# Whoever is given tasks with distant inputs shares an uplink with others who are given some too. A guess.
UPLINK_SHARERS = 4
OTHER_SITE_RTT_S = 0.005


@dataclass(slots=True)
class Offer:
    """What an agent could do for a bag, as seen from here."""

    path: tuple[int, ...]  # from the next hop to the agent; empty for this agent
    slots: int  # 0 if the agent has a blame, or has not been heard from
    held: float  # how many tasks a task that is sent at `at` finds there
    speed: float
    load: float
    blocked_s: float
    away_s: float
    home_s: float
    at: float
    blame: str = ""
    measured_s: float = 0.0
    certainty: float = 0.0  # how far `measured_s` overrules `speed`

    def task_s(self, unit_s: float) -> float:
        return max(SHORTEST_S, self.certainty * self.measured_s + (1 - self.certainty) * unit_s / self.speed)

    def held_at(self, now: float, estimates: Estimates) -> float:
        """Queues are assumed to drain, so a steady agent need not report. A free slot is never assumed."""
        if self.held <= self.slots or self.blocked_s or not estimates.known:
            return self.held
        # Both ends of a link must assume the same rate, and only a measured one is the same for both.
        task_s = self.measured_s if self.certainty > 0.5 and self.measured_s else self.task_s(estimates.unit_s)
        held = self.held - (now - self.at) * self.slots / task_s
        return held if held > self.slots else self.slots

    def add(self, count: int, now: float, estimates: Estimates) -> None:
        self.held = self.held_at(now, estimates) + count
        self.at = now

    def copy(self) -> "Offer":
        return Offer(*_fields(self))

    def write(self, message: scheduling_pb2.Offer, now: float, estimates: Estimates) -> None:
        message.path.extend(self.path)
        message.slots = self.slots
        message.held = self.held_at(now, estimates)
        message.speed = self.speed
        message.load = self.load
        message.blocked_s = self.blocked_s
        message.away_s = self.away_s
        message.home_s = self.home_s
        message.blame = self.blame[:MAX_BLAME_CHARS]
        message.measured_s = self.measured_s
        message.certainty = self.certainty


_fields = attrgetter(*(field.name for field in fields(Offer)))  # quicker than dataclasses.replace


def read_offer(message: scheduling_pb2.Offer, peer: int, one_way_s: float, now: float, estimates: Estimates) -> Offer:
    offer = Offer(
        (peer, *message.path),
        message.slots,
        message.held,
        message.speed,
        message.load,
        message.blocked_s,
        message.away_s + one_way_s,
        message.home_s,
        now,
        message.blame,
        message.measured_s,
        min(message.certainty, 1.0),
    )
    if estimates.known and not offer.blocked_s:
        # The agent works on for a round trip before a task gets there. Half counts, since others see the same opening.
        offer.held = max(0.0, offer.held - one_way_s * offer.slots / offer.task_s(estimates.unit_s))
    return offer


def check_load(load: scheduling_pb2.Load) -> None:
    figures = [load.unit_s, load.samples, load.spread, load.overdue_s, load.supply.distance_s]
    for offer in load.offers:
        figures += (offer.held, offer.speed - MIN_SPEED, offer.load, offer.blocked_s, offer.away_s, offer.home_s)
        figures += (offer.measured_s, offer.certainty)
    if not all(0 <= figure <= MAX_FIGURE for figure in figures):
        raise ValueError("a load report has a figure that is negative, too large or not a number")


# Stands for this agent where others go by their ids.
HERE = 0


class Fetching(NamedTuple):
    """The time that an agent would need to get the inputs that it lacks."""

    shared_s: float  # once, for those that every task reads
    each_s: float  # for a task's own
    is_far: bool  # a task's own inputs come from another site
    tasks: int  # how many of the queued tasks cost so little


@dataclass(slots=True)
class Outlook:
    """An offer in seconds: when the results of further tasks would reach the keeper."""

    offer: Offer
    fixed_s: float  # everything that does not depend on the queue: the trips, other work, and the run itself
    gap_s: float  # between two starts
    free: float  # idle slots; negative for a queue
    starved_s: float = 0.0  # the part of the gap that is spent waiting for inputs

    @property
    def task_s(self) -> float:
        return (self.gap_s - self.starved_s) * self.offer.slots

    def finish_s(self, count: int) -> float:
        """For the last of `count` more tasks."""
        return self.fixed_s + max(0.0, count - self.free) * self.gap_s

    def room(self, by_s: float) -> int:
        """How many more tasks would finish in time."""
        if by_s < self.fixed_s:
            return 0
        return max(0, math.floor((by_s - self.fixed_s) / self.gap_s + self.free))


def outlook(offer: Offer, estimates: Estimates, now: float, fetching: Fetching | None = None) -> Outlook:
    task_s = offer.task_s(estimates.unit_s)
    run_s = task_s * estimates.tail
    fixed_s = offer.away_s + offer.blocked_s + run_s + offer.home_s
    result = Outlook(offer, fixed_s, task_s / offer.slots, offer.slots - offer.held_at(now, estimates))
    if fetching is not None:
        each_s = fetching.each_s * (UPLINK_SHARERS if fetching.is_far else 1)
        result.fixed_s += fetching.shared_s + each_s
        if fetching.is_far or estimates.known:
            # Fetching overlaps with running, so the slower of the two sets the pace.
            result.starved_s = max(0.0, each_s - result.gap_s)
            result.gap_s += result.starved_s
    return result
