"""What the parts of this folder do to a holding: write to other agents, move tasks, and let failures count."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from bagflow_agent.core.balancing.measurements import Offer
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.reporting.withheld import Failure
from bagflow_agent.core.holding.starting.batch import Batch, avoid
from bagflow_agent.core.lifecycle.table import State
from bagflow_agent.core.shared.context import Context
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.health_pb2 import HealthMessage
from bagflow_proto.v1.peer_pb2 import Letter
from bagflow_proto.v1.scheduling_pb2 import Move


class Dispatcher:
    """Acts for one bag on this agent, outside the balancer's decisions."""

    def __init__(self, context: Context, holding: Holding, handovers: Handovers) -> None:
        self._context = context
        self._holding = holding
        self._handovers = handovers

    def takers(self) -> list[Offer]:
        """The other agents in sight that would run the bag's tasks."""
        neighbours = self._context.overlay.neighbours
        return [offer for offer in self._holding.balancer.offers if offer.slots and offer.path[0] in neighbours]

    def lacks_offers(self) -> bool:
        """Whether a neighbour with slots has yet to answer the bag, and none has found the bag itself at fault."""
        offers, neighbours = self._holding.balancer.offers, self._context.overlay.neighbours
        heard = {offer.path[-1] for offer in offers}
        is_one_missing = any(it.info.slots and peer not in heard for peer, it in neighbours.items())
        return is_one_missing and not any(offer.blame for offer in offers)

    def write(self, path: Sequence[int], message: HealthMessage) -> None:
        """`path` starts with the next hop."""
        self._context.outbox.post(Letter(bag=self._holding.bag, path=[self._context.me.id, *path], health=message))

    def give(self, peer: int, tasks: Sequence[Task]) -> None:
        if tasks:
            move = Move(queued_here=len(self._holding.queue.tasks), rtt_s=self._context.overlay.neighbours[peer].rtt_s)
            self._handovers.give(peer, self._holding, tasks, move)
            self._holding.balancer.reconsider()

    def count(self, is_wanted: Callable[[Failure], bool]) -> None:
        """Each of these failures uses an attempt, and is reported if that was the last."""
        for failure in self._holding.withheld.take(is_wanted):
            Batch(self._context, self._holding, [failure.task], State.WITHHELD).conclude([failure.result])

    def rerun(self, is_wanted: Callable[[Failure], bool], avoided: Iterable[int]) -> None:
        """These failures use no attempt."""
        tasks, agents = [failure.task for failure in self._holding.withheld.take(is_wanted)], list(avoided)
        for task in tasks:
            task.starts += 1
            avoid(task, agents)
        self._holding.queue.add(sorted(tasks, key=lambda task: task.number), State.WITHHELD)

    def make_detours(self) -> None:
        """Passes on the queued tasks that prefer another agent, each to the shortest queue that it may join."""
        queue, takers, given = self._holding.queue, self.takers(), Counter[int]()
        peers: dict[int, int] = {}  # by position

        def wait_in_tasks(offer: Offer) -> tuple[bool, float]:
            return offer.blocked_s > 0, (offer.held + given[offer.path[-1]]) / offer.slots

        for at in self._holding.picker.find_misplaced():
            task = queue.tasks[at]
            suitable = (offer for offer in takers if offer.path[-1] not in task.avoid)
            if (taker := min(suitable, key=wait_in_tasks, default=None)) is None:
                task.detours = 0
            else:
                task.detours -= 1
                given[taker.path[-1]] += 1
                peers[at] = taker.path[0]
        by_peer: defaultdict[int, list[Task]] = defaultdict(list)
        for peer, task in zip(peers.values(), queue.take_at(peers), strict=True):
            by_peer[peer].append(task)
        for peer, tasks in by_peer.items():
            self.give(peer, tasks)
