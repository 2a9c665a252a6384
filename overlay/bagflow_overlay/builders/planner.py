"""From a survey to a graph. Every choice favours links that exist, so that a new plan changes little."""

import heapq
import random
from collections import Counter

from bagflow_overlay.builders.cuts import weak_pieces
from bagflow_overlay.builders.survey import Survey
from bagflow_overlay.latency import clearly_below_s
from bagflow_overlay.links import FAR_DEGREE, USUAL_DEGREE

_SITE_DEGREE = 4
_ONLY_SITE_DEGREE = 6
_NEAR_SITES = 3
_FAR_LINKS = 4
# How many sites or agents are weighed for one link, which keeps planning linear in a large mesh.
_CHOICES = 24
_REPAIR_PASSES = 4

Graph = dict[int, list[int]]


def plan_graph(survey: Survey, rng: random.Random) -> Graph:
    planner = _Planner(survey, rng)
    for agents in survey.sites.values():
        planner.wire_site(agents)
    if len(survey.sites) > 1:
        for site in survey.sites:
            planner.link_near_sites(site)
        for quota in range(1, _FAR_LINKS + 1):
            planner.link_far_sites(quota)
    for _ in range(_REPAIR_PASSES):
        if not planner.repair():
            break
    return planner.graph


class _Planner:
    def __init__(self, survey: Survey, rng: random.Random) -> None:
        self._survey = survey
        self._rng = rng
        self._sites = list(survey.sites)
        self.graph: Graph = {agent: [] for agent in survey.members}
        self._outward: Counter[int] = Counter()  # links to other sites, by agent
        self._far: Counter[int] = Counter()  # those that were not chosen for being short
        self._between: Counter[tuple[int, int]] = Counter()  # links by pair of sites

    def wire_site(self, agents: list[int]) -> None:
        """A ring, with chords that keep paths short."""
        degree = min(_ONLY_SITE_DEGREE if len(self._sites) == 1 else _SITE_DEGREE, len(agents) - 1)
        for one, other in zip(agents, agents[1:] + agents[:1], strict=True):
            self._link(one, other)
        site_of = self._survey.site_of
        for agent in agents:
            for other in self._existing(agent):
                if site_of[other] == site_of[agent] and max(len(self.graph[agent]), len(self.graph[other])) < degree:
                    self._link(agent, other)
        for agent in agents:
            for other in sorted(self._some(agents), key=lambda other: len(self.graph[other])):
                if len(self.graph[agent]) < degree:
                    self._link(agent, other)

    def link_near_sites(self, site: int) -> None:
        survey = self._survey
        existing = {survey.site_of[other] for agent in survey.sites[site] for other in self._existing(agent)}
        measured = survey.site_rtts_s[site]
        others = measured if len(measured) >= _NEAR_SITES else [other for other in self._sites if other != site]

        def rank_s(other: int) -> float:
            rtt_s = survey.rtt_s(site, other)
            return clearly_below_s(rtt_s) if other in existing else rtt_s

        for other in heapq.nsmallest(_NEAR_SITES, others, key=rank_s):
            if not self._between[site, other]:
                self._link_best(survey.sites[site], survey.sites[other])

    def link_far_sites(self, quota: int) -> None:
        """Bring each agent up to `quota` far links, to the sites that its own has the fewest links to."""
        survey = self._survey
        for agent, site in survey.site_of.items():
            if self._far[agent] >= quota:
                continue
            existing = self._existing(agent)
            strangers = [self._least_used(survey.sites[other]) for other in self._some(self._sites)]
            own = [survey.site_of[other] for other in self.graph[agent]]
            options = [
                # One link too many between two sites is not worth a change, unless another pair has none.
                (own.count(there), bool(links), links - 1.5 * (other in existing), self._far[other], other)
                for other in existing + strangers
                if (there := survey.site_of[other]) != site and self._far[other] < _FAR_LINKS
                for links in [self._between[site, there]]
            ]
            for *_, other in sorted(options, key=lambda option: option[:-1]):
                if self._link(agent, other):
                    self._far.update((agent, other))
                    break

    def repair(self) -> bool:
        """Tie each piece that one failure would cut off to the rest. False if there was nothing to be done."""
        repaired = False
        for piece, cut in list(weak_pieces(self.graph)):
            inside = {*piece, cut}
            rest = [agent for agent in self.graph if agent not in inside]
            repaired |= self._link_best(piece, rest, USUAL_DEGREE)
        return repaired

    def _link_best(self, ones: list[int], others: list[int], max_degree: int = FAR_DEGREE) -> bool:
        survey, targets = self._survey, set(others)
        pairs = [(one, other) for one in ones for other in self._existing(one) if other in targets]
        pairs.sort(key=lambda pair: self._outward[pair[0]] + self._outward[pair[1]])
        if any(self._link(one, other, max_degree) for one, other in pairs):
            return True
        some_others = self._some(others)
        pairs = [(one, other) for one in self._some(ones) for other in some_others]
        pairs.sort(key=lambda pair: (survey.rtt_s(*pair), self._outward[pair[0]] + self._outward[pair[1]]))
        return any(self._link(one, other, max_degree) for one, other in pairs)

    def _link(self, one: int, other: int, max_degree: int = FAR_DEGREE) -> bool:
        graph, site_of = self.graph, self._survey.site_of
        if one == other or other in graph[one] or max(len(graph[one]), len(graph[other])) >= max_degree:
            return False
        if not self._survey.can_link(one, other):
            return False
        for end, far_end in ((one, other), (other, one)):
            graph[end].append(far_end)
            self._between[site_of[end], site_of[far_end]] += 1
            self._outward[end] += site_of[end] != site_of[far_end]
        return True

    def _existing(self, agent: int) -> list[int]:
        return [other for other in self._survey.members[agent].linked if other in self.graph]

    def _least_used(self, agents: list[int]) -> int:
        return min(self._some(agents) if len(agents) > _CHOICES else agents, key=self._far.__getitem__)

    def _some(self, choices: list[int]) -> list[int]:
        return self._rng.sample(choices, min(len(choices), _CHOICES))
