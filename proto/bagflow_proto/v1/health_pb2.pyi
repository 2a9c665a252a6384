from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Norms(_message.Message):
    __slots__ = ("streak_limit", "controls", "overdue_s", "has_many_long_tasks", "longest_s", "awaits_tasks")
    STREAK_LIMIT_FIELD_NUMBER: _ClassVar[int]
    CONTROLS_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_S_FIELD_NUMBER: _ClassVar[int]
    HAS_MANY_LONG_TASKS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_S_FIELD_NUMBER: _ClassVar[int]
    AWAITS_TASKS_FIELD_NUMBER: _ClassVar[int]
    streak_limit: int
    controls: bytes
    overdue_s: float
    has_many_long_tasks: bool
    longest_s: float
    awaits_tasks: bool
    def __init__(self, streak_limit: _Optional[int] = ..., controls: _Optional[bytes] = ..., overdue_s: _Optional[float] = ..., has_many_long_tasks: bool = ..., longest_s: _Optional[float] = ..., awaits_tasks: bool = ...) -> None: ...

class Streak(_message.Message):
    __slots__ = ("name", "failed", "unjudged", "held", "has_worked", "is_waiting", "limit", "was_paused", "cause", "own_failures", "round", "has_failed_earlier_step")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    UNJUDGED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    HAS_WORKED_FIELD_NUMBER: _ClassVar[int]
    IS_WAITING_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    WAS_PAUSED_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    OWN_FAILURES_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    HAS_FAILED_EARLIER_STEP_FIELD_NUMBER: _ClassVar[int]
    name: str
    failed: bytes
    unjudged: bytes
    held: bytes
    has_worked: bool
    is_waiting: bool
    limit: int
    was_paused: bool
    cause: str
    own_failures: int
    round: int
    has_failed_earlier_step: bool
    def __init__(self, name: _Optional[str] = ..., failed: _Optional[bytes] = ..., unjudged: _Optional[bytes] = ..., held: _Optional[bytes] = ..., has_worked: bool = ..., is_waiting: bool = ..., limit: _Optional[int] = ..., was_paused: bool = ..., cause: _Optional[str] = ..., own_failures: _Optional[int] = ..., round: _Optional[int] = ..., has_failed_earlier_step: bool = ...) -> None: ...

class Ruling(_message.Message):
    __slots__ = ("count", "is_usual", "rerun", "avoid", "pause")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_USUAL_FIELD_NUMBER: _ClassVar[int]
    RERUN_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    count: bytes
    is_usual: bool
    rerun: bytes
    avoid: _containers.RepeatedScalarFieldContainer[int]
    pause: str
    def __init__(self, count: _Optional[bytes] = ..., is_usual: bool = ..., rerun: _Optional[bytes] = ..., avoid: _Optional[_Iterable[int]] = ..., pause: _Optional[str] = ...) -> None: ...

class RaceOffer(_message.Message):
    __slots__ = ("task", "may_overlap")
    TASK_FIELD_NUMBER: _ClassVar[int]
    MAY_OVERLAP_FIELD_NUMBER: _ClassVar[int]
    task: _bag_pb2.Task
    may_overlap: bool
    def __init__(self, task: _Optional[_Union[_bag_pb2.Task, _Mapping]] = ..., may_overlap: bool = ...) -> None: ...

class RaceNews(_message.Message):
    __slots__ = ("task", "kind")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_REFUSED: _ClassVar[RaceNews.Kind]
        KIND_VACANT: _ClassVar[RaceNews.Kind]
        KIND_RUNNING: _ClassVar[RaceNews.Kind]
        KIND_FAILED: _ClassVar[RaceNews.Kind]
        KIND_RETURNED: _ClassVar[RaceNews.Kind]
    KIND_REFUSED: RaceNews.Kind
    KIND_VACANT: RaceNews.Kind
    KIND_RUNNING: RaceNews.Kind
    KIND_FAILED: RaceNews.Kind
    KIND_RETURNED: RaceNews.Kind
    TASK_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    task: int
    kind: RaceNews.Kind
    def __init__(self, task: _Optional[int] = ..., kind: _Optional[_Union[RaceNews.Kind, str]] = ...) -> None: ...

class HealthMessage(_message.Message):
    __slots__ = ("canaries_wanted", "canaries", "ruling", "race_offer", "race_news")
    CANARIES_WANTED_FIELD_NUMBER: _ClassVar[int]
    CANARIES_FIELD_NUMBER: _ClassVar[int]
    RULING_FIELD_NUMBER: _ClassVar[int]
    RACE_OFFER_FIELD_NUMBER: _ClassVar[int]
    RACE_NEWS_FIELD_NUMBER: _ClassVar[int]
    canaries_wanted: int
    canaries: bytes
    ruling: Ruling
    race_offer: RaceOffer
    race_news: RaceNews
    def __init__(self, canaries_wanted: _Optional[int] = ..., canaries: _Optional[bytes] = ..., ruling: _Optional[_Union[Ruling, _Mapping]] = ..., race_offer: _Optional[_Union[RaceOffer, _Mapping]] = ..., race_news: _Optional[_Union[RaceNews, _Mapping]] = ...) -> None: ...

class OverdueTasks(_message.Message):
    __slots__ = ("agent", "tasks", "oldest_s", "is_silent")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_S_FIELD_NUMBER: _ClassVar[int]
    IS_SILENT_FIELD_NUMBER: _ClassVar[int]
    agent: str
    tasks: bytes
    oldest_s: float
    is_silent: bool
    def __init__(self, agent: _Optional[str] = ..., tasks: _Optional[bytes] = ..., oldest_s: _Optional[float] = ..., is_silent: bool = ...) -> None: ...

class BagHealth(_message.Message):
    __slots__ = ("overdue", "withheld")
    class WithheldEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    overdue: _containers.RepeatedCompositeFieldContainer[OverdueTasks]
    withheld: _containers.ScalarMap[str, int]
    def __init__(self, overdue: _Optional[_Iterable[_Union[OverdueTasks, _Mapping]]] = ..., withheld: _Optional[_Mapping[str, int]] = ...) -> None: ...

class RunningTask(_message.Message):
    __slots__ = ("task", "values", "seconds")
    TASK_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    task: int
    values: _containers.RepeatedScalarFieldContainer[bytes]
    seconds: float
    def __init__(self, task: _Optional[int] = ..., values: _Optional[_Iterable[bytes]] = ..., seconds: _Optional[float] = ...) -> None: ...
