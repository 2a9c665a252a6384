"""Passes a committed task to the agent of its rank 0, at most once."""

from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_agent.core.context import Context
from bagflow_agent.core.gangs.crew import Crew
from bagflow_agent.core.gangs.post import REPEAT_S, Memory, Post
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.timing import LEASE_S, NEVER
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.gang_pb2 import Charge, Parley


@dataclass(slots=True)
class Given:
    holding: Holding
    leader: int
    charge: Charge
    at: float
    repeat_at: float


class Charges:
    """As with a hand-over, a task is never taken back. If it does not arrive, the keeper reissues it."""

    def __init__(self, context: Context, post: Post) -> None:
        self.given: dict[int, Given] = {}  # by gang, until the leader has answered
        self._context = context
        self._post = post
        self._taken = Memory()

    @property
    def wake_at(self) -> float:
        return min((given.repeat_at for given in self.given.values()), default=NEVER)

    def give(self, holding: Holding, task: Task, crew: Crew) -> None:
        charge = Charge(gang=crew.gang, task=task)
        for agent, hand in crew.hands.items():
            charge.members.add(path=self._post.path_to(agent), order=hand.order)
        leader = next(agent for agent, hand in crew.hands.items() if 0 in hand.order.ranks)
        self.given[crew.gang] = Given(holding, leader, charge, self._context.now, self._context.now)
        holding.given.add(task.number)

    def take(self, path_back: Sequence[int], bag: str, charge: Charge) -> Crew | None:
        """Returns the gang, unless it has come before."""
        self._post.send(path_back[-1], bag, Parley(charge_taken=charge.gang))
        if charge.gang in self._taken:
            return None
        self._taken.add(charge.gang)
        for member in charge.members:
            self._post.learn([*path_back, *member.path])
        return Crew(self._context, self._post, bag, {member.path[-1]: member.order for member in charge.members})

    def step(self) -> None:
        now = self._context.now
        for gang, given in list(self.given.items()):
            if given.at + LEASE_S <= now:
                del self.given[gang]
            elif given.repeat_at <= now:
                given.repeat_at = now + REPEAT_S
                self._post.send(given.leader, given.holding.bag, Parley(charge=given.charge))
