from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class OverlayMessage(_message.Message):
    __slots__ = ("heartbeat", "goodbye", "contacts", "sightings", "wants_plan", "plan")
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    CONTACTS_FIELD_NUMBER: _ClassVar[int]
    SIGHTINGS_FIELD_NUMBER: _ClassVar[int]
    WANTS_PLAN_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    heartbeat: Heartbeat
    goodbye: Goodbye
    contacts: _containers.RepeatedCompositeFieldContainer[Contact]
    sightings: _containers.RepeatedCompositeFieldContainer[Sighting]
    wants_plan: bool
    plan: OverlayPlan
    def __init__(self, heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., contacts: _Optional[_Iterable[_Union[Contact, _Mapping]]] = ..., sightings: _Optional[_Iterable[_Union[Sighting, _Mapping]]] = ..., wants_plan: bool = ..., plan: _Optional[_Union[OverlayPlan, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("sent_s", "echo_s", "held_s", "position", "site", "site_hops", "linked_sites", "pulse", "wanted", "may_drop", "insists", "plan", "seeks")
    SENT_S_FIELD_NUMBER: _ClassVar[int]
    ECHO_S_FIELD_NUMBER: _ClassVar[int]
    HELD_S_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    SITE_HOPS_FIELD_NUMBER: _ClassVar[int]
    LINKED_SITES_FIELD_NUMBER: _ClassVar[int]
    PULSE_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    MAY_DROP_FIELD_NUMBER: _ClassVar[int]
    INSISTS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    SEEKS_FIELD_NUMBER: _ClassVar[int]
    sent_s: float
    echo_s: float
    held_s: float
    position: _containers.RepeatedScalarFieldContainer[float]
    site: int
    site_hops: int
    linked_sites: _containers.RepeatedScalarFieldContainer[int]
    pulse: Pulse
    wanted: bool
    may_drop: bool
    insists: bool
    plan: int
    seeks: bool
    def __init__(self, sent_s: _Optional[float] = ..., echo_s: _Optional[float] = ..., held_s: _Optional[float] = ..., position: _Optional[_Iterable[float]] = ..., site: _Optional[int] = ..., site_hops: _Optional[int] = ..., linked_sites: _Optional[_Iterable[int]] = ..., pulse: _Optional[_Union[Pulse, _Mapping]] = ..., wanted: bool = ..., may_drop: bool = ..., insists: bool = ..., plan: _Optional[int] = ..., seeks: bool = ...) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("tier", "root", "count", "age_s")
    TIER_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    tier: int
    root: int
    count: int
    age_s: float
    def __init__(self, tier: _Optional[int] = ..., root: _Optional[int] = ..., count: _Optional[int] = ..., age_s: _Optional[float] = ...) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("reason", "pulse")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REASON_UNSPECIFIED: _ClassVar[Goodbye.Reason]
        REASON_FULL: _ClassVar[Goodbye.Reason]
        REASON_SILENT: _ClassVar[Goodbye.Reason]
    REASON_UNSPECIFIED: Goodbye.Reason
    REASON_FULL: Goodbye.Reason
    REASON_SILENT: Goodbye.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    PULSE_FIELD_NUMBER: _ClassVar[int]
    reason: Goodbye.Reason
    pulse: Pulse
    def __init__(self, reason: _Optional[_Union[Goodbye.Reason, str]] = ..., pulse: _Optional[_Union[Pulse, _Mapping]] = ...) -> None: ...

class Contact(_message.Message):
    __slots__ = ("id", "addresses", "position", "site", "rtt_s", "age_s", "full")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    RTT_S_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    id: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    position: _containers.RepeatedScalarFieldContainer[float]
    site: int
    rtt_s: float
    age_s: float
    full: bool
    def __init__(self, id: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., position: _Optional[_Iterable[float]] = ..., site: _Optional[int] = ..., rtt_s: _Optional[float] = ..., age_s: _Optional[float] = ..., full: bool = ...) -> None: ...

class Sighting(_message.Message):
    __slots__ = ("agent", "number", "peers", "rtts_s", "unreachable", "links")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    RTTS_S_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    agent: Contact
    number: int
    peers: _containers.RepeatedScalarFieldContainer[int]
    rtts_s: _containers.RepeatedScalarFieldContainer[float]
    unreachable: _containers.RepeatedScalarFieldContainer[int]
    links: int
    def __init__(self, agent: _Optional[_Union[Contact, _Mapping]] = ..., number: _Optional[int] = ..., peers: _Optional[_Iterable[int]] = ..., rtts_s: _Optional[_Iterable[float]] = ..., unreachable: _Optional[_Iterable[int]] = ..., links: _Optional[int] = ...) -> None: ...

class OverlayPlan(_message.Message):
    __slots__ = ("root", "serial", "ids", "members")
    class Member(_message.Message):
        __slots__ = ("addresses", "neighbours")
        ADDRESSES_FIELD_NUMBER: _ClassVar[int]
        NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
        addresses: _containers.RepeatedScalarFieldContainer[str]
        neighbours: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, addresses: _Optional[_Iterable[str]] = ..., neighbours: _Optional[_Iterable[int]] = ...) -> None: ...
    ROOT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    root: int
    serial: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    members: _containers.RepeatedCompositeFieldContainer[OverlayPlan.Member]
    def __init__(self, root: _Optional[int] = ..., serial: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ..., members: _Optional[_Iterable[_Union[OverlayPlan.Member, _Mapping]]] = ...) -> None: ...
