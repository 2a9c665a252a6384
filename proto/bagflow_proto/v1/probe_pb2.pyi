from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Probe(_message.Message):
    __slots__ = ("kind", "path", "size_bytes")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_STATUS: _ClassVar[Probe.Kind]
        KIND_NAMES: _ClassVar[Probe.Kind]
        KIND_TARGET: _ClassVar[Probe.Kind]
        KIND_DIGEST: _ClassVar[Probe.Kind]
        KIND_TAIL_DIGEST: _ClassVar[Probe.Kind]
        KIND_TEXT: _ClassVar[Probe.Kind]
        KIND_IS_SHARED: _ClassVar[Probe.Kind]
    KIND_STATUS: Probe.Kind
    KIND_NAMES: Probe.Kind
    KIND_TARGET: Probe.Kind
    KIND_DIGEST: Probe.Kind
    KIND_TAIL_DIGEST: Probe.Kind
    KIND_TEXT: Probe.Kind
    KIND_IS_SHARED: Probe.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    kind: Probe.Kind
    path: bytes
    size_bytes: int
    def __init__(self, kind: _Optional[_Union[Probe.Kind, str]] = ..., path: _Optional[bytes] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Probes(_message.Message):
    __slots__ = ("directory", "host", "probes")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PROBES_FIELD_NUMBER: _ClassVar[int]
    directory: bytes
    host: str
    probes: _containers.RepeatedCompositeFieldContainer[Probe]
    def __init__(self, directory: _Optional[bytes] = ..., host: _Optional[str] = ..., probes: _Optional[_Iterable[_Union[Probe, _Mapping]]] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("is_found", "data", "mode", "size_bytes", "mtime_ns", "ctime_ns")
    IS_FOUND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MTIME_NS_FIELD_NUMBER: _ClassVar[int]
    CTIME_NS_FIELD_NUMBER: _ClassVar[int]
    is_found: bool
    data: bytes
    mode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int
    def __init__(self, is_found: bool = ..., data: _Optional[bytes] = ..., mode: _Optional[int] = ..., size_bytes: _Optional[int] = ..., mtime_ns: _Optional[int] = ..., ctime_ns: _Optional[int] = ...) -> None: ...

class Readings(_message.Message):
    __slots__ = ("host", "readings")
    HOST_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    host: str
    readings: _containers.RepeatedCompositeFieldContainer[Reading]
    def __init__(self, host: _Optional[str] = ..., readings: _Optional[_Iterable[_Union[Reading, _Mapping]]] = ...) -> None: ...
