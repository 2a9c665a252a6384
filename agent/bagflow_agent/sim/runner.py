"""Plays the tasks that one agent starts. Only this module knows how long they take."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from bagflow_agent.core.effects import RUN_BUDGET_S, Ran, Renew, Start
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.scenario import PROCESS_START_S, AgentPlan, TaskPlan
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Result

# An agent's first start of a bag also checks the directory and prepares the launcher. As measured.
PREPARATION_S = 0.04


@dataclass(slots=True)
class Execution:
    """One start of one task, or of one of its ranks."""

    bag: str
    task: int
    agent: str
    started_at: float
    finished_at: float | None = None  # None while it runs, and if it was killed
    killed_at: float | None = None
    worked_until: float = math.inf  # it is paused from then on, unless its lease is renewed
    gang: int = 0  # the ranks of one start share this number
    has_failed: bool = False


@dataclass(slots=True)
class SimulatedRun:
    """The tasks of one `Start` effect, which run one after another."""

    start: Start
    waiting: list[int]  # last first
    lease_until: float
    execution: Execution = field(init=False)
    ends_at: float = math.inf  # unless it is paused before
    results: list[Result] = field(default_factory=list)
    is_doomed: bool = False  # its current task will fail


class SimulatedRunner:
    """Lets each task end after its planned time, not counting pauses for want of a lease."""

    def __init__(
        self,
        plan: AgentPlan,
        tasks: Mapping[str, Sequence[TaskPlan]],
        clock: Clock,
        executions: list[Execution],
        report: Callable[[Ran], None],
    ) -> None:
        self._plan = plan
        self._tasks = tasks
        self._clock = clock
        self._executions = executions
        self._report = report
        self._runs: dict[int, SimulatedRun] = {}
        self._submitted_at = 0.0
        self._prepared_at: dict[str, float] = {}  # by bag

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    @property
    def hangs(self) -> bool:
        return any(run.ends_at == math.inf for run in self._runs.values())

    @property
    def progresses(self) -> bool:
        return any(run.ends_at < math.inf for run in self._runs.values())

    def count_from(self, submitted_at: float) -> None:
        """The times of this agent's trouble count from then."""
        self._submitted_at = submitted_at

    def start(self, effect: Start, at: float) -> None:
        numbers = [task.number for task in effect.tasks]
        if not self._plan.has_program:
            self._clock.call_at(at, self._report, Ran(effect.run, unstarted=numbers, unfit="the program is missing"))
            return
        preparation_s = PREPARATION_S * min(1.0, self._plan.start_s / PROCESS_START_S)
        at = max(at, self._prepared_at.setdefault(effect.spec.id, at + preparation_s))
        self._runs[effect.run] = SimulatedRun(effect, numbers[::-1], effect.lease_until)
        self._start_next(effect.run, at)
        if len(numbers) > 1:
            self._clock.call_at(at + RUN_BUDGET_S, self._give_back, effect.run)

    def stop(self, number: int) -> None:
        if run := self._runs.pop(number, None):
            run.execution.killed_at = self._clock.now
            self._report(Ran(number, run.results, run.waiting[::-1]))

    def renew(self, effect: Renew) -> None:
        if (run := self._runs.get(effect.run)) is None:
            return
        now = self._clock.now
        if run.lease_until < min(now, run.ends_at):
            if effect.until <= now:
                return
            run.ends_at += now - run.lease_until
            self._clock.call_at(run.ends_at, self._finish, effect.run, run.ends_at)
        run.lease_until = run.execution.worked_until = effect.until

    def _start_next(self, number: int, at: float) -> None:
        run = self._runs[number]
        if run.lease_until <= at:
            del self._runs[number]
            self._clock.call_at(at, self._report, Ran(number, run.results, run.waiting[::-1]))
            return
        run.execution = Execution(run.start.spec.id, run.waiting.pop(), self._plan.name, at)
        run.execution.worked_until = run.lease_until
        self._executions.append(run.execution)
        run.ends_at = at + self._begin(run)
        self._clock.call_at(run.ends_at, self._finish, number, run.ends_at)

    def _begin(self, run: SimulatedRun) -> float:
        """Returns how long the run's current task will take."""
        plan, execution = self._plan, run.execution
        work_s = self._tasks[execution.bag][execution.task - 1].seconds * (1 + plan.load) / plan.speed
        if plan.trouble is None:
            return plan.start_s + work_s
        began_s = execution.started_at + plan.start_s - self._submitted_at
        ends_s = plan.trouble.end_s(began_s, work_s)
        run.is_doomed = plan.trouble.fails(ends_s)
        return plan.start_s + ends_s - began_s

    def _result(self, run: SimulatedRun) -> Result | None:
        """The current task's time is up. Without a result, it goes on."""
        if run.is_doomed:
            return Result(task=run.execution.task, state=TASK_STATE_FAILED, exit_code=1)
        return Result(task=run.execution.task, state=TASK_STATE_SUCCEEDED, exit_code=0)

    def _finish(self, number: int, at: float) -> None:
        run = self._runs.get(number)
        if run is None or run.ends_at != at or run.lease_until < at or (result := self._result(run)) is None:
            return
        run.execution.finished_at = now = self._clock.now
        run.execution.has_failed = result.state == TASK_STATE_FAILED
        result.seconds = now - run.execution.started_at
        run.results.append(result)
        # The tasks after one that has failed may be its children.
        if run.waiting and not (run.is_doomed and any(task.after for task in run.start.tasks)):
            self._start_next(number, now)
        else:
            del self._runs[number]
            self._report(Ran(number, run.results, run.waiting[::-1]))

    def _give_back(self, number: int) -> None:
        if run := self._runs.get(number):
            self._report(Ran(number, run.results, run.waiting[::-1], ended=False))
            run.results, run.waiting = [], []
