"""Which agent runs which tasks, so that the keeper can wait longer for those of an agent that is only silent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.core.shared.timing import LEASE_S, LONG_TASK_S, MAX_PATIENCE_S, NEVER, patience_s
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.peer_pb2 import Activity

_SAMPLED_RESULTS = 8


@dataclass(slots=True)
class _LastActivity:
    """What an agent last said that it runs, and when."""

    activity: Activity
    at: float


class RunningTasks:
    """Decides when an unclaimed task that was running is no longer worth waiting for."""

    def __init__(self, unobserved: BitMap) -> None:
        """`unobserved` are suspects that may have been running under an earlier keeper."""
        self._unobserved = unobserved
        self._activities: dict[int, _LastActivity] = {}  # by agent
        self._gone_at: dict[int, float] = {}
        self._agent_of_ledger: dict[int, int] = {}
        self._longest_s = 0.0  # of the tasks that have ended
        self._starts: dict[int, int] = {}  # of the tasks that were given up while they ran
        self._most_patience_s = NEVER  # in a task's age

    def heard(self, activity: Activity, at: float) -> None:
        # A new agent on a known state directory is a restart, so the earlier agent is dead.
        self.gone([self._agent_of_ledger.get(activity.ledger, activity.agent)], at)
        self._gone_at.pop(activity.agent, None)
        self._agent_of_ledger[activity.ledger] = activity.agent
        self._activities[activity.agent] = _LastActivity(Activity.FromString(activity.SerializeToString()), at)

    def inherit(self, activity: Activity, at: float) -> None:
        """The last keeper has told what it was running itself, so no suspect needs to be blamed on a guess."""
        self.heard(activity, at)
        self._unobserved = BitMap()

    def latest(self) -> list[tuple[Activity, float]]:
        """What each agent last said, and when."""
        return [(last.activity, last.at) for last in self._activities.values()]

    def wait_at_most(self, age_s: float) -> None:
        """A silent agent's task is given up once it is this old, as soon as its lease allows."""
        self._most_patience_s = age_s

    def gone(self, agents: Iterable[int], now: float) -> None:
        """These agents seem dead. An agent that has only lost a link corrects that with its next report."""
        for agent in agents:
            self._gone_at.setdefault(agent, now)

    def lately_gone(self, now: float) -> list[int]:
        return [agent for agent, at in self._gone_at.items() if now < at + LEASE_S]

    def learn(self, results: Sequence[Result]) -> None:
        if results and self._longest_s < LONG_TASK_S:
            self._longest_s = max(self._longest_s, *(result.seconds for result in results[:_SAMPLED_RESULTS]))

    def restart(self, now: float) -> None:
        """The keeper was frozen or cut off, so the silence so far says nothing about the other agents."""
        for last in self._activities.values():
            last.at = now

    def give_up(self, unclaimed: BitMap, now: float) -> tuple[BitMap, BitMap]:
        """Returns the tasks that are not worth waiting for any longer, and those of them that may have been running."""
        interrupted = BitMap()
        for agent, last in list(self._activities.items()):
            running, typical_s = unpack(last.activity.running), max(self._longest_s, last.activity.typical_s)
            oldest_s = last.activity.oldest_s
            wait_s = min(patience_s(oldest_s, typical_s), self._most_patience_s - oldest_s)
            if agent not in self._gone_at and now < last.at + wait_s:
                unclaimed = unclaimed - running
            elif running.intersect(unclaimed) or now > last.at + MAX_PATIENCE_S:
                del self._activities[agent]
                interrupted |= running & unclaimed
        for task in interrupted:
            self._starts[task] = self.starts_of(task) + 1
        return unclaimed, interrupted | (unclaimed & self._unobserved)

    def stop_waiting_for(self, tasks: BitMap) -> None:
        for last in self._activities.values():
            last.activity.running = pack(unpack(last.activity.running) - tasks)

    def starts_of(self, task: int) -> int:
        return self._starts.get(task, 0)
