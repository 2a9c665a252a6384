"""The root gathers what agents have measured, and hands out a graph.

Each agent's measurements travel from parent to parent up to the root. An agent asks a neighbour
for a plan when a heartbeat shows a newer one, so each plan reaches each agent once.
An agent that no plan provides for follows the decentralized rule, so nothing waits for the root.
"""

import math

from bagflow_overlay.actions import Say
from bagflow_overlay.builders.decentralized import DecentralizedBuilder
from bagflow_overlay.builders.mesh_map import MappedAgent, MeshMap, assignment_from_wire, member_from_wire
from bagflow_overlay.builders.planner import Graph, plan_graph
from bagflow_overlay.latency import SAME_SITE_S, clearly_differ
from bagflow_overlay.links import HEARTBEAT_S, MAX_DEGREE, Neighbour
from bagflow_overlay.local import LocalState
from bagflow_overlay.view import KnownAgent
from bagflow_proto.v1.overlay_pb2 import OverlayMessage, OverlayPlan, Sighting

MAX_MEMBERS = 10_000
_NEAREST_REPORTED = 12
_MAX_UNREACHABLE = 16
_REPORT_PAUSE_S = 2 * HEARTBEAT_S
# A report is lost if its relay dies, so agents repeat it, and sooner if the plan leaves them out.
_REPEAT_S = 60.0
_REPEAT_UNPLANNED_S = 10.0
# The root lets news gather for this long, and for longer in a large mesh, where plans cost more.
_GATHER_S = 3.0
_GATHER_PER_MEMBER_S = 0.01
# The end with the lower id dials first. The other tries after this long, in case only it can.
_SECOND_DIAL_S = 2.0
_ASK_AGAIN_S = 3.0
# With fewer of its planned links than this, an agent also chooses links of its own.
_SAFE_DEGREE = 2


class CentralizedBuilder(DecentralizedBuilder):
    """Reports this agent's measurements and follows the latest plan. At the root, it also makes the plans."""

    def __init__(self, local: LocalState) -> None:
        super().__init__(local)
        self._plan = OverlayPlan()
        self._assigned: dict[int, list[str]] = {}
        self._assigned_at = self._asked_at = self._reported_at = -math.inf
        self._root = local.me.id
        self._reported = MappedAgent(KnownAgent(0, (), local.position, 0, 0.0), 0, {}, [], [])
        self._unreachable: dict[int, None] = {}
        self._relayed: dict[int, Sighting] = {}
        # Used at the root.
        self._sightings: dict[int, MappedAgent] = {}
        self._serials = 0
        self._news_at = math.inf
        self._planned: tuple[MeshMap, Graph] | None = None

    def choose(self, now: float) -> set[int]:
        local = self.local
        if local.pulse.root != self._root:
            self._root, self.plan_serial = local.pulse.root, 0
            self._reported_at, self._sightings, self._planned = -math.inf, {}, None
        self._report(now)
        self._pass_on(now)
        if now >= self._news_at + _GATHER_S + _GATHER_PER_MEMBER_S * len(self._sightings):
            self._make_plan(now)

        working = [local.links.open[peer] for peer in self._assigned if peer in local.links.open]
        for peer, addresses in self._assigned.items():
            first = local.me.id < peer or not local.me.addresses
            missing = peer not in local.links.all and peer not in local.dialling and not local.view.avoids(peer, now)
            if addresses and missing and (first or now >= self._assigned_at + _SECOND_DIAL_S):
                local.dial(peer, addresses)
        if len(working) < _SAFE_DEGREE:
            return super().choose(now).union(self._assigned)
        self.scout(now)
        planned_mates = [link for link in working if link.rtt.floor_s < SAME_SITE_S]
        if len(planned_mates) < len(self.mates):
            return {*self._assigned, *self.mates}  # until the root has heard of them
        return set(self._assigned)

    def expects(self, peer: int) -> bool:
        return peer in self._assigned

    def missed(self, peer: int) -> None:
        self._unreachable[peer] = None
        if len(self._unreachable) > _MAX_UNREACHABLE:
            del self._unreachable[next(iter(self._unreachable))]

    def receive(self, link: Neighbour, message: OverlayMessage, now: float) -> bool:
        if message.wants_plan and self.plan_serial:
            self.local.actions.append(Say(link.id, OverlayMessage(plan=self._plan)))
        if (
            message.heartbeat.plan > self.plan_serial
            and link.root == self._root
            and now >= self._asked_at + _ASK_AGAIN_S
        ):
            self._asked_at = now
            self.local.actions.append(Say(link.id, OverlayMessage(wants_plan=True)))
        sightings = message.sightings
        for sighting in sightings:
            number = member_from_wire(sighting, now).number
            held = self._relayed.get(sighting.agent.id)
            if number > held.number if held else len(self._relayed) < MAX_MEMBERS:
                self._relayed[sighting.agent.id] = sighting
        if message.HasField("plan") and message.plan.root == self._root and message.plan.serial > self.plan_serial:
            self._adopt(message.plan, now)
            return True
        return bool(sightings)

    def _adopt(self, plan: OverlayPlan, now: float) -> None:
        self._assigned = assignment_from_wire(plan, self.local.me.id, MAX_DEGREE)
        self._plan, self.plan_serial = plan, plan.serial
        self._assigned_at, self._asked_at = now, -math.inf

    def _report(self, now: float) -> None:
        local, last = self.local, self._reported
        if now < self._reported_at + _REPORT_PAUSE_S:
            return
        links = {peer: link.rtt.floor_s for peer, link in local.links.open.items() if link.greeted}
        nearest = sorted(local.view.measured_s.items(), key=lambda entry: entry[1])[:_NEAREST_REPORTED]
        rtts_s = links | {peer: rtt_s for peer, rtt_s in nearest if peer not in links and rtt_s >= SAME_SITE_S}
        self._unreachable = {peer: None for peer in self._unreachable if peer not in links}
        changed = (
            links.keys() != set(last.linked)
            or list(self._unreachable) != last.unreachable
            or any(clearly_differ(rtt_s, last.rtts_s[peer]) for peer, rtt_s in links.items())
        )
        repeat_s = _REPEAT_S if self._assigned and self.plan_serial else _REPEAT_UNPLANNED_S
        if changed or now >= self._reported_at + repeat_s:
            me = KnownAgent(local.me.id, local.me.addresses, local.position, local.site, now)
            self._reported = MappedAgent(me, last.number + 1, rtts_s, list(links), list(self._unreachable))
            self._reported_at = now
            self._relayed[me.id] = Sighting(
                agent=local.view.to_wire(me, now),
                number=self._reported.number,
                peers=rtts_s,
                rtts_s=rtts_s.values(),
                links=len(links),
                unreachable=self._unreachable,
            )

    def _pass_on(self, now: float) -> None:
        parent = self.local.pulse.parent
        if not self._relayed or (parent and parent not in self.local.links.open):
            return
        if parent:
            self.local.actions.append(Say(parent, OverlayMessage(sightings=self._relayed.values())))
        else:
            self._news_at = min(self._news_at, now)
            for agent, sighting in self._relayed.items():
                known = self._sightings.get(agent)
                if sighting.number > known.number if known else len(self._sightings) < MAX_MEMBERS:
                    self._sightings[agent] = member_from_wire(sighting, now)
        self._relayed = {}

    def _make_plan(self, now: float) -> None:
        self._news_at = math.inf
        if self.local.me.id not in self._sightings:
            return
        mesh_map = MeshMap(self.local.me.id, self._sightings)
        self._sightings = {
            agent: member for agent, member in self._sightings.items() if now - member.peer.seen_at < 3 * _REPEAT_S
        }
        if self._planned:
            earlier, graph = self._planned
            if not mesh_map.outdates(earlier) and all(
                mesh_map.can_link(one, other) for one in graph for other in graph[one]
            ):
                return
        graph = plan_graph(mesh_map, self.local.rng)
        self._planned = mesh_map, graph
        places = {agent: place for place, agent in enumerate(graph)}
        members = [
            OverlayPlan.Member(
                addresses=mesh_map.members[agent].peer.addresses, neighbours=map(places.__getitem__, peers)
            )
            for agent, peers in graph.items()
        ]
        self._serials += 1
        self._adopt(OverlayPlan(root=self._root, serial=self._serials, ids=graph, members=members), now)
