"""Decides when an agent that was asked to leave has nothing left to wait for."""

from bagflow_agent.core.keeping.stored.stored_bags import StoredBags
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S
from bagflow_agent.core.workload.workload import Workload

# How long to wait for somebody who would take the queue or a bag, when nobody is in sight.
PATIENCE_S = 2.0
CHECK_S = 0.1


class Departure:
    """Waits for running tasks until the grace ends, and then for results, queues and bags to be passed on."""

    def __init__(self, context: Context, stored_bags: StoredBags, workload: Workload, grace_s: float) -> None:
        self.is_done = False
        self.wake_at = context.now
        self._context = context
        self._stored_bags = stored_bags
        self._workload = workload
        self._grace_ends_at = context.now + grace_s
        self._last_run_at = context.now

    def hurry(self, grace_s: float) -> None:
        self._grace_ends_at = min(self._grace_ends_at, self._context.now + grace_s)

    def step(self) -> None:
        context, workload = self._context, self._workload
        self.wake_at = context.now + CHECK_S
        if workload.is_running:
            self._last_run_at = context.now
            if self._grace_ends_at <= context.now:
                workload.interrupt()
        workload.handovers.give_up_on_unlinked()
        keepers = self._stored_bags.keepers
        holdings = [holding for holding in workload.holdings.values() if not holding.view.is_stale]
        under_way = (
            self._stored_bags.quiet.is_passing_on
            or any(replica.is_writing for replica in self._stored_bags.replicas.values())
            or any(keeper.copies.chosen() or keeper.unwritten_results() for keeper in keepers.values())
            or any(holding.uplink.due_at(0, 0) <= context.now for holding in holdings if holding.bag in keepers)
            or (bool(context.outbox.links) and self._is_handing_on())
        )
        unplaced = bool(keepers) or any(holding.queue.tasks or not holding.uplink.is_empty for holding in holdings)
        unplaced |= bool(self._stored_bags.roles.resting.bags) and not self._stored_bags.roles.resting.holders
        somebody_may_come = bool(context.outbox.links or context.overlay.known_addresses())
        if workload.is_running:
            self.is_done = False
        elif under_way:
            self.is_done = context.now >= max(self._grace_ends_at, self._last_run_at + LEASE_S)
        else:
            self.is_done = not (unplaced and somebody_may_come) or context.now >= self._last_run_at + PATIENCE_S

    def _is_handing_on(self) -> bool:
        workload = self._workload
        undelivered = (
            not holding.uplink.is_empty and not holding.view.is_stale and bag not in self._stored_bags.keepers
            for bag, holding in workload.holdings.items()
        )
        return bool(workload.handovers.pending_count) or any(undelivered)
