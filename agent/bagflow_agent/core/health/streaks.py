"""Follows this agent's failures in a row, which count as soon as a later task goes well here.

While the streak grows, the agent picks its tasks at random, and then asks for canaries. At the bag's limit, or when no
task is left to try, it waits for the keeper's ruling.
"""

from collections.abc import Callable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.health.canaries import Canaries
from bagflow_agent.core.health.dispatcher import Dispatcher
from bagflow_agent.core.health.trial import Trial
from bagflow_agent.core.holding.holding import Holding
from bagflow_agent.core.holding.queueing.picker import Order
from bagflow_agent.core.holding.reporting.withheld import Failure
from bagflow_agent.core.holding.starting.runs import Runs
from bagflow_agent.core.lifecycle.invariants import ensure_none
from bagflow_agent.core.lifecycle.table import BEGUN, HELD, State
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.tasksets import pack, unpack
from bagflow_common.text import excerpt
from bagflow_proto.v1.bag_pb2 import Result
from bagflow_proto.v1.health_pb2 import Norms, Ruling, Streak

# A task has gone well once it has outlived the streak's failures by this factor, and by this time for a busy machine.
OUTLIVING_FACTOR, OUTLIVING_S = 3, 2.0
# A single failure says little, so it waits no longer than this for the next task to end.
LONE_FAILURE_S = 15.0
# Where no task has gone well, the next also gets twice as long as the first took to fail, up to this.
SLOW_FAILURE_S = 300.0
# Offers that have crossed a relay may be missing for a moment.
NO_TAKERS_S = 0.2
# The first offers must wait for the bag's beacon to reach distant or busy agents.
FIRST_TAKERS_S = 2 * BEACON_S
# Once all agents have failed alike, their failures count until the keeper's beacons allow for that.
TOLERANCE_S = 2 * BEACON_S
# The limit doubles with each streak that proves to be the tasks' own, up to this factor.
MAX_LENIENCE = 8
REMEMBERED_FAILURES = 256
# Most streaks end at once, and the keeper need not hear of those.
UNTOLD_S = 0.25
LETTER_GAP_S = 0.05
_ASIDE = "streak"
_HERE = [state for state in (*BEGUN, *HELD) if state not in (State.IN_TRANSIT, State.DELIVERED)]


class FailureStreak:
    """Decides when one bag's withheld failures on this agent count, and asks the keeper where it cannot."""

    def __init__(
        self,
        context: Context,
        holding: Holding,
        runs: Runs,
        dispatcher: Dispatcher,
        send: Callable[[Streak], None],
        trial: Trial,
        has_failed_earlier_step: Callable[[], bool],
    ) -> None:
        self.canaries = Canaries(context, holding, dispatcher)
        self.wake_at = NEVER
        self.was_paused = False  # and no task has gone well since
        self._context = context
        self._holding = holding
        self._runs = runs
        self._dispatcher = dispatcher
        self._send = send
        self._trial = trial
        self._has_failed_earlier_step = has_failed_earlier_step
        self._failed_at: dict[int, float] = {}  # by task, oldest first
        self._unjudged = BitMap()
        self._longest_s = 0.0
        self._cause = ""
        self._usual_limit = 0
        self._awaits_tasks = False
        self._controls = BitMap()
        self._lenience = 1
        self._asked_at_length = 0  # how many failures were unjudged at the last request for canaries
        self._is_rechecked = self._has_seen_takers = False
        self._no_takers_since = NEVER
        self._first_offers_due_at = context.now + FIRST_TAKERS_S
        self._tolerant_until = -NEVER
        self._changed_at = context.now
        self._told, self._told_at = Streak(), -NEVER
        self._round = holding.view.round

    def heard(self, norms: Norms) -> None:
        self._usual_limit, self._awaits_tasks = norms.streak_limit, norms.awaits_tasks
        if self._round != self._holding.view.round:
            self._round, self.was_paused = self._holding.view.round, False
            self._end(BitMap(self._failed_at))
        if norms.controls or self._controls or self.wake_at != NEVER:
            self._controls, self.wake_at = unpack(norms.controls), self._context.now

    def add(self, failures: Sequence[Failure]) -> None:
        for failure in failures:
            self._failed_at.pop(failure.task.number, None)
            self._failed_at[failure.task.number] = failure.ended_at
            self._unjudged.add(failure.task.number)
            self._longest_s = max(self._longest_s, failure.ended_at - failure.started_at)
        if failures:
            self._cause = _cause_of(failures[-1].result, is_command=self._holding.spec.HasField("command"))
            self._changed_at = self._context.now
            if self._holding.spec.at_most_once:
                self._count(self._unjudged)

    def ruled(self, ruling: Ruling) -> None:
        counted, rerun = unpack(ruling.count) & self._unjudged, unpack(ruling.rerun) & self._unjudged
        self.wake_at = self._changed_at = self._context.now
        if counted and ruling.is_usual:
            self._lenience = min(2 * self._lenience, MAX_LENIENCE) if self._told.limit else self._lenience
            self._end(counted | (BitMap(self._failed_at) - self._unjudged))
        elif counted:
            self._count(counted)
            self._unjudged -= counted
        if rerun:
            self._is_rechecked = not ruling.pause
            self._unjudged -= rerun if ruling.pause else BitMap()
            self._dispatcher.rerun(lambda it: it.task.number in rerun, [*ruling.avoid, self._context.me.id])
        if ruling.pause and (counted or rerun):
            self.was_paused = True
            self._holding.fitness.pause(ruling.pause)

    def step(self) -> None:
        holding, now = self._holding, self._context.now
        if self._failed_at:
            self._note_what_went_well()
        if self._unjudged and self._is_pointless():
            self._end(BitMap(self._failed_at))
        order, is_at_limit, is_waiting = Order.USUAL, False, False
        if self._unjudged:
            order, is_at_limit, is_waiting = self._pursue()
        if not self._unjudged:
            order, is_at_limit, self._asked_at_length, self._is_rechecked = Order.USUAL, False, 0, False
            self.canaries.forget()
            for number in list(self._failed_at)[:-REMEMBERED_FAILURES]:
                del self._failed_at[number]
        holding.fitness.stand_aside(_ASIDE, is_at_limit)
        self._trial.step(is_failing=bool(self._unjudged), awaits_tasks=self._awaits_tasks)
        order = Order.PREFERRED_ONLY if self._trial.tasks else order
        holding.picker.steer(self._controls | self.canaries.tasks | self._trial.tasks, order)
        self.wake_at = self._trial.ends_at
        if self._unjudged or self._told.unjudged:
            self._tell_keeper(is_at_limit, is_waiting)
            # Queues, offers and the ages of runs change without an event of their own.
            look_s = min(max(LETTER_GAP_S, (now - self._changed_at) / 4), BEACON_S / 2)
            self.wake_at = min(self.wake_at, now + look_s)

    def check_invariants(self, raced: BitMap) -> None:
        withheld, bag = self._holding.states.tasks_in(State.WITHHELD), self._holding.bag
        ensure_none(withheld - self._unjudged - raced, "its failure is withheld for no reason", bag)
        ensure_none(self._unjudged - BitMap(self._failed_at), "it awaits a ruling outside any streak", bag)
        if self._holding.spec.at_most_once:
            ensure_none(withheld, "its failure is withheld although it cannot run again", bag)

    @property
    def _limit(self) -> int:
        return 1 if self.was_paused else self._usual_limit * self._lenience

    @property
    def is_distrusted(self) -> bool:
        """One failure is then enough for a recheck, since a step may have only one task."""
        withheld = self._holding.withheld
        return withheld.healthy_at == -NEVER and not withheld.own_failures and self._has_failed_earlier_step()

    def _note_what_went_well(self) -> None:
        withheld, now = self._holding.withheld, self._context.now
        for run in () if self._holding.usage.awaits_home else self._runs.of(self._holding):
            if run.lease and now - run.batch.since > OUTLIVING_FACTOR * self._longest_s + OUTLIVING_S:
                withheld.went_well(run.batch.since)
        if next(iter(self._failed_at.values())) <= withheld.healthy_at:
            self.was_paused = False
            self._end(BitMap([number for number, at in self._failed_at.items() if at <= withheld.healthy_at]))

    def _is_pointless(self) -> bool:
        """Whether nothing can be learnt: tasks fail anywhere, or no other agent would run them."""
        now = self._context.now
        if not self._limit or self._context.leaving or now < self._tolerant_until:
            return True
        if self._dispatcher.takers():
            self._has_seen_takers, self._no_takers_since = True, NEVER
            return False
        if not (self._has_seen_takers or any(it.info.slots for it in self._context.overlay.neighbours.values())):
            return True
        if not self._has_seen_takers and now < self._first_offers_due_at and self._dispatcher.lacks_offers():
            return False
        self._no_takers_since = min(self._no_takers_since, now)
        if now < self._no_takers_since + NO_TAKERS_S:
            return False
        self._tolerant_until, self._no_takers_since, self.was_paused = now + TOLERANCE_S, NEVER, False
        self._lenience = min(2 * self._lenience, MAX_LENIENCE)
        return True

    def _pursue(self) -> tuple[Order, bool, bool]:
        """Returns how tasks start now, whether the agent has stopped, and whether only a ruling can change things."""
        holding, canaries, length, limit = self._holding, self.canaries, len(self._unjudged), self._limit
        is_at_rest = all(run.batch.since <= holding.withheld.healthy_at for run in self._runs.of(holding))
        if self.was_paused or self._is_rechecked or self.is_distrusted:
            return Order.USUAL, True, True
        is_starved = is_at_rest and not holding.queue.tasks
        is_halfway = length >= max(2, limit // 2) > self._asked_at_length
        if not canaries.are_awaited and (is_halfway or (is_starved and self._asked_at_length < length < limit)):
            self._asked_at_length = length
            canaries.ask(max(limit - length, limit // 2) if is_halfway else 1)
        has_tried_canaries = length >= self._asked_at_length + limit // 2 or not canaries.are_queued
        if length >= limit and has_tried_canaries and not canaries.are_awaited:
            return Order.USUAL, True, is_at_rest
        is_waiting = is_starved and not canaries.are_awaited
        if len(self._failed_at) == 1:
            has_worked = holding.withheld.healthy_at > -NEVER
            wait_s = LONE_FAILURE_S + (0.0 if has_worked else min(2 * self._longest_s, SLOW_FAILURE_S))
            may_get_more = holding.spec.max_running or holding.view.unreleased or self._awaits_tasks
            if (is_waiting and not may_get_more) or self._changed_at + wait_s <= self._context.now:
                self._count(self._unjudged)
                self._unjudged = BitMap()
        return Order.PREFERRED_ONLY if canaries.are_awaited else Order.RANDOM, False, is_waiting

    def _count(self, tasks: BitMap) -> None:
        self._dispatcher.count(lambda it: it.task.number in tasks)

    def _end(self, tasks: BitMap) -> None:
        """These failures were the tasks' own."""
        self._count(tasks & self._unjudged)
        self._unjudged -= tasks
        self._holding.withheld.add_own(len(tasks))
        for number in tasks:
            self._failed_at.pop(number, None)
        if not self._failed_at:
            self._longest_s = 0.0

    def _tell_keeper(self, is_at_limit: bool, is_waiting: bool) -> None:
        holding, now = self._holding, self._context.now
        if is_waiting == self._told.is_waiting and self._unjudged:
            is_young = not self._told.unjudged and now < self._failed_at[self._unjudged[0]] + UNTOLD_S
            if (is_young and not holding.spec.max_running) or now < self._told_at + LETTER_GAP_S:
                return
        streak = Streak(name=self._context.me.name, own_failures=holding.withheld.own_failures, round=self._round)
        if self._unjudged:
            streak.failed, streak.unjudged = pack(BitMap(self._failed_at)), pack(self._unjudged)
            streak.held = pack(holding.states.tasks_in(*_HERE))
            streak.has_worked, streak.is_waiting = holding.withheld.healthy_at > -NEVER, is_waiting
            streak.limit = self._usual_limit if is_at_limit else 0
            streak.was_paused, streak.cause = self.was_paused, self._cause
            streak.has_failed_earlier_step = self.is_distrusted
        if streak != self._told or self._told_at + BEACON_S / 2 <= now:
            self._told, self._told_at = streak, now
            self._send(streak)


def _cause_of(result: Result, is_command: bool) -> str:
    """What a call has printed is encrypted."""
    cause = result.error or (f"signal {result.signal}" if result.signal else f"exit status {result.exit_code}")
    last_line = result.stderr.inline.rstrip().rpartition(b"\n")[2] if is_command else b""
    return excerpt(cause + ": " * bool(last_line) + last_line.decode(errors="replace").strip())
