"""Plays tasks that fail, time out, print much, kill their agents or wait for their other ranks."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from bagflow_agent.core.effects import Ran, Renew, Start
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.sim.faults.graphs import check_parents_succeeded, content_of, values_seen
from bagflow_agent.sim.faults.plans import SimulatedBag, expect
from bagflow_agent.sim.machine import World
from bagflow_agent.sim.runner import SimulatedRun, SimulatedRunner
from bagflow_agent.sim.scenario import AgentPlan
from bagflow_proto.limits import MAX_INLINE_BYTES, MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Blob, Data, Result

NO_ROOM = "has too little room"
CANNOT_RUN = "lacks what the task runs"
# A task takes this long on an agent that fails them all.
FAILING_S = 0.01


class TaskEnvironment(Protocol):
    """What running tasks need of their machine."""

    is_disk_full: bool

    @property
    def gets_spoiled_frames(self) -> bool: ...
    def has_blobs(self, blobs: Sequence[Blob]) -> bool: ...
    def fetch(self, blobs: Sequence[Blob], then: Callable[[bool], None]) -> None: ...
    def new_output(self, size_bytes: int) -> Blob: ...
    def keep_value(self, value: Data) -> None: ...
    def fetch_value(self, blob: Blob) -> bool: ...
    def die_of(self, bag: SimulatedBag, task: int) -> None: ...


@dataclass(slots=True)
class Barrier:
    """One start of a task with ranks. No rank ends well until all have done their work."""

    culprit: int  # the rank that fails if the task does, or kills its agent
    hangs: bool  # whether the other ranks hang or fail when one dies
    wakers: dict[int, Callable[[], None]] = field(default_factory=dict)  # by rank, of those that have started
    arrived: set[int] = field(default_factory=set)
    is_broken: bool = False


class FaultyRunner(SimulatedRunner):
    """Runs one agent's tasks as their bags' plans say, and checks that each start fits the agent."""

    def __init__(
        self,
        plan: AgentPlan,
        world: World,
        bags: Mapping[str, SimulatedBag],
        barriers: dict[int, Barrier],
        machine: TaskEnvironment,
        rng: random.Random,
        report: Callable[[Ran], None],
    ) -> None:
        super().__init__(plan, world.tasks, world.clock, world.executions, self._blame_the_disk)
        self._bags = bags
        self._fails_until = self._hangs_until = -math.inf
        self._lacking: dict[int, list[bytes]] = {}  # by run, the large values that its current task could not get
        self._barriers = barriers
        self._machine = machine
        self._rng = rng
        self._pass_on = report
        self._fetching: dict[int, Start] = {}
        self._made: defaultdict[int, dict[int, Data]] = defaultdict(dict)  # the values of each run of a graph

    @property
    def runs(self) -> Mapping[int, SimulatedRun]:
        return self._runs

    @property
    def starts(self) -> list[Start]:
        """The `Start` of each run that occupies a slot."""
        return [*self._fetching.values(), *(run.start for run in self._runs.values())]

    def start(self, effect: Start, at: float) -> None:
        bag, numbers = self._bags.get(effect.spec.id), [task.number for task in effect.tasks]
        refusal = Ran(effect.run, unstarted=numbers)
        if bag is None or max(numbers) > len(bag.tasks):  # only a spoiled frame can name such a task
            refusal.unfit = CANNOT_RUN
        elif self._machine.is_disk_full:
            refusal.unfit, refusal.may_wait, refusal.is_disk_full = NO_ROOM, True, True
        elif not effect.last_resort and any(self._cannot_run(bag, number) for number in numbers):
            refusal.unfit, refusal.only_some = CANNOT_RUN, bool(bag.demanding)
        if refusal.unfit:
            self._clock.call_at(at, self._pass_on, refusal)
        elif self._machine.has_blobs(blobs_of(effect.tasks, spec=effect.spec)):
            super().start(effect, at)
        else:
            self._fetching[effect.run] = effect
            self._fetched(effect.run, False)

    def renew(self, effect: Renew) -> None:
        if effect.run in self._fetching:
            self._fetching[effect.run] = replace(self._fetching[effect.run], lease_until=effect.until)
        super().renew(effect)

    def stop(self, number: int) -> None:
        if start := self._fetching.pop(number, None):
            self._pass_on(Ran(number, unstarted=[task.number for task in start.tasks]))
        elif run := self._runs.get(number):
            self._break_barrier(run)
            super().stop(number)

    def lend_cores(self, number: int, is_lending: bool) -> None:
        if number in self._runs:
            self._pass_on(Ran(number, ended=False, lends_cores=is_lending))

    def fail_tasks(self, seconds: float) -> None:
        self._fails_until = self._clock.now + seconds

    def hang_tasks(self, seconds: float) -> None:
        self._hangs_until = self._clock.now + seconds

    def kill_all(self) -> None:
        for number in [*self._fetching, *self._runs]:
            self.stop(number)

    def _fetched(self, number: int, ok: bool) -> None:
        if (start := self._fetching.get(number)) and ok:
            super().start(self._fetching.pop(number), self._clock.now)
        elif start:
            self._machine.fetch(blobs_of(start.tasks, spec=start.spec), partial(self._fetched, number))

    def _cannot_run(self, bag: SimulatedBag, task: int) -> bool:
        return self._plan.name in bag.unfit_agents and (not bag.demanding or task in bag.demanding)

    def _start_next(self, number: int, at: float) -> None:
        run = self._runs[number]
        if (bag := self._bags[run.start.spec.id]).is_graph:
            if (seen := self._values_seen(run, run.waiting[-1])) is None:
                del self._runs[number]
                self._clock.call_at(at, self._report, Ran(number, run.results, run.waiting[::-1]))
                return
            if not self._machine.gets_spoiled_frames:
                check_parents_succeeded(bag, run.waiting[-1], seen)
            large = [value.remote.blob for value in seen if value.HasField("remote")]
            self._lacking[number] = [blob.digest for blob in large if not self._machine.fetch_value(blob)]
        super()._start_next(number, at)

    def _values_seen(self, run: SimulatedRun, number: int) -> list[Data] | None:
        return values_seen(next(task for task in run.start.tasks if task.number == number), self._made[run.start.run])

    def _begin(self, run: SimulatedRun) -> float:
        bag, task, rank = self._bags[run.start.spec.id], run.execution.task, run.start.rank
        is_culprit = True
        if rank is not None:
            run.execution.gang = rank.secret
            barrier = Barrier(self._rng.randrange(len(rank.hosts)), hangs=self._rng.random() < 0.5)
            barrier = self._barriers.setdefault(rank.secret, barrier)
            if not self._machine.gets_spoiled_frames:
                expect(rank.number not in barrier.wakers, "a rank started twice", bag.spec.id, task)
                expect(rank.hosts[rank.number] == self._plan.name, "a rank is not on its host", bag.spec.id, task)
            barrier.wakers[rank.number], is_culprit = partial(self._wake, run), rank.number == barrier.culprit
        if self._cannot_run(bag, task) or self._lacking.get(run.start.run):
            return 0.0
        if task in bag.deadly and is_culprit:
            self._clock.call_at(run.execution.started_at, self._machine.die_of, bag, task)
        if self._clock.now < self._fails_until:
            return FAILING_S
        return min(super()._begin(run), run.start.spec.timeout_s or math.inf)

    def _result(self, run: SimulatedRun) -> Result | None:
        bag, task, rank = self._bags[run.start.spec.id], run.execution.task, run.start.rank
        barrier = None if rank is None else self._barriers[rank.secret]
        result = Result(task=task, state=TASK_STATE_FAILED, started_unix_s=run.execution.started_at)
        is_culprit = rank is None or barrier is None or rank.number == barrier.culprit
        if self._clock.now < self._hangs_until:
            run.ends_at = self._hangs_until
            self._clock.call_at(run.ends_at, self._finish, run.start.run, run.ends_at)
            return None
        if lacking := self._lacking.pop(run.start.run, None):
            bag.record.lacked_values.add(task)
            return Result(task=task, state=TASK_STATE_LOST, lost_values=lacking)
        if barrier is not None and barrier.is_broken:
            result.exit_code = 1
            return None if barrier.hangs else result
        if task in bag.output_bytes and self._machine.is_disk_full:
            result.error = NO_ROOM
        elif run.execution.started_at < self._fails_until:
            result.exit_code = 1
            bag.record.failed_by_agents.add(task)
        elif self._fails(run, result, is_culprit):
            bag.record.failures[task] += 1
        elif barrier is not None and not self._all_have_arrived(run, barrier):
            return None
        else:
            result.state, result.exit_code = TASK_STATE_SUCCEEDED, 0
            bag.record.successes.add(task)
        if result.state == TASK_STATE_FAILED:
            self._break_barrier(run)
        if task in bag.output_bytes and not result.error:
            self._add_output(result, bag)
        if bag.is_graph and result.state == TASK_STATE_SUCCEEDED:
            self._add_value(run, result, bag)
        return result

    def _add_value(self, run: SimulatedRun, result: Result, bag: SimulatedBag) -> None:
        task, content = result.task, self._rng.randbytes(8)
        if task in bag.large:
            result.value.remote.blob.CopyFrom(Blob(digest=content, size_bytes=self._rng.choice([MIB // 8, 4 * MIB])))
            self._machine.keep_value(result.value)
        else:
            result.value.inline = content
        self._made[run.start.run][task] = Data.FromString(result.value.SerializeToString())
        bag.record.made_by[content] = task
        bag.record.seen[content] = list(map(content_of, self._values_seen(run, task) or ()))

    def _fails(self, run: SimulatedRun, result: Result, is_culprit: bool) -> bool:
        bag, task, rank = self._bags[run.start.spec.id], result.task, run.start.rank
        if rank is not None and rank.number in self._barriers[rank.secret].arrived:
            return False
        if self._cannot_run(bag, task):
            result.error = CANNOT_RUN
        elif 0 < run.start.spec.timeout_s < super()._begin(run):
            result.error = "timed out"
        elif is_culprit and task in bag.oversized:
            result.error = NO_ROOM
        elif is_culprit and bag.record.failures[task] < bag.failing.get(task, 0):
            setattr(result, self._rng.choice(["exit_code", "signal"]), 11)
        else:
            return False
        return True

    def _add_output(self, result: Result, bag: SimulatedBag) -> None:
        size_bytes, choice = bag.output_bytes[result.task], self._rng.randint(1, 5)
        if size_bytes <= MAX_INLINE_BYTES:
            result.stderr.inline = bytes(size_bytes)
            return
        blob = self._machine.new_output(size_bytes)
        if bag.spec.HasField("calls"):
            result.value.blob.CopyFrom(blob)
        elif choice == 1:
            result.stdout.blob.CopyFrom(blob)
        elif choice == 2:
            result.footprint.common.CopyFrom(blob)
        elif choice == 3:
            result.files.add(path=b"out", blob=blob)
            result.files.add(path=b"same", inline=b"on every rank")
        else:
            result.changes.add(after={"path": b"log", "blob": blob}, appended=choice == 4)
            result.changes.add(after={"path": b"same", "inline": b"on every rank"})

    def _all_have_arrived(self, run: SimulatedRun, barrier: Barrier) -> bool:
        rank = run.start.rank
        assert rank is not None
        if rank.number not in barrier.arrived:
            barrier.arrived.add(rank.number)
            run.ends_at = math.inf
            for wake in barrier.wakers.values() if len(barrier.arrived) == len(rank.hosts) else ():
                wake()
            return False
        return True

    def _break_barrier(self, run: SimulatedRun) -> None:
        if run.start.rank is None:
            return
        barrier = self._barriers[run.start.rank.secret]
        if not barrier.is_broken and len(barrier.arrived) < len(run.start.rank.hosts):
            barrier.is_broken = True
            for wake in () if barrier.hangs else barrier.wakers.values():
                self._clock.call_at(self._clock.now + self._rng.uniform(0, 0.5), wake)

    def _wake(self, run: SimulatedRun) -> None:
        run.ends_at = max(self._clock.now, run.execution.started_at)
        self._clock.call_at(run.ends_at, self._finish, run.start.run, run.ends_at)

    def _blame_the_disk(self, news: Ran) -> None:
        if lacked_room := [result.task for result in news.results if result.error == NO_ROOM]:
            news.lacked_room, news.is_disk_full = lacked_room, self._machine.is_disk_full
            news.unfit, news.may_wait = NO_ROOM, True
        self._pass_on(news)
