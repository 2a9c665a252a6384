"""Fetches unstarted tasks from elsewhere in the bag, to see whether this agent fails those too.

Tasks that fail for their own reasons are often neighbours in number, and so share a queue. A canary runs only once,
like any task, so it costs nothing.
"""

import math

from pyroaring import BitMap

from bagflow_agent.core.health.dispatcher import Dispatcher
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.lifecycle.table import State
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_common.tasksets import pack
from bagflow_proto.v1.health_pb2 import HealthMessage

MAX_ASKED = 4
MAX_GIVEN = 32
# A neighbour answers at once, unless it is frozen or gone.
ANSWER_S = 1.0


class Canaries:
    """Both sides of the request for canaries, for one bag."""

    def __init__(self, context: Context, holding: Holding, dispatcher: Dispatcher) -> None:
        self.tasks = BitMap()  # those that the last request has brought
        self._context = context
        self._holding = holding
        self._dispatcher = dispatcher
        self._awaited: set[int] = set()
        self._answers_due_at = -NEVER

    @property
    def are_awaited(self) -> bool:
        return bool(self._awaited) and self._context.now < self._answers_due_at

    @property
    def are_queued(self) -> bool:
        return self._holding.states.count(State.QUEUED, self.tasks) > 0

    def ask(self, count: int) -> None:
        """Asks the neighbours that seem to have the longest queues."""
        context = self._context
        backlogs = {
            offer.path[0]: offer.held - offer.slots for offer in self._dispatcher.takers() if len(offer.path) == 1
        }
        asked = sorted(context.overlay.neighbours, key=lambda peer: -backlogs.get(peer, 0.0))[:MAX_ASKED]
        for peer in asked:
            self._dispatcher.write([peer], HealthMessage(canaries_wanted=math.ceil(count / len(asked))))
        self.tasks, self._awaited, self._answers_due_at = BitMap(), set(asked), context.now + ANSWER_S

    def answer(self, peer: int, count: int) -> None:
        if peer in self._context.overlay.neighbours:
            free_slots = max(0, self._holding.fitness.slots - self._holding.usage.running)
            tasks = self._holding.picker.take_scattered(min(count, MAX_GIVEN), free_slots)
            self._dispatcher.give(peer, tasks)
            self._dispatcher.write([peer], HealthMessage(canaries=pack(BitMap([task.number for task in tasks]))))

    def answered(self, peer: int, tasks: BitMap) -> None:
        if peer in self._awaited:
            self._awaited.remove(peer)
            self.tasks |= tasks

    def forget(self) -> None:
        self.tasks, self._awaited = BitMap(), set()
