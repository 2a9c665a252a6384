"""Plays the tasks that one agent starts. Only this module knows how long they take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from bagflow_agent.effects import RUN_BUDGET_S, Ran, Start
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result


@dataclass(slots=True)
class Execution:
    """One start of one task."""

    task: int
    agent: str
    started_at: float
    finished_at: float | None = None  # None while it runs, and if it was killed


@dataclass(slots=True)
class _Run:
    waiting: list[int]  # last first
    results: list[Result] = field(default_factory=list)


class Runner:
    def __init__(
        self,
        plan: AgentPlan,
        tasks: Sequence[TaskPlan],
        clock: Clock,
        executions: list[Execution],
        report: Callable[[Ran], None],
    ) -> None:
        self._plan = plan
        self._tasks = tasks
        self._clock = clock
        self._executions = executions
        self._report = report
        self._runs: dict[int, _Run] = {}

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    def start(self, effect: Start, at: float) -> None:
        numbers = [task.number for task in effect.tasks]
        if not self._plan.has_program:
            self._clock.call_at(at, self._report, Ran(effect.run, unstarted=numbers, unfit="the program is missing"))
            return
        self._runs[effect.run] = _Run(numbers[::-1])
        self._start_next(effect.run, at)
        if len(numbers) > 1:
            self._clock.call_at(at + RUN_BUDGET_S, self._give_back, effect.run)

    def stop(self, number: int) -> None:
        if run := self._runs.pop(number, None):
            self._report(Ran(number, run.results, run.waiting[::-1]))

    def _start_next(self, number: int, at: float) -> None:
        execution = Execution(self._runs[number].waiting.pop(), self._plan.name, at)
        self._executions.append(execution)
        seconds = self._tasks[execution.task - 1].seconds * (1 + self._plan.load) / self._plan.speed
        self._clock.call_at(at + seconds, self._finish, number, execution)

    def _finish(self, number: int, execution: Execution) -> None:
        run = self._runs.get(number)
        if run is None:
            return
        execution.finished_at = now = self._clock.now
        seconds = now - execution.started_at
        run.results.append(Result(task=execution.task, state=TASK_STATE_SUCCEEDED, exit_code=0, seconds=seconds))
        if run.waiting:
            self._start_next(number, now)
        else:
            del self._runs[number]
            self._report(Ran(number, run.results))

    def _give_back(self, number: int) -> None:
        if run := self._runs.get(number):
            self._report(Ran(number, run.results, run.waiting[::-1], ended=False))
            run.results, run.waiting = [], []
