from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Load(_message.Message):
    __slots__ = ("offers", "received", "unit_s", "samples", "spread", "overdue_s", "wants_report", "supply")
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    UNIT_S_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SPREAD_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_S_FIELD_NUMBER: _ClassVar[int]
    WANTS_REPORT_FIELD_NUMBER: _ClassVar[int]
    SUPPLY_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    received: int
    unit_s: float
    samples: float
    spread: float
    overdue_s: float
    wants_report: bool
    supply: Supply
    def __init__(self, offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ..., received: _Optional[int] = ..., unit_s: _Optional[float] = ..., samples: _Optional[float] = ..., spread: _Optional[float] = ..., overdue_s: _Optional[float] = ..., wants_report: bool = ..., supply: _Optional[_Union[Supply, _Mapping]] = ...) -> None: ...

class Supply(_message.Message):
    __slots__ = ("distance_s", "has_reserve", "is_yours", "covered")
    DISTANCE_S_FIELD_NUMBER: _ClassVar[int]
    HAS_RESERVE_FIELD_NUMBER: _ClassVar[int]
    IS_YOURS_FIELD_NUMBER: _ClassVar[int]
    COVERED_FIELD_NUMBER: _ClassVar[int]
    distance_s: float
    has_reserve: bool
    is_yours: bool
    covered: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, distance_s: _Optional[float] = ..., has_reserve: bool = ..., is_yours: bool = ..., covered: _Optional[_Iterable[int]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("path", "slots", "held", "speed", "load", "blocked_s", "away_s", "home_s", "blame", "measured_s", "certainty")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_S_FIELD_NUMBER: _ClassVar[int]
    AWAY_S_FIELD_NUMBER: _ClassVar[int]
    HOME_S_FIELD_NUMBER: _ClassVar[int]
    BLAME_FIELD_NUMBER: _ClassVar[int]
    MEASURED_S_FIELD_NUMBER: _ClassVar[int]
    CERTAINTY_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[int]
    slots: int
    held: float
    speed: float
    load: float
    blocked_s: float
    away_s: float
    home_s: float
    blame: str
    measured_s: float
    certainty: float
    def __init__(self, path: _Optional[_Iterable[int]] = ..., slots: _Optional[int] = ..., held: _Optional[float] = ..., speed: _Optional[float] = ..., load: _Optional[float] = ..., blocked_s: _Optional[float] = ..., away_s: _Optional[float] = ..., home_s: _Optional[float] = ..., blame: _Optional[str] = ..., measured_s: _Optional[float] = ..., certainty: _Optional[float] = ...) -> None: ...

class Move(_message.Message):
    __slots__ = ("phase", "queued_here", "queued_there", "finish_here_s", "finish_there_s", "rtt_s", "onward", "is_relayed", "leaves_inputs")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_HERE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_THERE_FIELD_NUMBER: _ClassVar[int]
    FINISH_HERE_S_FIELD_NUMBER: _ClassVar[int]
    FINISH_THERE_S_FIELD_NUMBER: _ClassVar[int]
    RTT_S_FIELD_NUMBER: _ClassVar[int]
    ONWARD_FIELD_NUMBER: _ClassVar[int]
    IS_RELAYED_FIELD_NUMBER: _ClassVar[int]
    LEAVES_INPUTS_FIELD_NUMBER: _ClassVar[int]
    phase: str
    queued_here: int
    queued_there: int
    finish_here_s: float
    finish_there_s: float
    rtt_s: float
    onward: _containers.RepeatedScalarFieldContainer[int]
    is_relayed: bool
    leaves_inputs: bool
    def __init__(self, phase: _Optional[str] = ..., queued_here: _Optional[int] = ..., queued_there: _Optional[int] = ..., finish_here_s: _Optional[float] = ..., finish_there_s: _Optional[float] = ..., rtt_s: _Optional[float] = ..., onward: _Optional[_Iterable[int]] = ..., is_relayed: bool = ..., leaves_inputs: bool = ...) -> None: ...
