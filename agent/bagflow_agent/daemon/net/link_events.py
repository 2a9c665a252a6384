"""Passes what the links report to the node and the relay."""

import logging
import time

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.dialling import DialError
from bagflow_agent.daemon.net.joining import Joining
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.steps import Steps
from bagflow_overlay.actions import Dial, RttProbe
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind
from bagflow_proto.v1.peer_pb2 import Frame
from bagflow_proto.v1.relay_pb2 import Relayed

log = logging.getLogger(__name__)


class LinkEvents:
    """All that the `Linker` knows of the agent: it reports here, and asks here for the overlay's kind."""

    def __init__(self, node: Node, steps: Steps, relay: Relay, joining: Joining) -> None:
        self._node, self._steps, self._relay, self._joining = node, steps, relay, joining

    @property
    def overlay_kind(self) -> OverlayKind:
        return self._node.overlay.kind

    def adopt(self, kind: OverlayKind) -> None:
        self._node.overlay.adopt(kind)

    def is_seed(self, dial: Dial) -> bool:
        return self._joining.is_seed(dial)

    def link_up(self, peer: AgentInfo, dial: Dial | None, rtt_s: float) -> None:
        self._node.link_up(peer, dial, rtt_s, time.monotonic())
        self._joining.linked(peer, dial)
        self._steps.request()

    def link_down(self, peer_id: int) -> None:
        if neighbour := self._node.overlay.neighbours.get(peer_id):
            log.info("lost the link to %s", neighbour.info.name)
        self._node.link_down(peer_id, time.monotonic())
        self._relay.link_down(peer_id)
        self._steps.request()

    def dial_failed(self, dial: Dial, reached: int, error: DialError | None) -> None:
        if error:
            self._joining.failed(dial, error)
        self._node.dial_failed(dial, reached, time.monotonic())
        self._steps.request()

    def probed(self, probe: RttProbe, rtt_s: float | None) -> None:
        self._node.probed(probe, rtt_s, time.monotonic())
        self._steps.request()

    def receive(self, peer_id: int, frames: list[Frame], relayed: list[Relayed]) -> None:
        now = time.monotonic()
        if frames:
            self._steps.request()
        else:
            self._node.overlay.heard(peer_id, now)
        for frame in frames:
            self._node.receive(peer_id, frame, now)
        for message in relayed:
            self._relay.receive(peer_id, message)
