from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ValueOrder(_message.Message):
    __slots__ = ("kind", "values", "bags")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_FIND: _ClassVar[ValueOrder.Kind]
        KIND_COPY: _ClassVar[ValueOrder.Kind]
        KIND_FETCH: _ClassVar[ValueOrder.Kind]
        KIND_FREE: _ClassVar[ValueOrder.Kind]
        KIND_FREE_ALL: _ClassVar[ValueOrder.Kind]
    KIND_FIND: ValueOrder.Kind
    KIND_COPY: ValueOrder.Kind
    KIND_FETCH: ValueOrder.Kind
    KIND_FREE: ValueOrder.Kind
    KIND_FREE_ALL: ValueOrder.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    kind: ValueOrder.Kind
    values: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Blob]
    bags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, kind: _Optional[_Union[ValueOrder.Kind, str]] = ..., values: _Optional[_Iterable[_Union[_bag_pb2.Blob, _Mapping]]] = ..., bags: _Optional[_Iterable[str]] = ...) -> None: ...

class ValueReport(_message.Message):
    __slots__ = ("found", "directory")
    FOUND_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    found: _containers.RepeatedScalarFieldContainer[bytes]
    directory: bytes
    def __init__(self, found: _Optional[_Iterable[bytes]] = ..., directory: _Optional[bytes] = ...) -> None: ...
