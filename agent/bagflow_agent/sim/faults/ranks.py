"""Simulated ranks, which like real ones get nowhere without each other."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from bagflow_agent.core.effects import Effect, FindPort, Ran, Start, Stop
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.host import Host, Quirks
from bagflow_agent.sim.faults.promises import require
from bagflow_agent.sim.runner import Execution
from bagflow_agent.sim.scenario import TaskPlan
from bagflow_agent.sim.simulation import BAG
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Result

RIVAL_TASK_S = (0.5, 2.0)


@dataclass(slots=True)
class Meeting:
    """One start of one task. The ranks' port tells it from any other."""

    start: Start
    size: int
    first_at: float
    last_at: float = 0.0
    arrived: set[int] = field(default_factory=set)
    alive: dict[int, tuple["RankHost", int]] = field(default_factory=dict)  # each rank's host and run
    is_broken: bool = False


class Meetings:
    """A task's work begins when its last rank has started. If one dies, the others fail or hang."""

    def __init__(
        self, clock: Clock, rng: random.Random, tasks: Sequence[TaskPlan], quirks: Quirks, executions: list[Execution]
    ) -> None:
        self.all: dict[int, Meeting] = {}
        self.ports = itertools.count(1)
        self._clock = clock
        self._rng = rng
        self._tasks = tasks
        self._quirks = quirks
        self._executions = executions

    def arrive(self, host: "RankHost", start: Start) -> None:
        now, rank = self._clock.now, start.rank
        port, number, size = (rank.port, rank.number, len(rank.hosts)) if rank else (next(self.ports), 0, 1)
        meeting = self.all.setdefault(port, Meeting(start, size, now))
        require(number not in meeting.arrived, "a rank started twice")
        require(rank is None or rank.hosts[number] == host.host_name, "a rank is not where its host file says")
        meeting.arrived.add(number)
        meeting.alive[number], meeting.last_at, host.ranks[start.run] = (host, start.run), now, (meeting, number)
        task = start.tasks[0].number
        if len(meeting.arrived) == 1 and start.spec.id == BAG:
            self._executions.append(Execution(task, host.plan.name, now))
        if len(meeting.arrived) == size:
            seconds = self._tasks[task - 1].seconds if start.spec.id == BAG else self._rng.uniform(*RIVAL_TASK_S)
            self._clock.call_at(now + seconds, self._finish, meeting)

    def kill(self, meeting: Meeting, rank: int) -> None:
        del meeting.alive[rank]
        if not meeting.is_broken and self._rng.random() < 0.5:
            self._clock.call_at(self._clock.now + self._rng.uniform(0.0, 0.5), self._break_down, meeting)
        meeting.is_broken = True

    def _break_down(self, meeting: Meeting) -> None:
        for rank in list(meeting.alive):
            self._end(meeting, rank, failed=True)

    def _finish(self, meeting: Meeting) -> None:
        task, is_main = meeting.start.tasks[0].number, meeting.start.spec.id == BAG
        if meeting.is_broken:
            return
        if is_main and task in self._quirks.failing:
            meeting.is_broken = True
            self._end(meeting, self._rng.randrange(meeting.size), failed=True)
            return
        if is_main:
            next(run for run in reversed(self._executions) if run.task == task).finished_at = self._clock.now
        for rank in list(meeting.alive):
            self._end(meeting, rank, failed=False)

    def _end(self, meeting: Meeting, rank: int, failed: bool) -> None:
        host, run = meeting.alive.pop(rank)
        del host.ranks[run]
        task, *unstarted = (task.number for task in meeting.start.tasks)
        state = TASK_STATE_FAILED if failed else TASK_STATE_SUCCEEDED
        result = Result(task=task, state=state, exit_code=int(failed), seconds=self._clock.now - meeting.first_at)
        if meeting.start.spec.id == BAG and task in self._quirks.with_blobs:
            result.stdout.blob.digest = b"%d" % next(self.ports)
            host.disk.blobs.add(result.stdout.blob.digest)
        host.post(0.0, host.node.ran, Ran(run, [result], unstarted))


class RankHost(Host):
    """Everything that it starts takes part in a meeting, an ordinary task in one of its own."""

    meetings: Meetings
    ranks: dict[int, tuple[Meeting, int]]  # by run

    def attend(self, meetings: Meetings) -> None:
        self.meetings, self.ranks = meetings, {}

    @property
    def host_name(self) -> str:
        return self.address.rpartition(":")[0] if self.plan.listens else self.plan.name

    def crash(self, resets_links: bool) -> None:
        super().crash(resets_links)
        while self.ranks:
            self.meetings.kill(*self.ranks.popitem()[1])

    def _perform(self, effect: Effect) -> None:
        match effect:
            case FindPort():
                self.tell(self.node.port_found, effect.gang, next(self.meetings.ports))
            case Start():
                self.meetings.arrive(self, effect)
                is_last = effect.rank is not None and effect.rank.number == len(effect.rank.hosts) - 1
                if is_last and effect.spec.id == BAG and effect.tasks[0].number in self._quirks.deadly:
                    self._clock.call_at(self._clock.now, self._observer.killed_by_task, self)
            case Stop():
                if effect.run in self.ranks:
                    self.meetings.kill(*self.ranks.pop(effect.run))
                    self.post(0.0, self.node.ran, Ran(effect.run))
            case _:
                super()._perform(effect)
