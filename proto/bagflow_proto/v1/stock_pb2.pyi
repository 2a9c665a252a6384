from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StockNews(_message.Message):
    __slots__ = ("own", "near", "near_bytes_per_s", "far_bytes_per_s", "link_bytes_per_s", "is_measured")
    OWN_FIELD_NUMBER: _ClassVar[int]
    NEAR_FIELD_NUMBER: _ClassVar[int]
    NEAR_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    FAR_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    IS_MEASURED_FIELD_NUMBER: _ClassVar[int]
    own: KeyChanges
    near: KeyChanges
    near_bytes_per_s: float
    far_bytes_per_s: float
    link_bytes_per_s: float
    is_measured: bool
    def __init__(self, own: _Optional[_Union[KeyChanges, _Mapping]] = ..., near: _Optional[_Union[KeyChanges, _Mapping]] = ..., near_bytes_per_s: _Optional[float] = ..., far_bytes_per_s: _Optional[float] = ..., link_bytes_per_s: _Optional[float] = ..., is_measured: bool = ...) -> None: ...

class KeyChanges(_message.Message):
    __slots__ = ("added", "removed")
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    added: _containers.RepeatedScalarFieldContainer[int]
    removed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, added: _Optional[_Iterable[int]] = ..., removed: _Optional[_Iterable[int]] = ...) -> None: ...
