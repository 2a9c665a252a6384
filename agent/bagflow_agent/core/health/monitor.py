"""The workload's entrance to this folder."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from pyroaring import BitMap

from bagflow_agent.core.health.dispatcher import Dispatcher
from bagflow_agent.core.health.lateness import Lateness
from bagflow_agent.core.health.races import Races
from bagflow_agent.core.health.streaks import FailureStreak
from bagflow_agent.core.health.trial import Trial
from bagflow_agent.core.holding.handovers import Handovers
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.starting.batch import Batch
from bagflow_agent.core.holding.starting.runs import Runs
from bagflow_agent.core.lifecycle.table import State
from bagflow_agent.core.routing.routes import Routes
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import NEVER
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.health_pb2 import HealthMessage, Norms, Streak
from bagflow_proto.v1.peer_pb2 import Letter

REMEMBERED_BAGS = 64
_ASIDE = "overdue"


class _BagMonitor:
    """The parts that watch one bag's failures and run times on this agent."""

    def __init__(
        self,
        context: Context,
        holding: Holding,
        runs: Runs,
        handovers: Handovers,
        routes: Routes,
        has_failed_earlier_step: Callable[[], bool],
    ) -> None:
        self.holding = holding
        self._context = context
        self._routes = routes
        self._trial = trial = Trial(context, holding, self._is_kept_here)
        self.dispatcher = dispatcher = Dispatcher(context, holding, handovers)
        self.streak = FailureStreak(
            context, holding, runs, dispatcher, self._tell_keeper, trial, has_failed_earlier_step
        )
        self.lateness = Lateness(context, holding)
        may_race = holding.spec.speculate and not holding.has_ranks
        self.races = Races(context, holding, runs, dispatcher, self.lateness) if may_race else None
        self._blocking: list[Batch] = []  # overdue runs that take all the slots
        self._steps_owed = 0  # that must follow at once

    @property
    def is_quiet(self) -> bool:
        holding = self.holding
        is_watching = self.races or self._blocking or self._trial.is_due or self.streak.wake_at != NEVER
        return not (is_watching or holding.withheld.has_news or holding.picker.has_misplaced)

    def heard(self, norms: Norms, batches: Sequence[Batch], lenders: Sequence[Batch]) -> None:
        holding, now = self.holding, self._context.now
        self.streak.heard(norms)
        self.lateness.heard(norms)
        if self.races:
            self.races.heard()
        running = [batch for batch in batches if batch.state is State.RUNNING and batch not in lenders]
        overdue = [batch for batch in running if now - batch.since > 1 and self.lateness.overdue_at(batch) <= now]
        holding.claimant.note_health(BitMap([n for batch in overdue for n in batch.tasks]), self.lateness.is_slow)
        if overdue and len(overdue) >= holding.fitness.memory.at_once and not holding.has_ranks:
            self._blocking = overdue
        if holding.withheld.failures:
            holding.withheld.drop(lambda it: holding.view.is_unwanted(it.task))

    def receive(self, path_back: Sequence[int], message: HealthMessage) -> None:
        match message.WhichOneof("content"):
            case "canaries_wanted" if path_back:
                self.streak.canaries.answer(path_back[0], message.canaries_wanted)
            case "canaries" if path_back:
                self.streak.canaries.answered(path_back[0], unpack(message.canaries))
            case "ruling":
                self.streak.ruled(message.ruling)
            case "race_offer" if self.races and path_back:
                self.races.offered(path_back, message.race_offer)
            case "race_news" if self.races and path_back:
                self.races.answered(path_back, message.race_news)

    def prepare(self) -> None:
        holding, failures = self.holding, self.holding.withheld.take_new()
        if self.races:
            failures = self.races.take_failures(failures)
            self.races.prepare()
        self.streak.add(failures)
        self.streak.step()
        if self._blocking:
            # An agent that offers no slots passes its whole queue on, or fails it if no other agent can run the bag.
            is_blocked = all(batch.tasks for batch in self._blocking)
            holding.fitness.stand_aside(_ASIDE, is_blocked and bool(self.dispatcher.takers()))
            self._blocking = self._blocking if is_blocked else []

    def step(self) -> float:
        """Returns when to step again."""
        if self.holding.picker.has_misplaced:
            self.dispatcher.make_detours()
            self._steps_owed = max(self._steps_owed, 1)
        if self.races:
            self.races.step()
        again_at = self._context.now if self._steps_owed else NEVER
        self._steps_owed = max(0, self._steps_owed - 1)
        return min(again_at, self.streak.wake_at, self.races.wake_at if self.races else NEVER)

    @property
    def _is_kept_here(self) -> bool:
        route = self._routes.catalogue.get(self.holding.bag)
        return route is not None and route.beacon.keeper == self._context.me.id

    def _tell_keeper(self, streak: Streak) -> None:
        context, bag, is_kept_here = self._context, self.holding.bag, self._is_kept_here
        if (path := [] if is_kept_here else self._routes.path(bag)) is not None:
            context.outbox.post(Letter(bag=bag, path=[context.me.id, *path], streak=streak))
        if is_kept_here:
            self._steps_owed = 2  # one reads the letter, and in the next the keeper rules


class HealthMonitor:
    """Watches every bag that this agent holds. One whose tasks go well costs a step next to nothing."""

    def __init__(
        self,
        context: Context,
        routes: Routes,
        runs: Runs,
        handovers: Handovers,
        batches_of: Callable[[Holding], list[Batch]],
    ) -> None:
        self.wake_at = NEVER
        self._context = context
        self._routes = routes
        self._runs = runs
        self._handovers = handovers
        self._batches_of = batches_of
        self._bags: dict[str, _BagMonitor] = {}
        self._failed_bags = deque[str](maxlen=REMEMBERED_BAGS)  # this agent was paused for them, or for their parents

    def heard(self, holding: Holding, norms: Norms) -> None:
        if (monitor := self._bags.get(holding.bag)) is None:
            has_failed = partial(self._has_failed_earlier_step, holding)
            monitor = _BagMonitor(self._context, holding, self._runs, self._handovers, self._routes, has_failed)
            self._bags[holding.bag] = monitor
        lenders = [run.batch for run in self._runs.of(holding) if run.lends_cores]
        monitor.heard(norms, self._batches_of(holding), lenders)

    def forget(self, bag: str) -> None:
        monitor = self._bags.pop(bag, None)
        if monitor and (monitor.streak.was_paused or monitor.streak.is_distrusted):
            self._failed_bags.append(bag)

    def receive(self, letter: Letter) -> None:
        if (monitor := self._bags.get(letter.bag)) is not None and not monitor.holding.has_ranks:
            monitor.receive(letter.path[-2::-1], letter.health)
        elif letter.health.canaries_wanted:  # of a small bag, of which only its keeper knows so far
            self._context.outbox.post(
                Letter(bag=letter.bag, path=letter.path[::-1], health=HealthMessage(canaries=b""))
            )

    def review_failures(self) -> None:
        """Call this before results are reported, so that a failure which counts at once loses no time."""
        for monitor in self._bags.values():
            if monitor.holding.withheld.has_news:
                monitor.prepare()

    def prepare(self) -> None:
        """Call this before tasks start."""
        for monitor in self._bags.values():
            if not monitor.is_quiet:
                monitor.prepare()

    def step(self) -> None:
        """Call this after tasks have started, and before any moves."""
        self.wake_at = NEVER
        for monitor in self._bags.values():
            if not monitor.is_quiet:
                self.wake_at = min(self.wake_at, monitor.step())

    def check_invariants(self, holding: Holding) -> None:
        monitor = self._bags[holding.bag]
        monitor.streak.check_invariants(monitor.races.tasks if monitor.races else BitMap())
        if monitor.races:
            monitor.races.check_invariants()

    def _has_failed_earlier_step(self, holding: Holding) -> bool:
        parents = [parent.bag for parent in holding.spec.after]
        running = (self._bags[bag].streak for bag in parents if bag in self._bags)
        return any(bag in self._failed_bags for bag in parents) or any(it.was_paused for it in running)
