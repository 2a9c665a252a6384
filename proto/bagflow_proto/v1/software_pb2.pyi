from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Package(_message.Message):
    __slots__ = ("key", "name", "version", "size_bytes", "roots", "requires", "tags", "is_compiled", "is_conda", "site")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    REQUIRES_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    IS_COMPILED_FIELD_NUMBER: _ClassVar[int]
    IS_CONDA_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    name: str
    version: str
    size_bytes: int
    roots: _containers.RepeatedCompositeFieldContainer[_bag_pb2.File]
    requires: _containers.RepeatedScalarFieldContainer[str]
    tags: _containers.RepeatedScalarFieldContainer[str]
    is_compiled: bool
    is_conda: bool
    site: bytes
    def __init__(self, key: _Optional[bytes] = ..., name: _Optional[str] = ..., version: _Optional[str] = ..., size_bytes: _Optional[int] = ..., roots: _Optional[_Iterable[_Union[_bag_pb2.File, _Mapping]]] = ..., requires: _Optional[_Iterable[str]] = ..., tags: _Optional[_Iterable[str]] = ..., is_compiled: bool = ..., is_conda: bool = ..., site: _Optional[bytes] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("packages", "metadata", "places", "digest")
    PACKAGES_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    packages: _containers.RepeatedCompositeFieldContainer[Package]
    metadata: Package
    places: _containers.RepeatedScalarFieldContainer[bytes]
    digest: bytes
    def __init__(self, packages: _Optional[_Iterable[_Union[Package, _Mapping]]] = ..., metadata: _Optional[_Union[Package, _Mapping]] = ..., places: _Optional[_Iterable[bytes]] = ..., digest: _Optional[bytes] = ...) -> None: ...

class ArchiveIndex(_message.Message):
    __slots__ = ("files", "prefixes")
    FILES_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[_bag_pb2.File]
    prefixes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, files: _Optional[_Iterable[_Union[_bag_pb2.File, _Mapping]]] = ..., prefixes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StoredPackage(_message.Message):
    __slots__ = ("index", "checksum", "boot")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    index: ArchiveIndex
    checksum: int
    boot: str
    def __init__(self, index: _Optional[_Union[ArchiveIndex, _Mapping]] = ..., checksum: _Optional[int] = ..., boot: _Optional[str] = ...) -> None: ...

class PackageKeys(_message.Message):
    __slots__ = ("keys", "software")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    software: _bag_pb2.Software
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., software: _Optional[_Union[_bag_pb2.Software, _Mapping]] = ...) -> None: ...
