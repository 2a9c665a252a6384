"""Links, dials and probes between simulated agents."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from bagflow_agent.core.node import Node
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.scenario import AgentPlan
from bagflow_common.tables import RttMatrix
from bagflow_overlay.actions import Dial, RttProbe
from bagflow_proto.v1.peer_pb2 import Frame

# Each delay is up to this much longer than the matrix says.
JITTER = 0.05
# Measured with grpc.aio: sending or receiving a message takes this much of an agent's time.
MESSAGE_S = 0.00015
# Measured likewise: the first reply on a new mutual-TLS stream comes after about four round trips.
HANDSHAKE_TRIPS = 4
# The headers of gRPC, HTTP/2, TLS, TCP and IP.
FRAMING_BYTES = 90
# A guess at the mean of what two operating systems add to one measured round trip.
PROBE_NOISE_S = 0.0002
UNREACHABLE_AFTER_S = 1.0


class Endpoint(Protocol):
    """What the network needs of a simulated agent."""

    id: int
    plan: AgentPlan
    node: Node
    links: dict[int, "LinkEnd"]

    def post(self, cost_s: float, handler: Callable[..., None], *arguments: Any) -> None: ...
    def tell(self, handler: Callable[..., None], *arguments: Any) -> None: ...
    def receive(self, peer: int, frame: Frame, now: float) -> None: ...


@dataclass(slots=True, eq=False)
class LinkEnd:
    """One agent's end of a link."""

    machine: Endpoint
    one_way_s: float
    other: "LinkEnd" = field(init=False)
    open: bool = True
    clear_at: list[float] = field(default_factory=lambda: [0.0, 0.0])  # when each lane's last frame arrives


class Network:
    """Delays each frame by half the round trip between two sites and by its size, and loses none."""

    def __init__(self, matrix: RttMatrix, clock: Clock, rng: random.Random) -> None:
        self.messages = self.handovers = self.far_handovers = 0
        self.listeners: dict[str, Endpoint] = {}
        self._rtt_ms = matrix.rtt_ms
        self._clock = clock
        self._rng = rng

    def send(self, end: LinkEnd, frame: Frame, bulk: bool, at: float) -> None:
        self.messages += 1
        other = end.other
        wire_s = (frame.ByteSize() + FRAMING_BYTES) / end.machine.plan.bytes_per_s(other.machine.plan)
        end.clear_at[bulk] = arrives_at = max(end.clear_at[bulk], at + self._jittered(end.one_way_s)) + wire_s
        for handover in frame.handovers:
            self.handovers += len(handover.tasks)
            self.far_handovers += len(handover.tasks) * (end.machine.plan.site != other.machine.plan.site)
        self._clock.call_at(arrives_at, other.machine.post, MESSAGE_S, _deliver, other, frame)

    def close(self, end: LinkEnd, at: float) -> None:
        _unlink(end)
        arrives_at = max(*end.clear_at, at + self._jittered(end.one_way_s))
        self._clock.call_at(arrives_at, end.other.machine.post, MESSAGE_S, _hang_up, end.other)

    def dial(self, caller: Endpoint, dial: Dial, at: float) -> None:
        callee = self._find(dial.addresses)
        if callee is None:
            self._clock.call_at(at + UNREACHABLE_AFTER_S, caller.post, 0.0, caller.node.dial_failed, dial, 0)
        else:
            answered_at = at + self._greet(caller, callee, at)
            self._clock.call_at(answered_at, caller.post, MESSAGE_S, self._commit, caller, callee, dial)

    def probe(self, caller: Endpoint, probe: RttProbe, at: float) -> None:
        callee = self._find(probe.addresses)
        if callee is None:
            self._clock.call_at(at + UNREACHABLE_AFTER_S, caller.post, 0.0, caller.node.probed, probe, None)
        else:
            answered_at = at + self._greet(caller, callee, at)
            rtt_s = self._sample_rtt_s(caller, callee)
            self._clock.call_at(answered_at, caller.post, MESSAGE_S, caller.node.probed, probe, rtt_s)

    def _commit(self, caller: Endpoint, callee: Endpoint, dial: Dial, now: float) -> None:
        if callee is caller or callee.id in caller.links or caller.id in callee.links:
            caller.node.dial_failed(dial, callee.id, now)
            return
        near, far = LinkEnd(caller, self._one_way_s(caller, callee)), LinkEnd(callee, self._one_way_s(callee, caller))
        near.other, far.other = far, near
        caller.links[callee.id], callee.links[caller.id] = near, far
        self.messages += 1
        accepted_at = now + self._jittered(near.one_way_s)
        near.clear_at = [accepted_at, accepted_at]
        rtt_s = self._sample_rtt_s(caller, callee)
        self._clock.call_at(accepted_at, callee.post, MESSAGE_S, callee.node.link_up, caller.node.me, None, rtt_s)
        caller.node.link_up(callee.node.me, dial, self._sample_rtt_s(caller, callee), now)

    def _greet(self, caller: Endpoint, callee: Endpoint, at: float) -> float:
        """Charge the callee for a hello and its answer. Returns how long the caller waits."""
        self.messages += 2
        self._clock.call_at(at + self._one_way_s(caller, callee), callee.post, 2 * MESSAGE_S, lambda now: None)
        return HANDSHAKE_TRIPS * self._sample_rtt_s(caller, callee)

    def _sample_rtt_s(self, caller: Endpoint, callee: Endpoint) -> float:
        wire_s = self._jittered(self._one_way_s(caller, callee)) + self._jittered(self._one_way_s(callee, caller))
        return wire_s + 4 * MESSAGE_S + self._rng.expovariate(1 / PROBE_NOISE_S)

    def _find(self, addresses: Sequence[str]) -> Endpoint | None:
        return next((self.listeners[address] for address in addresses if address in self.listeners), None)

    def _one_way_s(self, sender: Endpoint, receiver: Endpoint) -> float:
        return self._rtt_ms[sender.plan.site][receiver.plan.site] / 2000

    def _jittered(self, delay_s: float) -> float:
        return delay_s * (1 + JITTER * self._rng.random())


def _deliver(end: LinkEnd, frame: Frame, now: float) -> None:
    if end.open:
        end.machine.receive(end.other.machine.id, frame, now)


def _hang_up(end: LinkEnd, now: float) -> None:
    if end.open:
        _unlink(end)
        end.machine.node.link_down(end.other.machine.id, now)


def _unlink(end: LinkEnd) -> None:
    end.open = False
    del end.machine.links[end.other.machine.id]
