"""The agent that answers for a bag. It records tasks and results, and leaves their placement to the holders."""

from collections.abc import Sequence
from typing import NamedTuple

from pyroaring import BitMap

from bagflow_agent.core.keeping.beacons import Beacons
from bagflow_agent.core.keeping.forecaster import Forecaster
from bagflow_agent.core.keeping.health.watch import HealthWatch
from bagflow_agent.core.keeping.intake.merging import Merger
from bagflow_agent.core.keeping.intake.recorder import Recorder
from bagflow_agent.core.keeping.intake.reports import ReportReader
from bagflow_agent.core.keeping.intake.requests import ClientRequests
from bagflow_agent.core.keeping.tasks.gate import Gate
from bagflow_agent.core.keeping.tasks.halting import awaits_total
from bagflow_agent.core.keeping.tasks.pacing import Pacer
from bagflow_agent.core.keeping.tasks.permits import Permits
from bagflow_agent.core.keeping.tasks.recovery import Recovery
from bagflow_agent.core.keeping.tasks.results import PendingResults
from bagflow_agent.core.keeping.tasks.running import RunningTasks
from bagflow_agent.core.keeping.tasks.voiding import Voiding
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.keeping.term.authority import Authority
from bagflow_agent.core.keeping.term.copies import Copies
from bagflow_agent.core.keeping.term.marker import Marker
from bagflow_agent.core.keeping.term.succession import Succession
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.prediction.predictor import Predictor
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import NEVER
from bagflow_agent.core.versions import Keepership, Version, covers
from bagflow_proto.limits import MAX_TASKS_PER_BAG
from bagflow_proto.v1.bag_pb2 import BagSpec, Head, Result, Retry, Task
from bagflow_proto.v1.client_pb2 import Append, BagStatus, Cancel
from bagflow_proto.v1.peer_pb2 import Beacon, PermitRequest, Report, Sync
from bagflow_proto.v1.steps_pb2 import ParentNews


class Inheritance(NamedTuple):
    """What a new keeper knows beyond the log."""

    unreleased: BitMap  # the tasks below the horizon that no agent can hold
    has_client: bool = False
    silent_s: float = 0.0  # no keeper has given a lease for this long
    rival: int = 0  # the keeper that was outbid, whose log may be unknown here


class Keeper:
    """One agent's term as a bag's keeper. It passes each event to the part that deals with it, and steps the parts.

    Each request of a client returns a mark. The request may be acknowledged once `is_safe` holds for that mark.
    """

    def __init__(
        self,
        context: Context,
        replica: Replica,
        marker: Marker,
        predictor: Predictor,
        term: int,
        spec: BagSpec,
        inherited: Inheritance,
    ) -> None:
        silent_since = context.now - inherited.silent_s
        self.keepership = Keepership(term, context.me.id)
        self.wake_at = context.now
        self.replica = replica
        self.marker = marker
        self._context = context
        self._state = state = replica.state
        self._was_frozen_in_line = False
        self.running = running = RunningTasks(state.marks["permitted_alone"].copy())
        self.copies = copies = Copies(context, replica, term)
        self.journal = journal = Journal(context, replica, self.keepership)
        self.window = window = Window(context, replica, running, inherited.unreleased, silent_since)
        self._gate = Gate(context, replica, journal, window) if spec.after else None
        self._pacer = Pacer(context, window, spec.delay_s) if spec.delay_s else None
        self.authority = Authority(context, copies, marker, spec, silent_since, inherited.rival)
        self._requests = ClientRequests(context, replica, journal, window, running, inherited.has_client)
        self._results = PendingResults(context, replica, journal)
        self._permits = Permits(context, replica, journal, window)
        self._recovery = Recovery(context, replica, journal, window, running)
        self._voiding = Voiding(context, replica, journal, window, running)
        self._succession = Succession(context, replica, journal, copies, window)
        self._forecaster = Forecaster(context, state, predictor)
        self.health = HealthWatch(context, state, journal, window, running, self._forecaster)
        self._beacons = Beacons(context, replica, journal, window, self.authority, marker, self._forecaster)
        self._recorder = Recorder(context, replica, journal, window, self._results, self._voiding, self._beacons)
        self.merger = Merger(
            context, state, journal, window, self.authority, marker, self._gate, self._recorder, self._beacons
        )
        self._reports = ReportReader(
            context,
            replica.bag,
            window,
            running,
            copies,
            self._requests,
            self.health,
            self._forecaster,
            self._beacons,
            self._results,
        )
        is_new_grantor = spec.at_most_once and not state.version
        grantor = state.next_grantor(context.me.ledger, context.me.name) if is_new_grantor else None
        abandoned = state.abandoned and not inherited.has_client
        self._write(Head(spec=spec, blobs=blobs_of(spec=spec), grantor=grantor, abandoned=abandoned))

    # For clients

    @property
    def safe_state(self) -> BagState:
        return self.journal.safe_state

    @property
    def eta_s(self) -> float | None:
        return self._forecaster.eta_s if self._state.active else None

    def mark(self) -> Version:
        return dict(self._state.version)

    def is_safe(self, mark: Version) -> bool:
        return covers(self.safe_state.version, mark)

    def status(self) -> BagStatus:
        status = self.safe_state.status()
        status.bag, status.term, status.keeper = self.replica.bag, self.keepership.term, self._context.me.name
        status.copies.extend(copy.name for copy in self.copies.with_role(Sync.ROLE_COPY) if copy.exchange.theirs)
        if self._state.awaits_grantor(self._context.me) and self._state.active:
            status.awaited_grantor = self._state.grantor.name
        if self._state.dependent:
            status.blocked = len(self.window.blocked)
        if (eta_s := self.eta_s) is not None:
            status.eta_s = eta_s
        self.health.describe(status)
        return status

    def touch(self, lease_s: float, now: float) -> None:
        """The client lives, and will be heard again within `lease_s`."""
        self._requests.touch(lease_s, now)
        self._context.wake(self.replica.bag)

    def append(self, append: Append, now: float) -> Version:
        self._wake(now)
        self._requests.append(append, self._succession.is_resigning)
        self._review_gate()
        self._recorder.appended(append.tasks)
        return self.mark()

    def cancel(self, cancel: Cancel, now: float) -> Version:
        self._wake(now)
        self._requests.cancel(cancel)
        return self.mark()

    def retry(self, retry: Retry, now: float) -> Version:
        """A retry is also the user's word that the agents which are out of reach are gone for good."""
        self._wake(now)
        if not retry.is_implied:
            self._context.reach.accept_losses()
            self.marker.forget_rival()
        self._requests.retry(retry)
        self._review_gate()
        return self.mark()

    def record_news(self, all_news: Sequence[ParentNews], now: float) -> Version:
        self._wake(now)
        if self._gate is not None:
            self._gate.record(all_news)
        return self.mark()

    def deliver(self, now: float) -> Version:
        """The client has all the results, so the bag may expire."""
        self._wake(now)
        if not self._state.delivered:
            self._write(Head(delivered=True))
        return self.mark()

    # For holders

    @property
    def waiting_count(self) -> int:
        return len(self.window.waiting)

    def is_small(self, slots: int) -> bool:
        """Whether so many slots can run the whole bag at once."""
        return self._state.closed and self._state.total <= slots

    def can_release(self, queued: int) -> bool:
        is_resigning = self._succession.is_resigning
        return not is_resigning and self.window.can_release(queued, self._releasable_upto) and self._is_under_way

    def release(self, queued: int) -> list[Task]:
        if self._succession.is_resigning or not self._is_under_way:
            return []
        tasks = self.window.release(queued, self._releasable_upto)
        if self.window.has_reached_horizon:
            self._write(Head())
        if tasks:
            self._forecaster.released(tasks)
            if self._pacer is not None:
                self._pacer.released(tasks[-1].number)
        return tasks

    @property
    def has_blocked_children(self) -> bool:
        return self._recorder.graph is not None and bool(self.window.blocked)

    def release_followers(self, tasks: Sequence[Task], most: int, most_bytes: int) -> list[Task]:
        """Blocked tasks that wait only for these and for each other, parents first."""
        if (graph := self._recorder.graph) is None or self._succession.is_resigning or not self._state.active:
            return []
        if followers := graph.release_followers(tasks, most, most_bytes, self._releasable_upto):
            self._forecaster.released(followers)
            if self.window.has_reached_horizon:
                self._write(Head())
        return followers

    def receive_report(self, report: Report) -> None:
        self._reports.read(report, self._succession.is_resigning)
        if self._pacer is not None:
            self._pacer.read(report)

    def receive_permit_request(self, path_back: Sequence[int], request: PermitRequest) -> None:
        """A request that cannot be decided now gets no answer, and its holder repeats it."""
        self._context.wake(self.replica.bag)
        is_early = not self.authority.may_permit_reissued and request.reissued
        if not (is_early or self._succession.is_resigning or self._state.awaits_grantor(self._context.me)):
            self._permits.request(path_back, request)

    # For the node

    @property
    def has_seen_a_start(self) -> bool:
        return self._reports.has_seen_a_start

    @property
    def has_client(self) -> bool:
        return self._requests.has_client

    @property
    def has_relatives(self) -> bool:
        return self._gate is not None or bool(self._state.relatives.children)

    @property
    def has_resigned(self) -> bool:
        return self._succession.has_resigned

    def admit(self) -> None:
        """The bag may release tasks, and sends beacons until it ends."""
        self.window.admit()
        if self._was_frozen_in_line:
            self.stalled(may_be_replaced=True)

    def unwritten_results(self) -> list[Result]:
        return self._results.all()

    def fetched(self, ticket: int, ok: bool) -> None:
        self._results.fetched(ticket, ok)

    def tasks_read(self, tasks: Sequence[Task]) -> None:
        self._recorder.tasks_read(tasks)

    def values_read(self, results: Sequence[Result]) -> None:
        self._recorder.values_read(results)

    def await_results(self) -> None:
        """Other tasks wait for this bag's results, so from now on none waits for company or for a later commit."""
        self._beacons.await_results()

    def beacon_soon(self) -> None:
        self._beacons.hurry()
        self._context.wake(self.replica.bag)

    def age(self, seconds: int) -> None:
        self._write(Head(delivered_age_s=self._state.delivered_age_s + seconds))

    def stalled(self, may_be_replaced: bool) -> None:
        """This agent has heard nobody for a while, through no fault of the others."""
        self.window.restart_leases()
        self._requests.stalled()
        if not self.window.is_admitted:
            self._was_frozen_in_line |= may_be_replaced
        elif may_be_replaced:
            self.running.restart(self._context.now)
            if self.authority.needs_leases and self._state.active and self._context.overlay.neighbours:
                self._write(Head())
                self.authority.doubt(self.mark())

    def step(self) -> Beacon | None:
        if self.authority.review_suspension():
            self.stalled(may_be_replaced=True)
        self.authority.review_rival(self._state.version)
        self._requests.step()
        self._review_gate()
        has_committed = self._recorder.step(may_commit=not self.authority.may_be_replaced)
        if has_committed and self.copies.partners and not self._beacons.results_are_awaited:
            self._results.delay_next_commit(self.eta_s or 0.0)
        if self.window.blocked or self._voiding.is_busy:
            may_void = self.authority.may_permit_reissued and not self._succession.is_resigning
            self._voiding.step(may_void, self.copies.safe)
        if self.health.rulings.step(may_write=not self._succession.is_resigning):
            self._beacons.hurry()
        successor = self._succession.successor()
        self.copies.step(successor)
        self.authority.step_marker(self._is_under_way)
        for head, size_bytes in self.journal.advance(self.copies.safe):
            self._beacons.became_safe(head, size_bytes)
        if self._gate is not None:
            self._gate.unblock_safe()
        if self.has_relatives:
            self._context.related[self.replica.bag] = None
        self._permits.answer(self.copies.safe)
        self._succession.step(successor, owes_permits=not self._permits.all_answered)
        beacon = self._recover_and_announce()
        if self._recorder.graph is not None:
            self._recorder.graph.review_expired()
        marker_at = self.marker.wake_at if self._is_under_way else NEVER
        self.wake_at = min(self._beacons.wake_at, self.copies.wake_at, self._requests.wake_at, marker_at)
        self.wake_at = min(self.wake_at, self._recovery.wake_at, self._results.wake_at, self.health.rulings.wake_at)
        if self._pacer is not None:
            self._pacer.step()
            self.wake_at = min(self.wake_at, self._pacer.wake_at)
        return beacon

    def check_invariants(self) -> None:
        bag, safe = self.replica.bag, self.copies.safe
        ensure(max(self._state.version) == self.keepership, "the keeper holds a newer keeper's log", bag)
        ensure(covers(safe, self.safe_state.version), "the keeper shows entries that its copies lack", bag)
        is_stored = safe.get(self.keepership, 0) <= self.replica.stored.get(self.keepership, 0)
        ensure(is_stored, "an entry counts as safe before it is on the keeper's disk", bag)
        for part in (self.journal, self.copies, self.window, self._permits, self._recorder, self.marker):
            part.check_invariants()
        if self._gate is not None:
            self._gate.check_invariants()

    @property
    def _is_under_way(self) -> bool:
        return self.window.is_admitted and self._state.active

    @property
    def _releasable_upto(self) -> int:
        """The copies must know that a task may be out, or a copy that took over would start it a second time."""
        if not self.authority.may_release or awaits_total(self._state) or (self._pacer and not self._pacer.is_due):
            return 0
        return self.safe_state.horizon if self.copies.chosen() else MAX_TASKS_PER_BAG

    def _review_gate(self) -> None:
        if self._gate is not None:
            self._gate.block_new()
            self._gate.skip_and_revive()

    def _recover_and_announce(self) -> Beacon | None:
        """Unclaimed tasks are reissued before every beacon, and in between as the claims on doubted tasks run out."""
        now, state = self._context.now, self._state
        is_active = self.window.is_admitted and (state.active or self.safe_state.active)
        is_due = self._beacons.is_due(is_active)
        if (is_due and is_active) or self._recovery.wake_at <= now:
            is_unable = self.authority.is_suspended or self._succession.is_resigning or self._context.storage_trouble
            if is_unable or not state.active:
                self._recovery.suspend()
            else:
                self._recovery.step(has_witness=bool(self.copies.partners))
        if not is_due:
            return None
        beacon = self._beacons.compose(is_active)
        if is_active:
            self.health.tell(beacon.progress.norms)
        if is_active and state.spec.HasField("ranks"):
            beacon.progress.gone.extend(self.running.lately_gone(now))
        return beacon

    def _wake(self, now: float) -> None:
        self._context.catch_up(now)
        self._context.wake(self.replica.bag)

    def _write(self, head: Head) -> None:
        self.journal.raise_horizon(self.window.wanted_horizon)
        self.journal.write(head)
