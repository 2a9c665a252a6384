from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from bagflow_proto.v1 import inheritance_pb2 as _inheritance_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HomeQuestion(_message.Message):
    __slots__ = ("bag", "directory", "file", "opaque", "notice", "name", "only_name", "only_appends", "task")
    BAG_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ONLY_NAME_FIELD_NUMBER: _ClassVar[int]
    ONLY_APPENDS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    bag: str
    directory: bytes
    file: bytes
    opaque: bytes
    notice: AgentNotice
    name: bytes
    only_name: bool
    only_appends: bool
    task: _bag_pb2.Task
    def __init__(self, bag: _Optional[str] = ..., directory: _Optional[bytes] = ..., file: _Optional[bytes] = ..., opaque: _Optional[bytes] = ..., notice: _Optional[_Union[AgentNotice, _Mapping]] = ..., name: _Optional[bytes] = ..., only_name: bool = ..., only_appends: bool = ..., task: _Optional[_Union[_bag_pb2.Task, _Mapping]] = ...) -> None: ...

class StreamQuestion(_message.Message):
    __slots__ = ("task", "piece", "output", "attempt", "data")
    TASK_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    task: int
    piece: int
    output: bytes
    attempt: int
    data: bytes
    def __init__(self, task: _Optional[int] = ..., piece: _Optional[int] = ..., output: _Optional[bytes] = ..., attempt: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class AgentNotice(_message.Message):
    __slots__ = ("agent", "reason", "is_paused")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    IS_PAUSED_FIELD_NUMBER: _ClassVar[int]
    agent: str
    reason: str
    is_paused: bool
    def __init__(self, agent: _Optional[str] = ..., reason: _Optional[str] = ..., is_paused: bool = ...) -> None: ...

class HomeAnswer(_message.Message):
    __slots__ = ("refusal", "listing", "file", "opaque", "appends", "as_of", "applied")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    LISTING_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_FIELD_NUMBER: _ClassVar[int]
    APPENDS_FIELD_NUMBER: _ClassVar[int]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    refusal: Refusal
    listing: _bag_pb2.Data
    file: _bag_pb2.File
    opaque: bytes
    appends: Appends
    as_of: int
    applied: bytes
    def __init__(self, refusal: _Optional[_Union[Refusal, _Mapping]] = ..., listing: _Optional[_Union[_bag_pb2.Data, _Mapping]] = ..., file: _Optional[_Union[_bag_pb2.File, _Mapping]] = ..., opaque: _Optional[bytes] = ..., appends: _Optional[_Union[Appends, _Mapping]] = ..., as_of: _Optional[int] = ..., applied: _Optional[bytes] = ...) -> None: ...

class Appends(_message.Message):
    __slots__ = ("version", "runs", "is_unsettled")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    IS_UNSETTLED_FIELD_NUMBER: _ClassVar[int]
    version: _bag_pb2.File
    runs: _containers.RepeatedScalarFieldContainer[bytes]
    is_unsettled: bool
    def __init__(self, version: _Optional[_Union[_bag_pb2.File, _Mapping]] = ..., runs: _Optional[_Iterable[bytes]] = ..., is_unsettled: bool = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("message", "errno", "lacks_room")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ERRNO_FIELD_NUMBER: _ClassVar[int]
    LACKS_ROOM_FIELD_NUMBER: _ClassVar[int]
    message: str
    errno: int
    lacks_room: bool
    def __init__(self, message: _Optional[str] = ..., errno: _Optional[int] = ..., lacks_room: bool = ...) -> None: ...

class DirectoryListing(_message.Message):
    __slots__ = ("entries", "is_whole", "fingerprint")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    IS_WHOLE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[_bag_pb2.File]
    is_whole: bool
    fingerprint: bytes
    def __init__(self, entries: _Optional[_Iterable[_Union[_bag_pb2.File, _Mapping]]] = ..., is_whole: bool = ..., fingerprint: _Optional[bytes] = ...) -> None: ...

class SnapshotIndex(_message.Message):
    __slots__ = ("directories", "packs", "files", "repaired", "appends", "inheritance")
    class Directory(_message.Message):
        __slots__ = ("path", "listing")
        PATH_FIELD_NUMBER: _ClassVar[int]
        LISTING_FIELD_NUMBER: _ClassVar[int]
        path: bytes
        listing: bytes
        def __init__(self, path: _Optional[bytes] = ..., listing: _Optional[bytes] = ...) -> None: ...
    class Pack(_message.Message):
        __slots__ = ("blob", "paths")
        BLOB_FIELD_NUMBER: _ClassVar[int]
        PATHS_FIELD_NUMBER: _ClassVar[int]
        blob: _bag_pb2.Blob
        paths: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, blob: _Optional[_Union[_bag_pb2.Blob, _Mapping]] = ..., paths: _Optional[_Iterable[bytes]] = ...) -> None: ...
    DIRECTORIES_FIELD_NUMBER: _ClassVar[int]
    PACKS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    REPAIRED_FIELD_NUMBER: _ClassVar[int]
    APPENDS_FIELD_NUMBER: _ClassVar[int]
    INHERITANCE_FIELD_NUMBER: _ClassVar[int]
    directories: _containers.RepeatedCompositeFieldContainer[SnapshotIndex.Directory]
    packs: _containers.RepeatedCompositeFieldContainer[SnapshotIndex.Pack]
    files: _containers.RepeatedCompositeFieldContainer[_bag_pb2.File]
    repaired: _containers.RepeatedCompositeFieldContainer[_bag_pb2.File]
    appends: _containers.RepeatedCompositeFieldContainer[Appends]
    inheritance: _inheritance_pb2.Inheritance
    def __init__(self, directories: _Optional[_Iterable[_Union[SnapshotIndex.Directory, _Mapping]]] = ..., packs: _Optional[_Iterable[_Union[SnapshotIndex.Pack, _Mapping]]] = ..., files: _Optional[_Iterable[_Union[_bag_pb2.File, _Mapping]]] = ..., repaired: _Optional[_Iterable[_Union[_bag_pb2.File, _Mapping]]] = ..., appends: _Optional[_Iterable[_Union[Appends, _Mapping]]] = ..., inheritance: _Optional[_Union[_inheritance_pb2.Inheritance, _Mapping]] = ...) -> None: ...

class SnapshotPack(_message.Message):
    __slots__ = ("files",)
    FILES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.RepeatedCompositeFieldContainer[_bag_pb2.File]
    def __init__(self, files: _Optional[_Iterable[_Union[_bag_pb2.File, _Mapping]]] = ...) -> None: ...
