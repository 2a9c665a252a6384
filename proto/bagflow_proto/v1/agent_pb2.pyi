from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class OverlayKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OVERLAY_KIND_UNSPECIFIED: _ClassVar[OverlayKind]
    OVERLAY_KIND_DECENTRALIZED: _ClassVar[OverlayKind]
    OVERLAY_KIND_CENTRALIZED: _ClassVar[OverlayKind]
    OVERLAY_KIND_RANDOM: _ClassVar[OverlayKind]
OVERLAY_KIND_UNSPECIFIED: OverlayKind
OVERLAY_KIND_DECENTRALIZED: OverlayKind
OVERLAY_KIND_CENTRALIZED: OverlayKind
OVERLAY_KIND_RANDOM: OverlayKind

class AgentInfo(_message.Message):
    __slots__ = ("id", "name", "addresses", "host", "ledger", "slots", "memory_bytes", "gpus", "labels", "speed", "short_lived", "python", "version", "features", "resources")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    LEDGER_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    SHORT_LIVED_FIELD_NUMBER: _ClassVar[int]
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    addresses: _containers.RepeatedScalarFieldContainer[str]
    host: str
    ledger: int
    slots: int
    memory_bytes: int
    gpus: int
    labels: _containers.ScalarMap[str, str]
    speed: float
    short_lived: bool
    python: str
    version: str
    features: _containers.RepeatedScalarFieldContainer[str]
    resources: _containers.ScalarMap[str, int]
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., addresses: _Optional[_Iterable[str]] = ..., host: _Optional[str] = ..., ledger: _Optional[int] = ..., slots: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., gpus: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., speed: _Optional[float] = ..., short_lived: bool = ..., python: _Optional[str] = ..., version: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., resources: _Optional[_Mapping[str, int]] = ...) -> None: ...
