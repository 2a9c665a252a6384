"""How long a keeper waits for the running tasks of an agent that has gone silent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.core.timing import LEASE_S
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.peer_pb2 import Activity

# Tasks count as short once some have ended, if neither those nor the running ones have taken this long.
LONG_TASK_S = 5.0
# Short tasks sit out a pause of ten seconds, and still start again within fifteen.
SHORT_PATIENCE_S = 12.5
# Long ones sit out half a minute and the redial after it, and more the more there is to lose.
LONG_PATIENCE_S = 45.0
SHARE_OF_AGE = 0.25
MAX_PATIENCE_S = 1800.0
_SAMPLED_RESULTS = 8


def patience_s(age_s: float, ended_s: float) -> float:
    """`ended_s` is what the bag's tasks have taken so far, or 0."""
    if ended_s > 0 and max(ended_s, age_s) < LONG_TASK_S:
        return SHORT_PATIENCE_S
    return min(MAX_PATIENCE_S, LONG_PATIENCE_S + SHARE_OF_AGE * age_s)


@dataclass(slots=True)
class _Sighting:
    activity: Activity
    at: float


class Patience:
    def __init__(self) -> None:
        self._sightings: dict[int, _Sighting] = {}  # by agent
        self._gone_at: dict[int, float] = {}
        self._agent_of_ledger: dict[int, int] = {}
        self._longest_s = 0.0  # of the tasks that have ended
        self._starts: dict[int, int] = {}  # of the tasks that were given up while they ran

    def heard(self, activity: Activity, at: float) -> None:
        # An agent that has the state directory of another has replaced it.
        self.gone([self._agent_of_ledger.get(activity.ledger, activity.agent)], at)
        self._gone_at.pop(activity.agent, None)
        self._agent_of_ledger[activity.ledger] = activity.agent
        self._sightings[activity.agent] = _Sighting(Activity.FromString(activity.SerializeToString()), at)

    def gone(self, agents: Iterable[int], now: float) -> None:
        """If one has only lost a link, its next word sets that right."""
        for agent in agents:
            self._gone_at.setdefault(agent, now)

    def lately_gone(self, now: float) -> list[int]:
        return [agent for agent, at in self._gone_at.items() if now < at + LEASE_S]

    def learn(self, results: Sequence[Result]) -> None:
        if results and self._longest_s < LONG_TASK_S:
            self._longest_s = max(self._longest_s, *(result.seconds for result in results[:_SAMPLED_RESULTS]))

    def restart(self, now: float) -> None:
        """The silence so far was the keeper's own."""
        for sighting in self._sightings.values():
            sighting.at = now

    def give_up(self, unclaimed: BitMap, now: float) -> tuple[BitMap, BitMap]:
        """Returns those of the tasks that are not worth waiting for any longer, and which of them were running."""
        interrupted = BitMap()
        for agent, sighting in list(self._sightings.items()):
            running = unpack(sighting.activity.running)
            if agent not in self._gone_at and now < sighting.at + self._patience_s(sighting.activity):
                unclaimed = unclaimed - running
            elif running.intersect(unclaimed) or now > sighting.at + MAX_PATIENCE_S:
                del self._sightings[agent]
                interrupted |= running & unclaimed
        for task in interrupted:
            self._starts[task] = self.starts_of(task) + 1
        return unclaimed, interrupted

    def stop_waiting_for(self, tasks: BitMap) -> BitMap:
        """Returns those of the tasks that were running."""
        found = BitMap()
        for sighting in self._sightings.values():
            running = unpack(sighting.activity.running)
            found |= running & tasks
            sighting.activity.running = pack(running - tasks)
        return found

    def starts_of(self, task: int) -> int:
        return self._starts.get(task, 0)

    def _patience_s(self, activity: Activity) -> float:
        return patience_s(activity.oldest_s, max(self._longest_s, activity.typical_s))
