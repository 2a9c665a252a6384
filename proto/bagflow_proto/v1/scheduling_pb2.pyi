from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Load(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Move(_message.Message):
    __slots__ = ("phase", "queued_here", "queued_there", "finish_here_s", "finish_there_s", "rtt_s")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_HERE_FIELD_NUMBER: _ClassVar[int]
    QUEUED_THERE_FIELD_NUMBER: _ClassVar[int]
    FINISH_HERE_S_FIELD_NUMBER: _ClassVar[int]
    FINISH_THERE_S_FIELD_NUMBER: _ClassVar[int]
    RTT_S_FIELD_NUMBER: _ClassVar[int]
    phase: str
    queued_here: int
    queued_there: int
    finish_here_s: float
    finish_there_s: float
    rtt_s: float
    def __init__(self, phase: _Optional[str] = ..., queued_here: _Optional[int] = ..., queued_there: _Optional[int] = ..., finish_here_s: _Optional[float] = ..., finish_there_s: _Optional[float] = ..., rtt_s: _Optional[float] = ...) -> None: ...
