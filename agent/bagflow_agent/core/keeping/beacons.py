"""When a keeper sends a beacon, and what the beacon says."""

from bagflow_agent.core.keeping.forecaster import Forecaster
from bagflow_agent.core.keeping.tasks.halting import fails_left
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.keeping.term.authority import Authority
from bagflow_agent.core.keeping.term.marker import Marker
from bagflow_agent.core.log.issues import issue_at
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Head, Stamp
from bagflow_proto.v1.peer_pb2 import Assurance, Beacon, Progress

# Beacons that are sent early keep this far apart.
MIN_GAP_S = 0.05
# The claims that answer one beacon arrive within this time, so a single further beacon gives them all their leases.
CLAIMS_GAP_S = 0.2


class Beacons:
    """Composes a bag's beacons: regularly while the bag is active, and early when holders wait for news."""

    def __init__(
        self,
        context: Context,
        replica: Replica,
        journal: Journal,
        window: Window,
        authority: Authority,
        marker: Marker,
        forecaster: Forecaster,
    ) -> None:
        self.wake_at = context.now
        self.results_are_awaited = False
        self._context = context
        self._replica = replica
        self._journal = journal
        self._window = window
        self._authority = authority
        self._marker = marker
        self._forecaster = forecaster
        self._sequence = 0
        self._sent_at = -NEVER
        self._told_active = self._told_waiting = self._owes_leases = False
        self._told_of_marker = (0, False)
        self._settled_bytes = 0
        self._told_fails_left: int | None = None

    def hurry(self, gap_s: float = MIN_GAP_S) -> None:
        self.wake_at = min(self.wake_at, self._sent_at + gap_s)

    def await_results(self) -> None:
        if not self.results_are_awaited:
            self.results_are_awaited = True
            self.hurry()

    def became_safe(self, head: Head, size_bytes: int) -> None:
        """Holders wait for a beacon to stop tasks, and to free the results that they retain."""
        self._settled_bytes += size_bytes
        stops_tasks = head.cancelled or head.voided or head.HasField("retry")
        if stops_tasks or self._settled_bytes > self._context.tuning.batch_bytes:
            self.hurry()
        left = fails_left(self._replica.state, self._journal.safe_state)
        if left is not None and (self._told_fails_left is None or left <= self._told_fails_left // 2):
            self.hurry()

    def is_due(self, is_active: bool) -> bool:
        marker_news = self._marker.tenure, self._marker.is_unguarded
        if marker_news != self._told_of_marker or (self._owes_leases and self._authority.may_give_leases):
            self._told_of_marker = marker_news
            self.hurry()
        is_waiting = not is_active and self._replica.state.active
        return self.wake_at <= self._context.now or is_active != self._told_active or is_waiting != self._told_waiting

    def compose(self, is_active: bool) -> Beacon:
        now, state, safe_state = self._context.now, self._replica.state, self._journal.safe_state
        self._sequence += 1
        self.wake_at = self._next_regular_at() if is_active else NEVER
        self._sent_at, self._told_active, self._settled_bytes = now, is_active, 0
        beacon = Beacon(bag=self._replica.bag, sequence=self._sequence, knowledge=state.knowledge)
        beacon.term, beacon.keeper = self._journal.keepership
        beacon.is_waiting = self._told_waiting = not is_active and state.active
        if is_active:
            progress = Progress(
                spec=state.spec,
                settled=pack(safe_state.finished),
                retries=safe_state.retries(),
                unreleased=max(0, len(self._window.waiting) - self._context.tuning.window_tasks),
                awaits_grantor=state.awaits_grantor(self._context.me),
                results_are_awaited=self.results_are_awaited,
            )
            if (left := fails_left(state, safe_state)) is not None:
                progress.fails_left = self._told_fails_left = left
            self._forecaster.tell(progress)
            if self._authority.needs_leases or state.dependent:
                for issue, tasks in state.issues.grouped(without=safe_state.finished).items():
                    progress.issues.add(issue=issue, tasks=pack(tasks))
            if self._authority.needs_leases:
                self._tell_leases(progress)
            beacon.progress.CopyFrom(progress)
        return beacon

    def _next_regular_at(self) -> float:
        """The beacons of several bags go out together, so that they and the claims that answer them share frames."""
        now = self._context.now
        return (now // BEACON_S + 1) * BEACON_S if len(self._context.awake) > 2 else now + BEACON_S

    def _tell_leases(self, progress: Progress) -> None:
        state, keepership = self._replica.state, self._journal.keepership
        progress.is_cut_off = self._authority.is_cut_off
        self._marker.tell(progress)
        self._owes_leases = not self._authority.may_give_leases
        if not self._owes_leases:
            self._window.renew_leases()
            issue = issue_at(Stamp(term=keepership.term, number=state.version[keepership]))
            assurance = Assurance(sent_s=self._context.now, doubted=pack(self._window.doubted), issue=issue)
            progress.assurance.CopyFrom(assurance)
