"""Sends one bag's results and claims toward its keeper, and retains own results until they are safe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.entries import batches
from bagflow_agent.core.timing import BEACON_S, MAX_RESEND_S, NEVER
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.peer_pb2 import Activity, Report

# Only a beacon says that a result is safe, so allow for two.
FIRST_RESEND_S = 2.5 * BEACON_S


@dataclass(slots=True)
class Parcel:
    results: Sequence[Result]
    tasks: BitMap
    size_bytes: int
    sent_at: float


class Uplink:
    def __init__(self, context: Context, bag: str) -> None:
        self._context = context
        self._bag = bag
        self._unsent: list[Result] = []
        self._retained: list[Parcel] = []
        self._retained_bytes = 0
        self._outgoing: list[tuple[Sequence[Result], int]] = []
        self._outgoing_bytes = 0
        self._claims, self._reissued = BitMap(), BitMap()
        self._activities: dict[int, Activity] = {}
        self._gone: set[int] = set()
        self._own_since = self._outgoing_since = self._claims_since = NEVER
        self._progress_at = context.now
        self._resend_s = FIRST_RESEND_S

    @property
    def is_full(self) -> bool:
        return self._retained_bytes > self._context.tuning.retained_bytes

    @property
    def is_empty(self) -> bool:
        return not (self._unsent or self._retained or self._outgoing)

    @property
    def has_news(self) -> bool:
        return bool(self._unsent or self._outgoing) or self._claims_since != NEVER

    @property
    def is_stuck(self) -> bool:
        return self._resend_s > FIRST_RESEND_S

    def results(self) -> list[Result]:
        return [*self._unsent, *(result for parcel in self._retained for result in parcel.results)]

    def tasks(self) -> BitMap:
        return BitMap.union(BitMap([r.task for r in self._unsent]), BitMap(), *(p.tasks for p in self._retained))

    def add(self, results: Sequence[Result]) -> None:
        if results:
            self._unsent += results
            self._own_since = min(self._own_since, self._context.now)

    def claim(
        self, tasks: BitMap, reissued: BitMap, activities: Sequence[Activity] = (), gone: Sequence[int] = ()
    ) -> None:
        if tasks or reissued or activities or gone:
            self._claims |= tasks
            self._reissued |= reissued
            self._activities.update((activity.agent, activity) for activity in activities)
            self._gone.update(gone)
            self._claims_since = min(self._claims_since, self._context.now)

    def relay(self, report: Report) -> None:
        self.claim(unpack(report.claimed), unpack(report.reissued), report.activities, report.gone)
        if report.results and self._outgoing_bytes < self._context.tuning.retained_bytes:
            self._queue(report.results, report.ByteSize())

    def settle(self, over: BitMap, is_over: Callable[[int, int, int], bool] | None) -> None:
        """Drop the results of the tasks in `over`; if rounds or issues matter, only those for which `is_over` holds."""
        newest_settled_at = -NEVER
        for parcel in self._retained:
            if not parcel.tasks.intersect(over):
                continue
            kept = []
            if is_over is not None or not parcel.tasks <= over:
                kept = [
                    it
                    for it in parcel.results
                    if it.task not in over or (is_over and not is_over(it.task, it.round, it.issue))
                ]
            if len(kept) < len(parcel.results):
                newest_settled_at = max(newest_settled_at, parcel.sent_at)
                parcel.results, parcel.tasks = kept, BitMap([result.task for result in kept])
        if newest_settled_at > -NEVER:
            self._retained = [parcel for parcel in self._retained if parcel.results]
            self._retained_bytes = sum(parcel.size_bytes for parcel in self._retained)
            self._progress_at, self._resend_s = self._context.now, FIRST_RESEND_S
            self._resend(sent_before=newest_settled_at - FIRST_RESEND_S)

    def withdraw(self, tasks: BitMap) -> None:
        """Neither send nor claim these any more."""
        self._unsent = [result for result in self._unsent if result.task not in tasks]
        self.settle(tasks, None)

    def resend_if_stuck(self) -> None:
        """While results keep being settled the way is only slow, and sending more would slow it further."""
        now = self._context.now
        if self._progress_at + self._resend_s <= now and self._resend(sent_before=now - self._resend_s):
            self._resend_s = min(2 * self._resend_s, MAX_RESEND_S)

    def resend_all(self) -> None:
        self._resend_s = FIRST_RESEND_S
        self._resend(sent_before=NEVER)

    def due_at(self, backlog_s: float, task_s: float) -> float:
        """While this agent has work for a while yet, its results cannot be the bag's last."""
        tuning = self._context.tuning
        if self._outgoing_bytes > tuning.batch_bytes:
            return self._context.now
        linger_s = min(tuning.linger_s, backlog_s / 4)
        own_linger_s = min(tuning.brief_linger_s, backlog_s / 2) if task_s < tuning.brief_task_s else linger_s
        return min(
            self._own_since + own_linger_s, self._outgoing_since + linger_s, self._claims_since + tuning.linger_s
        )

    def flush(self, deliver: Callable[[Report, int], None]) -> None:
        for results, size_bytes in batches(self._unsent, self._context.tuning.batch_bytes):
            self._retained.append(Parcel(results, BitMap([r.task for r in results]), size_bytes, self._context.now))
            self._retained_bytes += size_bytes
            self._queue(results, size_bytes)
        report, report_bytes = Report(bag=self._bag, claimed=pack(self._claims)), 0
        if self._claims_since != NEVER:
            report.reissued = pack(self._reissued)
            report.activities.extend(self._activities.values())
            report.gone.extend(sorted(self._gone))
            self._reissued, self._activities, self._gone = BitMap(), {}, set()
        for results, size_bytes in self._outgoing:
            if report_bytes > self._context.tuning.batch_bytes:
                deliver(report, report_bytes)
                report, report_bytes = Report(bag=self._bag), 0
            report.results.extend(results)
            report_bytes += size_bytes
        deliver(report, report_bytes)
        self._unsent, self._outgoing, self._outgoing_bytes, self._claims = [], [], 0, BitMap()
        self._own_since = self._outgoing_since = self._claims_since = NEVER

    def _queue(self, results: Sequence[Result], size_bytes: int) -> None:
        self._outgoing.append((results, size_bytes))
        self._outgoing_bytes += size_bytes
        self._outgoing_since = min(self._outgoing_since, self._context.now)

    def _resend(self, sent_before: float) -> bool:
        late = [parcel for parcel in self._retained if parcel.sent_at < sent_before]
        for parcel in late:
            parcel.sent_at = self._context.now
            self._queue(parcel.results, parcel.size_bytes)
        return bool(late)
