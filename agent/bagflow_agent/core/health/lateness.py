"""Which of a bag's runs on this agent are overdue, and whether the agent itself has become slow."""

import math
from collections.abc import Sequence

from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.core.prediction.predictor import Guess
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.health_pb2 import Norms

# No task is overdue before this many times its high guess.
OVERDUE_FACTOR = 2.0
# Each run weighs for or against the agent's being this many times slower, as the logarithm of a likelihood ratio.
SLOWDOWN = 6.0
# The agent is slow once its latest runs weigh this much together.
SLOW_WEIGHT = 7.0
# Real tails are heavier than the log-normal one, so no run may weigh more than this, or less.
# One that has outlasted every finished task by this factor weighs more, but still cannot decide alone.
MOST_WEIGHT, LEAST_WEIGHT = 1.8, -2.5
UNPRECEDENTED_FACTOR, UNPRECEDENTED_WEIGHT = 1.25, 4.0
# An idle agent cannot show that it has recovered, so its runs are forgotten after this many times the overdue age.
MEMORY_FACTOR = 2
# The high guess is the 90th percentile, which lies this many standard deviations above the median.
HIGH_DEVIATIONS = 1.28
MIN_DEVIATION = 0.15
# What a start may cost, and by how much a busy machine may delay it.
START_S, JITTER_S = 0.05, 0.25


class Lateness:
    """Compares the ages of runs with what the bag's other tasks have taken.

    One long run proves little, since tasks differ. It is overdue only once it has far outlasted every task that has
    finished, or when the runs beside it and before it show the agent to be slow.
    """

    def __init__(self, context: Context, holding: Holding) -> None:
        self.is_slow = False
        self._context = context
        self._holding = holding
        self._norms = Norms()
        self._guesses: dict[Batch, Guess | None] = {}  # of the runs that were last seen
        self._busy_at = context.now
        self._ended_weight = 0.0  # of the latest runs, from where their sum is greatest

    def heard(self, norms: Norms) -> None:
        self._norms = norms
        self._guesses = dict.fromkeys(self._guesses)

    def follow(self, batches: Sequence[Batch]) -> None:
        """Judges the agent by its runs. That needs a call after every step."""
        guesses = {batch: self._guess(batch) for batch in batches}
        for batch, guess in self._guesses.items():
            if guess and batch not in guesses:
                self._ended_weight = min(max(0.0, self._ended_weight + self._weight(batch, guess)), 1.5 * SLOW_WEIGHT)
        if guesses or self._guesses:
            self._busy_at = self._context.now
        elif self._context.now - self._busy_at > MEMORY_FACTOR * self._norms.overdue_s:
            self._ended_weight = 0.0
        self._guesses = guesses
        # Long tasks gather in the slots as short ones come and go, so only the middle two of those count.
        under_way = sorted(max(0.0, self._weight(batch, guess)) for batch, guess in guesses.items() if guess)
        weight = self._ended_weight + sum(under_way[: len(under_way) // 2 + 1][-2:])
        self.is_slow = weight >= SLOW_WEIGHT and not self._norms.has_many_long_tasks

    def overdue_at(self, batch: Batch) -> float:
        if not self._norms.overdue_s or self._holding.usage.awaits_home or (guess := self._guess(batch)) is None:
            return NEVER
        if self.is_slow:
            return batch.since + guess.typical_s + JITTER_S
        return batch.since + self.limit_s(batch)

    def limit_s(self, batch: Batch) -> float:
        """For how long the task may run on an agent that is not known to be slow."""
        guess = self._guess(batch)
        return max(self._norms.overdue_s, OVERDUE_FACTOR * guess.high_s if guess else 0.0)

    def is_late(self, batch: Batch) -> bool:
        """Whether the run casts doubt on this agent, though it may not be overdue yet."""
        return self.overdue_at(batch) <= self._context.now or self._is_unprecedented(batch)

    def _is_unprecedented(self, batch: Batch) -> bool:
        return self._context.now - batch.since > UNPRECEDENTED_FACTOR * self._norms.longest_s + JITTER_S

    def _guess(self, batch: Batch) -> Guess | None:
        task = next(iter(batch.tasks.values()), None)
        return self._guesses.get(batch) or (None if task is None else self._holding.run_times.guess(task))

    def _weight(self, batch: Batch, guess: Guess) -> float:
        age_s, typical_s, shift = self._context.now - batch.since, guess.typical_s + START_S, math.log(SLOWDOWN)
        deviation = max(MIN_DEVIATION, math.log((guess.high_s + START_S) / typical_s) / HIGH_DEVIATIONS)
        weight = (math.log(max(age_s, START_S) / typical_s) - shift / 2) * shift / deviation**2
        return min(max(weight, LEAST_WEIGHT), UNPRECEDENTED_WEIGHT if self._is_unprecedented(batch) else MOST_WEIGHT)
