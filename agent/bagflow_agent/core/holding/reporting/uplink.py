"""Sends one bag's results and claims toward its keeper, and retains own results until they are safe."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.core.holding.reporting.halting import FailureAllowance
from bagflow_agent.core.holding.reporting.keeper_link import KeeperLink
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.lifecycle.task_states import Numbers, TaskStates
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import batches
from bagflow_agent.core.shared.timing import BEACON_S, MAX_RESEND_S, NEVER
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import Result, Task, TaskState
from bagflow_proto.v1.peer_pb2 import Activity, Issue, PermitRequest, Report

# Only a beacon says that a result is safe, so a result waits for two beacons before it is sent again.
FIRST_RESEND_S = 2.5 * BEACON_S


@dataclass(slots=True)
class _SentResults:
    """Results that went out together, and go again together if the keeper does not settle them."""

    results: Sequence[Result]
    tasks: BitMap
    size_bytes: int
    sent_at: float

    @property
    def numbers(self) -> Numbers:
        return self.tasks if len(self.tasks) == len(self.results) else [result.task for result in self.results]


class Uplink:
    """Gathers this agent's results and claims, and those that it relays for others, into few reports."""

    def __init__(
        self, context: Context, bag: str, states: TaskStates, link: KeeperLink, failures: FailureAllowance
    ) -> None:
        self._failures, self._is_urgent = failures, False
        self._context = context
        self._bag = bag
        self._states = states
        self._link = link
        self._unsent: list[Result] = []
        self._retained: list[_SentResults] = []
        self._retained_bytes = 0
        self._max_bytes = context.tuning.retained_batches * context.tuning.batch_bytes
        self._outgoing: list[tuple[Sequence[Result], int]] = []
        self._outgoing_bytes = 0
        self._claims, self._reissued = BitMap(), BitMap()
        self._returned: list[Issue] = []
        self._activities: dict[int, Activity] = {}
        self._gone: set[int] = set()
        self._own_since = self._outgoing_since = self._claims_since = NEVER
        self._progress_at = context.now
        self._resend_s = FIRST_RESEND_S

    @property
    def is_full(self) -> bool:
        return self._retained_bytes > self._max_bytes

    @property
    def is_empty(self) -> bool:
        return not (self._unsent or self._retained or self._outgoing)

    @property
    def has_news(self) -> bool:
        return bool(self._unsent or self._outgoing or self._returned) or self._claims_since != NEVER

    @property
    def is_stuck(self) -> bool:
        return self._resend_s > FIRST_RESEND_S

    @property
    def size(self) -> int:
        return len(self._unsent) + len(self._retained)

    def results(self) -> list[Result]:
        return [*self._unsent, *(result for sent in self._retained for result in sent.results)]

    def add(self, results: Sequence[Result], source: State) -> None:
        if results:
            self._states.apply(source, Event.FINISH, [result.task for result in results])
            self._unsent += results
            self._own_since = min(self._own_since, self._context.now)
            self._is_urgent |= self._failures.count(results)

    def add_verdicts(self, tasks: Sequence[Task], source: State, state: TaskState, error: str = "") -> None:
        """Ends tasks that have no result of their own."""
        self.add(
            [Result(task=it.number, state=state, error=error, round=it.round, issue=it.issue) for it in tasks], source
        )

    def claim(
        self, tasks: BitMap, reissued: BitMap, activities: Sequence[Activity] = (), gone: Sequence[int] = ()
    ) -> None:
        if tasks or reissued or activities or gone:
            self._claims |= tasks
            self._reissued |= reissued
            self._activities.update((activity.agent, activity) for activity in activities)
            self._gone.update(gone)
            self._claims_since = min(self._claims_since, self._context.now)

    def give_back(self, followers: Sequence[Task]) -> None:
        """It is said once. If that is lost, the keeper misses the tasks a lease later."""
        by_issue = defaultdict[int, BitMap](BitMap)
        for task in followers:
            by_issue[task.issue].add(task.number)
        self._returned += (Issue(issue=issue, tasks=pack(tasks)) for issue, tasks in by_issue.items())

    def relay(self, report: Report) -> None:
        self._returned += report.returned
        self.claim(unpack(report.claimed), unpack(report.reissued), report.activities, report.gone)
        if report.results and self._outgoing_bytes < self._max_bytes:
            self._queue(report.results, report.ByteSize())

    def settle(
        self, over: BitMap, is_over: Callable[[int, int, int], bool] | None, event: Event = Event.SETTLE
    ) -> None:
        """Drop the results of the tasks in `over`; if rounds or issues matter, only those for which `is_over` holds."""
        newest_settled_at = -NEVER
        for sent in self._retained:
            if not sent.tasks.intersect(over):
                continue
            kept: list[Result] = []
            ended = sent.numbers
            if is_over is not None or not sent.tasks <= over:
                ended = []
                for it in sent.results:
                    if it.task in over and (is_over is None or is_over(it.task, it.round, it.issue)):
                        ended.append(it.task)
                    else:
                        kept.append(it)
            if ended:
                self._states.apply(State.REPORTED, event, ended)
                newest_settled_at = max(newest_settled_at, sent.sent_at)
                sent.results, sent.tasks = kept, BitMap([result.task for result in kept])
        if newest_settled_at > -NEVER:
            self._retained = [sent for sent in self._retained if sent.results]
            self._retained_bytes = sum(sent.size_bytes for sent in self._retained)
            self._progress_at, self._resend_s = self._context.now, FIRST_RESEND_S
            self._resend(sent_before=newest_settled_at - FIRST_RESEND_S)

    def discard(self, tasks: BitMap) -> None:
        """Gives up these tasks' results, which are then neither sent nor claimed."""
        self._states.apply(State.FINISHED, Event.DROP, [result.task for result in self._unsent if result.task in tasks])
        self._unsent = [result for result in self._unsent if result.task not in tasks]
        self.settle(tasks, None, Event.DROP)

    def resend_if_stuck(self) -> None:
        """While results keep being settled the way is only slow, and sending more would slow it further."""
        now = self._context.now
        if self._progress_at + self._resend_s <= now and self._resend(sent_before=now - self._resend_s):
            self._resend_s = min(2 * self._resend_s, MAX_RESEND_S)

    def resend_all(self) -> None:
        self._resend_s = FIRST_RESEND_S
        self._resend(sent_before=NEVER)

    def due_at(self, backlog_s: float, task_s: float, is_awaited: bool = False) -> float:
        """While this agent has work for a while yet, its results cannot be the bag's last."""
        tuning = self._context.tuning
        if self._outgoing_bytes > tuning.batch_bytes or self._returned or self._is_urgent:
            return self._context.now
        linger_s = min(tuning.linger_s, backlog_s / 4)
        own_linger_s = min(tuning.brief_linger_s, backlog_s / 2) if task_s < tuning.brief_task_s else linger_s
        if is_awaited:
            linger_s, own_linger_s = 0.0, min(own_linger_s, tuning.brief_task_s) if task_s < tuning.brief_task_s else 0
        return min(
            self._own_since + own_linger_s, self._outgoing_since + linger_s, self._claims_since + tuning.linger_s
        )

    def flush(self) -> None:
        if not self._link.reaches(self._bag):
            return
        for results, size_bytes in batches(self._unsent, self._context.tuning.batch_bytes):
            numbers = [result.task for result in results]
            self._states.apply(State.FINISHED, Event.REPORT, numbers)
            self._retained.append(_SentResults(results, BitMap(numbers), size_bytes, self._context.now))
            self._retained_bytes += size_bytes
            self._queue(results, size_bytes)
        report, report_bytes = Report(bag=self._bag, claimed=pack(self._claims)), 0
        if self._claims_since != NEVER:
            report.reissued = pack(self._reissued)
            report.activities.extend(self._activities.values())
            report.gone.extend(sorted(self._gone))
            self._reissued, self._activities, self._gone = BitMap(), {}, set()
        if self._returned:
            report.returned.extend(self._returned)
            self._returned = []
        for results, size_bytes in self._outgoing:
            if report_bytes > self._context.tuning.batch_bytes:
                self._link.send_report(report, report_bytes)
                report, report_bytes = Report(bag=self._bag), 0
            report.results.extend(results)
            report_bytes += size_bytes
        self._link.send_report(report, report_bytes)
        self._unsent, self._outgoing, self._outgoing_bytes, self._claims = [], [], 0, BitMap()
        self._own_since = self._outgoing_since = self._claims_since = NEVER
        self._is_urgent = False

    def request_permit(self, request: PermitRequest) -> None:
        self._link.request_permit(self._bag, request)

    def contents(self) -> list[tuple[State, Numbers]]:
        return [
            (State.FINISHED, [it.task for it in self._unsent]),
            *((State.REPORTED, it.numbers) for it in self._retained),
        ]

    def check_invariants(self) -> None:
        size_bytes = sum(sent.size_bytes for sent in self._retained)
        ensure(size_bytes == self._retained_bytes, "the bytes of retained results are miscounted", self._bag)
        ensure(not self._unsent or self._own_since != NEVER, "results wait with no time to be sent", self._bag)

    def _queue(self, results: Sequence[Result], size_bytes: int) -> None:
        self._outgoing.append((results, size_bytes))
        self._outgoing_bytes += size_bytes
        self._outgoing_since = min(self._outgoing_since, self._context.now)

    def _resend(self, sent_before: float) -> bool:
        late = [sent for sent in self._retained if sent.sent_at < sent_before]
        for sent in late:
            sent.sent_at = self._context.now
            self._queue(sent.results, sent.size_bytes)
        return bool(late)
