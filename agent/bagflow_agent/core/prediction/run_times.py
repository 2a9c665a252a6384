"""What a holder expects of a bag's tasks: how long each will take, and so in which order to start them."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from operator import attrgetter

from bagflow_agent.core.balancing.estimates import SHORTEST_S
from bagflow_agent.core.balancing.neighbourhood import usable_speed
from bagflow_agent.core.prediction.predictor import Guess, Model, Traits, traits_of
from bagflow_agent.core.shared.entries import input_bytes
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Result, Task
from bagflow_proto.v1.peer_pb2 import Forecast, Progress

# A bag of shorter tasks sends no samples: a sample and its guess cost about 20 microseconds.
WORTH_PREDICTING_S = 0.02
# Without a forecast, the high guess is this many times the mean of the tasks that ended here.
MEAN_TO_HIGH = 2.0
# Benchmarks must differ by this factor to count as different.
SLOWER = 1.3
# A slow agent plans to be done within this share of the bag's ETA, since both are guesses.
PLANNED_SHARE = 0.7
REMEMBERED_SORT_KEYS = 32768
# The latest tasks are this many, or fewer that took this long together.
LATEST_TASKS, LATEST_S = 32, 0.2

_number = attrgetter("number")


def task_traits(spec: BagSpec, task: Task) -> Traits:
    """A pickled call is closed to agents, so all calls look alike."""
    if spec.HasField("calls"):
        return Traits((), ())
    return traits_of(task.values, input_bytes(task))


class RunTimes:
    """Applies the keeper's forecast to single tasks, at this agent's speed."""

    def __init__(self, spec: BagSpec, me: AgentInfo, mean_s: Callable[[], float | None]) -> None:
        self.mean_s = mean_s  # of the bag's tasks, as far as this agent has seen or heard
        self.is_longest_first = False
        self._spec = spec
        self._speed = usable_speed(me.speed)
        self._model = Model(Forecast())
        self._bag_ends_at = math.inf
        self._mesh_speed = self._speed
        self._sort_keys: dict[int, tuple[float, int]] = {}
        self._latest_mean_s = math.inf
        self._uncounted_tasks, self._uncounted_s = 0, 0.0

    @property
    def tells_tasks_apart(self) -> bool:
        return bool(self._model.forecast.terms)

    def batched_s(self) -> float | None:
        """The run time by which batches are sized. The mean would take a thousand tiny tasks to forget long ones."""
        mean_s = self.mean_s()
        return mean_s and min(mean_s, self._latest_mean_s)

    def finished(self, seconds: float, count: int) -> None:
        count, seconds = self._uncounted_tasks + count, self._uncounted_s + seconds
        if count >= LATEST_TASKS or (count and seconds >= LATEST_S):
            self._latest_mean_s, count, seconds = max(seconds / count, SHORTEST_S), 0, 0.0
        self._uncounted_tasks, self._uncounted_s = count, seconds

    def follow(self, progress: Progress, now: float) -> bool:
        """Returns whether the order of tasks has changed."""
        self._spec, was_longest_first = progress.spec, self.is_longest_first
        is_slow = self._speed * SLOWER < progress.speed and 0 < progress.eta_s < math.inf
        self._mesh_speed = progress.speed
        self._bag_ends_at = now + progress.eta_s if is_slow else math.inf
        is_news = progress.forecast != self._model.forecast
        if is_news:
            self._model, self._sort_keys = Model(progress.forecast), {}
        # Only the end of a bag gains from it. Earlier, short tasks would wait through the whole run.
        self.is_longest_first = self.tells_tasks_apart and not progress.unreleased
        return self.is_longest_first != was_longest_first or (is_news and self.is_longest_first)

    def sort(self, queue: list[Task]) -> None:
        if len(self._sort_keys) > REMEMBERED_SORT_KEYS:
            self._sort_keys.clear()
        queue.sort(key=self._sort_key if self.is_longest_first else _number)

    def first_in_time(self, queue: list[Task], now: float) -> int:
        """A slow agent skips the tasks with which it would hold up the end of the bag, down to its shortest."""
        if not self.is_longest_first or self._bag_ends_at == math.inf:
            return 0
        unit_s = (self._bag_ends_at - now) * self._speed * PLANNED_SHARE
        return min(len(queue) - 1, bisect_left(queue, (-unit_s, 0), key=self._sort_key))

    def would_straggle(self, task: Task, now: float) -> bool:
        """Whether the task would end sooner on an average agent, even as one of the bag's last there."""
        if not self.is_longest_first or not now < self._bag_ends_at < math.inf:
            return False
        unit_s = -self._sort_key(task)[0]
        return now + unit_s / self._speed > self._bag_ends_at + unit_s / self._mesh_speed / 2

    def spread(self, queued: int, count: int, their_speed: float) -> list[int]:
        """Evenly spaced positions: a faster agent gets the longest task of each stretch, a slower the shortest."""
        ratio = usable_speed(their_speed) / self._speed
        ends = [queued * step // count for step in range(count + 1)]
        share = 0.0 if ratio > SLOWER else 1.0 if ratio < 1 / SLOWER else 0.5
        return [start + int(share * (end - 1 - start)) for start, end in pairwise(ends)]

    def guess(self, task: Task) -> Guess | None:
        spec, mean_s, guess = self._spec, self.mean_s(), None
        if mean_s is None or mean_s >= WORTH_PREDICTING_S:
            traits = task_traits(spec, task) if self.tells_tasks_apart else Traits((), ())
            guess = self._model.guess(traits, self._speed, spec.estimate_s, spec.timeout_s)
        if guess is None and mean_s is not None:
            return Guess(mean_s, min(MEAN_TO_HIGH * mean_s, spec.timeout_s or math.inf))
        return guess

    def add_sample(self, result: Result, task: Task, running: int) -> None:
        keys, numbers = task_traits(self._spec, task)
        result.sample.keys.extend(keys)
        result.sample.numbers.extend(numbers)
        result.sample.speed, result.sample.running = self._speed, running

    def _sort_key(self, task: Task) -> tuple[float, int]:
        if (key := self._sort_keys.get(task.number)) is None:
            key = self._sort_keys[task.number] = -self._model.unit_s(task_traits(self._spec, task)), task.number
        return key
