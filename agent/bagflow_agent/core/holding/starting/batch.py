"""The rules by which tasks start and end, with or without ranks: permits, leases, attempts and results."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from bagflow_agent.core.effects import Rank, Renew, Start
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import SUSPECT_ALONE, Event, State
from bagflow_agent.core.prediction.run_times import WORTH_PREDICTING_S
from bagflow_agent.core.resources.slots import Seat
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import numbers_of
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_LOST, TASK_STATE_SUCCEEDED, Result, Task, TaskState
from bagflow_proto.v1.peer_pb2 import PermitReply, PermitRequest

INTERRUPTED = "its agent had to stop it, and --at-most-once forbids a second start"

# A task remembers this many of the agents that it should avoid, and may be passed on so often to avoid them.
MAX_AVOIDED, MAX_DETOURS = 16, 3


def avoid(task: Task, agents: Iterable[int]) -> None:
    """Has the task's next start prefer other agents than these."""
    task.avoid[:] = list(dict.fromkeys([*task.avoid, *agents]))[-MAX_AVOIDED:]
    task.detours = MAX_DETOURS


class Batch:
    """Tasks that start together and share a state: one task, with or without ranks, or many tiny ones."""

    def __init__(self, context: Context, holding: Holding, tasks: Sequence[Task], state: State) -> None:
        self.holding = holding
        self.tasks = {task.number: task for task in tasks}  # those that have not ended
        self.state = state
        self.since = context.now  # when it got its slots, and later when it started
        self.is_alone = tasks[0].suspicion >= SUSPECT_ALONE
        self._is_suspect = tasks[0].suspicion > 0
        self._context = context
        self._sharing_permit: list[Task] = []
        if len(self.tasks) < len(tasks):
            holding.states.apply(state, Event.DROP, [it.number for it in tasks if self.tasks[it.number] is not it])

    @property
    def needs_permit(self) -> bool:
        return self._is_suspect and not all(task.permitted for task in self.tasks.values())

    @property
    def awaits_permit(self) -> bool:
        return self.state in (State.AWAITING_PERMIT, State.AWAITING_PERMIT_ALONE)

    def await_permit(self, sharing: list[Task]) -> None:
        """The permit will also cover `sharing`, which come from the queue and return to it with the answer."""
        if self.state is State.QUEUED:
            self._apply(Event.SEAT)
        self._apply(Event.ASK_ALONE if self.is_alone else Event.ASK)
        self.holding.states.apply(State.QUEUED, Event.ASK, [task.number for task in sharing])
        self._sharing_permit = sharing
        if self.is_alone:
            # A suspect may kill this agent before the agent can tell of its start.
            self.holding.claimant.announce_soon()

    def ask_for_permit(self, ticket: int) -> None:
        tasks = self._unpermitted()
        request = PermitRequest(ticket=ticket, tasks=pack(numbers_of(tasks)), alone=self.is_alone)
        request.reissued = any(task.reissued for task in tasks)
        self.holding.uplink.request_permit(request)

    def take_permit(self, reply: PermitReply) -> None:
        """Drops the tasks that the keeper has refused."""
        holding, allowed = self.holding, unpack(reply.tasks)
        holding.view.leases.take_permit([task for task in self._unpermitted() if task.number in allowed], reply)
        refused = self._take([number for number, task in self.tasks.items() if not task.permitted])
        holding.states.apply(self.state, Event.DROP, [task.number for task in refused])
        self._apply(Event.PERMIT)
        sharing, self._sharing_permit = self._sharing_permit, []
        holding.states.apply(State.SHARING_PERMIT, Event.DROP, [task.number for task in sharing if not task.permitted])
        holding.queue.add([task for task in sharing if task.permitted], State.SHARING_PERMIT)

    def start(self) -> None:
        self._apply(Event.START)
        self.since = self._context.now
        # The keeper must know of a long task at once. A short one has little to lose before the next claim.
        # A lone suspect may have brought its permit from another agent, and may kill this one.
        if self.is_alone or (self.holding.balancer.task_s() or NEVER) > BEACON_S:
            self.holding.claimant.announce_soon()

    def stop(self) -> None:
        self._apply(Event.STOP)

    def finish(self, results: Sequence[Result]) -> None:
        """Takes in what the tasks came to. Failures that may be this agent's fault are withheld."""
        holding = self.holding
        if holding.queue.has_parents:
            holding.queue.pass_values_on(results, self.tasks)
        for number in holding.withheld.screen(results, self.tasks, self.state, self.since):
            del self.tasks[number]
        self.conclude(results)

    def conclude(self, results: Sequence[Result]) -> None:
        """Reports the results, or queues those tasks again that have failed and have attempts left."""
        holding = self.holding
        name, attempts = self._context.me.name, holding.spec.attempts
        final, again, seconds = [], [], 0.0
        sampled_from_s = 0.0 if (holding.balancer.task_s() or 0.0) >= WORTH_PREDICTING_S else WORTH_PREDICTING_S
        for result in results:
            if (task := self.tasks.pop(result.task, None)) is None:
                continue
            seconds += result.seconds
            if result.state == TASK_STATE_FAILED and task.failures + 1 < attempts:
                task.failures += 1
                if holding.withheld.is_screening:
                    avoid(task, [self._context.me.id])
                again.append(task)
                continue
            result.agent, result.attempt, result.round = name, task.failures + 1, task.round
            if task.issue or task.starts:
                result.issue, result.starts = task.issue, task.starts and task.starts + 1
            if task.HasField("last_move"):
                result.route.extend(task.route)
                result.last_move.CopyFrom(task.last_move)
            if result.seconds > sampled_from_s and result.state == TASK_STATE_SUCCEEDED:
                holding.run_times.add_sample(result, task, holding.usage.running)
            final.append(result)
        holding.balancer.finished(seconds, len(final) + len(again))
        holding.run_times.finished(seconds, len(final) + len(again))
        holding.uplink.add(final, self.state)
        if again:
            holding.queue.add(again, self.state)

    def requeue(self, numbers: Iterable[int]) -> None:
        """For tasks that have not started."""
        self.holding.queue.add(self._take(numbers), self.state)

    def interrupted(self, numbers: Collection[int], why_lost: str = INTERRUPTED) -> None:
        """For tasks that have started, and ended through no fault of their own. That costs no attempt."""
        if self.holding.spec.at_most_once:
            self.condemn(numbers, TASK_STATE_LOST, why_lost)
            return
        for number in numbers:
            self.tasks[number].starts += 1
        self.requeue(numbers)

    def condemn(self, numbers: Iterable[int], state: TaskState, error: str) -> None:
        self.holding.uplink.add_verdicts(self._take(numbers), self.state, state, error)

    def close(self) -> None:
        """The tasks that are still here go unclaimed, so the keeper will suspect them if it still wants them."""
        holding = self.holding
        if self.tasks:
            holding.states.apply(self.state, Event.DROP, self.tasks)
            self.tasks = {}
        if self._sharing_permit:
            holding.queue.add(self._sharing_permit, State.SHARING_PERMIT)
            self._sharing_permit = []
        if self.is_alone:
            holding.claimant.announce_soon()

    def contents(self) -> Iterator[tuple[State, Collection[int]]]:
        yield self.state, self.tasks
        if self._sharing_permit:
            yield State.SHARING_PERMIT, [task.number for task in self._sharing_permit]

    def check_invariants(self) -> None:
        if self.state is State.RUNNING:
            for number, task in self.tasks.items():
                ensure(task.permitted or not task.suspicion, "it runs without a permit", self.holding.bag, number)

    def _apply(self, event: Event) -> None:
        self.state = self.holding.states.apply(self.state, event, self.tasks)

    def _take(self, numbers: Iterable[int]) -> list[Task]:
        return [self.tasks.pop(number) for number in list(numbers) if number in self.tasks]

    def _unpermitted(self) -> list[Task]:
        return [task for task in (*self.tasks.values(), *self._sharing_permit) if not task.permitted]


class RunLease:
    """Until when the processes that this agent starts for a batch, or for its ranks, may run."""

    def __init__(self, context: Context, holding: Holding, until: float) -> None:
        self._context = context
        self._holding = holding
        self._until = until
        self._era = holding.directory.era

    def start(self, run: int, tasks: Sequence[Task], seat: Seat, rank: Rank | None = None) -> None:
        spec, is_last_resort = self._holding.spec, self._holding.fitness.is_last_resort
        self._context.outbox.ask(Start(run, spec, tasks, seat.slot, seat.gpus, is_last_resort, rank, self._until))

    def renew(self, runs: Iterable[int], until: float) -> None:
        if until > self._until + BEACON_S / 4:
            self._until = until
            for run in runs:
                self._context.outbox.ask(Renew(run, until))

    def is_void(self, tasks: Iterable[Task]) -> bool:
        """Whether another agent may have been allowed to run one of the tasks since they started here."""
        holding = self._holding
        return holding.directory.is_outdated(self._era) or any(map(holding.view.leases.is_superseded, tasks))
