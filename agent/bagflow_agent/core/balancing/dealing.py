"""How the `adaptive` policy deals a bag out down the tree of supply, while the keeper holds a reserve.

Levelling with every neighbour would pass the same tasks to and fro, each time that news of further agents arrives.
So the keeper lets out only what the branches will surely run, and agents level only what is left near the end.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from bagflow_agent.core.balancing import adaptive
from bagflow_agent.core.balancing.estimates import Estimates
from bagflow_agent.core.balancing.measurements import Outlook
from bagflow_agent.core.balancing.neighbourhood import Neighbourhood
from bagflow_agent.core.balancing.phases import Phase
from bagflow_agent.core.balancing.situation import Situation

# A branch needs a backlog that outlasts a refill: this many tasks a slot, its round trip, and the time to react.
COVER_ROUNDS = 1.0
REACTION_S = 0.01
# Until a run time is known, it gets this many tasks a slot, or this part of its share if that is more.
FLOOD_ROUNDS = 3.0
FLOOD_SHARE = 0.1
# Later it gets at most this part of its share, since rates are uncertain and more agents may be heard of.
SHARE = 0.6
# For the same reasons, its backlog is at most this multiple of the reserve's age.
RAMP = 1.0
# It is filled up again once its backlog has fallen to this part.
REFILL = 0.6
# The reserve ends this many round trips and tasks before the bag does, which leaves time to level the rest.
LAST_TRIPS = 2.0
LAST_ROUNDS = 2.0
# A keeper starts a reserve only with this many tasks for each of its slots, and this many times any neighbour's.
MIN_ROUNDS = 16
MIN_LEAD = 8
# Where it sees under half of the mesh, it also needs this many tasks for each slot. A smaller bag may be over
# before distant branches have been heard of, and only levelling finds them in time.
MIN_UNSEEN_ROUNDS = 16


class Dealer:
    """Shares one agent's queue among the branches that it supplies, and then among its other neighbours."""

    def __init__(self, neighbourhood: Neighbourhood, estimates: Estimates, has_priority: bool) -> None:
        self.again_at = math.inf  # a branch will need more by then
        self._neighbourhood = neighbourhood
        self._line = neighbourhood.line
        self._estimates = estimates
        self._has_priority = has_priority
        self._reserve_since = math.inf

    def skip(self, here: Situation) -> None:
        """There is nothing to deal, or nobody to take it."""
        self.again_at = math.inf
        if here.is_keeper:
            self._line.lead(self._line.has_reserve and here.unreleased > 0)

    def place(
        self, own: Outlook | None, others: Sequence[Outlook], here: Situation, phase: Phase, now: float
    ) -> list[int]:
        """How many of the queued tasks go to each of the others."""
        line, had_reserve = self._line, self._line.has_reserve
        # With large inputs, which task goes where matters more than how often tasks move.
        # With a priority, a task that is held back could lose its turn to another bag's.
        may_keep = not (here.leaving or here.fetching or self._has_priority)
        is_opening = here.is_keeper and not had_reserve and may_keep and _leads(own, others, here)
        inside = [at for at, it in enumerate(others) if self._neighbourhood.is_branch(it.offer, is_opening)]
        branches = [others[at] for at in inside]
        shares = _shares(own, branches, here) if branches else []
        self.again_at = math.inf
        if here.is_keeper:
            line.lead(may_keep and (had_reserve or is_opening) and self._lasts(branches, shares))
            self._reserve_since = min(self._reserve_since, now) if line.has_reserve else math.inf
        # Until far neighbours can have answered, their sizes are guesses, and near ones are served first.
        is_early = not here.is_keeper and any(
            now < self._neighbourhood.began_at + 2 * it.offer.away_s for it in branches
        )
        if not line.has_reserve and (is_opening or is_early):
            return adaptive.place(own, others, here.queued, phase)
        if is_early:
            shares = adaptive.place(own, branches, here.queued, phase)
        elif line.has_reserve and (here.is_keeper or (own is not None and may_keep)):
            shares = [self._refill(it, share, here.is_keeper, now) for it, share in zip(branches, shares, strict=True)]
        counts = dict(zip(inside, _within(shares, here.queued), strict=True))
        if left := here.queued - sum(counts.values()):
            must_give = own is None and not (here.is_keeper and line.has_reserve)
            limits = {
                at: most
                for at, other in enumerate(others)
                if at not in counts and (most := left if must_give else self._most_aside(other, left, had_reserve, now))
            }
            rest = replace(own, free=own.free + here.queued - left) if own and left < here.queued else own
            levelled = adaptive.place(rest, [others[at] for at in limits], left, phase) if limits else []
            counts.update((at, min(most, count)) for (at, most), count in zip(limits.items(), levelled, strict=True))
        return [counts.get(at, 0) for at in range(len(others))]

    def _lasts(self, branches: Sequence[Outlook], shares: Sequence[int]) -> bool:
        """Whether the bag's end is far enough off for a reserve."""
        given = [(branch, share) for branch, share in zip(branches, shares, strict=True) if share]
        if not (given and self._estimates.known):
            return any(share - branch.free > branch.offer.slots for branch, share in given)
        trip_s = max(branch.offer.away_s + branch.offer.home_s for branch in branches)
        # It is the slowest agents that must be rid of their queues in time.
        task_s = max(self._estimates.task_s, *(branch.task_s for branch in branches))
        last_s = LAST_TRIPS * trip_s + LAST_ROUNDS * task_s * self._estimates.tail
        return any(branch.finish_s(share) > last_s for branch, share in given)

    def _refill(self, branch: Outlook, share: int, is_keeper: bool, now: float) -> int:
        """The part of its share that the branch gets now."""
        if not share:
            return 0
        backlog, offer, is_known = -branch.free, branch.offer, self._estimates.known
        target = whole = backlog + share
        if is_keeper and is_known:
            cover = COVER_ROUNDS * offer.slots + (offer.away_s + offer.home_s + REACTION_S) / branch.gap_s
            ramp = cover + RAMP * (now - self._reserve_since) / branch.gap_s
            target = min(whole, max(cover, min(SHARE * whole, ramp)))
        elif is_keeper:
            target = min(whole, max(0.0, min(FLOOD_ROUNDS * offer.slots, SHARE * whole), FLOOD_SHARE * whole))
        count = min(share, math.ceil(target - backlog)) if backlog <= max(0.0, REFILL * target) else 0
        if is_known and count < share and not offer.blocked_s:
            self.again_at = min(self.again_at, now + (backlog + count - REFILL * target) * branch.gap_s)
        return count

    def _most_aside(self, other: Outlook, queued: int, had_reserve: bool, now: float) -> int:
        """While the reserve lasts, another's branch gets only what fills slots that would stay idle."""
        offer = other.offer
        contact = self._neighbourhood.contact(offer.path[0])
        if not (had_reserve or self._line.has_reserve or contact.has_reserve):
            return queued
        # Its supplier has heard the same news, and needs at most a round trip to the keeper to answer it.
        is_sooner = 2 * offer.away_s < offer.home_s or now - offer.at > 2 * offer.home_s
        return max(0, int(other.free)) if contact.has_reported and is_sooner else 0


def _leads(own: Outlook | None, others: Sequence[Outlook], here: Situation) -> bool:
    """Whether the keeper has so many tasks that it should start a reserve."""
    tasks = here.queued + here.unreleased
    if here.known_agents > 2 * len(others):
        slots = min(it.offer.slots for it in (own, *others) if it)
        if tasks < MIN_UNSEEN_ROUNDS * slots * here.known_agents:
            return False
    rounds = tasks / (own.offer.slots if own else 1)
    return rounds > MIN_ROUNDS and all(-MIN_LEAD * other.free / other.offer.slots < rounds for other in others)


def _shares(own: Outlook | None, branches: Sequence[Outlook], here: Situation) -> list[int]:
    """What each branch would get if all the tasks were shared out now."""
    tasks = here.queued + here.unreleased * here.is_keeper
    if own is None:
        return adaptive.level(branches, tasks)
    emptied = Outlook(own.offer, own.fixed_s - adaptive.MOVE_COST_S, own.gap_s, own.free + here.queued)
    return adaptive.level([emptied, *branches], tasks)[1:]


def _within(counts: Sequence[int], most: int) -> list[int]:
    """Scales the counts down, if they add up to more."""
    wanted, given, scaled = sum(counts), 0, []
    if wanted <= most:
        return list(counts)
    for count in counts:
        scaled.append((given + count) * most // wanted - given * most // wanted)
        given += count
    return scaled
