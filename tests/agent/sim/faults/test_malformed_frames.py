"""Whatever a peer sends, a node either refuses it as a BadMessage or goes on working."""

import contextlib
import random

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from bagflow_agent.core.node import Node
from bagflow_agent.sim.faults.promises import Promises
from bagflow_agent.sim.faults.trial import Trial
from bagflow_common.errors import BadMessage
from bagflow_proto.v1.peer_pb2 import Frame

ODD_VALUES = {
    FieldDescriptor.CPPTYPE_UINT32: [0, 1, 2, 99, 2**31, 2**32 - 1],
    FieldDescriptor.CPPTYPE_UINT64: [0, 1, 2**64 - 1],
    FieldDescriptor.CPPTYPE_INT32: [0, -1, 2**31 - 1],
    FieldDescriptor.CPPTYPE_ENUM: [0, 1, 2, 3, 4, 5, 77],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
    FieldDescriptor.CPPTYPE_DOUBLE: [0.0, -1.0, 1e-300, 1e300, float("inf"), float("nan")],
    FieldDescriptor.CPPTYPE_FLOAT: [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")],
}


def spoil_a_field(message, rng):
    parts = [(field, value) for field, value in message.ListFields() if field.message_type]
    parts = [(field, value) for field, value in parts if not field.message_type.GetOptions().map_entry]
    if parts and (isinstance(message, Frame) or rng.random() < 0.6):
        field, value = rng.choice(parts)
        if field.is_repeated and rng.random() < 0.1:
            value.append(rng.choice(value))
        else:
            spoil_a_field(rng.choice(value) if field.is_repeated else value, rng)
    elif message.DESCRIPTOR.fields:
        field = rng.choice(message.DESCRIPTOR.fields)
        texts = [b"", b"junk"] if field.type == FieldDescriptor.TYPE_BYTES else ["", "junk"]
        value = rng.choice(ODD_VALUES.get(field.cpp_type, texts))
        if field.message_type:
            message.ClearField(field.name)
        elif field.is_repeated:
            getattr(message, field.name).append(value)
        else:
            setattr(message, field.name, value)


def spoiled(frame, rng):
    encoded = bytearray(frame.SerializeToString())
    if encoded and rng.random() < 0.2:
        encoded[rng.randrange(len(encoded))] = rng.randrange(256)
        with contextlib.suppress(DecodeError):
            return Frame.FromString(bytes(encoded))
    frame = Frame.FromString(frame.SerializeToString())
    spoil_a_field(frame, rng)
    return frame


@pytest.mark.parametrize("first", range(1, 61, 30))
def test_spoiled_frames_crash_no_node(first, monkeypatch):
    receive, refusals = Node.receive, []

    def receive_also_a_spoiled_one(node, peer, frame, now):
        # A lie can make routes circular, and reports that were doubled on every round would fill the memory.
        is_doubled = rng.random() < 0.3 and frame.ByteSize() < 2000
        for candidate in [spoiled(frame, rng)] * is_doubled + [frame]:
            try:
                receive(node, peer, candidate, now)
            except BadMessage as error:
                refusals.append(str(error))

    monkeypatch.setattr(Node, "receive", receive_also_a_spoiled_one)
    # A peer that lies can break any promise, so only crashes count here.
    monkeypatch.setattr(Promises, "stepped", lambda *_: None)
    monkeypatch.setattr(Promises, "used_disk", lambda *_: None)
    monkeypatch.setattr(Trial, "_has_settled", lambda trial: trial._clock.now > 12)
    monkeypatch.setattr(Trial, "_check_outcome", lambda trial: None)
    for seed in range(first, first + 30):
        rng = random.Random(seed)
        trial = Trial(seed)
        trial._world.tasks = AnyTask(trial._world.tasks)
        trial.run()
    assert len(set(refusals)) > 5


class AnyTask(list):
    """A spoiled hand-over may name a task that the scenario lacks."""

    def __getitem__(self, position):
        return super().__getitem__(position % len(self))
