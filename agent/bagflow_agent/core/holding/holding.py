"""One agent's share of one running bag."""

from bagflow_agent.core.balancing.balancer import Balancer
from bagflow_agent.core.balancing.measurements import HERE
from bagflow_agent.core.holding.directory import DirectoryAccess
from bagflow_agent.core.holding.fitness import Fitness
from bagflow_agent.core.holding.queueing.gatherer import Gatherer
from bagflow_agent.core.holding.queueing.picker import Picker
from bagflow_agent.core.holding.queueing.queue import TaskQueue
from bagflow_agent.core.holding.reporting.claimant import Claimant
from bagflow_agent.core.holding.reporting.halting import FailureAllowance, cancellations
from bagflow_agent.core.holding.reporting.keeper_link import KeeperLink
from bagflow_agent.core.holding.reporting.uplink import Uplink
from bagflow_agent.core.holding.reporting.withheld import Withheld
from bagflow_agent.core.holding.view import BagView
from bagflow_agent.core.lifecycle.table import Event, State
from bagflow_agent.core.lifecycle.task_states import TaskStates
from bagflow_agent.core.locality.adverts import Adverts
from bagflow_agent.core.locality.affinity import Affinity
from bagflow_agent.core.prediction.run_times import RunTimes
from bagflow_agent.core.resources.room import demand_of
from bagflow_agent.core.resources.slots import SlotUsage
from bagflow_agent.core.routing.routes import Route
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED


class Holding:
    """Builds the parts that hold one bag's tasks, each of which owns its state, and passes them the beacons."""

    def __init__(self, context: Context, route: Route, link: KeeperLink, adverts: Adverts) -> None:
        bag, spec = route.beacon.bag, route.beacon.progress.spec
        self.bag = bag
        self.spec = spec  # a retry may change it
        self.demand = demand_of(spec.needs, context.me)  # of the task that starts next
        self.has_ranks = spec.HasField("ranks")
        self.states = TaskStates(context, bag)
        self.view = BagView(context, route)
        self.directory = DirectoryAccess(context, bag, spec)
        self.usage = SlotUsage(context.now)
        self.affinity = Affinity(adverts, spec)
        self.balancer = balancer = Balancer(spec, context.me, context.rng)
        self.run_times = RunTimes(spec, context.me, balancer.task_s)
        self.fitness = Fitness(context, spec, balancer.reconsider)
        self.failures = FailureAllowance()
        self.uplink = Uplink(context, bag, self.states, link, self.failures)
        self.withheld = Withheld(context, self.states, self.has_ranks)
        self.claimant = Claimant(context, self.states, self.view.leases, self.run_times, self.uplink, self.withheld)
        self.queue = TaskQueue(self.states, self.view, self.run_times, balancer.reconsider)
        self.picker = Picker(context, self.queue, self.view, self.fitness, self.run_times, self.affinity, self.states)
        self.gatherer = Gatherer(context, self.queue, self.view, self.run_times, self.uplink, link)
        self._context = context
        self._keepership = route.keepership

    @property
    def may_start(self) -> bool:
        return not (self.view.awaits_grantor or self.uplink.is_full or self.failures.left == 0)

    @property
    def report_at(self) -> float:
        if not self.uplink.has_news:
            return NEVER
        task_s, slots = self.balancer.task_s() or 0.0, self.fitness.slots
        backlog_s = len(self.queue.tasks) * task_s / slots if slots else 0.0
        return self.uplink.due_at(backlog_s, task_s, self.view.results_are_awaited)

    def follow(self, route: Route) -> None:
        view, last_round = self.view, self.view.round
        view.follow(route, self.directory.follow(route.beacon))
        self.fitness.follow(view.spec, is_retried=view.round > last_round)
        self.spec, self.demand = view.spec, self.fitness.memory.demand
        self.uplink.settle(view.maybe_over, view.is_over if view.round or view.leases.issues.tasks else None)
        if route.keepership != self._keepership:
            self._keepership = route.keepership
            self.claimant.keeper_changed()
            self.uplink.resend_all()
        self.uplink.resend_if_stuck()
        self.queue.prune()
        if self.queue.followers.tasks:
            self.uplink.give_back(self.queue.followers.drop_parted())
        self.failures.follow(route.beacon.progress, self.uplink.results)
        if self.failures.is_halted:
            unstarted = self.queue.take_at({at for at, it in enumerate(self.queue.tasks) if it.round <= view.round})
            # The run that a rival would have raced is left to finish.
            self.states.apply(State.QUEUED, Event.DROP, [task.number for task in unstarted if task.is_rival])
            self.uplink.add(cancellations([task for task in unstarted if not task.is_rival]), State.QUEUED)
        if self.run_times.follow(route.beacon.progress, self._context.now):
            self.queue.sort()
        if self.fitness.declined:
            self.picker.review_decline()

    def next_start(self, has_lone_suspect: bool) -> int | None:
        """The position in the queue of the task that may start now."""
        if self.queue.tasks and self.usage.running < self.fitness.slots and self.may_start:
            if (position := self.picker.next_start(has_lone_suspect)) is not None:
                self.demand = self.fitness.memory.demand_of(self.queue.tasks[position])
            return position
        return None

    def directory_checked(self, is_shared: bool) -> None:
        self.directory.checked(is_shared)
        self.affinity.set_sharing(HERE, is_shared)
        self.balancer.reconsider()

    def give_up(self, blame: str) -> None:
        """No agent in reach can run the bag."""
        if self.spec.HasField("calls") or self.fitness.only_some_are_unfit:
            # Tasks differ in the functions or files that they need, so only those that cannot run should fail.
            self.fitness.try_as_last_resort()
        else:
            count = len(self.queue.tasks) if self.failures.left is None else self.failures.left
            self.uplink.add_verdicts(self.queue.take(0, count), State.QUEUED, TASK_STATE_FAILED, blame)
