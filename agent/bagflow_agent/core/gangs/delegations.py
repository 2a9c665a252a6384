"""Passes a committed task to the agent of its rank 0, at most once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cachetools import FIFOCache

from bagflow_agent.core.gangs.gang import Gang
from bagflow_agent.core.gangs.messenger import REMEMBERED_IDS, REPEAT_S, Messenger
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.gang_pb2 import Delegation, GangMessage


@dataclass(slots=True)
class _Unanswered:
    """A delegation that is repeated until its leader answers."""

    holding: Holding
    leader: int
    delegation: Delegation
    at: float
    repeat_at: float
    end_transit: Callable[[], object]


class Delegations:
    """As with a hand-over, a task is never taken back. If it does not arrive, the keeper reissues it."""

    def __init__(self, context: Context, messenger: Messenger) -> None:
        self.given: dict[int, _Unanswered] = {}  # by gang, until the leader has answered
        self._context = context
        self._messenger = messenger
        self._taken = FIFOCache[int, None](REMEMBERED_IDS)

    @property
    def wake_at(self) -> float:
        return min((given.repeat_at for given in self.given.values()), default=NEVER)

    def give(self, holding: Holding, task: Task, gang: Gang) -> None:
        delegation, now = Delegation(gang=gang.id, task=task), self._context.now
        for agent, member in gang.members.items():
            delegation.members.add(path=self._messenger.path_to(agent), order=member.order)
        leader = next(agent for agent, member in gang.members.items() if 0 in member.order.ranks)
        self.given[gang.id] = _Unanswered(
            holding, leader, delegation, now, now, holding.claimant.hand_over([task.number])
        )

    def end_transit(self, gang_id: int) -> None:
        if (given := self.given.pop(gang_id, None)) is not None:
            given.end_transit()

    def take(self, path_back: Sequence[int], bag: str, delegation: Delegation) -> Gang | None:
        """Returns the gang, unless it has come before."""
        self._messenger.send(path_back[-1], bag, GangMessage(delegation_taken=delegation.gang))
        if delegation.gang in self._taken:
            return None
        self._taken[delegation.gang] = None
        for member in delegation.members:
            self._messenger.learn([*path_back, *member.path])
        return Gang(
            self._context, self._messenger, bag, {member.path[-1]: member.order for member in delegation.members}
        )

    def step(self) -> None:
        now = self._context.now
        for gang_id, given in list(self.given.items()):
            if given.at + LEASE_S <= now:
                self.end_transit(gang_id)
            elif given.repeat_at <= now:
                given.repeat_at = now + REPEAT_S
                self._messenger.send(given.leader, given.holding.bag, GangMessage(delegation=given.delegation))
