from bagflow_proto.v1 import agent_pb2 as _agent_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("protocol", "agent", "overlay", "link")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    OVERLAY_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    agent: _agent_pb2.AgentInfo
    overlay: _agent_pb2.OverlayKind
    link: int
    def __init__(self, protocol: _Optional[int] = ..., agent: _Optional[_Union[_agent_pb2.AgentInfo, _Mapping]] = ..., overlay: _Optional[_Union[_agent_pb2.OverlayKind, str]] = ..., link: _Optional[int] = ...) -> None: ...

class Packet(_message.Message):
    __slots__ = ("hello", "link", "frames", "relayed", "piece", "adopted")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    ADOPTED_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    link: int
    frames: _containers.RepeatedScalarFieldContainer[bytes]
    relayed: _containers.RepeatedScalarFieldContainer[bytes]
    piece: bytes
    adopted: _agent_pb2.OverlayKind
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., link: _Optional[int] = ..., frames: _Optional[_Iterable[bytes]] = ..., relayed: _Optional[_Iterable[bytes]] = ..., piece: _Optional[bytes] = ..., adopted: _Optional[_Union[_agent_pb2.OverlayKind, str]] = ...) -> None: ...
