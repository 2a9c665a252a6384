"""Rules on the streaks of failures that holders withhold: they count, or the agent is paused and they run again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow_agent.core.keeping.health.evidence import Outcomes, controls_of, doubt, streak_limit
from bagflow_agent.core.keeping.tasks.window import Window
from bagflow_agent.core.log.journal import Journal
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, LEASE_S, NEVER
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Head
from bagflow_proto.v1.health_pb2 import HealthMessage, Norms, Ruling, Streak
from bagflow_proto.v1.peer_pb2 import Letter, Report

# A ruling waits for further successes only if so many could change it.
AWAITED_SUCCESSES = 32
# Each recheck that fails makes the next need this many times the evidence.
CAUTION, GREATEST_CAUTION = 30, 8
# A task may fail on its own account too. An agent gets rechecks until all failing is less likely than this.
UNLUCKY_CHANCE, MAX_RECHECKS = 0.05, 4
# An agent that lacks tasks may get some in this time, if the keeper has more to release.
REFILL_S = 1.0
# A client sends its first task at once, and the others within this time.
SUBMISSION_S = 3.0
# Failures count once no agent without a streak has held a task for this long.
NO_WITNESS_S = 2 * BEACON_S
MAX_CONTROLS = 64
LOOK_S = 0.25


@dataclass(slots=True)
class _Case:
    """An agent's streak that awaits a ruling."""

    opened_at: float
    successes_before: int
    path: Sequence[int]
    streak: Streak
    failed: BitMap
    unjudged: BitMap
    heard_at: float
    changed_at: float
    total: int  # the bag's, when the streak last changed
    rechecked: int = 0  # the task that runs again elsewhere, for proof
    failed_rechecks: int = 0
    is_proven: bool = False
    ordered: BitMap = field(default_factory=BitMap)  # to run again
    is_answered: bool = False  # its latest letter is

    @property
    def is_in_question(self) -> bool:
        return bool(self.streak.limit) or not self.streak.has_worked


class Rulings:
    """Compares each streak with the bag's other results, and has one task run again where that leaves little doubt."""

    def __init__(self, context: Context, state: BagState, journal: Journal, window: Window) -> None:
        self.wake_at = NEVER
        self._context = context
        self._state = state
        self._journal = journal
        self._window = window
        self._cases: dict[int, _Case] = {}  # by agent
        self._round = state.round
        self._results = 0  # in this round; reused ones never come in a report
        self._own_failures: dict[int, int] = {}  # by agent
        self._blamed = BitMap()  # failures that were put down to an agent, and count all the same
        self._paused: set[int] = set()
        self._failed_rechecks = 0
        self._no_witness_since = NEVER
        self._controls, self._told = BitMap(), Norms()

    def learn(self, report: Report) -> None:
        self._results += len(report.results)
        if self._cases:
            # A success may come before the letter that tells of it.
            working = {result.agent for result in report.results if result.state == TASK_STATE_SUCCEEDED}
            for case in self._cases.values():
                case.streak.has_worked |= case.streak.name in working
        for activity in report.activities:
            if activity.own_failures:
                self._own_failures[activity.agent] = activity.own_failures

    def receive(self, path_back: Sequence[int], streak: Streak) -> None:
        agent, now, unjudged = path_back[-1], self._context.now, unpack(streak.unjudged)
        self._own_failures[agent], self.wake_at = streak.own_failures, now
        self._context.wake(self._state.spec.id)
        if not unjudged or streak.round != self._state.round:
            self._cases.pop(agent, None)
        elif (case := self._cases.get(agent)) is None:
            successes, failed = len(self._state.succeeded), unpack(streak.failed)
            self._cases[agent] = _Case(now, successes, path_back, streak, failed, unjudged, now, now, self._state.total)
        else:
            if streak.failed != case.streak.failed:
                case.changed_at, case.total = now, self._state.total
            streak.has_worked |= case.streak.has_worked
            case.path, case.streak, case.heard_at = path_back, streak, now
            case.failed, case.unjudged, case.is_answered = unpack(streak.failed), unjudged, False

    def tell(self, norms: Norms) -> None:
        self._follow_round()
        norms.streak_limit = streak_limit(self._outcomes(), self._state.total, self._state.spec.max_fails)
        norms.controls, norms.awaits_tasks = pack(self._controls), self._awaits_tasks or bool(self._window.waiting)
        self._told = Norms(streak_limit=norms.streak_limit, controls=norms.controls)

    def long_withheld(self, for_s: float) -> dict[str, int]:
        cases = (case for case in self._cases.values() if case.streak.is_waiting and not case.is_proven)
        return {it.streak.name: len(it.unjudged) for it in cases if it.changed_at + for_s <= self._context.now}

    def step(self, may_write: bool) -> bool:
        """Returns whether holders wait for a beacon."""
        if self.wake_at == NEVER:
            return False
        now, state = self._context.now, self._state
        self._follow_round()
        self._cases = {agent: it for agent, it in self._cases.items() if now < it.heard_at + LEASE_S and state.active}
        self._controls, is_limit_stale = BitMap(), False
        if self._cases and may_write:
            outcomes, held = self._outcomes(), [unpack(case.streak.held) for case in self._cases.values()]
            has_witness = bool((self._window.claims.fresh(now) & state.unfinished).difference(*held))
            self._no_witness_since = NEVER if has_witness else min(self._no_witness_since, now)
            limit = streak_limit(outcomes, state.total, state.spec.max_fails)
            for agent, case in list(self._cases.items()):
                is_stale = not (case.rechecked or case.streak.was_paused) and 0 < case.streak.limit < (
                    limit or math.inf
                )
                is_limit_stale |= is_stale and limit != self._told.streak_limit
                if agent in self._cases and not is_stale:
                    self._rule(agent, case, outcomes)
        if not self._cases:
            self._no_witness_since = NEVER
        if state.spec.max_running:
            self._window.allow_further(self._spare_places())
        self.wake_at = now + LOOK_S if self._cases else NEVER
        return is_limit_stale or not self._controls <= unpack(self._told.controls)

    @property
    def _awaits_tasks(self) -> bool:
        """An Executor's bag is always open, and its client may be waiting for the very call that has failed."""
        return not self._state.closed and self._state.spec.HasField("command")

    def _may_get_tasks(self, case: _Case) -> bool:
        quiet_s = self._context.now - case.changed_at
        # An agent's letter may say that it lacks tasks although the client's last ones are on their way to it.
        has_grown = case.total < self._state.total and self._state.spec.HasField("command")
        if (self._awaits_tasks or has_grown) and not case.streak.has_worked:
            return quiet_s < SUBMISSION_S
        return bool(self._window.waiting) and quiet_s < REFILL_S

    def _follow_round(self) -> None:
        if self._round != self._state.round:
            self._round, self._results, self._failed_rechecks = self._state.round, 0, 0
            self._cases, self._blamed, self._paused = {}, BitMap(), set()

    def _in_question(self) -> BitMap:
        return BitMap.union(BitMap(), BitMap(), *(it.failed for it in self._cases.values() if it.is_in_question))

    def _outcomes(self) -> Outcomes:
        state, in_question = self._state, self._in_question()
        withheld = BitMap.union(BitMap(), BitMap(), *(case.failed for case in self._cases.values()))
        recorded = state.marks["failed"] - withheld - self._blamed
        successes = min(len(state.succeeded), max(0, self._results - len(state.marks["failed"])))
        failures = max(len(recorded), sum(self._own_failures.values()))
        return Outcomes(
            state.succeeded, recorded | (withheld - in_question), state.unfinished - withheld, successes, failures
        )

    def _rule(self, agent: int, case: _Case, outcomes: Outcomes) -> None:
        now, streak = self._context.now, case.streak
        lacks_witness = self._no_witness_since + NO_WITNESS_S <= now
        if case.rechecked and not self._has_recheck_ended(case):
            self._controls.add(case.rechecked)
            self._rerun(case, BitMap([case.rechecked]))
        elif case.is_proven or streak.was_paused:
            self._pause(agent, case)
        elif streak.has_failed_earlier_step and not (streak.has_worked or self._failed_rechecks):
            self._recheck(agent, case)
        elif not streak.is_waiting:
            if lacks_witness:
                self._count(agent, case, is_usual=True)
        elif streak.limit or not self._may_get_tasks(case):
            is_final = lacks_witness and all(it.streak.is_waiting for it in self._cases.values())
            self._weigh(agent, case, outcomes._replace(pending=BitMap()) if is_final else outcomes)

    def _weigh(self, agent: int, case: _Case, outcomes: Outcomes) -> None:
        state, in_question = self._state, self._in_question() | case.failed
        others = outcomes.failed.intersection_cardinality(state.unfinished - in_question)
        outcomes = outcomes._replace(failed=outcomes.failed - in_question, failures=outcomes.failures + others)
        never_worked = sum(len(it.failed) for it in self._cases.values() if not it.streak.has_worked)
        controls = controls_of(case.failed, in_question)
        facts = len(case.failed), 0 if case.streak.has_worked else never_worked, controls
        threshold = float(CAUTION) ** -min(self._failed_rechecks, GREATEST_CAUTION)
        # If all tasks have begun to fail, as when a server is down, earlier successes prove nothing.
        is_current = len(state.succeeded) > case.successes_before or not outcomes.pending
        may_recheck = (
            case.failed_rechecks < MAX_RECHECKS and outcomes.failure_rate**case.failed_rechecks > UNLUCKY_CHANCE
        )
        if may_recheck and is_current and doubt(*facts, outcomes) < threshold:
            self._recheck(agent, case)
        elif may_recheck and outcomes.pending and doubt(*facts, outcomes.at_best(AWAITED_SUCCESSES)) < threshold:
            awaited = [it for pair in controls for it in pair if it in outcomes.pending]
            self._controls.update(awaited[:MAX_CONTROLS])
        else:
            self._count(agent, case, is_usual=bool(case.streak.limit))

    def _recheck(self, agent: int, case: _Case) -> None:
        """One task runs again at a time, since its failure would speak for every agent."""
        if self._state.spec.at_most_once:
            case.is_proven = True
            self._pause(agent, case)
        elif not any(other.rechecked for other in self._cases.values()):
            if withheld := (case.unjudged & self._state.unfinished) - case.ordered:
                case.rechecked = withheld[self._context.rng.randrange(len(withheld))]
                self._controls.add(case.rechecked)
                self._rerun(case, BitMap([case.rechecked]))
            else:
                self._count(agent, case, is_usual=False)

    def _has_recheck_ended(self, case: _Case) -> bool:
        task, state = case.rechecked, self._state
        if task in state.succeeded:
            case.is_proven = True
        elif task in state.finished or any(task in it.failed for it in self._cases.values() if it is not case):
            case.failed_rechecks += 1
            self._failed_rechecks += 1
        else:
            return False
        case.rechecked, case.is_answered = 0, False
        return True

    def _pause(self, agent: int, case: _Case) -> None:
        name, state = case.streak.name, self._state
        why = f"tasks fail there that succeed elsewhere: {case.streak.cause}"
        if state.spec.at_most_once:
            why = f"its tasks fail, unlike those of the other agents: {case.streak.cause}"
        self._paused.add(agent)
        if name not in state.paused_agents:
            self._journal.write(Head(paused_agents={name: why}))
        if name not in self._journal.safe_state.paused_agents:
            return  # clients must learn why an agent is paused no later than they see that it is
        if state.spec.at_most_once:
            self._blamed |= case.failed
            self._send(case, Ruling(count=pack(case.unjudged), pause=why))
            del self._cases[agent]
        else:
            self._rerun(case, case.unjudged, why)

    def _rerun(self, case: _Case, tasks: BitMap, pause: str = "") -> None:
        """A ruling that is lost is repeated, since the next letter still lists its tasks."""
        if max_running := self._state.spec.max_running:
            running = (self._window.claims.claimed(self._context.now) & self._state.unfinished) - self._withheld()
            tasks = (tasks & case.ordered) | (tasks - case.ordered)[: max(0, max_running - len(running))]
        if tasks and not (case.is_answered and tasks <= case.ordered):
            in_question = [agent for agent, it in self._cases.items() if it.is_in_question]
            self._send(case, Ruling(rerun=pack(tasks), avoid=sorted({*in_question, *self._paused}), pause=pause))
            case.ordered |= tasks
            case.is_answered = True

    def _count(self, agent: int, case: _Case, is_usual: bool) -> None:
        self._send(case, Ruling(count=pack(case.unjudged), is_usual=is_usual))
        del self._cases[agent]

    def _withheld(self) -> BitMap:
        withheld = (case.unjudged - case.ordered for case in self._cases.values())
        return BitMap.union(BitMap(), BitMap(), *withheld) & self._state.unfinished

    def _spare_places(self) -> int:
        """Under --max-running, a withheld failure leaves its place to another task, unless it may need it again."""
        needs_places = any(it.is_proven or it.streak.was_paused or it.rechecked for it in self._cases.values())
        return 0 if needs_places or self._state.spec.attempts > 1 else len(self._withheld())

    def _send(self, case: _Case, ruling: Ruling) -> None:
        letter = Letter(bag=self._state.spec.id, path=case.path, health=HealthMessage(ruling=ruling))
        self._context.outbox.post(letter)
