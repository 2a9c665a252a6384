"""Keeps an untried agent from starting all of a small bag at once, which would leave no task to compare it by."""

from pyroaring import BitMap

from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER

# A smaller bag could not show an agent to be at fault anyway.
LEAST_TASKS = 6
# A broken agent fails a task sooner than this. Once one has failed, the others get longer to follow.
TRIAL_S, FAILING_TRIAL_S = 0.15, 2.0


class Trial:
    """Starts half of such a bag, and the rest once a task has gone well or none has failed for a moment."""

    def __init__(self, context: Context, holding: Holding, is_keeper: bool) -> None:
        self.tasks = BitMap()  # the only ones that may start; empty outside a trial
        self.ends_at = NEVER
        # Calls come one by one, so nobody knows how many there will be.
        may_rerun = holding.spec.HasField("command") and not (holding.has_ranks or holding.spec.at_most_once)
        self.is_due = may_rerun and is_keeper and holding.fitness.slots + 1 >= LEAST_TASKS
        self._context = context
        self._holding = holding
        self._began_at = context.now

    def step(self, is_failing: bool, awaits_tasks: bool) -> None:
        """Call this before tasks start."""
        holding, now = self._holding, self._context.now
        has_ended = holding.withheld.healthy_at > -NEVER or holding.withheld.own_failures > 0
        if self.is_due and (has_ended or holding.queue.tasks):
            count = len(holding.queue.tasks) + holding.usage.running + len(holding.withheld.failures)
            self.is_due = awaits_tasks and count < LEAST_TASKS and not has_ended
            if LEAST_TASKS <= count <= holding.fitness.slots + 1:
                self._begin(count - len(holding.queue.tasks))
        if self.tasks:
            self.ends_at = self._began_at + (FAILING_TRIAL_S if is_failing else TRIAL_S)
            if self.ends_at <= now or has_ended:
                self.tasks, self.ends_at = BitMap(), NEVER

    def _begin(self, started: int) -> None:
        context, queued = self._context, enumerate(self._holding.queue.tasks, started)
        if any(neighbour.info.slots for neighbour in context.overlay.neighbours.values()):
            # Tasks that fail on their own account lie in stretches or at even steps. This half, 1, 4, 6, 7, 10 and so
            # on, follows neither pattern.
            self.tasks = BitMap([task.number for at, task in queued if at.bit_count() % 2 == 0])
            self._began_at = context.now
