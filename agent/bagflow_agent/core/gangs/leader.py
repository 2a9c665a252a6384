"""Sees one committed task through, on the agent of its rank 0: starts all ranks, stops all, and reports."""

from collections.abc import Callable

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import Fetch, FindPort, Notice
from bagflow_agent.core.entries import blobs_of
from bagflow_agent.core.gangs.crew import Crew
from bagflow_agent.core.gangs.outcome import merge
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.runs import INTERRUPTED
from bagflow_agent.core.lifecycle.table import SUSPECT_ALONE
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Result, Task
from bagflow_proto.v1.gang_pb2 import Launch, Order, Standing
from bagflow_proto.v1.peer_pb2 import PermitReply, PermitRequest

KILLED_ITS_AGENTS = "stopped after an agent of its ranks died in each of three starts; it seems to kill its agent"
AGENT_WAS_LOST = "the agent of one of its ranks was lost, and --at-most-once forbids a second start"


class Leader:
    def __init__(
        self, context: Context, holding: Holding, task: Task, crew: Crew, ask: Callable[[str, PermitRequest], None]
    ) -> None:
        self.holding = holding
        self.task = task
        self.crew = crew
        self.result: Result | None = None  # while its blobs are being fetched
        self.started_at = context.now
        self._context = context
        self._ask_keeper = ask
        self._port = 0
        self._has_asked = False
        self._is_interrupted = False
        self._has_lost_one = False
        holding.leases.note_arrival([task])
        # The planner's word may be old, and this agent's ways to the members are untried.
        crew.enter(Order.STAGE_HOLD)
        context.outbox.ask(FindPort(crew.gang))

    @property
    def has_started(self) -> bool:
        return self.crew.launch is not None

    @property
    def is_done(self) -> bool:
        return self.crew.stage == Order.STAGE_RELEASE

    def port_found(self, port: int) -> None:
        self._port = port

    def permitted(self, reply: PermitReply) -> None:
        if self.task.number in unpack(reply.tasks):
            self.holding.leases.take_permit([self.task], reply)
        elif not self.has_started:
            self.close()

    def fetched(self, ok: bool) -> None:
        if self.result is not None and not self.is_done:
            if ok:
                self._finish(self.result)
            else:
                self._lose()

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        """Members stop whatever still runs."""
        if not self.is_done:
            self.holding.running -= self.has_started
            self.crew.enter(Order.STAGE_RELEASE)

    def step(self) -> None:
        is_due = self.crew.repeat_at <= self._context.now
        if self.holding.is_unwanted(self.task):
            self.close()
        elif not self.has_started:
            self._prepare(is_due)
        elif self.result is None:
            self._watch()
        if not self.is_done and self.crew.repeat_at <= self._context.now:
            self.crew.repeat()

    def _prepare(self, is_due: bool) -> None:
        crew, holding, task = self.crew, self.holding, self.task
        may_start = not (self._context.leaving or holding.is_stale or holding.awaits_grantor)
        is_broken = crew.has_lost_one or any(standing.state != Standing.STATE_HELD for standing in crew.standings())
        needs_permit = task.suspicion and not task.permitted
        if is_broken or not may_start or holding.is_withdrawn(task.number):
            # A permit that is on its way would be wasted, and an at-most-once task gets no other.
            if not (needs_permit and self._has_asked and may_start):
                self._requeue()
                return
        elif not crew.all_are(Standing.STATE_HELD):
            return
        if needs_permit:
            if is_due or not self._has_asked:
                self._has_asked = True
                alone, tasks = task.suspicion >= SUSPECT_ALONE, pack(BitMap([task.number]))
                request = PermitRequest(ticket=crew.gang, tasks=tasks, alone=alone, reissued=task.reissued)
                self._ask_keeper(holding.bag, request)
        elif self._port:
            hosts = {
                rank: hand.standing.host for hand in crew.hands.values() if hand.standing for rank in hand.order.ranks
            }
            crew.launch = Launch(task=task, hosts=[hosts[rank] for rank in sorted(hosts)], port=self._port)
            holding.running += 1
            holding.note_start()
            self.started_at = self._context.now
            crew.enter(Order.STAGE_START)

    def _watch(self) -> None:
        crew = self.crew
        crew.be_patient(self.started_at, self.holding.balancer.task_s or 0.0)
        hands, standings = crew.hands.values(), crew.standings()
        ranks = sorted((result for hand in hands for result in hand.results), key=lambda result: result.rank)
        has_all = all(hand.results for hand in hands)
        if has_all and all(result.state == bag_pb2.TASK_STATE_SUCCEEDED for result in ranks):
            self._collect(ranks)
            return
        self._has_lost_one |= crew.has_lost_one
        self._is_interrupted |= any(standing.interrupted for standing in standings)
        if crew.stage == Order.STAGE_START:
            if self._has_lost_one or self._is_interrupted or any(standing.failed for standing in standings):
                crew.enter(Order.STAGE_STOP)
        # A rank may have failed only because another's agent died, so every member must be heard or given up.
        elif all(crew.is_lost(h) or (h.standing and h.standing.state == Standing.STATE_ENDED) for h in hands):
            if self._has_lost_one:
                self._lose()
            elif self._is_interrupted or not any(result.state == bag_pb2.TASK_STATE_FAILED for result in ranks):
                self._give_back(INTERRUPTED)
            else:
                self._collect(ranks)

    def _collect(self, ranks: list[Result]) -> None:
        """Once the result is reported, no other member's death may take a part of it away."""
        self.result = merge(self.task.number, ranks, bool(self.holding.spec.command.outputs))
        if blobs := blobs_of(results=[self.result]):
            self._context.outbox.ask(Fetch(self.holding.bag, self.crew.gang, blobs))
        else:
            self._finish(self.result)

    def _finish(self, result: Result) -> None:
        self.holding.finish([self.task], [result])
        self.close()

    def _lose(self) -> None:
        """As the keeper would, suspect the task more with each loss."""
        task, holding = self.task, self.holding
        self._context.outbox.ask(Notice(f"bag {holding.bag}: lost an agent of task {task.number}'s ranks"))
        if task.suspicion >= SUSPECT_ALONE:
            holding.end_unrun([task], bag_pb2.TASK_STATE_FAILED, KILLED_ITS_AGENTS)
            self.close()
        else:
            task.suspicion, task.permitted = task.suspicion + 1, False
            self._give_back(AGENT_WAS_LOST)

    def _give_back(self, why_lost: str) -> None:
        if self.holding.spec.at_most_once:
            self.holding.end_unrun([self.task], bag_pb2.TASK_STATE_LOST, why_lost)
            self.close()
        else:
            self.task.starts += 1
            self._requeue()

    def _requeue(self) -> None:
        self.holding.add([self.task])
        self.close()
