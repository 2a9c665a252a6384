"""Spoils frames as a faulty peer might."""

import contextlib
import random
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from bagflow_proto.v1.peer_pb2 import Frame

_ODD_VALUES: dict[int, list[Any]] = {
    FieldDescriptor.CPPTYPE_UINT32: [0, 1, 2, 99, 2**31, 2**32 - 1],
    FieldDescriptor.CPPTYPE_UINT64: [0, 1, 2**64 - 1],
    FieldDescriptor.CPPTYPE_INT32: [0, -1, 2**31 - 1],
    FieldDescriptor.CPPTYPE_INT64: [0, -1, 2**63 - 1],
    FieldDescriptor.CPPTYPE_ENUM: [0, 1, 2, 3, 4, 5, 77],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
    FieldDescriptor.CPPTYPE_DOUBLE: [0.0, -1.0, 1e-300, 1e300, float("inf"), float("nan")],
    FieldDescriptor.CPPTYPE_FLOAT: [0.0, -1.0, 1e-30, 1e30, float("inf"), float("nan")],
}


def spoiled(frame: Frame, rng: random.Random) -> Frame:
    """A copy with one wrong byte or one odd field."""
    encoded = bytearray(frame.SerializeToString())
    copy = Frame.FromString(bytes(encoded))
    if encoded and rng.random() < 0.2:
        encoded[rng.randrange(len(encoded))] = rng.randrange(256)
        with contextlib.suppress(DecodeError):
            return Frame.FromString(bytes(encoded))
    _spoil_a_field(copy, rng)
    return copy


def _is_message(field: FieldDescriptor) -> bool:
    return field.message_type is not None and not field.message_type.GetOptions().map_entry


def _spoil_a_field(message: Any, rng: random.Random) -> None:
    parts = [(field, value) for field, value in message.ListFields() if _is_message(field)]
    if parts and (isinstance(message, Frame) or rng.random() < 0.6):
        field, value = rng.choice(parts)
        if field.is_repeated and rng.random() < 0.1:
            value.append(rng.choice(value))
        else:
            _spoil_a_field(rng.choice(value) if field.is_repeated else value, rng)
    elif message.DESCRIPTOR.fields:
        field = rng.choice(message.DESCRIPTOR.fields)
        texts = [b"", b"junk"] if field.type == FieldDescriptor.TYPE_BYTES else ["", "junk"]
        value = rng.choice(_ODD_VALUES.get(field.cpp_type, texts))
        if field.message_type:
            message.ClearField(field.name)
        elif field.is_repeated:
            getattr(message, field.name).append(value)
        else:
            setattr(message, field.name, value)
