"""What a keeper learns from results: the forecast that its beacons carry, and when the bag will end."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pyroaring import BitMap

from bagflow_agent.core.balancing.neighbourhood import usable_speed
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.prediction.predictor import MAX_NUMBER, MAX_VALUES, Model, Predictor, Traits
from bagflow_agent.core.prediction.run_times import task_traits
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, LEASE_S, NEVER
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.peer_pb2 import Progress

# Importing numpy takes about 0.1 s, which a bag that ends sooner than this would not win back.
WORTH_FITTING_S = 2.0
# Up to this many samples, a new forecast does not wait for the next regular beacon.
EAGER_SAMPLES = 128
# The work that is left is judged from at most this many of the unfinished tasks.
SAMPLED_TASKS = 256
# Without samples, the rate of finishing is taken over this many beacons.
RATE_BEACONS = 8
MAX_ETA_S = 1e9
_GOLDEN = (math.sqrt(5) - 1) / 2


class _AgentPace(NamedTuple):
    """How many of the bag's tasks an agent runs at once, and how fast."""

    running: int
    speed: float
    heard_at: float


class Forecaster:
    """Trains the bag's predictor on samples from its results, and estimates when the bag will end."""

    def __init__(self, context: Context, state: BagState, predictor: Predictor) -> None:
        self.longest_by_agent_s: dict[str, float] = {}
        self._context = context
        self._state = state
        self._predictor = predictor
        self._paces: dict[str, _AgentPace] = {}
        self._sampled_tasks: dict[int, Traits] = {}
        self._sampled_share = 1.0
        self._longest_s = 0.0
        self._samples = 0
        self._speed = 0.0
        self._counts: deque[tuple[float, int]] = deque(maxlen=RATE_BEACONS)
        self._unfinished = -1
        self._last_task_s = 0.0  # the least that is likely to be left while any task runs
        self._ends_at = NEVER

    @property
    def eta_s(self) -> float | None:
        """The last tasks may outlast the estimate, and are then expected to be as late again."""
        if (left_s := self._planned_s) is None:
            return None
        return max(left_s, self._context.now - self._ends_at, self._last_task_s)

    @property
    def _planned_s(self) -> float | None:
        return None if self._ends_at == NEVER else min(MAX_ETA_S, max(0.0, self._ends_at - self._context.now))

    def released(self, tasks: Sequence[Task]) -> None:
        """Keep the traits of a sample of the tasks. The golden ratio spreads it evenly, whatever a sweep's period."""
        spec = self._state.spec
        if spec.HasField("calls") or (len(self._counts) > 1 and not self._paces):
            return
        self._sampled_share = share = min(self._sampled_share, SAMPLED_TASKS / len(tasks))
        for task in tasks:
            if task.number * _GOLDEN % 1 < share:
                self._sampled_tasks[task.number] = task_traits(spec, task)
        if len(self._sampled_tasks) > 2 * SAMPLED_TASKS:
            self._sampled_share = share = share / 2
            self._sampled_tasks = {
                task: traits for task, traits in self._sampled_tasks.items() if task * _GOLDEN % 1 < share
            }

    def learn(self, results: Sequence[Result]) -> bool:
        """Take the samples out of the results. Returns whether holders should hear of them soon."""
        sampled = [result for result in results if result.HasField("sample")]
        for result in sampled:
            sample = result.sample
            if result.task not in self._state.finished and _is_sound(result):
                speed = usable_speed(sample.speed)
                self._predictor.learn(Traits(tuple(sample.keys), tuple(sample.numbers)), result.seconds, speed)
                self._paces[result.agent] = _AgentPace(max(1, sample.running), speed, self._context.now)
                self._longest_s = max(self._longest_s, result.seconds)
                if result.seconds > self.longest_by_agent_s.get(result.agent, 0.0):
                    self.longest_by_agent_s[result.agent] = result.seconds
                self._samples += 1
            result.ClearField("sample")
        predictor, told = self._predictor, self._predictor.forecast.samples
        is_due = bool(sampled) and told < EAGER_SAMPLES and predictor.is_due
        # A beacon crosses every link, so only the first forecast is urgent if the tasks are all alike.
        return is_due and self._is_worth_fitting() and (not told or predictor.has_something_to_explain())

    def tell(self, progress: Progress) -> None:
        """Called for each beacon, which also renews the ETA."""
        if self._predictor.is_due:
            self._predictor.fit(use_traits=bool(self._predictor.forecast.terms) or self._is_worth_fitting())
        unfinished, now = self._state.unfinished, self._context.now
        if not self._counts or self._counts[-1][0] + BEACON_S / 2 <= now:
            self._counts.append((now, len(self._state.finished)))
        if len(unfinished) != self._unfinished or self._ends_at == NEVER:
            self._unfinished = len(unfinished)
            self._ends_at = now + self._left_s(unfinished) if unfinished else NEVER
            self._last_task_s = min(self._longest_s, self._ends_at - now) / 4
        if self._predictor.forecast.samples:
            progress.forecast.CopyFrom(self._predictor.forecast)
            progress.eta_s, progress.speed = self._planned_s or 0.0, self._speed

    def _is_worth_fitting(self) -> bool:
        """Whether enough work is left to repay a fit. Short tasks finish first, so the longest is the best guide."""
        running = sum(pace.running for pace in self._paces.values())
        unfinished = self._state.total - len(self._state.finished)
        # Among tiny tasks only a rare slow task is sampled, which says nothing about the others.
        sampled_share = min(1.0, self._samples / max(1, len(self._state.finished)))
        return unfinished * sampled_share * self._longest_s > WORTH_FITTING_S * running > 0

    def _left_s(self, unfinished: BitMap) -> float:
        self._sampled_tasks = {task: traits for task, traits in self._sampled_tasks.items() if task in unfinished}
        (then, finished_then), (now, finished) = self._counts[0], self._counts[-1]
        silent_since = now - LEASE_S - 2 * self._longest_s
        self._paces = {name: pace for name, pace in self._paces.items() if pace.heard_at > silent_since}
        if not self._paces and finished > finished_then:
            return len(unfinished) * (now - then) / (finished - finished_then)
        spec, model = self._state.spec, Model(self._predictor.forecast)
        paces = list((self._in_sight() | self._paces).values())
        slots = sum(pace.running for pace in paces)
        if not slots or not (model.forecast.samples or spec.estimate_s):
            return NEVER
        task_s = spec.estimate_s
        if model.forecast.samples:
            sampled = self._sampled_tasks.values() or [Traits((), ())]
            typical_s = sum(map(model.unit_s, sampled)) / len(sampled)
            speed = sum(pace.running * pace.speed for pace in paces) / slots
            task_s = typical_s * self._predictor.mean_to_typical / speed
            # An agent that is only in sight may be unable to run the bag, so nobody should defer to it.
            self._speed = min(speed, max((pace.speed for pace in self._paces.values()), default=0.0))
        at_once = min(slots, len(unfinished), spec.max_running or slots)
        # Once some tasks have ended, the running tasks are half done on average.
        return task_s * (len(unfinished) / at_once - (0.5 if self._paces else 0.0))

    def _in_sight(self) -> dict[str, _AgentPace]:
        """This agent and its neighbours, if they are fit for the bag. They may have finished nothing yet."""
        context, spec = self._context, self._state.spec
        agents = [context.me, *(neighbour.info for neighbour in context.overlay.neighbours.values())]
        fit = [agent for agent in agents if not why_unfit(spec, agent)]
        return {a.name: _AgentPace(tasks_at_once(spec.needs, a), usable_speed(a.speed), context.now) for a in fit}


def _is_sound(result: Result) -> bool:
    keys, numbers = result.sample.keys, result.sample.numbers
    in_range = 0 <= result.seconds < MAX_NUMBER and not any(abs(number) >= MAX_NUMBER for number in numbers)
    return in_range and len(keys) == len(numbers) <= MAX_VALUES + 1
