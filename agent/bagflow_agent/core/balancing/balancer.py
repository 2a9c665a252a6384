"""Decides, for one bag on one agent, which queued tasks go to which neighbour."""

import math
import random
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from bagflow_agent.core.balancing import adaptive, vector
from bagflow_agent.core.balancing.dealing import Dealer
from bagflow_agent.core.balancing.estimates import OVERDUE, Estimates
from bagflow_agent.core.balancing.measurements import HERE, MAX_COUNT, Offer, Outlook, check_load, outlook
from bagflow_agent.core.balancing.neighbourhood import Neighbourhood, usable_speed
from bagflow_agent.core.balancing.phases import Phase, phase_of
from bagflow_agent.core.balancing.situation import Situation
from bagflow_overlay.links import Neighbour
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Policy
from bagflow_proto.v1.scheduling_pb2 import Load, Move

# When an offer ends, word of another offer may still be on its way. This many round trips are added.
HOPELESS_AFTER_S = 0.5
HOPELESS_AFTER_TRIPS = 8
MIN_WAKE_S = 0.001
# While a queue merely drains, no decision can change until this share of it has gone.
COAST = 0.1
MAX_COAST_S = 1.0
# Having spoken, an agent lets news gather for this share of a task or of the shortest backlog in sight. Agents
# that answered each report at once would pass the same tasks back and forth, on news that their own moves had outdated.
REST_TASKS = 0.2
REST_BACKLOG = 0.05
MIN_REST_S = 0.01  # a burst of short tasks has no time to spare
MAX_REST_S = 0.25


@dataclass(slots=True)
class Decision:
    """What to send now, and when to decide again."""

    moves: list[tuple[int, int, Move]]  # (peer, count, the measurements behind it)
    loads: list[tuple[int, Load]]  # reports to send
    wake_at: float  # decide again then, even if nothing happens
    hopeless: str = ""  # no agent in reach can run the bag, and this blame says why


class _Coasting(NamedTuple):
    """How long the last decision stands, unless a neighbour has news."""

    fewest: float
    most: int
    slots: int
    peers: list[int]
    until: float


class Balancer:
    """Keeps one bag's estimates and the neighbours' offers, and turns them into moves and load reports."""

    def __init__(self, spec: BagSpec, me: AgentInfo, rng: random.Random) -> None:
        self.decide_at = -math.inf
        self._policy = spec.policy
        self._adaptive = spec.policy.kind != Policy.KIND_VECTOR
        self._estimates = Estimates(spec.estimate_s, usable_speed(me.speed))
        self._neighbourhood = Neighbourhood(spec, me, self._estimates)
        self._dealer = Dealer(self._neighbourhood, self._estimates, spec.priority > 0)
        self._progressed = True
        self._progress_at = 0.0
        self._rests_until = -math.inf
        self._stuck_at = math.inf  # since when it has had slots and queued tasks, and yet started none
        self._stranded_at: float | None = None
        self._coasting: _Coasting | None = None

    @property
    def offers(self) -> list[Offer]:
        """Those of the other agents in sight, as of the last decision."""
        return self._neighbourhood.offers

    def task_s(self) -> float | None:
        """The expected run time of one task here."""
        estimates = self._estimates
        return estimates.measured_s or (estimates.task_s if estimates.known else None)

    def heard(self, peer: int, load: Load, now: float) -> None:
        check_load(load)
        self._estimates.heard(peer, load)
        self._neighbourhood.contact(peer).heard(load, now)
        self._coasting, self.decide_at = None, -math.inf

    def received(self, peer: int, count: int, now: float) -> None:
        self._neighbourhood.contact(peer).took(count, now)
        self._coasting, self.decide_at = None, -math.inf

    def relays(self, move: Move, count: int, neighbours: Container[int], now: float) -> int | None:
        """The neighbour for which the tasks just received are meant, if they are to go straight on."""
        offer = self._neighbourhood.offer_behind(move.onward) if move.onward else None
        if offer is None or offer.path[0] not in neighbours:
            return None
        self._neighbourhood.contact(offer.path[0]).gave(offer, count, now)
        return offer.path[0]

    def forget(self, peer: int) -> None:
        self._estimates.forget(peer)
        self._neighbourhood.forget(peer)
        self._coasting, self.decide_at = None, -math.inf

    def reconsider(self) -> None:
        """The situation here has changed."""
        self.decide_at = -math.inf

    def finished(self, seconds: float, count: int) -> None:
        if count:
            self._estimates.finished(seconds, count)
            self._progressed = True

    def decide(self, here: Situation, neighbours: Mapping[int, Neighbour], now: float) -> Decision:
        decision = self._decide(here, neighbours, now)
        self.decide_at = decision.wake_at
        return decision

    def toward_inputs(
        self,
        here: Situation,
        prices_s: Mapping[int, Mapping[int, float]],
        neighbours: Mapping[int, Neighbour],
        now: float,
    ) -> list[tuple[int, list[int], Move]]:
        """Which of the priced tasks, which are queued here, go to which neighbour for the sake of their inputs."""
        if not (self._adaptive and here.slots) or here.leaving or here.blame:
            return []
        estimates, neighbourhood = self._estimates, self._neighbourhood
        self._refresh(here, neighbours, now)
        others = [offer for offer in neighbourhood.offers if offer.slots and len(offer.path) == 1]
        own = self._own_offer(replace(here, queued=here.queued - len(prices_s)), now)
        own.blocked_s = here.other_work_s
        outlooks = {HERE: outlook(own, estimates, now)} | {it.path[0]: outlook(it, estimates, now) for it in others}
        moves = []
        for peer, tasks in adaptive.toward_inputs(outlooks, prices_s).items():
            if tasks and peer != HERE:
                phase = phase_of(estimates.known, here.queued + here.unreleased, own.slots)
                moves.append((peer, tasks, _explain(phase, here.queued, outlooks[HERE], outlooks[peer], len(tasks))))
                neighbourhood.contact(peer).gave(outlooks[peer].offer, len(tasks), now)
        return moves

    def _refresh(self, here: Situation, neighbours: Mapping[int, Neighbour], now: float) -> None:
        self._estimates.update(usable_speed(here.speed), here.load, here.oldest_running_s)
        if neighbours or not here.slots:
            self._neighbourhood.refresh(neighbours, here, now)

    def _decide(self, here: Situation, neighbours: Mapping[int, Neighbour], now: float) -> Decision:
        if now < self._rests_until and here.slots and not self._is_urgent(here, neighbours, now):
            return Decision([], [], self._rests_until)
        if coasting := self._coasting:
            fewest, most, slots, peers, until = coasting
            if now < until and fewest < here.queued <= most and here.slots == slots and list(neighbours) == peers:
                return Decision([], [], until)
            self._coasting = None
        estimates, neighbourhood = self._estimates, self._neighbourhood
        self._refresh(here, neighbours, now)
        if not neighbours and here.slots:
            return Decision([], [], math.inf)
        own = self._own_offer(here, now)
        moves = self._move(here, own, now)
        loads, wake_at = neighbourhood.reports(own if own.slots or own.blame else None, here.leaving, now)
        wake_at = min(wake_at, max(self._dealer.again_at, now + MIN_WAKE_S))
        if not own.slots:
            # No task's end will wake this agent when a silent neighbour's time to answer is up.
            wake_at = min(wake_at, neighbourhood.next_taken_for_idle_at)
        decision = Decision(moves, loads, wake_at)
        if (moves or loads) and own.slots:
            self._rests_until = now + self._rest_s(own)
        is_stuck = own.held and (own.slots or not moves) and not here.running and not here.other_work_s
        self._stuck_at = min(self._stuck_at, now) if is_stuck else math.inf
        if own.held and (own.slots or any(offer.slots for offer in neighbourhood.offers)):
            # Running tasks age and the neighbours' queues drain without any event.
            patience_s = max(estimates.task_s, own.blocked_s - here.other_work_s) * (0.5 if estimates.known else 0.25)
            if not here.running:
                # A bag that has never run is guessed at a millisecond a task, however long it has to wait.
                patience_s = max(patience_s, min(max(here.other_work_s, now - self._stuck_at) / 4, MAX_COAST_S))
            coast = COAST * (own.held - here.running) if estimates.known and own.slots else 0.0
            if coast > 1:
                patience_s = max(patience_s, min(coast * estimates.task_s / own.slots, MAX_COAST_S))
            decision.wake_at = min(wake_at, now + max(patience_s, MIN_WAKE_S))
            if coast > 1:
                queued = round(own.held) - here.running
                self._coasting = _Coasting(queued - coast, queued, own.slots, list(neighbours), decision.wake_at)
        self._judge_hope(here, neighbours, decision, now)
        return decision

    def _is_urgent(self, here: Situation, neighbours: Mapping[int, Neighbour], now: float) -> bool:
        """In a graph, tasks become ready and slots fall idle at any time, and whatever waits holds up its children."""
        if here.followers is None:
            return False
        if not here.queued:
            return here.running < here.slots
        self._refresh(here, neighbours, now)
        return any(offer.held <= offer.slots - 1 for offer in self._neighbourhood.offers)

    def _rest_s(self, own: Offer) -> float:
        shortest_queue = min(offer.held / offer.slots for offer in (own, *self._neighbourhood.offers) if offer.slots)
        rest_s = self._estimates.task_s * max(REST_TASKS, REST_BACKLOG * shortest_queue)
        return min(rest_s, MAX_REST_S) if rest_s > MIN_REST_S else 0.0

    def _own_offer(self, here: Situation, now: float) -> Offer:
        estimates = self._estimates
        if self._progressed:
            self._progressed, self._progress_at = False, now
        slots = 0 if here.leaving or here.blame else here.slots
        blocked_s = here.other_work_s
        if estimates.known and here.running >= slots:
            blocked_s += max(0.0, min(here.oldest_running_s, now - self._progress_at) - OVERDUE * estimates.task_s)
        if here.queued and slots and not here.running:
            # Something holds its tasks back. Two such agents would each take the other's queue to drain, and trade.
            blocked_s = blocked_s or estimates.task_s
        held = here.queued + here.running
        offer = Offer((), slots, held, estimates.speed, here.load, blocked_s, 0.0, here.home_s, now, here.blame)
        offer.measured_s, offer.certainty = estimates.measurement(here.oldest_running_s)
        return offer

    def _move(self, here: Situation, own: Offer, now: float) -> list[tuple[int, int, Move]]:
        offers = [offer for offer in self._neighbourhood.offers if offer.slots] if here.queued else []
        if not offers:
            self._dealer.skip(here)
            return []
        fetching = here.fetching() if here.fetching and self._adaptive else {}
        others = [outlook(offer, self._estimates, now, fetching.get(offer.path[0])) for offer in offers]
        mine = outlook(own, self._estimates, now, fetching.get(HERE)) if own.slots else None
        if mine is not None:
            # A neighbour's wait for other bags grows between its reports. Taken at its word, each of two
            # busy agents would seem the better to the other, and waiting tasks would never rest.
            mine.fixed_s -= here.other_work_s / 2
        if here.followers:
            # A task takes its followers along, and they share the cost of its trips to an idle slot.
            theirs = here.followers / (here.followers + own.held)
            for other in others:
                other.fixed_s -= (other.offer.away_s + other.offer.home_s) * theirs * (other.free >= 1)
        phase = phase_of(self._estimates.known, here.queued + here.unreleased, own.slots)
        if self._adaptive:
            counts = self._dealer.place(mine, others, here, phase, now)
        else:
            counts = vector.place(mine, others, here.queued, phase, vector.flow_of(self._policy, phase))
        moves: dict[tuple[int, ...], tuple[int, int, Move]] = {}
        is_dealing = self._neighbourhood.line.has_reserve and here.is_keeper
        for other, count in zip(others, counts, strict=True):
            if count and mine is None and here.unreleased and not here.leaving and not is_dealing:
                # The keeper refills whatever leaves, so without a bound the whole bag would pile up there.
                count = min(count, int(here.queued + other.free)) if -other.free < here.queued / 2 else 0
            peer = other.offer.path[0]
            way = other.offer.path if self._neighbourhood.contact(peer).is_supplied_here else (peer,)
            earlier = moves[way][1] if way in moves else 0
            if fetching and mine is not None:
                # The same tasks may be at hand for several, and a queue that waits for a link does best to stay here.
                count = min(count, fetching[peer].tasks - sum(given for _, given, _ in moves.values()))
                if other.starved_s and fetching[peer].is_far:
                    count = min(count, int(other.free + other.offer.slots))
            if count > 0:
                move = _explain(phase, here.queued, mine, other, count)
                move.onward.extend(way[1:])
                move.leaves_inputs = bool(fetching)
                moves[way] = (peer, earlier + count, move)
                self._neighbourhood.contact(peer).gave(other.offer, count, now)
                own.held -= count
        return list(moves.values())

    def _judge_hope(self, here: Situation, neighbours: Mapping[int, Neighbour], decision: Decision, now: float) -> None:
        offers = self._neighbourhood.offers
        blame = ""
        if (here.blame or not here.slots) and not here.leaving and all(offer.blame for offer in offers):
            blame = here.blame or (offers[0].blame if offers else "")
        if not blame:
            self._stranded_at = None
            return
        if self._stranded_at is None:
            self._stranded_at = now
        longest_s = max((neighbour.rtt_s for neighbour in neighbours.values()), default=0.0)
        sure_at = self._stranded_at + HOPELESS_AFTER_S + HOPELESS_AFTER_TRIPS * longest_s
        if now >= sure_at:
            decision.hopeless = blame
        else:
            decision.wake_at = min(decision.wake_at, sure_at)


def _explain(phase: Phase, queued: int, mine: Outlook | None, other: Outlook, count: int) -> Move:
    return Move(
        phase=phase.value,
        queued_here=queued,
        queued_there=min(MAX_COUNT, max(0, round(-other.free))),
        finish_here_s=mine.finish_s(0) if mine else 0.0,
        finish_there_s=other.finish_s(count),
        rtt_s=2 * other.offer.away_s,
    )
