from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Inheritance(_message.Message):
    __slots__ = ("ancestors", "journals", "journals_fingerprint", "inputs", "program", "renewed")
    ANCESTORS_FIELD_NUMBER: _ClassVar[int]
    JOURNALS_FIELD_NUMBER: _ClassVar[int]
    JOURNALS_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    RENEWED_FIELD_NUMBER: _ClassVar[int]
    ancestors: bytes
    journals: bytes
    journals_fingerprint: bytes
    inputs: _containers.RepeatedScalarFieldContainer[bytes]
    program: bytes
    renewed: bytes
    def __init__(self, ancestors: _Optional[bytes] = ..., journals: _Optional[bytes] = ..., journals_fingerprint: _Optional[bytes] = ..., inputs: _Optional[_Iterable[bytes]] = ..., program: _Optional[bytes] = ..., renewed: _Optional[bytes] = ...) -> None: ...

class Ancestors(_message.Message):
    __slots__ = ("list", "succeeded")
    LIST_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    list: _containers.RepeatedCompositeFieldContainer[Ancestor]
    succeeded: bytes
    def __init__(self, list: _Optional[_Iterable[_Union[Ancestor, _Mapping]]] = ..., succeeded: _Optional[bytes] = ...) -> None: ...

class Ancestor(_message.Message):
    __slots__ = ("bag", "label", "directory", "each", "is_private", "follows", "at_home", "is_all_at_home", "links")
    BAG_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    IS_PRIVATE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    AT_HOME_FIELD_NUMBER: _ClassVar[int]
    IS_ALL_AT_HOME_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    bag: str
    label: str
    directory: bytes
    each: bool
    is_private: bool
    follows: bytes
    at_home: bytes
    is_all_at_home: bool
    links: _containers.RepeatedCompositeFieldContainer[Link]
    def __init__(self, bag: _Optional[str] = ..., label: _Optional[str] = ..., directory: _Optional[bytes] = ..., each: bool = ..., is_private: bool = ..., follows: _Optional[bytes] = ..., at_home: _Optional[bytes] = ..., is_all_at_home: bool = ..., links: _Optional[_Iterable[_Union[Link, _Mapping]]] = ...) -> None: ...

class Link(_message.Message):
    __slots__ = ("path", "real_path")
    PATH_FIELD_NUMBER: _ClassVar[int]
    REAL_PATH_FIELD_NUMBER: _ClassVar[int]
    path: bytes
    real_path: bytes
    def __init__(self, path: _Optional[bytes] = ..., real_path: _Optional[bytes] = ...) -> None: ...

class InheritedResults(_message.Message):
    __slots__ = ("bag", "tasks", "fingerprint")
    BAG_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    bag: str
    tasks: bytes
    fingerprint: int
    def __init__(self, bag: _Optional[str] = ..., tasks: _Optional[bytes] = ..., fingerprint: _Optional[int] = ...) -> None: ...
