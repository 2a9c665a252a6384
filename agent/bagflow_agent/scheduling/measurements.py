"""The measurement vector of one agent, and the one formula for when a task would finish there."""

import math
from dataclasses import dataclass

from bagflow_proto.v1 import scheduling_pb2

# Bounds on what a peer may claim. They are far beyond real use, and keep the arithmetic finite.
MAX_FIGURE = 1e12
MIN_SPEED = 1e-9
MAX_BLAME_CHARS = 2000


@dataclass(slots=True)
class Offer:
    """What an agent could do for a bag, as seen from here."""

    path: tuple[int, ...]  # from the next hop to the agent; empty for this agent
    slots: int  # 0 if it has a blame, or has not been heard from
    held: float  # tasks ahead of one that is sent at `at`, when that arrives
    speed: float
    load: float
    blocked_s: float
    away_s: float
    home_s: float
    at: float
    blame: str = ""

    def held_at(self, now: float, pace: float) -> float:
        """Queues are assumed to drain, so a steady agent need not report. A free slot is never assumed.

        `pace` is tasks a second on one slot of speed 1, or 0 while that is unknown.
        """
        if self.held <= self.slots or self.blocked_s:
            return self.held
        return max(self.slots, self.held - (now - self.at) * pace * self.speed * self.slots)

    def add(self, count: int, now: float, pace: float) -> None:
        self.held = self.held_at(now, pace) + count
        self.at = now

    def write(self, message: scheduling_pb2.Offer, now: float, pace: float) -> None:
        message.path.extend(self.path)
        message.slots = self.slots
        message.held = self.held_at(now, pace)
        message.speed = self.speed
        message.load = self.load
        message.blocked_s = self.blocked_s
        message.away_s = self.away_s
        message.home_s = self.home_s
        message.blame = self.blame[:MAX_BLAME_CHARS]


def read_offer(message: scheduling_pb2.Offer, peer: int, one_way_s: float, now: float, pace: float) -> Offer:
    held, speed, slots = message.held, message.speed, message.slots
    if not message.blocked_s:
        # It worked on while the report came here, and will while a task goes there.
        held = max(0.0, held - 2 * one_way_s * pace * speed * slots)
    return Offer(
        (peer, *message.path),
        slots,
        held,
        speed,
        message.load,
        message.blocked_s,
        message.away_s + one_way_s,
        message.home_s,
        now,
        message.blame,
    )


def check_load(load: scheduling_pb2.Load) -> None:
    figures = [load.unit_s, load.samples, load.spread]
    for offer in load.offers:
        figures += (offer.held, offer.speed - MIN_SPEED, offer.load, offer.blocked_s, offer.away_s, offer.home_s)
    if not all(0 <= figure <= MAX_FIGURE for figure in figures):
        raise ValueError("a load report has a figure that is negative, too large or not a number")


@dataclass(slots=True)
class Outlook:
    """An offer in seconds: when the results of further tasks would reach the keeper."""

    offer: Offer
    fixed_s: float  # everything that does not depend on the queue: the trips, other work, and the run itself
    gap_s: float  # between two starts
    free: float  # idle slots; negative for a queue

    def finish_s(self, count: int) -> float:
        """For the last of `count` more tasks."""
        return self.fixed_s + max(0.0, count - self.free) * self.gap_s

    def room(self, by_s: float) -> int:
        """How many more tasks would finish in time."""
        if by_s < self.fixed_s:
            return 0
        return max(0, math.floor((by_s - self.fixed_s) / self.gap_s + self.free))


def outlook(offer: Offer, unit_s: float, now: float, pace: float) -> Outlook:
    task_s = unit_s / offer.speed
    fixed_s = offer.away_s + offer.blocked_s + task_s + offer.home_s
    return Outlook(offer, fixed_s, task_s / offer.slots, offer.slots - offer.held_at(now, pace))
