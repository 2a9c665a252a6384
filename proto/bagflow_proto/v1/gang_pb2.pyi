from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RoomQuery(_message.Message):
    __slots__ = ("bag", "path", "clock", "away_s", "shortfall")
    BAG_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    AWAY_S_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    bag: str
    path: _containers.RepeatedScalarFieldContainer[int]
    clock: int
    away_s: float
    shortfall: str
    def __init__(self, bag: _Optional[str] = ..., path: _Optional[_Iterable[int]] = ..., clock: _Optional[int] = ..., away_s: _Optional[float] = ..., shortfall: _Optional[str] = ...) -> None: ...

class GangMessage(_message.Message):
    __slots__ = ("clock", "vacancy", "order", "status", "delegation", "delegation_taken")
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    VACANCY_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    DELEGATION_FIELD_NUMBER: _ClassVar[int]
    DELEGATION_TAKEN_FIELD_NUMBER: _ClassVar[int]
    clock: int
    vacancy: Vacancy
    order: Order
    status: MemberStatus
    delegation: Delegation
    delegation_taken: int
    def __init__(self, clock: _Optional[int] = ..., vacancy: _Optional[_Union[Vacancy, _Mapping]] = ..., order: _Optional[_Union[Order, _Mapping]] = ..., status: _Optional[_Union[MemberStatus, _Mapping]] = ..., delegation: _Optional[_Union[Delegation, _Mapping]] = ..., delegation_taken: _Optional[int] = ...) -> None: ...

class Vacancy(_message.Message):
    __slots__ = ("labels", "capacity", "room", "free_in_s", "away_s", "uplink_bytes_per_s", "blame")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LABELS_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    FREE_IN_S_FIELD_NUMBER: _ClassVar[int]
    AWAY_S_FIELD_NUMBER: _ClassVar[int]
    UPLINK_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    BLAME_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.ScalarMap[str, str]
    capacity: int
    room: int
    free_in_s: float
    away_s: float
    uplink_bytes_per_s: float
    blame: str
    def __init__(self, labels: _Optional[_Mapping[str, str]] = ..., capacity: _Optional[int] = ..., room: _Optional[int] = ..., free_in_s: _Optional[float] = ..., away_s: _Optional[float] = ..., uplink_bytes_per_s: _Optional[float] = ..., blame: _Optional[str] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("gang", "serial", "stage", "time", "origin", "ranks", "uplink_bytes_per_s", "start_in_s", "run_s", "alone", "launch", "has_results")
    class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STAGE_RESERVE: _ClassVar[Order.Stage]
        STAGE_HOLD: _ClassVar[Order.Stage]
        STAGE_START: _ClassVar[Order.Stage]
        STAGE_STOP: _ClassVar[Order.Stage]
        STAGE_DISBAND: _ClassVar[Order.Stage]
    STAGE_RESERVE: Order.Stage
    STAGE_HOLD: Order.Stage
    STAGE_START: Order.Stage
    STAGE_STOP: Order.Stage
    STAGE_DISBAND: Order.Stage
    GANG_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    UPLINK_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    START_IN_S_FIELD_NUMBER: _ClassVar[int]
    RUN_S_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    HAS_RESULTS_FIELD_NUMBER: _ClassVar[int]
    gang: int
    serial: int
    stage: Order.Stage
    time: int
    origin: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    uplink_bytes_per_s: float
    start_in_s: float
    run_s: float
    alone: bool
    launch: Launch
    has_results: bool
    def __init__(self, gang: _Optional[int] = ..., serial: _Optional[int] = ..., stage: _Optional[_Union[Order.Stage, str]] = ..., time: _Optional[int] = ..., origin: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., uplink_bytes_per_s: _Optional[float] = ..., start_in_s: _Optional[float] = ..., run_s: _Optional[float] = ..., alone: bool = ..., launch: _Optional[_Union[Launch, _Mapping]] = ..., has_results: bool = ...) -> None: ...

class Launch(_message.Message):
    __slots__ = ("task", "hosts", "port")
    TASK_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    task: _bag_pb2.Task
    hosts: _containers.RepeatedScalarFieldContainer[str]
    port: int
    def __init__(self, task: _Optional[_Union[_bag_pb2.Task, _Mapping]] = ..., hosts: _Optional[_Iterable[str]] = ..., port: _Optional[int] = ...) -> None: ...

class MemberStatus(_message.Message):
    __slots__ = ("gang", "serial", "state", "ready_in_s", "host", "failed", "interrupted", "results")
    class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STATE_GONE: _ClassVar[MemberStatus.State]
        STATE_WAITING: _ClassVar[MemberStatus.State]
        STATE_READY: _ClassVar[MemberStatus.State]
        STATE_HELD: _ClassVar[MemberStatus.State]
        STATE_RUNNING: _ClassVar[MemberStatus.State]
        STATE_ENDED: _ClassVar[MemberStatus.State]
    STATE_GONE: MemberStatus.State
    STATE_WAITING: MemberStatus.State
    STATE_READY: MemberStatus.State
    STATE_HELD: MemberStatus.State
    STATE_RUNNING: MemberStatus.State
    STATE_ENDED: MemberStatus.State
    GANG_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    READY_IN_S_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    INTERRUPTED_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    gang: int
    serial: int
    state: MemberStatus.State
    ready_in_s: float
    host: str
    failed: bool
    interrupted: bool
    results: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Result]
    def __init__(self, gang: _Optional[int] = ..., serial: _Optional[int] = ..., state: _Optional[_Union[MemberStatus.State, str]] = ..., ready_in_s: _Optional[float] = ..., host: _Optional[str] = ..., failed: bool = ..., interrupted: bool = ..., results: _Optional[_Iterable[_Union[_bag_pb2.Result, _Mapping]]] = ...) -> None: ...

class Delegation(_message.Message):
    __slots__ = ("gang", "task", "members")
    class Member(_message.Message):
        __slots__ = ("path", "order")
        PATH_FIELD_NUMBER: _ClassVar[int]
        ORDER_FIELD_NUMBER: _ClassVar[int]
        path: _containers.RepeatedScalarFieldContainer[int]
        order: Order
        def __init__(self, path: _Optional[_Iterable[int]] = ..., order: _Optional[_Union[Order, _Mapping]] = ...) -> None: ...
    GANG_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    gang: int
    task: _bag_pb2.Task
    members: _containers.RepeatedCompositeFieldContainer[Delegation.Member]
    def __init__(self, gang: _Optional[int] = ..., task: _Optional[_Union[_bag_pb2.Task, _Mapping]] = ..., members: _Optional[_Iterable[_Union[Delegation.Member, _Mapping]]] = ...) -> None: ...
