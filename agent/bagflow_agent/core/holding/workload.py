"""All the tasks that this agent holds: taking them in, running them, moving them on, reporting them."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from pyroaring import BitMap

from bagflow_agent.core.balancing.balancer import Situation
from bagflow_agent.core.context import Context
from bagflow_agent.core.effects import FreeResources, Notice, Ran
from bagflow_agent.core.entries import blobs_of
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import MAX_ROUTE, Holding
from bagflow_agent.core.holding.runs import Runs
from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.timing import LEASE_S, NEVER
from bagflow_common.needs import cores_of
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.client_pb2 import Share
from bagflow_proto.v1.peer_pb2 import Handover, Letter, PermitRequest, Report

if TYPE_CHECKING:
    from bagflow_agent.core.gangs.gangs import Gangs

# Results are retained this long for a keeper that may come back.
ORPHANED_S = 24 * 3600.0
CUT_OFF = (
    "is cut off from most of the mesh, which may be running the same tasks in the same directory; "
    "if the other agents are gone for good, `bagflow retry` goes on without them"
)


class Workload:
    def __init__(self, context: Context, routes: Routes, keepers: Mapping[str, Keeper]) -> None:
        self.holdings: dict[str, Holding] = {}
        self.handovers = Handovers(context, routes)
        self.runs = Runs(context, self._ask_keeper)
        self.gangs: Gangs | None = None  # until the first sign of a bag with ranks
        self.load = 0.0
        self.wake_at = NEVER
        self._context = context
        self._routes = routes
        self._keepers = keepers
        self._revision = context.overlay.revision
        self._shares: list[tuple[int, int]] = []

    def need_gangs(self) -> "Gangs":
        if self.gangs is None:
            from bagflow_agent.core.gangs.gangs import Gangs

            self.gangs = Gangs(self._context, self.holdings, self.runs, self.handovers, self._ask_keeper)
        self.gangs.is_awake = True
        return self.gangs

    def ran(self, news: Ran) -> None:
        if news.run in self.runs.all or news.run in self.runs.vacated:
            self.runs.ran(news)
            if news.lends_cores is not None:
                self.reconsider()
        else:
            self.need_gangs().member.ran(news)

    def find_run(self, holding: Holding, task: int) -> tuple[int, Task, float] | None:
        """The run that has the task, or its rank 0, with the task and when it started."""
        if holding.has_ranks:
            return self.need_gangs().member.first_rank(holding, task)
        runs = self.runs.unfinished_of(holding)
        return next(((run.number, run.tasks[task], run.since) for run in runs if task in run.tasks), None)

    def overdue_outputs(self) -> set[bytes]:
        """The digests in results that their keepers have long failed to take."""
        stuck = [holding.uplink for holding in self.holdings.values() if holding.uplink.is_stuck]
        return {blob.digest for uplink in stuck for blob in blobs_of(results=uplink.results())}

    def outputs_gone(self, digests: set[bytes]) -> None:
        """Give up the results that name them. Their keepers then miss the tasks, as if this agent had died."""
        for bag, holding in self.holdings.items():
            results = holding.uplink.results()
            tasks = BitMap([it.task for it in results if any(b.digest in digests for b in blobs_of(results=[it]))])
            if tasks:
                holding.uplink.withdraw(tasks)
                text = f"bag {bag}: gave up {len(tasks)} of its results, whose output is damaged or gone from the disk"
                self._context.outbox.ask(Notice(text))

    def heard(self, route: Route) -> None:
        bag = route.beacon.bag
        holding = self.holdings.get(bag)
        if not route.beacon.HasField("progress"):
            if holding is not None:
                self._drop(holding)
            return
        if holding is None:
            holding = self.holdings[bag] = Holding(self._context, route)
        holding.follow(route)
        self.runs.review(holding)
        if holding.has_ranks:
            self.need_gangs().heard(holding, route.beacon.progress)
        if holding.is_claim_due:
            led = [self.need_gangs().claims(holding)] if holding.has_ranks else []
            in_runs = self.runs.tasks_of(holding), self.runs.sharing_permits(holding)
            holding.claim([*in_runs, *led, *self.handovers.in_transit(bag)], self._started(holding))

    def receive_handover(self, peer: int, handover: Handover) -> None:
        holding = self.holdings.get(handover.bag)
        if not self.handovers.is_new(peer, handover) or holding is None:
            return
        tasks, giver, move = list(handover.tasks), self._context.outbox.links[peer].name, handover.move
        for task in tasks:
            task.last_move.CopyFrom(move)
            route = task.route
            if len(route) >= MAX_ROUTE:
                del route[1]
            route.append(giver)
        holding.balancer.received(peer, len(tasks), self._context.now)
        holding.add(tasks)
        holding.decide_at = self._context.now

    def receive_report(self, report: Report) -> None:
        if (keeper := self._keepers.get(report.bag)) is not None:
            keeper.receive_report(report)
            self._context.awake[report.bag] = None
        elif (holding := self.holdings.get(report.bag)) is not None:
            holding.uplink.relay(report)

    def link_down(self, peer: int) -> None:
        self.handovers.link_down(peer)
        for holding in self.holdings.values():
            holding.balancer.forget(peer)
        self.reconsider()

    def reconsider(self) -> None:
        for holding in self.holdings.values():
            holding.decide_at = self._context.now

    def drop_stale_queues(self) -> None:
        for holding in [holding for holding in self.holdings.values() if holding.is_stale]:
            self.runs.review(holding)
            holding.queue.clear()
            if holding.heard_at + ORPHANED_S <= self._context.now:
                self._drop(holding)

    def report(self) -> None:
        for holding in self.holdings.values():
            if holding.report_at <= self._context.now:
                self._flush(holding)

    def announce_starts(self) -> None:
        for holding in self.holdings.values():
            if holding.is_announcement_due:
                holding.is_announcement_due = False
                holding.announce(self._started(holding))
                self._flush(holding)

    def step(self) -> None:
        now = self._context.now
        self.drop_stale_queues()
        for bag, holding in self.holdings.items():
            if (keeper := self._keepers.get(bag)) is not None:
                holding.add(keeper.release(len(holding.queue)))
                holding.unreleased = len(keeper.window.waiting) * (not holding.spec.max_running)
        gangs = self.gangs if self.gangs is not None and self.gangs.is_awake else None
        if gangs is None:
            self.runs.start_what_fits(self.holdings.values())
        else:
            gangs.step()
        # One bag's queue is part of every other's situation.
        shares = [(h.running, len(h.queue)) for h in self.holdings.values()] if len(self.holdings) > 1 else []
        changed, self._shares = shares != self._shares, shares
        if changed or self._revision != self._context.overlay.revision:
            self._revision = self._context.overlay.revision
            self.reconsider()
        self.wake_at = self.runs.wake_at if gangs is None else min(self.runs.wake_at, gangs.wake_at)
        for holding in self.holdings.values():
            if holding.is_stale:
                continue
            if holding.has_ranks:
                holding.decide_at = NEVER
            elif holding.decide_at <= now:
                self._balance(holding)
                if holding.has_inputs:
                    holding.prefetch()
            self.wake_at = min(self.wake_at, self._next_wake(holding))

    def shares(self) -> dict[str, Share]:
        shares = {
            bag: Share(
                agent=self._context.me.name,
                running=holding.running,
                queued=len(holding.queue),
                unfit=holding.paused
                or holding.unfit
                or holding.declined
                or (CUT_OFF if holding.is_cut_off else holding.barred),
                paused=bool(holding.paused),
                running_tasks=pack(self.runs.tasks_of(holding)),
            )
            for bag, holding in self.holdings.items()
        }
        if self.gangs is not None:
            self.gangs.describe(shares)
        return shares

    def check_invariants(self) -> None:
        for bag, holding in self.holdings.items():
            ensure(holding.has_ranks or holding.running == len(self.runs.of(holding)), "its runs are miscounted", bag)

    def _started(self, holding: Holding) -> list[tuple[Task, float]]:
        return self.need_gangs().started(holding) if holding.has_ranks else self.runs.started_of(holding)

    def _flush(self, holding: Holding) -> None:
        if holding.bag in self._keepers:
            holding.uplink.flush(lambda report, _: self.receive_report(report))
        elif path := self._routes.path(holding.bag):
            holding.uplink.flush(partial(self._send_report, path[0]))

    def _next_wake(self, holding: Holding) -> float:
        keeper = self._keepers.get(holding.bag)
        if keeper is not None and keeper.can_release(len(holding.queue)):
            return self._context.now
        report_at = holding.report_at
        if report_at != NEVER and keeper is None and self._routes.path(holding.bag) is None:
            report_at = NEVER
        return min(holding.decide_at, holding.heard_at + LEASE_S, report_at)

    def _balance(self, holding: Holding) -> None:
        context = self._context
        route = self._routes.catalogue.get(holding.bag)
        oldest = next((run for run in self.runs.all.values() if run.holding is holding), None)
        here = Situation(
            queued=len(holding.queue),
            running=holding.running,
            oldest_running_s=oldest.task_age_s(context.now) if oldest else 0.0,
            slots=holding.slots,
            blame=holding.blame,
            other_work_s=self._other_work_s(holding) if len(self.holdings) > 1 else 0.0,
            speed=context.me.speed,
            load=self.load,
            home_s=route.beacon.home_s if route else 0.0,
            unreleased=holding.unreleased,
            leaving=context.leaving,
            fetching=holding.fetching if holding.has_large_inputs else None,
        )
        decision = holding.balancer.decide(here, context.overlay.neighbours, context.now)
        for peer, count, move in decision.moves:
            tasks = holding.take_for_move(count, peer)
            self.handovers.give(peer, holding.bag, tasks, move)
        for peer, load in decision.loads:
            context.outbox.control(peer).loads.add(
                bag=holding.bag, load=load, shares_directory=holding.shares_directory
            )
        holding.decide_at = decision.wake_at
        if decision.hopeless:
            holding.give_up(decision.hopeless)

    def _other_work_s(self, holding: Holding) -> float:
        """Running tasks of any bag stand in the way, and queued ones of higher priority. Equals take turns."""
        core_s = self.gangs.member.bookings.core_s_ahead() if self.gangs is not None else 0.0
        priority = holding.spec.priority
        for other in self.holdings.values():
            is_ahead = other.spec.priority > priority
            is_in_the_way = (other.running or is_ahead) and other is not holding and not other.has_ranks
            if is_in_the_way and not other.awaits_home and (other.slots or other.declined):
                ages_s = [self._context.now - run.since for run in self.runs.of(other) if not run.lends_cores]
                task_s = max(other.balancer.task_s or 0.0, *ages_s, 0.0)
                ahead = len(other.queue) if is_ahead else 0
                core_s += (len(ages_s) + ahead) * task_s * cores_of(other.spec.needs)
        return core_s / max(1, self._context.me.slots)

    def _drop(self, holding: Holding) -> None:
        del self.holdings[holding.bag]
        for run in self.runs.of(holding):
            self.runs.stop(run)
        self._context.outbox.ask(FreeResources(holding.bag))

    def _send_report(self, peer: int, report: Report, size_bytes: int) -> None:
        outbox = self._context.outbox
        # Claims must not wait behind bulk data, or a slow link would cost a lease.
        if report.claimed or report.reissued or report.activities or report.gone:
            claims = outbox.control(peer).reports.add(bag=report.bag, claimed=report.claimed, reissued=report.reissued)
            claims.activities.extend(report.activities)
            claims.gone.extend(report.gone)
            for field in ("claimed", "reissued", "activities", "gone"):
                report.ClearField(field)
        if report.results:
            outbox.frame_for(peer, size_bytes).reports.append(report)

    def _ask_keeper(self, bag: str, request: PermitRequest) -> None:
        me = self._context.me.id
        if (keeper := self._keepers.get(bag)) is not None:
            keeper.receive_permit_request([me], request)
            self._context.awake[bag] = None
        elif path := self._routes.path(bag):
            self._context.outbox.post(Letter(bag=bag, path=[me, *path], permit_request=request))
