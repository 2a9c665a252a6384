"""A queue on sites: tasks start in turn, the first that cannot gets a reservation, and others backfill."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby

from bagflow_agent.core.gangs.placement.shares import Shares, Space, Splitter, after, uplinks
from bagflow_agent.core.gangs.placement.terms import (
    BEHIND_RESERVATION,
    SOON_S,
    Candidate,
    Choice,
    Never,
    Placement,
    Request,
    is_worth_moving,
)
from bagflow_agent.core.gangs.placement.topology import sites_of

Packer = Callable[[Sequence[Request], Sequence[Space]], dict[int, Shares]]


def plan(
    queue: Sequence[Request], agents: Sequence[Candidate], split: Splitter, pack: Packer | None = None
) -> list[Choice]:
    left = _SitesLeft(agents, split)
    choices: dict[int, Choice] = {}
    if pack and not queue[0].held and 0 in (packed := pack(queue, left.spaces)):
        choices = {position: left.take(queue[position], shares) for position, shares in packed.items()}
    waiting = [position for position in range(len(queue)) if position not in choices]
    while waiting and not left.reserved_in_s:
        position = waiting.pop(0)
        choices[position] = left.start_or_reserve(queue[position])
    for position in sorted(waiting, key=lambda position: queue[position].run_s):
        choices[position] = left.backfill(queue[position])
    return [choices[position] for position in range(len(queue))]


class _SitesLeft:
    """What is left of the agents as one plan hands them out."""

    def __init__(self, agents: Sequence[Candidate], split: Splitter) -> None:
        self._sites, self._split = sites_of(agents), split
        self._agents = {agent.id: agent for agent in agents}
        self._site_of = {agent.id: site for site, (members, _, _) in enumerate(self._sites) for agent in members}
        self._room = {agent.id: agent.room for agent in agents}
        self._free = sum(self._room.values())
        self._busy_s: dict[int, float] = {}  # when the tasks that this plan starts will have ended
        self._kept: Counter[int] = Counter()  # free room that the reservation counts on
        self._kept_by_site = [0] * len(self._sites)
        self._sent: dict[int, float] = {}
        self.reserved_in_s = 0.0
        self.spaces = [
            Space(sum([a.room for a in members]), sum([a.capacity for a in members]), bandwidth, used)
            for members, bandwidth, used in self._sites
        ]

    def start_or_reserve(self, request: Request) -> Choice:
        held = self._held(request)
        if held and not held.in_s:
            return self._start(request, held)
        if request.ranks <= self._free and (shares := self._split(request, self.spaces)):
            return self.take(request, shares)
        earliest = self._earliest(request)
        if held and not (earliest and is_worth_moving(held.in_s, earliest.in_s)):
            earliest = held
        if not earliest:
            return Never(f"no split of its {request.ranks} ranks was found that keeps within the sites' uplinks")
        self._reserve(earliest)
        return earliest

    def backfill(self, request: Request) -> Choice:
        if request.ranks > self._free:
            return BEHIND_RESERVATION
        spaces = self.spaces
        if request.run_s >= self.reserved_in_s:
            if request.ranks > self._free - sum(self._kept_by_site):
                return BEHIND_RESERVATION
            pairs = zip(spaces, self._kept_by_site, strict=True)
            spaces = [Space(space.room - kept, *space[1:]) for space, kept in pairs]
        shares = self._split(request, spaces)
        return self.take(request, shares) if shares else BEHIND_RESERVATION

    def take(self, request: Request, shares: Shares) -> Placement:
        """A task that ends before the reservation starts uses the room kept for it first."""
        is_short = request.run_s < self.reserved_in_s
        room, kept = self._room, self._kept
        chosen: list[int] = []
        for site, count in shares:
            ids = [agent.id for agent in self._sites[site].agents if room[agent.id]]
            offers = [(each, room[each] - (0 if is_short else kept[each])) for each in ids]
            # The tightest agent that holds them all, or else the roomiest ones.
            offers.sort(key=lambda offer: (offer[1] < count, abs(offer[1] - count)))
            if is_short:
                offers.sort(key=lambda offer: not kept[offer[0]])
            chosen += _deal(count, offers)
        return self._start(request, placement_of(request, chosen, shares, 0.0))

    def _start(self, request: Request, placement: Placement) -> Placement:
        for agent, sent in zip(placement.agents, placement.uplink_bytes_per_s, strict=True):
            self._room[agent] -= 1
            self._busy_s[agent] = max(self._busy_s.get(agent, SOON_S), request.run_s)
            self._sent[agent] = self._sent.get(agent, 0.0) + sent
            if self._kept[agent] and request.run_s < self.reserved_in_s:
                self._kept[agent] -= 1
                self._kept_by_site[self._site_of[agent]] -= 1
        self._free -= request.ranks
        self.spaces = after(request, self._shares_of(placement.agents), self.spaces)
        return placement

    def _reserve(self, placement: Placement) -> None:
        self.reserved_in_s = placement.in_s
        for each, count in Counter(placement.agents).items():
            agent, room = self._agents[each], self._room[each]
            freed = agent.capacity - room if self._idle_in_s(agent) <= placement.in_s else 0
            self._kept[each] = max(0, count - freed)
            self._kept_by_site[self._site_of[each]] += self._kept[each]

    def _held(self, request: Request) -> Placement | None:
        """The task's reservation as it stands, unless one of its agents has gone."""
        if len(request.held) != request.ranks:
            return None
        counts = Counter(request.held)
        if any(each not in self._agents or count > self._agents[each].capacity for each, count in counts.items()):
            return None
        waits_s = (self._idle_in_s(self._agents[each]) for each, count in counts.items() if count > self._room[each])
        return placement_of(request, request.held, self._shares_of(request.held), max(waits_s, default=0.0))

    def _earliest(self, request: Request) -> Placement | None:
        """An agent that has become idle has all its room, and sends nothing."""
        endings = []
        for site, (members, _, _) in enumerate(self._sites):
            for agent in members:
                freed, sent = agent.capacity - self._room[agent.id], agent.uplink_bytes_per_s
                if freed or sent:
                    endings.append((self._idle_in_s(agent), site, freed, sent + self._sent.get(agent.id, 0)))
        if not endings:
            return None
        endings.sort()

        def split_after(last: int) -> Shares | None:
            rooms, used = [space.room for space in self.spaces], [0.0] * len(self.spaces)
            for in_s, site, freed, sent in endings:
                if in_s <= times_s[last]:
                    rooms[site] += freed
                else:
                    used[site] += sent
            then = [Space(rooms[site], *space[1:3], used[site]) for site, space in enumerate(self.spaces)]
            return self._split(request, then)

        times_s = sorted({ending[0] for ending in endings})
        rooms_by = accumulate(ending[2] for ending in endings)
        enough_s = next(
            end[0] for end, room in zip(endings, rooms_by, strict=True) if self._free + room >= request.ranks
        )
        last = times_s.index(enough_s)
        if not (shares := split_after(last)):
            last = bisect_left(range(len(times_s)), True, last + 1, key=lambda last: bool(split_after(last)))
            if last == len(times_s) or not (shares := split_after(last)):
                return None
        chosen: list[int] = []
        for site, count in shares:
            # Those that are free last go first, which leaves the others to tasks that can start now.
            agents = sorted(
                ((self._idle_in_s(agent), agent) for agent in self._sites[site].agents), key=lambda p: -p[0]
            )
            offers = [(agent.id, agent.capacity) for in_s, agent in agents if in_s <= times_s[last]]
            offers += [(agent.id, self._room[agent.id]) for in_s, agent in agents if in_s > times_s[last]]
            chosen += _deal(count, offers)
        return placement_of(request, chosen, shares, times_s[last])

    def _idle_in_s(self, agent: Candidate) -> float:
        own_s = max(agent.free_in_s, SOON_S) if agent.room < agent.capacity or agent.uplink_bytes_per_s else 0.0
        return max(own_s, self._busy_s[agent.id]) if agent.id in self._busy_s else own_s

    def _shares_of(self, agents: Sequence[int]) -> Shares:
        return [(site, len(list(ranks))) for site, ranks in groupby(agents, self._site_of.__getitem__)]


def _deal(count: int, offers: Iterable[tuple[int, int]]) -> list[int]:
    chosen: list[int] = []
    for agent, room in offers:
        chosen += [agent] * min(room, count - len(chosen))
    return chosen


def placement_of(request: Request, agents: Sequence[int], shares: Shares, in_s: float) -> Placement:
    by_rank = (sent / count for _, count, sent in uplinks(request, shares) for _ in range(count))
    return Placement(tuple(agents), in_s, tuple(by_rank))
