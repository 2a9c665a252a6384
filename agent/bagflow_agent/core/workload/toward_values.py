"""Sends tasks that have just become ready to where their large values are, before a slot here can start them."""

from bagflow_agent.core.balancing.situation import Situation
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.shared.context import Context

# Pricing takes time. Of a larger batch, the rest have to wait anyway, and balancing weighs their values later.
MAX_PRICED = 256


def send_to_values(holding: Holding, here: Situation, handovers: Handovers, context: Context) -> None:
    queue, neighbours = holding.queue, context.overlay.neighbours
    # A task that was sent here because its values' agent is busy must not go back.
    new = [it for it in queue.take_unplaced() if not it.last_move.leaves_inputs]
    if not (new and neighbours) or holding.has_ranks or holding.view.is_stale:
        return
    prices_s = holding.affinity.prices_s(new[:MAX_PRICED], neighbours)
    positions = {task.number: at for at, task in enumerate(queue.tasks) if task.number in prices_s}
    for peer, numbers, move in holding.balancer.toward_inputs(
        here, {it: prices_s[it] for it in positions}, neighbours, context.now
    ):
        wanted = set(numbers)
        tasks = queue.take_at({at for at, task in enumerate(queue.tasks) if task.number in wanted})
        handovers.give(peer, holding, tasks, move)
