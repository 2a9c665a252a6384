from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class SearchTasks(_message.Message):
    __slots__ = ("states", "among", "excluded", "text", "first", "limit", "with_stderr")
    STATES_FIELD_NUMBER: _ClassVar[int]
    AMONG_FIELD_NUMBER: _ClassVar[int]
    EXCLUDED_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    WITH_STDERR_FIELD_NUMBER: _ClassVar[int]
    states: _containers.RepeatedScalarFieldContainer[_bag_pb2.TaskState]
    among: bytes
    excluded: bytes
    text: bytes
    first: int
    limit: int
    with_stderr: bool
    def __init__(self, states: _Optional[_Iterable[_Union[_bag_pb2.TaskState, str]]] = ..., among: _Optional[bytes] = ..., excluded: _Optional[bytes] = ..., text: _Optional[bytes] = ..., first: _Optional[int] = ..., limit: _Optional[int] = ..., with_stderr: bool = ...) -> None: ...

class FoundTask(_message.Message):
    __slots__ = ("values", "result")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[bytes]
    result: _bag_pb2.Result
    def __init__(self, values: _Optional[_Iterable[bytes]] = ..., result: _Optional[_Union[_bag_pb2.Result, _Mapping]] = ...) -> None: ...

class FoundTasks(_message.Message):
    __slots__ = ("tasks", "next", "previous", "count", "is_cut_short", "cpu_s")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IS_CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[FoundTask]
    next: int
    previous: int
    count: int
    is_cut_short: bool
    cpu_s: float
    def __init__(self, tasks: _Optional[_Iterable[_Union[FoundTask, _Mapping]]] = ..., next: _Optional[int] = ..., previous: _Optional[int] = ..., count: _Optional[int] = ..., is_cut_short: bool = ..., cpu_s: _Optional[float] = ...) -> None: ...

class SampleRuns(_message.Message):
    __slots__ = ("seen", "budget_s")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    BUDGET_S_FIELD_NUMBER: _ClassVar[int]
    seen: _bag_pb2.Version
    budget_s: float
    def __init__(self, seen: _Optional[_Union[_bag_pb2.Version, _Mapping]] = ..., budget_s: _Optional[float] = ...) -> None: ...

class RunSample(_message.Message):
    __slots__ = ("seen", "agent_names", "tasks", "agents", "started_unix_s", "seconds", "weights", "failed", "failures_unix_s", "is_cut_short", "cpu_s")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    AGENT_NAMES_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    STARTED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    FAILURES_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    IS_CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    seen: _bag_pb2.Version
    agent_names: _containers.RepeatedScalarFieldContainer[str]
    tasks: _containers.RepeatedScalarFieldContainer[int]
    agents: _containers.RepeatedScalarFieldContainer[int]
    started_unix_s: _containers.RepeatedScalarFieldContainer[float]
    seconds: _containers.RepeatedScalarFieldContainer[float]
    weights: _containers.RepeatedScalarFieldContainer[float]
    failed: _containers.RepeatedScalarFieldContainer[bool]
    failures_unix_s: _containers.RepeatedScalarFieldContainer[float]
    is_cut_short: bool
    cpu_s: float
    def __init__(self, seen: _Optional[_Union[_bag_pb2.Version, _Mapping]] = ..., agent_names: _Optional[_Iterable[str]] = ..., tasks: _Optional[_Iterable[int]] = ..., agents: _Optional[_Iterable[int]] = ..., started_unix_s: _Optional[_Iterable[float]] = ..., seconds: _Optional[_Iterable[float]] = ..., weights: _Optional[_Iterable[float]] = ..., failed: _Optional[_Iterable[bool]] = ..., failures_unix_s: _Optional[_Iterable[float]] = ..., is_cut_short: bool = ..., cpu_s: _Optional[float] = ...) -> None: ...
