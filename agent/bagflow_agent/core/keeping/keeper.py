"""The agent that answers for a bag. It records tasks and results, and places nothing."""

from collections.abc import Sequence

from pyroaring import BitMap

from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import Notice
from bagflow_agent.core.entries import blobs_of
from bagflow_agent.core.keeping.authority import Authority
from bagflow_agent.core.keeping.copies import Copies, Partner
from bagflow_agent.core.keeping.forecaster import Forecaster
from bagflow_agent.core.keeping.permits import Permits
from bagflow_agent.core.keeping.window import Window
from bagflow_agent.core.leases.marker import Marker, directory_of
from bagflow_agent.core.log.issues import issue_at, needs_leases
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.replica import Replica
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.log.versions import Keepership, Version, covers
from bagflow_agent.core.timing import BEACON_S, LEASE_S, NEVER, TAKEOVER_S
from bagflow_common.errors import OutOfOrder, Refused
from bagflow_common.tasksets import pack, span, unpack
from bagflow_proto.limits import MAX_TASKS_PER_BAG
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import BagSpec, Entry, Grantor, Head, Result, Retry, Stamp, Task
from bagflow_proto.v1.client_pb2 import Append, BagStatus, Cancel
from bagflow_proto.v1.peer_pb2 import Activity, Assurance, Beacon, Letter, PermitRequest, Progress, Report, Sync

# How long a new keeper waits for the client of an unsealed bag to find it.
CLIENT_LEASE_S = 30.0
# Beacons that are sent early keep this far apart.
MIN_BEACON_GAP_S = 0.05
# The claims that answer one beacon arrive within this time, so one more beacon assures them all.
ASSURING_GAP_S = 0.2
KILLED_ITS_AGENTS = "stopped after three agents died while they held it; it seems to kill its agent"
AGENT_WAS_LOST = "its agent was lost, and --at-most-once forbids a second start"
BARRED = (
    "has lost touch with agents that have taken over the bag's directory, and waits for them; "
    "if they have finished and are gone for good, `bagflow retry` runs the rest again"
)


class Keeper:
    def __init__(
        self,
        context: Context,
        replica: Replica,
        marker: Marker,
        term: int,
        spec: BagSpec,
        unreleased: BitMap,
        has_client: bool = False,
    ) -> None:
        self.keepership = Keepership(term, context.me.id)
        self.replica = replica
        self.copies = Copies(context, replica, term)
        self.journal = Journal(context, replica, self.keepership)
        self.window = Window(context, replica, unreleased)
        self.wake_at = context.now
        self.has_resigned = False
        self.marker = marker
        self._context = context
        self._permits = Permits(replica, self.journal, self.window, context.tuning.remembered_permits)
        self._needs_leases = needs_leases(spec)
        self._authority = Authority(context, self.copies, marker, spec.at_most_once)
        self._told_of_marker = (0, False)
        self._was_cut_off = self._owes_assurance = False
        self._doubted = BitMap()
        self._reissue_at = NEVER
        self._unwitnessed = replica.state.marks["permitted_alone"].copy()  # they may have run under another keeper
        # The last keeper's leases must run out before a task changes hands.
        self._permits_at = context.now + LEASE_S - TAKEOVER_S
        self._forecaster = Forecaster(context, replica, spec)
        self._resigning = False
        self._client_gone_at = context.now + CLIENT_LEASE_S
        self._touched_at = context.now if has_client else -NEVER
        self._commit_at = -NEVER
        self._sequence = 0
        self._beacon_at = context.now
        self._last_beacon_at = -NEVER
        self._announced_active = False
        self._settled_bytes = 0
        is_new = not replica.state.version
        grantor = self._next_grantor(context.me.ledger, context.me.name) if is_new and spec.at_most_once else None
        abandoned = replica.state.abandoned and not has_client
        self._write(Head(spec=spec, blobs=blobs_of(spec=spec), grantor=grantor, abandoned=abandoned))

    @property
    def safe(self) -> Version:
        return self.copies.safe

    @property
    def safe_state(self) -> BagState:
        return self.journal.safe_state

    @property
    def has_client(self) -> bool:
        return self._needs_client and self._touched_at + LEASE_S > self._context.now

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
        if self._awaits_grantor and self._state.active:
            status.awaited_grantor = self._state.grantor.name
        if (eta_s := self.eta_s) is not None:
            status.eta_s = eta_s
        return status

    def touch(self, lease_s: float, now: float) -> None:
        self._client_gone_at, self._touched_at = now + lease_s, now
        self._context.awake[self.replica.bag] = None

    def append(self, append: Append, now: float) -> Version:
        state = self._state
        tasks = [task for task in append.tasks if task.number > state.total]
        total = state.total + len(tasks)
        if tasks and state.closed:
            raise Refused("the bag was cancelled" if state.stopped else "the bag has ended and takes no more tasks")
        if total > MAX_TASKS_PER_BAG:
            raise Refused(f"a bag holds at most {MAX_TASKS_PER_BAG:,} tasks")
        if self._resigning or (tasks and tasks[0].number > state.total + 1) or append.total > total:
            raise OutOfOrder
        if [task.number for task in tasks] != list(range(state.total + 1, total + 1)):
            raise Refused("tasks must be numbered consecutively")
        seal = append.seal if append.HasField("seal") and state.seal is None else None
        if tasks or seal is not None:
            reused = [result for result in append.reused if state.total < result.task <= total]
            blobs = blobs_of(tasks, reused, snapshot=() if seal is None else seal.snapshot)
            self._write(Head(total=total, seal=seal, blobs=blobs), tasks, reused, now)
        if tasks:
            self.window.appended(tasks)
        return self.mark()

    def cancel(self, cancel: Cancel, now: float) -> Version:
        state = self._state
        try:
            tasks = unpack(cancel.tasks) & state.unfinished if cancel.tasks else state.unfinished
        except ValueError:
            raise Refused("the tasks to cancel are not a valid set") from None
        if cancel.unstarted_only:
            self._write(Head(withdrawn=pack(tasks), cancelled=pack(tasks & self.window.waiting)), now=now)
        elif state.active:
            self._write(Head(cancelled=pack(tasks), stopped=not cancel.tasks), now=now)
        return self.mark()

    def retry(self, retry: Retry, now: float) -> Version:
        state, me = self._state, self._context.me
        tasks = state.finished - state.succeeded
        self._context.reach.accept_losses()
        self.marker.forget_rival()
        if self._awaits_grantor:
            tasks |= self.window.unclaimed() & state.marks["permitted"]
        if tasks or state.active:
            head = Head(retry=retry, grantor=self._next_grantor(me.ledger, me.name) if self._awaits_grantor else None)
            head.retry.round, head.retry.tasks = state.round + 1, pack(tasks)
            head.blobs.extend(blobs_of(snapshot=retry.snapshot))
            # A cancelled run may not have ended yet. Its task is reissued once its lease has run out.
            running = self.window.patience.stop_waiting_for(state.cancelled) if self._needs_leases else BitMap()
            self._write(head, now=now)
            self.window.reopen(tasks - (running & self.window.taken()))
        return self.mark()

    def deliver(self, now: float) -> Version:
        if not self._state.delivered:
            self._write(Head(delivered=True), now=now)
        return self.mark()

    def age(self, seconds: int) -> None:
        self._write(Head(delivered_age_s=self._state.delivered_age_s + seconds))

    def receive_report(self, report: Report) -> None:
        window, now = self.window, self._context.now
        if report.claimed:
            window.claim(claimed := unpack(report.claimed))
            if claimed.intersect(self._doubted):
                self._beacon_at = min(self._beacon_at, self._last_beacon_at + ASSURING_GAP_S)
        if report.reissued:
            window.claim_reissued(unpack(report.reissued))
        for activity in report.activities:
            self._hear_activity(activity, now)
        window.patience.gone(report.gone, now)
        window.patience.learn(report.results)
        if self._forecaster.learn(report.results):
            self.beacon_soon()
        # Holders send again what goes unsettled, so dropping results only delays them.
        if not self._resigning and not self._context.storage_trouble:
            self.journal.accept(report.results)

    def receive_permit_request(self, path_back: Sequence[int], request: PermitRequest) -> None:
        is_sure = self._authority.is_sure and not self._was_cut_off
        is_early = request.reissued and not (is_sure and self._permits_at <= self._context.now)
        if not self._resigning and not self._awaits_grantor and not is_early:
            self._permits.request(path_back, request)

    def inherit(self, activity: Activity, at: float) -> None:
        """What the last keeper was running when it was last heard."""
        self.window.patience.heard(activity, at)
        self._unwitnessed = BitMap()

    def ripe(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        """Those of another ledger's entries that may be merged now.

        A success would stop a second run of its task, and leave that run's files half written.
        """
        now, state, ripe = self._context.now, self._state, []
        if not entries or not self._needs_leases or self.marker.is_barred:
            return entries
        running = self.window.claims.fresh(now) & state.unfinished
        if not self.marker.era:
            running &= state.issues.tasks
        for entry in entries:
            succeeded = unpack(entry.head.succeeded)
            self.window.claims.note_successes(succeeded, now)
            if not succeeded.intersect(running):
                ripe.append(entry)
        return ripe

    def merged(self, heads: Sequence[Head], old_total: int) -> None:
        """Entries of an earlier keeper have arrived, whose tasks other agents may still hold."""
        state = self._state
        self.journal.await_safety(heads)
        self.window.reopen(span(max(old_total, state.horizon) + 1, state.total))
        # Only what is newly unfinished gets a lease, or a trickle of entries would put off every reissue.
        if any(head.round for head in heads):
            self.window.restart_leases()
        else:
            self.window.claims.postpone(span(old_total + 1, state.total), self._context.now)
        self.beacon_soon()

    def stalled(self, may_be_replaced: bool) -> None:
        self.window.restart_leases()
        if may_be_replaced:
            self.window.patience.restart(self._context.now)
            if self._needs_leases and self._state.active and self._context.overlay.neighbours:
                self._write(Head())
                self._authority.doubt(self.mark())
        self._client_gone_at = max(self._client_gone_at, self._context.now + CLIENT_LEASE_S)

    def beacon_soon(self) -> None:
        self._beacon_at = min(self._beacon_at, self._last_beacon_at + MIN_BEACON_GAP_S)

    def step(self) -> Beacon | None:
        state, now = self._state, self._context.now
        is_cut_off = self._needs_leases and (self._authority.is_cut_off or self.marker.is_barred)
        was_cut_off, self._was_cut_off = self._was_cut_off, is_cut_off
        if was_cut_off and not self._was_cut_off:
            self.stalled(may_be_replaced=True)
        if self._needs_client and self._client_gone_at <= now:
            self._write(Head(abandoned=True))
        if state.stopped and state.active:
            self._write(Head(cancelled=pack(state.unfinished)))
        if self._commit_at <= now and not self._authority.may_be_replaced and self.journal.commit_results():
            self._commit_at = now + self._commit_gap_s
        heir = self._heir()
        self.copies.step(heir)
        self._step_marker()
        for head, size_bytes in self.journal.advance(self.safe):
            self._settled_bytes += size_bytes
            # Holders wait for a beacon to stop tasks, and to free the results that they retain.
            if (
                head.cancelled
                or head.withdrawn
                or head.HasField("retry")
                or self._settled_bytes > self._context.tuning.batch_bytes
            ):
                self.beacon_soon()
        self._permits.answer(self.safe, self._context.outbox.post)
        self._pass_on(heir)
        active = state.active or self.safe_state.active
        if self._owes_assurance and self._authority.is_sure:
            self.beacon_soon()
        if self._reissue_at <= now:
            self._reissue()
        beacon = self._beacon(active) if self._beacon_at <= now or active != self._announced_active else None
        self.wake_at = min(self._beacon_at, self.copies.wake_at, self._client_gone_at if self._needs_client else NEVER)
        self.wake_at = min(self.wake_at, self._reissue_at, self.marker.wake_at if state.active else NEVER)
        if now < self._commit_at and self.journal.has_accepted:
            self.wake_at = min(self.wake_at, self._commit_at)
        return beacon

    def release(self, queued: int) -> list[Task]:
        if self._resigning or not self._state.active:
            return []
        tasks = self.window.release(queued, self._releasable_upto)
        if max(self.window.frontier, self.window.next_task) > self._state.horizon:
            self._write(Head())
        if tasks:
            self._forecaster.released(tasks)
        return tasks

    def can_release(self, queued: int) -> bool:
        return not self._resigning and self.window.can_release(queued, self._releasable_upto) and self._state.active

    @property
    def _releasable_upto(self) -> int:
        """The copies must know that a task may be out, or one that took over would start it beside its first run."""
        if self._needs_leases and (self._authority.is_cut_off or self._authority.may_be_replaced):
            return 0
        if not self.marker.allows_leases:
            return 0
        return self.safe_state.horizon if self.copies.chosen() else MAX_TASKS_PER_BAG

    @property
    def _state(self) -> BagState:
        return self.replica.state

    @property
    def _commit_gap_s(self) -> float:
        """There is none while further tasks may be waiting for results, or the ETA rests on few."""
        state = self._state
        is_unhurried = (
            state.closed
            and not state.spec.max_running
            and len(state.unfinished) > self._context.tuning.far_from_end_tasks
        )
        is_far = (
            is_unhurried
            and len(state.finished) > self._context.tuning.far_from_end_tasks
            and (self.eta_s or 0.0) > self._context.tuning.far_from_end_s
        )
        return self._context.tuning.commit_gap_s if is_far and self.copies.partners else 0.0

    @property
    def _needs_client(self) -> bool:
        state = self._state
        return not state.closed or (state.spec.dies_with_client and state.active and not state.abandoned)

    @property
    def _awaits_grantor(self) -> bool:
        return self._state.spec.at_most_once and self._state.grantor.ledger != self._context.me.ledger

    def _next_grantor(self, ledger: int, name: str) -> Grantor:
        return Grantor(generation=self._state.grantor.generation + 1, ledger=ledger, name=name)

    def _write(
        self, head: Head, tasks: Sequence[Task] = (), results: Sequence[Result] = (), now: float = -NEVER
    ) -> None:
        self._context.now = max(self._context.now, now)
        self._context.awake[self.replica.bag] = None
        # The horizon runs a window ahead, so that releasing rarely needs an entry of its own.
        reached = max(self.window.frontier, self.window.next_task - 1)
        self.journal.horizon = max(self.journal.horizon, reached + self._context.tuning.window_tasks)
        self.journal.write(head, tasks, results)

    def contest(self) -> None:
        """Under --at-most-once, the grantor already keeps a second keeper from starting anything."""
        if self._needs_leases and not self._state.spec.at_most_once:
            self.marker.contest()

    def _step_marker(self) -> None:
        marker, directory = self.marker, directory_of(self._state.spec)
        if self.copies.has_lost_one:
            self.copies.has_lost_one = False
            self.contest()
        if not self._state.active:
            marker.remove(directory)
        elif marker.is_owned or self._authority.may_contend:
            marker.step(directory, self._authority.may_have_missed_all)
        if (news := (marker.tenure, marker.is_unguarded)) != self._told_of_marker:
            self._told_of_marker = news
            self.beacon_soon()

    def _heir(self) -> Partner | None:
        """Who should keep the bag instead: its grantor, or a copy if this agent is leaving."""
        if self._awaits_grantor and self._state.active:
            for partner in self.copies.partners.values():
                if partner.ledger == self._state.grantor.ledger and not partner.declines:
                    return partner
        if self._context.leaving:
            return next((copy for copy in self.copies.with_role(Sync.ROLE_COPY) if copy.exchange.theirs), None)
        return None

    def _pass_on(self, heir: Partner | None) -> None:
        self._resigning = heir is not None
        if self._context.storage_trouble and (copies := self.copies.with_role(Sync.ROLE_COPY)):
            # Nothing more can be read or written here, so the copies take over as after a crash.
            if any(copy.exchange.theirs for copy in copies):
                for rank, copy in enumerate(copies):
                    self.copies.tell(copy, Sync(role=Sync.ROLE_VISITOR, rank=rank))
                self.has_resigned = True
        elif heir is not None and covers(heir.exchange.theirs, self._state.version) and self._permits.all_answered:
            if self._state.spec.at_most_once and not self._awaits_grantor:
                self._write(Head(grantor=self._next_grantor(heir.ledger, heir.name)))
            else:
                self.copies.tell(heir, Sync(role=Sync.ROLE_SUCCESSOR, unreleased=pack(self.window.unreleased)))
                self.has_resigned = True

    def _beacon(self, active: bool) -> Beacon:
        now, safe_state = self._context.now, self.safe_state
        self._sequence += 1
        self._beacon_at = now + BEACON_S if active else NEVER
        self._last_beacon_at, self._announced_active, self._settled_bytes = now, active, 0
        beacon = Beacon(bag=self.replica.bag, sequence=self._sequence, knowledge=self._state.knowledge)
        beacon.term, beacon.keeper = self.keepership
        if active:
            self._reissue()
            progress = Progress(
                spec=self._state.spec,
                settled=pack(safe_state.finished),
                retries=safe_state.retries(),
                unreleased=max(0, len(self.window.waiting) - self._context.tuning.window_tasks),
                withdrawn=pack(safe_state.marks["withdrawn"] - safe_state.finished),
                awaits_grantor=self._awaits_grantor,
            )
            self._forecaster.tell(progress)
            if self._needs_leases:
                self._tell_leases(progress)
            if self._state.spec.HasField("ranks"):
                progress.gone.extend(self.window.patience.lately_gone(now))
            beacon.progress.CopyFrom(progress)
        return beacon

    def _tell_leases(self, progress: Progress) -> None:
        state, now = self._state, self._context.now
        for issue, tasks in state.issues.grouped(without=self.safe_state.finished).items():
            progress.issues.add(issue=issue, tasks=pack(tasks))
        progress.is_cut_off = self._authority.is_cut_off
        progress.tenure, progress.era = self.marker.tenure, self.marker.era
        progress.is_unguarded = self.marker.is_unguarded
        if self.marker.is_barred:
            trouble = self.marker.trouble
            progress.barred = f"cannot write the bag's marker in its directory: {trouble}" if trouble else BARRED
        self._owes_assurance = not self._authority.is_sure
        if not self._owes_assurance:
            self._doubted = self.window.assure()
            issue = issue_at(Stamp(term=self.keepership.term, number=state.version[self.keepership]))
            progress.assurance.CopyFrom(Assurance(sent_s=now, doubted=pack(self._doubted), issue=issue))

    def _hear_activity(self, activity: Activity, now: float) -> None:
        self.window.patience.heard(activity, now)
        if activity.agent == (me := self._context.me.id):
            for peer in self.copies.chosen():
                self._context.outbox.post(Letter(bag=self.replica.bag, path=[me, peer], activity=activity))

    def _reissue(self) -> None:
        state, window, now = self._state, self.window, self._context.now
        self._reissue_at = NEVER
        if self._was_cut_off or self._resigning or self._context.storage_trouble or not state.active:
            return
        window.patience.gone(self._context.reach.closed(now), now)
        unclaimed, interrupted = window.unclaimed(), BitMap()
        if unclaimed:
            unclaimed, interrupted = window.patience.give_up(unclaimed, now)
        if self._doubted:
            self._reissue_at = window.claims.shrinks_at
        # A copy that is alone may be the one that is cut off, and its verdict would stop the tasks after healing.
        if not unclaimed or (self._awaits_grantor and not self.copies.partners):
            return
        if state.spec.at_most_once:
            given_up, ending, error = unclaimed & state.marks["permitted"], bag_pb2.TASK_STATE_LOST, AGENT_WAS_LOST
        else:
            # A suspect that had ended, or never began, has killed nobody.
            killers = (interrupted | (unclaimed & self._unwitnessed)) & state.marks["permitted_alone"]
            given_up, ending = killers, bag_pb2.TASK_STATE_FAILED
            error = KILLED_ITS_AGENTS
        if given_up:
            self._write(Head(), results=[Result(task=task, state=ending, error=error) for task in given_up])
        self.window.reissue(unclaimed - given_up)
        self._context.outbox.ask(Notice(f"bag {self.replica.bag}: nobody holds {len(unclaimed)} of its tasks any more"))
