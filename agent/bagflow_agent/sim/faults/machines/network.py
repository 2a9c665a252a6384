"""A network whose paths can be blocked, slowed and broken. Like TCP, a link that lasts loses nothing."""

import random
from collections.abc import Callable
from functools import partial

from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.network import UNREACHABLE_AFTER_S, Endpoint, LinkEnd, Network
from bagflow_common.tables import RttMatrix
from bagflow_overlay.actions import Dial, RttProbe
from bagflow_proto.v1.peer_pb2 import Frame


class FaultyNetwork(Network):
    """A network with faults. It knows paths by the names of their agents, so that a fault outlasts a restart."""

    def __init__(self, matrix: RttMatrix, clock: Clock, rng: random.Random) -> None:
        super().__init__(matrix, clock, rng)
        self.extra_delay_s: dict[tuple[str, bool], float] = {}  # by sender, and whether on the bulk lane
        self.silent: set[int] = set()  # machines that answer no dial
        self._blocks: dict[tuple[str, str], int] = {}
        self._held: dict[tuple[str, str], list[Callable[[float], None]]] = {}

    def block(self, sender: str, receiver: str) -> None:
        self._blocks[sender, receiver] = self._blocks.get((sender, receiver), 0) + 1
        self._held.setdefault((sender, receiver), [])

    def unblock(self, sender: str, receiver: str) -> None:
        self._blocks[sender, receiver] -= 1
        if not self._blocks[sender, receiver]:
            for resume in self._held.pop((sender, receiver)):
                resume(self._clock.now)

    def connects(self, one: Endpoint, other: Endpoint) -> bool:
        names = one.plan.name, other.plan.name
        return not (names in self._held or names[::-1] in self._held or {one.id, other.id} & self.silent)

    def reset(self, end: LinkEnd) -> None:
        """Both ends learn that the link is gone, each in its own time, and frames in flight are lost."""
        for side in (end, end.other):
            self._clock.call_at(self._clock.now + self._rng.random() * 0.2, side.machine.post, 0.0, _lose, side)
            side.open = False

    def send(self, end: LinkEnd, frame: Frame, bulk: bool, at: float) -> None:
        if not self._holds(end, partial(self.send, end, frame, bulk)) and end.other.open:
            super().send(end, frame, bulk, at + self.extra_delay_s.get((end.machine.plan.name, bulk), 0.0))

    def close(self, end: LinkEnd, at: float) -> None:
        end.open = False
        end.machine.links.pop(end.other.machine.id, None)
        self._tell_of_close(end, at)

    def dial(self, caller: Endpoint, dial: Dial, at: float) -> None:
        callee = self._find(dial.addresses)
        if callee is None or self.connects(caller, callee):
            super().dial(caller, dial, at)
        else:
            self._clock.call_at(at + UNREACHABLE_AFTER_S, caller.post, 0.0, caller.node.dial_failed, dial, 0)

    def probe(self, caller: Endpoint, probe: RttProbe, at: float) -> None:
        callee = self._find(probe.addresses)
        if callee is None or self.connects(caller, callee):
            super().probe(caller, probe, at)
        else:
            self._clock.call_at(at + UNREACHABLE_AFTER_S, caller.post, 0.0, caller.node.probed, probe, None)

    def _commit(self, caller: Endpoint, callee: Endpoint, dial: Dial, now: float) -> None:
        if not self.connects(caller, callee):
            caller.node.dial_failed(dial, 0, now)
            return
        if callee.id not in caller.links and (half_dead := callee.links.pop(caller.id, None)):
            # As in the daemon, a redial replaces a link whose loss only the caller has noticed.
            half_dead.open = False
            callee.post(0.0, callee.node.link_down, caller.id)
        super()._commit(caller, callee, dial, now)

    def _tell_of_close(self, end: LinkEnd, at: float) -> None:
        if not self._holds(end, partial(self._tell_of_close, end)):
            self._clock.call_at(max(*end.clear_at, at + end.one_way_s), end.other.machine.post, 0.0, _lose, end.other)

    def _holds(self, end: LinkEnd, resume: Callable[[float], None]) -> bool:
        held = self._held.get((end.machine.plan.name, end.other.machine.plan.name))
        if held is not None:
            held.append(resume)
        return held is not None


def _lose(end: LinkEnd, now: float) -> None:
    end.open = False
    if end.machine.links.get(end.other.machine.id) is end:
        del end.machine.links[end.other.machine.id]
        end.machine.node.link_down(end.other.machine.id, now)
