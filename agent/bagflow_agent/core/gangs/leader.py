"""Sees one committed task through, on the agent of its rank 0: starts all ranks, stops all, and reports."""

from bagflow_agent.core.effects import Fetch, FindPort, Notice
from bagflow_agent.core.gangs.gang import Gang
from bagflow_agent.core.gangs.outcome import merge
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.gang_pb2 import MemberStatus, Order
from bagflow_proto.v1.peer_pb2 import PermitReply

KILLED_ITS_AGENTS = "stopped after an agent of its ranks died in each of three starts; it seems to kill its agent"
OUTPUT_WAS_LOST = "its ranks ended, but their output was lost; it is given up after three starts that left no result"
AGENT_WAS_LOST = "the agent of one of its ranks was lost, and --at-most-once forbids a second start"


class Leader:
    """Coordinates a gang from its commit on. The task's permit, attempts and result follow the rules of `Batch`."""

    def __init__(self, context: Context, holding: Holding, task: Task, gang: Gang) -> None:
        self.holding = holding
        self.task = task
        self.gang = gang
        self.batch = Batch(context, holding, [task], holding.states.apply(State.ABSENT, Event.LEAD, [task.number]))
        self.result: Result | None = None  # while its blobs are being fetched
        self._context = context
        self._port = 0
        self._is_interrupted = False
        self._has_lost_member = False
        holding.view.leases.note_arrival([task])
        # The planner's word may be old, and this agent's paths to the members are untried.
        gang.enter(Order.STAGE_HOLD)
        context.outbox.ask(FindPort(gang.id))

    @property
    def has_started(self) -> bool:
        return self.batch.state is State.RUNNING

    @property
    def is_done(self) -> bool:
        return self.gang.stage == Order.STAGE_DISBAND

    def port_found(self, port: int) -> None:
        self._port = port

    def permitted(self, reply: PermitReply) -> None:
        if self.batch.awaits_permit:
            self.batch.take_permit(reply)
            self._close_if_ended()

    def fetched(self, ok: bool) -> None:
        if self.result is not None and self.batch.tasks:
            if ok:
                self.batch.finish([self.result])
            else:
                self._lose(OUTPUT_WAS_LOST)
            self._close_if_ended()

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        """Disbands the gang, whose members then stop any ranks that still run."""
        if not self.is_done:
            if self.has_started:
                self.holding.usage.ended()
            self.batch.close()
            self.gang.enter(Order.STAGE_DISBAND)

    def step(self) -> None:
        is_due = self.gang.repeat_at <= self._context.now
        if self.holding.view.is_unwanted(self.task):
            self.close()
        elif not self.has_started:
            self._prepare(is_due)
        elif self.result is None:
            self._watch()
        self._close_if_ended()
        if not self.is_done and self.gang.repeat_at <= self._context.now:
            self.gang.repeat()

    def _close_if_ended(self) -> None:
        if not self.batch.tasks:
            self.close()

    def _prepare(self, is_due: bool) -> None:
        gang, batch = self.gang, self.batch
        may_start = self.holding.view.can_get_permits and not self._context.leaving
        is_broken = gang.has_lost_member or any(status.state != MemberStatus.STATE_HELD for status in gang.statuses())
        if is_broken or not may_start:
            # A permit that is on its way would be wasted, and an at-most-once task gets no other.
            if not (batch.awaits_permit and may_start):
                batch.requeue(batch.tasks)
                return
        elif not gang.all_are(MemberStatus.STATE_HELD):
            return
        if batch.awaits_permit:
            if is_due:
                batch.ask_for_permit(gang.id)
        elif batch.needs_permit:
            batch.await_permit([])
            batch.ask_for_permit(gang.id)
        elif self._port:
            self.holding.usage.began(self._context.now)
            batch.start()
            gang.start(self.task, self._port)

    def _watch(self) -> None:
        gang = self.gang
        gang.be_patient(self.batch.since, self.holding.balancer.task_s() or 0.0)
        members, statuses = gang.members.values(), gang.statuses()
        ranks = sorted((result for member in members for result in member.results), key=lambda result: result.rank)
        has_all = all(member.results for member in members)
        if has_all and all(result.state == bag_pb2.TASK_STATE_SUCCEEDED for result in ranks):
            self._collect(ranks)
            return
        self._has_lost_member |= gang.has_lost_member
        self._is_interrupted |= any(status.interrupted for status in statuses)
        if gang.stage == Order.STAGE_START:
            if self._has_lost_member or self._is_interrupted or any(status.failed for status in statuses):
                gang.enter(Order.STAGE_STOP)
        # A rank may have failed only because another's agent died, so every member must be heard or given up.
        elif all(gang.is_lost(it) or (it.status and it.status.state == MemberStatus.STATE_ENDED) for it in members):
            if self._has_lost_member:
                self._lose(KILLED_ITS_AGENTS)
            elif self._is_interrupted or not any(result.state == bag_pb2.TASK_STATE_FAILED for result in ranks):
                self.batch.interrupted(self.batch.tasks)
            else:
                self._collect(ranks)

    def _collect(self, ranks: list[Result]) -> None:
        """Once the result is reported, no other member's death may take a part of it away."""
        self.result = merge(self.task.number, ranks, bool(self.holding.spec.command.outputs))
        if blobs := blobs_of(results=[self.result]):
            self._context.outbox.ask(Fetch(self.holding.bag, self.gang.id, blobs))
        else:
            self.batch.finish([self.result])

    def _lose(self, why_given_up: str) -> None:
        """As the keeper would, suspect the task more with each loss."""
        task, batch = self.task, self.batch
        self._context.outbox.ask(Notice(f"bag {self.holding.bag}: lost an agent of task {task.number}'s ranks"))
        if batch.is_alone:
            batch.condemn(batch.tasks, bag_pb2.TASK_STATE_FAILED, why_given_up)
        else:
            task.suspicion, task.permitted = task.suspicion + 1, False
            batch.interrupted(batch.tasks, AGENT_WAS_LOST)
