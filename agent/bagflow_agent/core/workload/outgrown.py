"""Sends tasks that have run out of memory here to a neighbour that has more."""

from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.resources.memory import KILLS_BEFORE_ALONE
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.scheduling_pb2 import Move


def pass_on_outgrown(context: Context, holding: Holding, handovers: Handovers) -> None:
    neighbours, queue = context.overlay.neighbours, holding.queue
    if peer := holding.fitness.memory.larger_among(link.info for link in neighbours.values()):
        move = Move(queued_here=len(queue.tasks), rtt_s=neighbours[peer].rtt_s)
        tasks = queue.take_at({at for at, task in enumerate(queue.tasks) if task.memory_kills >= KILLS_BEFORE_ALONE})
        handovers.give(peer, holding, tasks, move)
