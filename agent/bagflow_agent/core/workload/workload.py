"""All the tasks that this agent holds: taking them in, running them, moving them on, reporting them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from pyroaring import BitMap

from bagflow_agent.core.balancing.situation import Situation
from bagflow_agent.core.effects import FreeResources, Notice, Ran
from bagflow_agent.core.health.monitor import HealthMonitor
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.reporting.keeper_link import KeeperLink, LocalKeeper
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.core.holding.starting.runs import Runs
from bagflow_agent.core.lifecycle.table import BEGUN, HELD, UNDER_WAY, State
from bagflow_agent.core.locality.adverts import Adverts
from bagflow_agent.core.routing.routes import Route, Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.shared.timing import LEASE_S, NEVER
from bagflow_agent.core.workload.local_bags import LocalBags
from bagflow_agent.core.workload.outgrown import pass_on_outgrown
from bagflow_agent.core.workload.toward_values import send_to_values
from bagflow_common.tasksets import pack
from bagflow_proto.v1.bag_pb2 import Blob, Task
from bagflow_proto.v1.client_pb2 import Share
from bagflow_proto.v1.peer_pb2 import Letter, PermitReply, Report

if TYPE_CHECKING:
    from bagflow_agent.core.gangs.gangs import Gangs

# Results are retained this long for a keeper that may come back.
ORPHANED_S = 24 * 3600.0
# The states that `_check_holding` compares. The queue checks its own tasks, and no container has the delivered ones.
_CONTAINED = [state for state in (*BEGUN, *HELD) if state not in (State.QUEUED, State.FOLLOWING, State.DELIVERED)]


class TaskPosition(NamedTuple):
    """Where a task is on this agent: in a run if `since` is set, and otherwise in the queue."""

    task: Task
    run: int = 0  # of a task with ranks, that of rank 0 while it lasts
    since: float | None = None
    queued_ahead: int = 0


class Workload:
    """Steps each running bag's holding, and the runs, hand-overs and gangs that they share."""

    def __init__(self, context: Context, routes: Routes, keepers: Mapping[str, LocalKeeper], adverts: Adverts) -> None:
        self.holdings: dict[str, Holding] = {}
        self.handovers = Handovers(context, routes)
        self.runs = Runs(context)
        self.health = HealthMonitor(context, routes, self.runs, self.handovers, self._batches)
        self.gangs: Gangs | None = None  # until the first sign of a bag with ranks
        self.wake_at = NEVER
        self._context = context
        self._routes = routes
        self._adverts = adverts
        self._link = KeeperLink(context, routes, keepers)
        self.local_bags = LocalBags(context, routes, keepers)
        self._revision = context.overlay.revision
        self._was_full = False  # after the last step, no further task had room
        self._task_counts: list[tuple[int, int]] = []
        self._checked: dict[Holding, object] = {}

    @property
    def is_running(self) -> bool:
        return bool(self.runs.unfinished) or (self.gangs is not None and self.gangs.is_busy)

    @property
    def is_busy(self) -> bool:
        """Whether it runs tasks, queues some that it can run or place, or has results to deliver."""
        return self.is_running or any(
            (h.queue.tasks and (h.has_ranks or h.fitness.slots)) or not h.uplink.is_empty
            for h in self.holdings.values()
        )

    def wake_gangs(self) -> "Gangs":
        """Returns the part that deals with ranks, and has it take part in the next step."""
        if self.gangs is None:
            # Most agents never see ranks, and start sooner without the code that places them.
            from bagflow_agent.core.gangs.gangs import Gangs

            self.gangs = Gangs(self._context, self.holdings, self.runs, self.handovers)
        self.gangs.wake()
        return self.gangs

    def ran(self, news: Ran) -> None:
        if (run := self.runs.unfinished.get(news.run)) is not None:
            self.runs.ran(news)
            if news.out_of_memory:
                pass_on_outgrown(self._context, run.holding, self.handovers)
            if news.lends_cores is not None:
                self.reconsider()
        elif self.gangs is not None:
            self.wake_gangs().member.ran(news)

    def permitted(self, reply: PermitReply) -> None:
        self.runs.permitted(reply)
        if self.gangs is not None:
            self.gangs.permitted(reply)

    def outputs_gone(self, digests: set[bytes]) -> None:
        """Gives up the results that name the blobs. Their keepers then miss the tasks, as if this agent had died."""
        for bag, holding in self.holdings.items():
            results = holding.uplink.results()
            tasks = BitMap([it.task for it in results if any(b.digest in digests for b in blobs_of(results=[it]))])
            if tasks:
                holding.uplink.discard(tasks)
                text = f"bag {bag}: gave up {len(tasks)} of its results, whose output is damaged or gone from the disk"
                self._context.outbox.ask(Notice(text))

    def heard(self, route: Route) -> None:
        bag, is_running = route.beacon.bag, route.beacon.HasField("progress")
        if route.beacon.is_waiting:  # its keeper may not yet know of the tasks that are here
            return
        holding = self.holdings.get(bag)
        # Two keepers could describe one bag differently, and a holding is built either for ranks or for none.
        if holding and not (is_running and holding.has_ranks == route.beacon.progress.spec.HasField("ranks")):
            self._drop(holding)
        if not is_running:
            return
        if (holding := self.holdings.get(bag)) is None:
            holding = self.holdings[bag] = Holding(self._context, route, self._link, self._adverts)
            self.local_bags.heard(bag)
        holding.follow(route)
        self.health.heard(holding, route.beacon.progress.norms)
        self.runs.review(holding)
        if holding.has_ranks:
            self._routes.publish(bag)
            self.wake_gangs().heard(holding, route.beacon.progress)
        if holding.claimant.is_claim_due:
            self.handovers.give_up_on_unlinked()
            holding.claimant.claim(self._oldest_s(holding))
        if route.beacon.progress.has_line_behind and self._lacks_only_a_slot(holding):
            self._context.outbox.post(Letter(bag=bag, path=[self._context.me.id, *route.beacon.path], lacks_slot=True))

    def receive_report(self, report: Report) -> None:
        if report.bag in self._link.local:
            self._link.send_report(report)
        elif (holding := self.holdings.get(report.bag)) is not None:
            holding.uplink.relay(report)

    def link_down(self, peer: int) -> None:
        self.handovers.link_down(peer)
        for holding in self.holdings.values():
            holding.balancer.forget(peer)

    def reconsider(self) -> None:
        for holding in self.holdings.values():
            holding.balancer.reconsider()

    def stalled(self) -> None:
        # Beacons that waited in a buffer meanwhile must not pass for fresh ones.
        self._drop_stale_queues()
        if self.gangs is not None:
            self.gangs.stalled()

    def interrupt(self) -> None:
        """This agent's time is up."""
        for run in list(self.runs.seated.values()):
            self.runs.stop(run)
        if self.gangs is not None and self.gangs.is_busy:
            self.wake_gangs().interrupt()

    def report(self) -> None:
        self.health.review_failures()
        for holding in self.holdings.values():
            if self._report_at(holding) <= self._context.now:
                holding.uplink.flush()

    def announce_starts(self) -> None:
        for holding in self.holdings.values():
            if holding.claimant.is_announcement_due and not self.local_bags.is_brief(holding.bag):
                holding.claimant.announce(self._oldest_s(holding))
                holding.uplink.flush()

    def step(self) -> None:
        now, holdings = self._context.now, self.holdings.values()
        self._drop_stale_queues()
        for holding in holdings:
            if (keeper := self._link.local.get(holding.bag)) is not None and keeper.waiting_count:
                holding.queue.add(keeper.release(len(holding.queue.tasks)))
            if holding.queue.unplaced and holding.bag not in self.local_bags.bags:
                send_to_values(holding, self._situation(holding), self.handovers, self._context)
        self.health.prepare()
        gangs = self.gangs if self.gangs is not None and self.gangs.is_awake else None
        if gangs is None:
            self.runs.start_what_fits(holdings)
        else:
            gangs.step()
        self._was_full = self.runs.slots.vacant.cores <= 0 or self.runs.blocked is not None
        self.health.step()
        # One bag's queue is part of every other's situation.
        counts = [(h.usage.running, len(h.queue.tasks)) for h in holdings] if len(holdings) > 1 else []
        changed, self._task_counts = counts != self._task_counts, counts
        if changed or self._revision != self._context.overlay.revision:
            self._revision = self._context.overlay.revision
            self.reconsider()
        self.wake_at = self.runs.wake_at if gangs is None else min(self.runs.wake_at, gangs.wake_at)
        if local := self.local_bags.bags:
            self.wake_at = min(self.wake_at, self.local_bags.step(self.holdings))
        self.wake_at = min(self.wake_at, self.health.wake_at)
        for holding in holdings:
            if not holding.view.is_stale:
                if not holding.has_ranks and holding.balancer.decide_at <= now and holding.bag not in local:
                    self._balance(holding)
                self.wake_at = min(self.wake_at, self._next_wake(holding))

    def shares(self) -> dict[str, Share]:
        """A task with ranks counts as running on the agent of its rank 0."""
        gangs = self.gangs
        return {
            bag: Share(
                agent=self._context.me.name,
                running=holding.usage.running,
                queued=len(holding.queue.tasks),
                unfit=holding.fitness.why_unfit or holding.view.obstacle or (gangs.shortfall(bag) if gangs else ""),
                fit_in_memory=holding.fitness.memory.fit_in_memory,
                paused=bool(holding.fitness.paused),
                running_tasks=pack(holding.states.tasks_in(State.RUNNING, State.STOPPING)),
            )
            for bag, holding in self.holdings.items()
        }

    def find_task(self, bag: str, number: int) -> TaskPosition | None:
        if (holding := self.holdings.get(bag)) is None:
            return None
        if self.gangs is not None and (first_rank := self.gangs.member.first_rank(holding, number)):
            return TaskPosition(*first_rank)
        for run in self.runs.unfinished.values():
            if run.holding is holding and number in run.batch.tasks:
                return TaskPosition(run.batch.tasks[number], run.number, run.batch.since)
        if State.QUEUED not in holding.states.of(number):
            return None
        return next(
            TaskPosition(it, queued_ahead=at) for at, it in enumerate(holding.queue.tasks) if it.number == number
        )

    def overdue_outputs(self) -> set[bytes]:
        stuck = [holding.uplink for holding in self.holdings.values() if holding.uplink.is_stuck]
        return {blob.digest for uplink in stuck for blob in blobs_of(results=uplink.results())}

    def blobs(self) -> list[Blob]:
        blobs = blobs_of(task for run in self.runs.unfinished.values() for task in run.batch.tasks.values())
        for holding in self.holdings.values():
            blobs += blobs_of(holding.queue.tasks, holding.uplink.results(), holding.spec)
            blobs += holding.withheld.blobs()
        return blobs + (self.gangs.blobs() if self.gangs is not None else [])

    def check_invariants(self) -> None:
        """Compares each bag's states with its containers, unless neither the states nor any size has changed."""
        runs, gangs = self.runs, self.gangs
        shared = len(runs.seated), len(runs.unfinished), runs.slots.free_cores, self.handovers.pending_count
        ranks = gangs.sizes if gangs is not None else ()
        sizes: dict[Holding, object] = {
            it: (it.states.revision, len(it.queue.tasks), it.usage.running, it.uplink.size, shared, ranks)
            for it in self.holdings.values()
        }
        if sizes == self._checked and (sizes or not self.is_running):
            return
        for holding in sizes:
            if sizes[holding] != self._checked.get(holding):
                self._check_holding(holding)
        runs.check_invariants(sizes, gangs.member.bookings.seats() if gangs is not None else [])
        if gangs is not None:
            gangs.check_invariants()
        self._checked = sizes

    def _check_holding(self, holding: Holding) -> None:
        self.health.check_invariants(holding)
        found = [*holding.uplink.contents(), (State.WITHHELD, holding.withheld.numbers())]
        found += ((State.IN_TRANSIT, tasks) for tasks in self.handovers.in_transit(holding))
        if self.gangs is not None:
            found.append((State.IN_TRANSIT, self.gangs.in_transit(holding)))
        for batch in self._batches(holding):
            batch.check_invariants()
            found += batch.contents()
        holding.states.check_against(found, _CONTAINED)
        holding.queue.check_invariants()
        holding.uplink.check_invariants()

    def _batches(self, holding: Holding) -> list[Batch]:
        batches = [run.batch for run in self.runs.unfinished.values() if run.holding is holding]
        return batches if self.gangs is None else batches + self.gangs.batches(holding)

    def _oldest_s(self, holding: Holding) -> float:
        under_way = (batch for batch in self._batches(holding) if batch.tasks and batch.state in UNDER_WAY)
        return max((self._context.now - batch.since for batch in under_way), default=0.0)

    def _drop_stale_queues(self) -> None:
        for holding in [holding for holding in self.holdings.values() if holding.view.is_stale]:
            self.runs.review(holding)
            holding.queue.clear()
            if holding.view.heard_at + ORPHANED_S <= self._context.now:
                self._drop(holding)

    def _report_at(self, holding: Holding) -> float:
        return self.local_bags.report_at(holding) if holding.bag in self.local_bags.bags else holding.report_at

    def _next_wake(self, holding: Holding) -> float:
        keeper = self._link.local.get(holding.bag)
        if keeper is not None and keeper.waiting_count and keeper.can_release(len(holding.queue.tasks)):
            return self._context.now
        report_at = self._report_at(holding)
        if report_at != NEVER and not self._link.reaches(holding.bag):
            report_at = NEVER
        decide_at = NEVER if holding.has_ranks or holding.bag in self.local_bags.bags else holding.balancer.decide_at
        return min(decide_at, holding.view.heard_at + LEASE_S, report_at)

    def _situation(self, holding: Holding) -> Situation:
        context, queue = self._context, holding.queue
        route, keeper = self._routes.catalogue.get(holding.bag), self._link.local.get(holding.bag)
        oldest = next((run for run in self.runs.seated.values() if run.holding is holding), None)
        is_rationed = holding.spec.max_running or holding.spec.delay_s
        return Situation(
            queued=len(queue.tasks),
            running=holding.usage.running,
            oldest_running_s=oldest.task_age_s(context.now) if oldest else 0.0,
            slots=holding.fitness.slots,
            blame=holding.fitness.blame,
            other_work_s=self._other_work_s(holding) if len(self.holdings) > 1 else 0.0,
            speed=context.me.speed,
            load=context.load,
            home_s=route.beacon.home_s if route else 0.0,
            unreleased=keeper.waiting_count * (not is_rationed) if keeper else holding.view.unreleased,
            leaving=context.leaving,
            fetching=holding.picker.fetching if queue.has_large_inputs else None,
            is_keeper=keeper is not None,
            known_agents=context.overlay.known_count,
            followers=len(queue.followers.tasks) if queue.has_parents else None,
        )

    def _balance(self, holding: Holding) -> None:
        context, queue, is_shared = self._context, holding.queue, holding.directory.is_shared
        decision = holding.balancer.decide(self._situation(holding), context.overlay.neighbours, context.now)
        for peer, count, move in decision.moves:
            self.handovers.give(peer, holding, holding.picker.take_for_move(count, peer), move)
        for peer, load in decision.loads:
            context.outbox.control(peer).loads.add(bag=holding.bag, load=load, shares_directory=is_shared)
        if decision.hopeless:
            holding.give_up(decision.hopeless)
        if queue.has_inputs and is_shared is not None:
            holding.picker.prefetch()

    def _other_work_s(self, holding: Holding) -> float:
        """Running tasks of any bag stand in the way, and queued ones of higher priority. Equals take turns."""
        core_s = self.gangs.member.bookings.core_s_ahead() if self.gangs is not None else 0.0
        priority = holding.spec.priority
        for other in self.holdings.values():
            is_ahead = other.spec.priority > priority
            is_in_the_way = (other.usage.running or is_ahead) and other is not holding and not other.has_ranks
            if is_in_the_way and not other.usage.awaits_home and other.fitness.is_able:
                ages_s = [self._context.now - run.batch.since for run in self.runs.of(other) if not run.lends_cores]
                task_s = max(other.balancer.task_s() or 0.0, *ages_s, 0.0)
                ahead = len(other.queue.tasks) if is_ahead else 0
                core_s += (len(ages_s) + ahead) * task_s * other.demand.cores_denied(holding.demand, self._context.me)
        return core_s / max(1, self._context.me.slots)

    def _drop(self, holding: Holding) -> None:
        del self.holdings[holding.bag]
        self.local_bags.ended(holding)
        self.health.forget(holding.bag)
        for run in self.runs.of(holding):
            self.runs.stop(run)
        self._context.outbox.ask(FreeResources(holding.bag))

    def _lacks_only_a_slot(self, holding: Holding) -> bool:
        """Tasks that stay queued beside free cores wait for something else, perhaps for a bag that is behind them."""
        is_able = holding.has_ranks or (self._was_full and holding.fitness.slots > 0 and holding.may_start)
        return bool(holding.queue.tasks) and is_able and not holding.view.obstacle
