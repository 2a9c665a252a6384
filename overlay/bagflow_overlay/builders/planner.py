"""Plans a graph from a map of the mesh. Every choice favours links that exist, so that a new plan changes little."""

import heapq
import random
from collections import Counter

from bagflow_overlay.builders.cuts import weak_pieces
from bagflow_overlay.builders.mesh_map import MeshMap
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


def plan_graph(mesh_map: MeshMap, rng: random.Random) -> Graph:
    planner = _GraphPlanner(mesh_map, rng)
    for agents in mesh_map.sites.values():
        planner.wire_site(agents)
    if len(mesh_map.sites) > 1:
        for site in mesh_map.sites:
            planner.link_near_sites(site)
        for quota in range(1, _FAR_LINKS + 1):
            planner.link_far_sites(quota)
    for _ in range(_REPAIR_PASSES):
        if not planner.repair():
            break
    return planner.graph


class _GraphPlanner:
    """A graph in the making, with the counts that spread its links evenly."""

    def __init__(self, mesh_map: MeshMap, rng: random.Random) -> None:
        self._map = mesh_map
        self._rng = rng
        self._sites = list(mesh_map.sites)
        self.graph: Graph = {agent: [] for agent in mesh_map.members}
        self._outward: Counter[int] = Counter()  # links to other sites, by agent
        self._far: Counter[int] = Counter()  # far links, by agent
        self._between: Counter[tuple[int, int]] = Counter()  # links by pair of sites

    def wire_site(self, agents: list[int]) -> None:
        """A ring, with chords that keep paths short."""
        degree = min(_ONLY_SITE_DEGREE if len(self._sites) == 1 else _SITE_DEGREE, len(agents) - 1)
        for one, other in zip(agents, agents[1:] + agents[:1], strict=True):
            self._link(one, other)
        site_of = self._map.site_of
        for agent in agents:
            for other in self._existing(agent):
                if site_of[other] == site_of[agent] and max(len(self.graph[agent]), len(self.graph[other])) < degree:
                    self._link(agent, other)
        for agent in agents:
            for other in sorted(self._some(agents), key=lambda other: len(self.graph[other])):
                if len(self.graph[agent]) < degree:
                    self._link(agent, other)

    def link_near_sites(self, site: int) -> None:
        mesh_map = self._map
        existing = {mesh_map.site_of[other] for agent in mesh_map.sites[site] for other in self._existing(agent)}
        measured = mesh_map.site_rtts_s[site]
        others = measured if len(measured) >= _NEAR_SITES else [other for other in self._sites if other != site]

        def rank_s(other: int) -> float:
            rtt_s = mesh_map.rtt_s(site, other)
            return clearly_below_s(rtt_s) if other in existing else rtt_s

        for other in heapq.nsmallest(_NEAR_SITES, others, key=rank_s):
            if not self._between[site, other]:
                self._link_best(mesh_map.sites[site], mesh_map.sites[other])

    def link_far_sites(self, quota: int) -> None:
        """Bring each agent up to `quota` far links, to the sites that its own has the fewest links to."""
        mesh_map = self._map
        for agent, site in mesh_map.site_of.items():
            if self._far[agent] >= quota:
                continue
            existing = self._existing(agent)
            strangers = [self._least_used(mesh_map.sites[other]) for other in self._some(self._sites)]
            own = [mesh_map.site_of[other] for other in self.graph[agent]]
            options = [
                # An existing link wins even if its two sites have one link more, unless another pair has none.
                (own.count(there), bool(links), links - 1.5 * (other in existing), self._far[other], other)
                for other in existing + strangers
                if (there := mesh_map.site_of[other]) != site and self._far[other] < _FAR_LINKS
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
        mesh_map, targets = self._map, set(others)
        pairs = [(one, other) for one in ones for other in self._existing(one) if other in targets]
        pairs.sort(key=lambda pair: self._outward[pair[0]] + self._outward[pair[1]])
        if any(self._link(one, other, max_degree) for one, other in pairs):
            return True
        some_others = self._some(others)
        pairs = [(one, other) for one in self._some(ones) for other in some_others]
        pairs.sort(key=lambda pair: (mesh_map.rtt_s(*pair), self._outward[pair[0]] + self._outward[pair[1]]))
        return any(self._link(one, other, max_degree) for one, other in pairs)

    def _link(self, one: int, other: int, max_degree: int = FAR_DEGREE) -> bool:
        graph, site_of = self.graph, self._map.site_of
        if one == other or other in graph[one] or max(len(graph[one]), len(graph[other])) >= max_degree:
            return False
        if not self._map.can_link(one, other):
            return False
        for end, far_end in ((one, other), (other, one)):
            graph[end].append(far_end)
            self._between[site_of[end], site_of[far_end]] += 1
            self._outward[end] += site_of[end] != site_of[far_end]
        return True

    def _existing(self, agent: int) -> list[int]:
        return [other for other in self._map.members[agent].linked if other in self.graph]

    def _least_used(self, agents: list[int]) -> int:
        return min(self._some(agents) if len(agents) > _CHOICES else agents, key=self._far.__getitem__)

    def _some(self, choices: list[int]) -> list[int]:
        return self._rng.sample(choices, min(len(choices), _CHOICES))
