"""A damaged message is refused with ValueError or taken without harm."""

import contextlib
import math
import random

import pytest
from google.protobuf.message import DecodeError

from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_CENTRALIZED
from bagflow_proto.v1.overlay_pb2 import Contact, Heartbeat, OverlayMessage, Pulse, Sighting
from overlay.virtual_mesh import Mesh, plane

HERE = [0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    "message",
    [
        OverlayMessage(heartbeat=Heartbeat(position=HERE)),
        OverlayMessage(heartbeat=Heartbeat(position=HERE, pulse=Pulse(root=1), sent_s=math.nan)),
        OverlayMessage(heartbeat=Heartbeat(position=[math.inf, *HERE[1:]], pulse=Pulse(root=1))),
        OverlayMessage(contacts=[Contact(id=1, position=HERE[1:])]),
        OverlayMessage(contacts=[Contact(id=1, position=HERE, rtt_s=-1)]),
        OverlayMessage(contacts=[Contact(id=1, position=HERE)] * 65),
        OverlayMessage(sightings=[Sighting(agent=Contact(id=1, position=HERE), peers=[2])]),
    ],
)
def test_a_malformed_message_is_refused(message):
    mesh = Mesh(OVERLAY_KIND_CENTRALIZED, plane(1)).populate(2).run(1)
    one, other = mesh.agents.values()
    with pytest.raises(ValueError):
        one.overlay.receive(other.id, message, mesh.now)


class DamagingMesh(Mesh):
    def _deliver(self, reader, sender, token, message):
        data = bytearray(message.SerializeToString())
        if self.rng.random() < 0.3:
            data[self.rng.randrange(len(data))] = self.rng.choice([0, 0x7F, 0xFF, self.rng.randrange(256)])
        with contextlib.suppress(DecodeError, ValueError):
            super()._deliver(reader, sender, token, OverlayMessage.FromString(bytes(data)))


@pytest.mark.parametrize("seed", random.Random(0).sample(range(1000), 4))
def test_damaged_traffic_breaks_no_agent(seed):
    mesh = DamagingMesh(OVERLAY_KIND_CENTRALIZED, plane(3), seed).populate(3).run(40)
    for agent in mesh.agents.values():
        assert mesh.now < agent.overlay.wake_at < mesh.now + 2
        assert all(0 < link.rtt_s <= 60 for link in agent.overlay.neighbours.values())
