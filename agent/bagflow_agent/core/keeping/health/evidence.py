"""Whether an agent's failures in a row are too unlikely to be the tasks' own.

Two things make a streak innocent. Many of the bag's tasks may fail, so that any agent has streaks. Or the failing tasks
lie together, so the tasks next to the streak's, its controls, fail on other agents too.
"""

import math
from typing import NamedTuple

from pyroaring import BitMap

# An agent stops after this many failures in a row, or after a quarter of a small bag, which must have tasks to spare.
USUAL_LIMIT, LEAST_LIMIT = 8, 3
# Where an innocent streak could be longer than this, a bad agent cannot be told from the others.
GREATEST_LIMIT = 64
# The chance that any innocent streak of a bag reaches the limit.
LIMIT_CHANCE = 0.001
# Failures tend to be quick, so the first results overstate them. The limit allows for successes under way.
UNSEEN_SUCCESSES = 8
# A task is run again for proof if a streak is less likely than this:
# one whose tasks lie all over the bag,
SCATTERED_CHANCE = 0.002
# one that lies in just two places,
PAIRED_CHANCE = 0.005
# or one on an agent where no task has gone well, which is all that a bag of ten tasks can show.
NEVER_WORKED_CHANCE = 0.03


class Outcomes(NamedTuple):
    """How the bag's tasks have ended on the agents that are not in question."""

    succeeded: BitMap
    failed: BitMap
    pending: BitMap
    successes: int
    failures: int

    @property
    def failure_rate(self) -> float:
        return self.failures / (self.failures + self.successes + 1)

    def chance_of(self, length: int) -> float:
        """Of so many failures in a row, by Laplace's rule of succession."""
        seen = self.failures + self.successes
        return math.prod((self.failures + 1 + more) / (seen + 2 + more) for more in range(min(length, GREATEST_LIMIT)))

    def at_best(self, most: int) -> "Outcomes":
        """As if the pending tasks had succeeded, of which `most` add to the count."""
        successes = self.successes + min(most, len(self.pending))
        return Outcomes(self.succeeded | self.pending, self.failed, BitMap(), successes, self.failures)


def streak_limit(outcomes: Outcomes, total: int, max_fails: int = 0) -> int:
    """0 if no streak would be unusual. Withheld failures do not count for `max_fails`, so that shortens it."""
    limit = max(LEAST_LIMIT, min(USUAL_LIMIT, total // 4, max_fails or USUAL_LIMIT))
    if outcomes.failures > 1:
        seen = outcomes.failures + outcomes.successes
        rate = outcomes.failures / (seen + 1 + min(UNSEEN_SUCCESSES, len(outcomes.pending)))
        limit = max(limit, math.ceil(math.log(LIMIT_CHANCE / seen) / math.log(rate)))
    return limit if limit <= GREATEST_LIMIT else 0


def controls_of(streak: BitMap, in_question: BitMap) -> list[tuple[int, int]]:
    """The tasks on either side of each stretch of failures in which the streak has a part."""
    pairs, above = [], 0
    for number in streak:
        if number > above:
            below, above = number - 1, number + 1
            while below in in_question:
                below -= 1
            while above in in_question:
                above += 1
            pairs.append((below, above))
    return pairs


def doubt(length: int, never_worked: int, controls: list[tuple[int, int]], outcomes: Outcomes) -> float:
    """Below 1 if the streak is unlikely enough to be checked.

    `never_worked` is 0 if a task has gone well on this agent, and otherwise the failures of all on which none has.
    """
    explained = sum(any(it in outcomes.failed for it in pair) for pair in controls)
    beside_success = [pair for pair in controls if any(it in outcomes.succeeded for it in pair)]
    isolated = sum(not any(it in outcomes.failed or it in outcomes.pending for it in pair) for pair in beside_success)
    ratios = [math.inf]
    if isolated >= 3 or (isolated and len(beside_success) >= 5):
        ratios.append(outcomes.chance_of(length) / SCATTERED_CHANCE)
    if isolated > explained and not any(it in outcomes.pending for pair in controls for it in pair):
        if length >= 3 and isolated >= 2:
            ratios.append(outcomes.chance_of(isolated) / PAIRED_CHANCE)
        # One success does not speak against several agents, since it may be the only task that works.
        if length >= 2 and never_worked and (never_worked == length or outcomes.successes > 1):
            ratios.append(outcomes.chance_of(never_worked) / NEVER_WORKED_CHANCE)
    return min(ratios)
