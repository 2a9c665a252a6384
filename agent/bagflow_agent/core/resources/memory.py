"""How much memory one bag's tasks reserve on this agent: what was declared, or more if they were seen to need it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from bagflow_agent.core.resources.room import Demand, demand_of
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Result, Task

# The sizes of this many tasks count, or of as many as run at once, so that one giant is forgotten again.
REMEMBERED_TASKS = 32
# A guess at what the agent, the system and a slightly larger task need beside that.
HEADROOM = 1.1
# One task of more than so many times the size of all others is taken for an exception, once that many have ended.
OUTLIER_RATIO = 2
LEAST_FOR_OUTLIER = 3
# After so many kills a task gets a whole agent. If that is too little it moves to a larger one, or fails.
KILLS_BEFORE_ALONE = 2
MAX_KILLS = 4
MUCH_MORE = 1.2


class MemoryUse:
    """Learns from one bag's results on this agent, and says what its tasks take and how many fit."""

    def __init__(self, agent: AgentInfo, spec: BagSpec, changed: Callable[[], None]) -> None:
        self._agent = agent
        self._changed = changed
        self._sizes_bytes = deque[int](maxlen=max(REMEMBERED_TASKS, agent.slots))
        self._seen_bytes = 0
        self._after_kill_bytes = 0  # reserved at least, for `_tasks_until_retrial` more tasks
        self._tasks_until_retrial = 0
        self._crowded_out: set[int] = set()  # the tasks for whose sake that is
        self._patience_tasks = max(REMEMBERED_TASKS, 4 * agent.slots)
        self.at_once = 0
        self.follow(spec)

    @property
    def fit_in_memory(self) -> int:
        """How many run at once, or 0 if what was seen does not limit that."""
        return self.at_once if self.at_once < self._fits else 0

    def follow(self, spec: BagSpec) -> None:
        """A retry may declare more."""
        self._spec, self._declared = spec, demand_of(spec.needs, self._agent)
        self._fits = tasks_at_once(spec.needs, self._agent)
        self._update()

    def demand_of(self, task: Task) -> Demand:
        if task.memory_kills < KILLS_BEFORE_ALONE:
            return self.demand
        return self._declared.with_guess(self._agent.memory_bytes)._replace(cores=self._agent.slots)

    def learn(self, results: Sequence[Result]) -> None:
        """Several come together only if they are tiny, and then the last stands for all."""
        if results[-1].is_out_of_memory:
            return  # a runaway grows to whatever there is, at each of its starts
        size_bytes = results[-1].memory_bytes
        if not (size_bytes or self._after_kill_bytes or any(self._sizes_bytes)):
            self._sizes_bytes.clear()  # small tasks so far say nothing of the large ones that may follow
            return
        self._sizes_bytes.append(size_bytes)
        sizes_bytes = sorted(self._sizes_bytes)
        if len(sizes_bytes) >= LEAST_FOR_OUTLIER and sizes_bytes[-1] > OUTLIER_RATIO * sizes_bytes[-2]:
            sizes_bytes.pop()
        # Room is kept for one task of the largest size, beside others of the mean size.
        mean_bytes, largest_bytes = HEADROOM * sum(sizes_bytes) / len(sizes_bytes), HEADROOM * max(sizes_bytes)
        others = max(0.0, self._agent.memory_bytes - largest_bytes) // max(1.0, mean_bytes)
        self._seen_bytes = int(mean_bytes + (largest_bytes - mean_bytes) / (1 + others))
        self._tasks_until_retrial -= 1
        if self._tasks_until_retrial <= 0:
            self._after_kill_bytes = 0
            self._crowded_out.clear()
        self._update()

    def killed(self, tasks: Sequence[Task], running: int, is_alone: bool, peers: Iterable[AgentInfo]) -> list[int]:
        """The kernel has killed these, while `running` of the bag's ran here. Returns those that get another start."""
        numbers = {task.number for task in tasks}
        if is_alone and numbers & self._crowded_out:
            # Company was not what killed it, so the others need not make room for its sake.
            self._crowded_out -= numbers
            if not self._crowded_out:
                self._after_kill_bytes = 0
        elif running > 1 and any(not task.memory_kills for task in tasks):
            self._run_fewer_than(running)
            self._crowded_out |= numbers
        self._update()
        # In a batch or in a gap, a task may have had company although it was due the whole agent.
        most_kills = KILLS_BEFORE_ALONE if is_alone and not self.larger_among(peers) else MAX_KILLS
        again = [task for task in tasks if task.memory_kills < most_kills and not self._spec.at_most_once]
        for task in again:
            task.memory_kills = max(task.memory_kills + 1, KILLS_BEFORE_ALONE if is_alone else 0)
        return [task.number for task in again]

    def rank_killed(self, task: Task) -> bool:
        """Whether its task gets another start. Room stays for all of one task's ranks, or none could ever be placed."""
        self._after_kill_bytes = self._agent.memory_bytes // self._spec.ranks.count
        self._update()
        return task.starts < KILLS_BEFORE_ALONE and not self._spec.at_most_once

    def larger_among(self, peers: Iterable[AgentInfo]) -> int:
        """The id of the fit agent with the most memory, if that is much more than here, or else 0."""
        least_bytes = MUCH_MORE * self._agent.memory_bytes
        larger = [peer for peer in peers if peer.memory_bytes > least_bytes and not why_unfit(self._spec, peer)]
        return max(larger, key=lambda peer: peer.memory_bytes).id if larger else 0

    def _run_fewer_than(self, running: int) -> None:
        if not self._after_kill_bytes:
            self._patience_tasks *= 2  # each trial of more at once may cost a task's work
        self._tasks_until_retrial = self._patience_tasks
        self._after_kill_bytes = max(self._after_kill_bytes, self._agent.memory_bytes // max(1, 2 * running // 3))

    def _update(self) -> None:
        """What was only seen never makes an agent unfit: one task may always try."""
        has_bytes, before = self._agent.memory_bytes, self.at_once
        self.demand = self._declared.with_guess(min(has_bytes, max(self._seen_bytes, self._after_kill_bytes)))
        most = has_bytes // self.demand.memory_bytes if self.demand.guessed_bytes else self._fits
        self.at_once = min(self._fits, most)
        if self.at_once != before:
            self._changed()
