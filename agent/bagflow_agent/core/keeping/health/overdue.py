"""When a bag's tasks are overdue, and which are."""

from collections.abc import Iterator, Mapping

from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.health_pb2 import Norms, OverdueTasks

# A task is overdue after this many times the longest that has finished, and this time for a busy machine.
FACTOR, MARGIN_S = 2.0, 1.0
# The short tasks finish first. If more than so many tasks and this share of all have outlasted those, on more than this
# share of the agents, the bag has long tasks too, and they are given this many times as long.
FEW_TASKS, FEW_TASKS_SHARE, FEW_AGENTS_SHARE, LONG_TASKS_FACTOR = 3, 0.15, 0.25, 10
# A smaller share of the tasks on as many agents is more likely long than stuck, and is given this many times as long.
WIDESPREAD_FACTOR = 3
SILENT_S = 2 * BEACON_S + 1


class Overdue:
    """Sets the age at which holders call a task overdue, and gathers what they say."""

    def __init__(self, context: Context, state: BagState, running: RunningTasks) -> None:
        self._context = context
        self._state = state
        self._running = running
        self._after_s = NEVER

    def tell(self, norms: Norms, longest_by_agent_s: Mapping[str, float]) -> None:
        state, now, latest = self._state, self._context.now, self._running.latest()
        if not (state.succeeded or state.spec.estimate_s):
            return
        slow = {activity.name for activity, _ in latest if activity.is_slow}
        seen_s = [seconds for name, seconds in longest_by_agent_s.items() if name not in slow]
        longest_s = max([state.spec.estimate_s, *(seen_s or longest_by_agent_s.values())])
        if not longest_s and not any(activity.typical_s for activity, _ in latest):
            return
        old = [activity for activity, at in latest if activity.oldest_s + now - at > 0.9 * longest_s]
        counts = [count for activity in old if (count := len(unpack(activity.running) - state.finished))]
        are_widespread = sum(counts) > FEW_TASKS and len(counts) > max(1, FEW_AGENTS_SHARE * len(latest))
        are_many = sum(counts) > FEW_TASKS_SHARE * (len(state.finished) + sum(counts))
        norms.has_many_long_tasks = are_widespread and are_many
        leniency = 1 if not are_widespread else LONG_TASKS_FACTOR if are_many else WIDESPREAD_FACTOR
        self._after_s = (FACTOR * longest_s + MARGIN_S) * leniency
        norms.overdue_s, norms.longest_s = self._after_s, longest_s
        if state.spec.speculate:
            self._running.wait_at_most(self._after_s)

    def tasks(self) -> Iterator[OverdueTasks]:
        for activity, at in self._running.latest():
            silent_s = self._context.now - at
            is_silent, oldest_s = silent_s > SILENT_S, activity.oldest_s + silent_s
            packed = activity.running if is_silent and oldest_s > self._after_s else activity.overdue
            if packed and (tasks := unpack(packed) - self._state.finished):
                yield OverdueTasks(agent=activity.name, tasks=pack(tasks), oldest_s=oldest_s, is_silent=is_silent)
