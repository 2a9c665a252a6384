"""Which waiting task starts next: EASY backfilling (Lifka, 1995) on predicted run times.

The first in turn gets a reserved start. Others may pass it if they end before that, or use only what
it will not need, and they do so shortest first (Tsafrir, Etsion and Feitelson, 2007).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bagflow_agent.core.prediction.predictor import Guess
from bagflow_agent.core.resources.room import Demand, Room

# Nothing more may pass a task that has been first for this many times the age of the oldest running task.
# However wrong the guesses, the first task then starts within one more run time.
PATIENCE = 3.0


class Waiting(NamedTuple):
    """A task that is ready to start."""

    demand: Demand
    guess: Guess | None
    priority: int = 0


class Running(NamedTuple):
    """A task that holds room, which it is expected to free in `left_s`."""

    room: Room
    age_s: float
    guess: Guess | None
    limit_s: float = 0.0  # the age at which it is killed; 0 for none

    @property
    def left_s(self) -> float:
        """A task that has no guess, or has outlived it, is expected to go on for as long again."""
        expected_s = self.guess.high_s if self.guess and self.guess.high_s > self.age_s else 2 * self.age_s
        return max(0.0, min(expected_s, self.limit_s or math.inf) - self.age_s)


class Reservation(NamedTuple):
    """When the first task in turn is expected to start."""

    in_s: float
    spare: Room  # what will be free beside the task then

    def admits(self, task: Waiting, free: Room) -> bool:
        """A share of a GPU must be spare on the very device that it would get."""
        is_spare = self.spare.covers(free.place(task.demand))
        return is_spare or (task.guess is not None and ends_within(task.guess, self.in_s))


def ends_within(guess: Guess | None, deadline_s: float) -> bool:
    """A task of unknown length is given the chance."""
    return guess is None or guess.high_s <= deadline_s


def reserve(demand: Demand, free: Room, running: Sequence[Running]) -> Reservation:
    """The earliest time at which there is expected to be room for the demand."""
    in_s = 0.0
    for task in sorted(running, key=lambda task: task.left_s):
        if task.left_s > in_s and free.holds(demand):
            break
        in_s, free = task.left_s, free.plus(task.room)
    return Reservation(in_s, free.minus(free.place(demand)))


def next_start(waiting: Sequence[Waiting], free: Room, running: Sequence[Running], blocked_s: float) -> int | None:
    """The position of the task to start now, if any. The first has been the first for `blocked_s`."""
    if free.holds(waiting[0].demand):
        return 0
    fitting = [position for position, task in enumerate(waiting) if free.holds(task.demand)]
    if not fitting or all(PATIENCE * task.age_s < blocked_s for task in running):
        return None
    reservation = reserve(waiting[0].demand, free, running)
    admitted = (position for position in fitting if reservation.admits(waiting[position], free))
    return min(admitted, key=lambda position: _urgency(waiting[position]), default=None)


def _urgency(task: Waiting) -> tuple[int, float]:
    return -task.priority, task.guess.typical_s if task.guess else math.inf
