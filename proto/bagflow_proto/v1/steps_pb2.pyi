from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Parent(_message.Message):
    __slots__ = ("bag", "each", "name", "is_elsewhere")
    BAG_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    bag: str
    each: bool
    name: str
    is_elsewhere: bool
    def __init__(self, bag: _Optional[str] = ..., each: bool = ..., name: _Optional[str] = ..., is_elsewhere: bool = ...) -> None: ...

class ParentNews(_message.Message):
    __slots__ = ("parent", "edition", "verdict", "round", "missing", "total", "succeeded", "unsuccessful")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VERDICT_OPEN: _ClassVar[ParentNews.Verdict]
        VERDICT_SUCCEEDED: _ClassVar[ParentNews.Verdict]
        VERDICT_FAILED: _ClassVar[ParentNews.Verdict]
        VERDICT_CANCELLED: _ClassVar[ParentNews.Verdict]
        VERDICT_INCOMPLETE: _ClassVar[ParentNews.Verdict]
        VERDICT_FORGOTTEN: _ClassVar[ParentNews.Verdict]
        VERDICT_MISSING: _ClassVar[ParentNews.Verdict]
    VERDICT_OPEN: ParentNews.Verdict
    VERDICT_SUCCEEDED: ParentNews.Verdict
    VERDICT_FAILED: ParentNews.Verdict
    VERDICT_CANCELLED: ParentNews.Verdict
    VERDICT_INCOMPLETE: ParentNews.Verdict
    VERDICT_FORGOTTEN: ParentNews.Verdict
    VERDICT_MISSING: ParentNews.Verdict
    PARENT_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    UNSUCCESSFUL_FIELD_NUMBER: _ClassVar[int]
    parent: str
    edition: int
    verdict: ParentNews.Verdict
    round: int
    missing: str
    total: int
    succeeded: bytes
    unsuccessful: bytes
    def __init__(self, parent: _Optional[str] = ..., edition: _Optional[int] = ..., verdict: _Optional[_Union[ParentNews.Verdict, str]] = ..., round: _Optional[int] = ..., missing: _Optional[str] = ..., total: _Optional[int] = ..., succeeded: _Optional[bytes] = ..., unsuccessful: _Optional[bytes] = ...) -> None: ...

class NewsForChild(_message.Message):
    __slots__ = ("child", "news", "term", "number")
    CHILD_FIELD_NUMBER: _ClassVar[int]
    NEWS_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    child: str
    news: ParentNews
    term: int
    number: int
    def __init__(self, child: _Optional[str] = ..., news: _Optional[_Union[ParentNews, _Mapping]] = ..., term: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("parent", "child", "each", "edition", "wants_news")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    CHILD_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    WANTS_NEWS_FIELD_NUMBER: _ClassVar[int]
    parent: str
    child: str
    each: bool
    edition: int
    wants_news: bool
    def __init__(self, parent: _Optional[str] = ..., child: _Optional[str] = ..., each: bool = ..., edition: _Optional[int] = ..., wants_news: bool = ...) -> None: ...

class StepMail(_message.Message):
    __slots__ = ("receipts", "news", "current", "outdated")
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    NEWS_FIELD_NUMBER: _ClassVar[int]
    CURRENT_FIELD_NUMBER: _ClassVar[int]
    OUTDATED_FIELD_NUMBER: _ClassVar[int]
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    news: _containers.RepeatedCompositeFieldContainer[NewsForChild]
    current: _containers.RepeatedCompositeFieldContainer[Receipt]
    outdated: _containers.RepeatedCompositeFieldContainer[Receipt]
    def __init__(self, receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., news: _Optional[_Iterable[_Union[NewsForChild, _Mapping]]] = ..., current: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ..., outdated: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ...) -> None: ...

class RollCall(_message.Message):
    __slots__ = ("nonce", "path", "receipts")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    RECEIPTS_FIELD_NUMBER: _ClassVar[int]
    nonce: int
    path: _containers.RepeatedScalarFieldContainer[int]
    receipts: _containers.RepeatedCompositeFieldContainer[Receipt]
    def __init__(self, nonce: _Optional[int] = ..., path: _Optional[_Iterable[int]] = ..., receipts: _Optional[_Iterable[_Union[Receipt, _Mapping]]] = ...) -> None: ...

class Child(_message.Message):
    __slots__ = ("bag", "each", "edition", "is_forgotten")
    BAG_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    IS_FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    bag: str
    each: bool
    edition: int
    is_forgotten: bool
    def __init__(self, bag: _Optional[str] = ..., each: bool = ..., edition: _Optional[int] = ..., is_forgotten: bool = ...) -> None: ...

class ParentStatus(_message.Message):
    __slots__ = ("parent", "news", "blocked", "skipped", "first_skipped", "missing")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    NEWS_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    FIRST_SKIPPED_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    parent: Parent
    news: ParentNews
    blocked: int
    skipped: int
    first_skipped: _containers.RepeatedScalarFieldContainer[int]
    missing: str
    def __init__(self, parent: _Optional[_Union[Parent, _Mapping]] = ..., news: _Optional[_Union[ParentNews, _Mapping]] = ..., blocked: _Optional[int] = ..., skipped: _Optional[int] = ..., first_skipped: _Optional[_Iterable[int]] = ..., missing: _Optional[str] = ...) -> None: ...
