"""Which of a bag's runs on this agent are overdue, and whether the agent itself has become slow."""

import math
from collections import deque
from collections.abc import Sequence

from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.core.prediction.predictor import Guess
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.health_pb2 import Norms

# No task is overdue before this many times its high guess.
OVERDUE_FACTOR = 2.0
# An agent is slow if its latest tasks have taken this many times their typical time, in the geometric mean,
SLOW_FACTOR = 2.0
# and that is so many standard errors from the usual.
SLOW_ERRORS = 3.0
REMEMBERED_RUNS = 8
# The high guess is the 90th percentile, which lies this many standard deviations above the median.
HIGH_DEVIATIONS = 1.28
MIN_DEVIATION = 0.15
# Any start may be delayed by this much on a busy machine.
JITTER_S = 0.25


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
        self._ended: deque[tuple[float, float]] = deque(maxlen=REMEMBERED_RUNS)  # as from `_excess`, latest first

    def heard(self, norms: Norms) -> None:
        self._norms = norms
        self._guesses = dict.fromkeys(self._guesses)

    def follow(self, batches: Sequence[Batch]) -> None:
        """Judges the agent by its runs. That needs a call after every step."""
        guesses = {batch: self._guess(batch) for batch in batches}
        for batch, guess in self._guesses.items():
            if guess and batch not in guesses:
                self._ended.appendleft(self._excess(batch, guess))
        self._guesses = guesses
        late = [excess for batch, guess in guesses.items() if guess and (excess := self._excess(batch, guess))[0] > 0]
        self.is_slow = not self._norms.has_many_long_tasks and any(
            _is_slow([*late, *list(self._ended)[:count]]) for count in range(len(self._ended) + 1)
        )

    def overdue_at(self, batch: Batch) -> float:
        if not self._norms.overdue_s or self._holding.usage.awaits_home or (guess := self._guess(batch)) is None:
            return NEVER
        if self.is_slow:
            return batch.since + guess.typical_s + JITTER_S
        return batch.since + max(self._norms.overdue_s, OVERDUE_FACTOR * guess.high_s)

    def _guess(self, batch: Batch) -> Guess | None:
        task = next(iter(batch.tasks.values()), None)
        return self._guesses.get(batch) or (None if task is None else self._holding.run_times.guess(task))

    def _excess(self, batch: Batch, guess: Guess) -> tuple[float, float]:
        """The logarithm of the run's age over its typical time, and the standard deviation of that for any run."""
        typical_s = guess.typical_s + JITTER_S
        deviation = math.log((guess.high_s + JITTER_S) / typical_s) / HIGH_DEVIATIONS
        return math.log(max(self._context.now - batch.since, JITTER_S) / typical_s), max(deviation, MIN_DEVIATION)


def _is_slow(excesses: Sequence[tuple[float, float]]) -> bool:
    total = sum(excess for excess, _ in excesses)
    error = math.sqrt(sum(deviation**2 for _, deviation in excesses))
    # The longest run is left out, so that one long task cannot speak for the others.
    others = sorted(excess for excess, _ in excesses)[:-1]
    return bool(others) and total > SLOW_ERRORS * error and sum(others) > len(others) * math.log(SLOW_FACTOR)
