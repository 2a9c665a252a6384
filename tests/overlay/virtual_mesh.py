"""Overlays on a network in virtual time."""

import heapq
import itertools
import math
import random
from collections import Counter

from bagflow_overlay.actions import Close, Dial, RttProbe, Say
from bagflow_overlay.overlay import Overlay
from bagflow_proto.v1.agent_pb2 import AgentInfo

DIAL_TIMEOUT_S = 3.0


def plane(sites, seed=0):
    """Round trips between sites scattered over a plane that takes 200 ms to cross."""
    rng = random.Random(seed)
    points = [(rng.uniform(0, 0.2), rng.uniform(0, 0.2)) for _ in range(sites)]
    return [[0.0005 if a is b else 0.005 + math.dist(a, b) for b in points] for a in points]


class Agent:
    def __init__(self, info, site, overlay):
        self.info, self.id, self.site, self.overlay = info, info.id, site, overlay
        self.connections = {}  # peer id -> a token that both ends share
        self.timer_at = math.inf
        self.frozen_until = 0.0
        self.alive = True


class Mesh:
    def __init__(self, kind, rtts_s, seed=0, noise_s=0.0):
        self.kind, self.rtts_s, self.noise_s = kind, rtts_s, noise_s
        self.rng = random.Random(seed)
        self.now = 0.0
        self.agents = {}
        self.listeners = {}
        self.counts = Counter()
        self.passes = lambda sender, reader: True
        self.may_dial = lambda dialler, listener: True
        self._events = []
        self._order = itertools.count()
        self._last_arrival = {}

    def add(self, site=0, join=None, listens=True, address=None):
        number = next(self._order)
        address = address or f"host{number}:7420"
        info = AgentInfo(id=self.rng.getrandbits(63) + 1, addresses=[address] if listens else [])
        seeds = list(itertools.islice(self.listeners, 1)) if join is None else join
        overlay = Overlay(info, seeds, self.kind, random.Random(self.rng.random()), self.now)
        agent = self.agents[info.id] = Agent(info, site, overlay)
        if listens:
            self.listeners[address] = agent
        self._step(agent)
        return agent

    def populate(self, per_site, over_s=0.0):
        sites = list(range(len(self.rtts_s))) * per_site
        self.rng.shuffle(sites)
        for site in sites:
            self.add(site)
            self.run(over_s / len(sites))
        return self

    def kill(self, agent, silently=False):
        agent.alive = False
        del self.agents[agent.id]
        for address in agent.info.addresses:
            del self.listeners[address]
        for peer in [] if silently else list(agent.connections):
            self._close(agent, peer)

    def cut(self, one, other):
        for end, peer in ((one, other), (other, one)):
            self._at(self.now, end, self._hang_up, end, peer.id, end.connections[peer.id])

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, agent, call, args = heapq.heappop(self._events)
            if agent.frozen_until > self.now:
                self._at(agent.frozen_until, agent, call, *args)
            elif agent.alive:
                call(*args)
                self._step(agent)
        self.now = end
        return self

    def graph(self):
        """The links that both ends would use."""
        ends = {id_: agent.overlay.neighbours for id_, agent in self.agents.items()}
        return {id_: {peer for peer in peers if id_ in ends.get(peer, ())} for id_, peers in ends.items()}

    def connected(self, without=None):
        graph = self.graph()
        reached = [next(id_ for id_ in graph if id_ != without)]
        seen = {without, *reached}
        for id_ in reached:
            reached += graph[id_] - seen
            seen |= graph[id_]
        return len(reached) == len(graph) - (without is not None)

    def max_degree(self):
        return max(len(agent.overlay.neighbours) for agent in self.agents.values())

    def _at(self, when, agent, call, *args):
        heapq.heappush(self._events, (when, next(self._order), agent, call, args))

    def _rtt_s(self, one, other):
        return self.rtts_s[one.site][other.site] * (1 + 0.05 * self.rng.random()) + self.noise_s * self.rng.random()

    def _step(self, agent):
        for action in agent.overlay.step(self.now):
            self.counts[type(action)] += 1
            match action:
                case Say(peer, message):
                    self._send(agent, peer, self._deliver, message)
                case Close(peer):
                    self._close(agent, peer)
                case Dial() | RttProbe():
                    self._call(agent, action)
        if agent.overlay.wake_at < agent.timer_at:
            agent.timer_at = agent.overlay.wake_at
            self._at(agent.timer_at, agent, self._ring, agent, agent.timer_at)

    def _ring(self, agent, timer_at):
        if agent.timer_at == timer_at:
            agent.timer_at = math.inf

    def _send(self, sender, peer, call, *args):
        reader = self.agents.get(peer)
        if reader and peer in sender.connections and self.passes(sender, reader):
            at = max(self.now + self._rtt_s(sender, reader) / 2, self._last_arrival.get((sender.id, peer), 0))
            self._last_arrival[sender.id, peer] = at
            self._at(at, reader, call, reader, sender.id, sender.connections[peer], *args)

    def _deliver(self, reader, sender, token, message):
        if reader.connections.get(sender) is token:
            reader.overlay.receive(sender, message, self.now)

    def _close(self, agent, peer):
        self._send(agent, peer, self._hang_up)
        agent.connections.pop(peer, None)

    def _hang_up(self, reader, sender, token):
        if reader.connections.get(sender) is token:
            del reader.connections[sender]
            reader.overlay.link_down(sender, self.now)

    def _call(self, agent, action):
        other = self.listeners.get(action.addresses[0])
        if other and not (self.passes(agent, other) and self.passes(other, agent) and self.may_dial(agent, other)):
            other = None
        wait_s = 3 * self._rtt_s(agent, other) if other else DIAL_TIMEOUT_S
        self._at(self.now + wait_s, agent, self._answer, agent, other, action)

    def _answer(self, agent, other, action):
        answers = other and other.alive and other.frozen_until <= self.now
        if isinstance(action, RttProbe):
            agent.overlay.probed(action, self._rtt_s(agent, other) if answers else None, self.now)
        elif not answers:
            agent.overlay.dial_failed(action, 0, self.now)
        elif other is agent or other.id in agent.connections:
            agent.overlay.dial_failed(action, other.id, self.now)
        else:
            self._hang_up(other, agent.id, other.connections.get(agent.id, object()))
            agent.connections[other.id] = other.connections[agent.id] = object()
            agent.overlay.link_up(other.info, action, self._rtt_s(agent, other), self.now)
            other.overlay.link_up(agent.info, None, self._rtt_s(agent, other), self.now)
            self._step(other)
