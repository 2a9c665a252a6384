"""A bag's state: the fold of its entries' heads, which gives the same result in any order."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.lifecycle.invariants import ensure, ensure_none
from bagflow_agent.core.log.issues import Issues, issue_at, needs_leases
from bagflow_agent.core.log.relatives import Conditions, Relatives
from bagflow_agent.core.versions import Keepership, Version, keepership_of
from bagflow_common.tasksets import pack, span, unpack
from bagflow_proto.v1 import bag_pb2, client_pb2
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Grantor, Head, Result, Retry, Seal, TaskState

# Sets in a head that count only until a later round reopens their tasks.
ROUND_MARKS = ("failed", "lost", "cancelled", "skipped", "permitted", "permitted_alone")
_ENDINGS = {
    "failed": bag_pb2.TASK_STATE_FAILED,
    "lost": bag_pb2.TASK_STATE_LOST,
    "cancelled": bag_pb2.TASK_STATE_CANCELLED,
    "skipped": bag_pb2.TASK_STATE_SKIPPED,
}
# The set in a head that lists the tasks which ended in each state.
SET_OF_ENDING = {bag_pb2.TASK_STATE_SUCCEEDED: "succeeded"} | {state: kind for kind, state in _ENDINGS.items()}


class BagState:
    """Everything that is known of a bag, apart from the bodies of its tasks and results."""

    def __init__(self) -> None:
        self.version: Version = {}
        self.spec = BagSpec()
        self.created_unix_s = 0.0
        self.ended_unix_s = 0.0  # when a task last ended
        self.total = 0
        self.horizon = 0  # no keeper has released a task with a higher number
        self.round = 0  # counts the retries
        self.succeeded_before_retry = 0
        self.seal: Seal | None = None
        self.delivered = False
        self.delivered_age_s = 0
        self.grantor = Grantor()
        self.dependent = BitMap()  # the tasks that have parents
        self.voided_twice = BitMap()
        self.relatives = Relatives()
        self.succeeded = BitMap()
        self.finished = BitMap()
        self.marks = {kind: BitMap() for kind in ROUND_MARKS}
        self.issues = Issues()  # of tasks that have not succeeded
        self._voided = BitMap()
        self._paused_by_round: dict[int, dict[str, str]] = {}
        self._marks_by_round: dict[tuple[int, str], BitMap] = {}
        self._reopened: dict[int, BitMap] = {}
        self._revived: dict[int, BitMap] = {}
        self._stopped_round = -1
        self._abandoned_in: set[Keepership] = set()
        self._new_timeout_s = (0, 0.0)
        self._new_memory_bytes = (0, 0)
        self._new_snapshot = Retry()

    def apply(self, head: Head) -> None:
        log = keepership_of(head.stamp)
        self.version[log] = max(self.version.get(log, 0), head.stamp.number)
        self.total = max(self.total, head.total)
        self.horizon = max(self.horizon, head.horizon)
        if head.dependent:
            self.dependent |= unpack(head.dependent)
        if head.succeeded or head.failed or head.lost or head.cancelled or head.skipped:
            self.ended_unix_s = max(self.ended_unix_s, head.recorded_unix_s)
        if head.succeeded:
            succeeded = unpack(head.succeeded)
            self.succeeded |= succeeded
            self.finished |= succeeded
            if self.issues.tasks:
                self.issues.forget(succeeded)
        if head.permitted:
            self.issues.add(issue_at(head.stamp), unpack(head.permitted) - self.succeeded)
        if head.voided:
            voided = unpack(head.voided)
            self.issues.add(issue_at(head.stamp), voided - self.succeeded)
            self.voided_twice |= self._voided & voided
            self._voided |= voided
        for kind in ROUND_MARKS:
            if packed := getattr(head, kind):
                tasks = unpack(packed)
                self._marks_by_round.setdefault((head.round, kind), BitMap()).update(tasks)
                self._count(head.round, kind, tasks)
        if head.HasField("spec"):
            self._take_spec(head)
        if head.HasField("retry"):
            self._reopen(head.retry)
        if head.HasField("seal") and (self.seal is None or _seal_order(head.seal) > _seal_order(self.seal)):
            self.seal = Seal()
            self.seal.CopyFrom(head.seal)
        if head.HasField("grantor"):
            self.grantor = max(self.grantor, head.grantor, key=lambda grantor: (grantor.generation, grantor.ledger))
        if head.parent_news or head.children:
            self.relatives.apply(head)
        for name, why in head.paused_agents.items():
            paused = self._paused_by_round.setdefault(head.round, {})
            paused[name] = max(why, paused.get(name, ""))
        if head.stopped:
            self._stopped_round = max(self._stopped_round, head.round)
        if head.abandoned:
            self._abandoned_in.add(log)
        self.delivered |= head.delivered
        self.delivered_age_s = max(self.delivered_age_s, head.delivered_age_s)

    @property
    def abandoned(self) -> bool:
        """Whether the client has gone. Only the newest keeper can tell, since an earlier one may have been cut off."""
        return bool(self._abandoned_in) and max(self.version) in self._abandoned_in

    @property
    def died_with_client(self) -> bool:
        return self.spec.dies_with_client and self.abandoned

    @property
    def cancelled(self) -> BitMap:
        cancelled = self.marks["cancelled"] - self.succeeded - self.marks["failed"] - self.marks["lost"]
        return cancelled | self.unfinished if self.died_with_client else cancelled

    @property
    def skipped(self) -> BitMap:
        marks = self.marks
        return marks["skipped"] - self.succeeded - marks["failed"] - marks["lost"] - marks["cancelled"]

    @property
    def unfinished(self) -> BitMap:
        return span(1, self.total) - self.finished

    @property
    def paused_agents(self) -> dict[str, str]:
        """Why a keeper has paused each since the last retry."""
        return self._paused_by_round.get(self.round, {})

    @property
    def stopped(self) -> bool:
        return self._stopped_round >= self.round

    @property
    def closed(self) -> bool:
        """Whether no task can be added."""
        return self.seal is not None or self.abandoned or self._stopped_round >= 0

    @property
    def active(self) -> bool:
        return not self.closed or (len(self.finished) < self.total and not self.died_with_client)

    @property
    def may_expire(self) -> bool:
        """Whether nobody can still want the results. A retry makes results that the delivery did not include."""
        return self.delivered and not (self.spec.name or self.round or self.active or self.relatives.children)

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.spec.after, self.relatives.parents, self.total, self.seal is not None, self.closed)

    @property
    def knowledge(self) -> int:
        """A measure by which two rival keepers can tell who has more of the bag."""
        return self.total + len(self.finished)

    @property
    def snapshot(self) -> Sequence[Blob]:
        """The snapshot of the latest retry that brought one, or else that of the seal."""
        return self._new_snapshot.snapshot or (() if self.seal is None else self.seal.snapshot)

    def retries(self) -> list[Retry]:
        return [Retry(round=number, tasks=pack(tasks)) for number, tasks in sorted(self._reopened.items())]

    def is_outdated(self, task: int, task_round: int) -> bool:
        """Whether `retry` has reopened the task since that round."""
        return any(number > task_round and task in tasks for number, tasks in self._reopened.items())

    def counts(self, result: Result) -> bool:
        """Whether a holder's result is one to record."""
        if not 1 <= result.task <= self.total or result.task in self.finished or result.state not in SET_OF_ENDING:
            return False
        # A run with a later permit may be rewriting this run's files, and would be stopped half-way.
        if self.issues.tasks and result.issue < self.issues.of(result.task) and needs_leases(self.spec):
            return False
        return result.state == bag_pb2.TASK_STATE_SUCCEEDED or not self.is_outdated(result.task, result.round)

    def awaits_grantor(self, keeper: AgentInfo) -> bool:
        """Under --at-most-once only one ledger, the grantor's, may give permits."""
        return self.spec.at_most_once and self.grantor.ledger != keeper.ledger

    def next_grantor(self, ledger: int, name: str) -> Grantor:
        return Grantor(generation=self.grantor.generation + 1, ledger=ledger, name=name)

    def state_of(self, task: int) -> TaskState:
        if task in self.succeeded:
            return bag_pb2.TASK_STATE_SUCCEEDED
        endings = (state for kind, state in _ENDINGS.items() if task in self.marks[kind])
        unfinished = bag_pb2.TASK_STATE_CANCELLED if self.died_with_client else bag_pb2.TASK_STATE_UNSPECIFIED
        return next(endings, unfinished)

    def status(self) -> client_pb2.BagStatus:
        failed = self.marks["failed"] - self.succeeded
        return client_pb2.BagStatus(
            bag=self.spec.id,
            state=self._bag_state(),
            term=max((log.term for log in self.version), default=0),
            total=self.total,
            succeeded=len(self.succeeded),
            failed=len(failed),
            lost=len(self.marks["lost"] - self.succeeded - failed),
            cancelled=len(self.cancelled),
            seal=None if self.seal is None else Seal(fingerprint=self.seal.fingerprint, snapshot=self.snapshot),
            created_unix_s=self.created_unix_s,
            round=self.round,
            skipped=len(self.skipped) if self.marks["skipped"] else 0,
            blocked=len(self.unfinished - self.conditions.ready()) if self.spec.after else 0,
            parents=self.conditions.describe(self.unfinished, self.skipped) if self.spec.after else None,
            children=len(self.relatives.children),
            paused_agents=self.paused_agents,
            ended_unix_s=self.ended_unix_s,
        )

    def check_invariants(self, bag: str) -> None:
        marks, issued = self.marks, self.issues.tasks
        ended = BitMap.union(self.succeeded, *(marks[kind] for kind in _ENDINGS))
        ensure_none(ended ^ self.finished, "it is finished without an ending, or the reverse", bag)
        ensure(not self.version or self.spec.id == bag, "the log lacks the bag's spec", bag)
        if issued or marks["permitted"]:
            ensure_none(issued & self.succeeded, "it keeps its issue after its success", bag)
            ensure_none(marks["permitted"] - self.succeeded - issued, "it has a permit but no issue", bag)
            ensure_none(marks["permitted_alone"] - marks["permitted"], "it may run alone but has no permit", bag)

    def _bag_state(self) -> client_pb2.BagState:
        if self.active:
            return client_pb2.BAG_STATE_RUNNING
        if self.stopped or self.died_with_client:
            return client_pb2.BAG_STATE_CANCELLED
        return client_pb2.BAG_STATE_INCOMPLETE if self.seal is None else client_pb2.BAG_STATE_FINISHED

    def _count(self, marked_round: int, kind: str, tasks: BitMap) -> None:
        for number, reopened in (*self._reopened.items(), *(self._revived.items() if kind == "skipped" else ())):
            if number > marked_round:
                tasks = tasks - reopened
        self.marks[kind] |= tasks
        if kind in _ENDINGS:
            self.finished |= tasks

    def _take_spec(self, head: Head) -> None:
        # Every log starts with the spec; the earliest says when the bag was created.
        self.created_unix_s = min(self.created_unix_s or head.recorded_unix_s, head.recorded_unix_s)
        if not self.spec.id:
            self.spec = head.spec
            self._amend_spec()

    def _reopen(self, retry: Retry) -> None:
        self.round = max(self.round, retry.round)
        self.succeeded_before_retry = max(self.succeeded_before_retry, retry.succeeded_before)
        reopened = self._reopened.setdefault(retry.round, BitMap())
        (self._revived.setdefault(retry.round, BitMap()) if retry.is_revival else reopened).update(unpack(retry.tasks))
        self.finished = self.succeeded.copy()
        self.marks = {kind: BitMap() for kind in ROUND_MARKS}
        for (marked_round, kind), tasks in self._marks_by_round.items():
            self._count(marked_round, kind, tasks)
        if retry.timeout_s:
            self._new_timeout_s = max(self._new_timeout_s, (retry.round, retry.timeout_s))
        if retry.memory_bytes:
            self._new_memory_bytes = max(self._new_memory_bytes, (retry.round, retry.memory_bytes))
        if retry.snapshot:
            new = Retry(round=retry.round, snapshot=retry.snapshot)
            self._new_snapshot = max(self._new_snapshot, new, key=lambda it: (it.round, it.SerializeToString()))
        self._amend_spec()

    def _amend_spec(self) -> None:
        spec = BagSpec()
        spec.CopyFrom(self.spec)
        if timeout_s := self._new_timeout_s[1]:
            spec.timeout_s = timeout_s
        if memory_bytes := self._new_memory_bytes[1]:
            spec.needs.memory_bytes = memory_bytes
        self.spec = spec


def _seal_order(seal: Seal) -> tuple[bytes, bytes]:
    return seal.fingerprint, seal.SerializeToString()
