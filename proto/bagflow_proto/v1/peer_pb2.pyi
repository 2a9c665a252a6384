from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from bagflow_proto.v1 import gang_pb2 as _gang_pb2
from bagflow_proto.v1 import health_pb2 as _health_pb2
from bagflow_proto.v1 import overlay_pb2 as _overlay_pb2
from bagflow_proto.v1 import scheduling_pb2 as _scheduling_pb2
from bagflow_proto.v1 import steps_pb2 as _steps_pb2
from bagflow_proto.v1 import stock_pb2 as _stock_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("overlay", "beacons", "specs_wanted", "stock", "seeks", "roll_calls", "handovers", "handovers_taken", "loads", "reports", "letters", "room_queries", "inventories", "inventory_replies", "resting", "catalogue_digests")
    OVERLAY_FIELD_NUMBER: _ClassVar[int]
    BEACONS_FIELD_NUMBER: _ClassVar[int]
    SPECS_WANTED_FIELD_NUMBER: _ClassVar[int]
    STOCK_FIELD_NUMBER: _ClassVar[int]
    SEEKS_FIELD_NUMBER: _ClassVar[int]
    ROLL_CALLS_FIELD_NUMBER: _ClassVar[int]
    HANDOVERS_FIELD_NUMBER: _ClassVar[int]
    HANDOVERS_TAKEN_FIELD_NUMBER: _ClassVar[int]
    LOADS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    LETTERS_FIELD_NUMBER: _ClassVar[int]
    ROOM_QUERIES_FIELD_NUMBER: _ClassVar[int]
    INVENTORIES_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_REPLIES_FIELD_NUMBER: _ClassVar[int]
    RESTING_FIELD_NUMBER: _ClassVar[int]
    CATALOGUE_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    overlay: _containers.RepeatedCompositeFieldContainer[_overlay_pb2.OverlayMessage]
    beacons: _containers.RepeatedCompositeFieldContainer[Beacon]
    specs_wanted: _containers.RepeatedScalarFieldContainer[str]
    stock: _containers.RepeatedCompositeFieldContainer[_stock_pb2.StockNews]
    seeks: _containers.RepeatedCompositeFieldContainer[Seek]
    roll_calls: _containers.RepeatedCompositeFieldContainer[_steps_pb2.RollCall]
    handovers: _containers.RepeatedCompositeFieldContainer[Handover]
    handovers_taken: _containers.RepeatedScalarFieldContainer[int]
    loads: _containers.RepeatedCompositeFieldContainer[BagLoad]
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    letters: _containers.RepeatedCompositeFieldContainer[Letter]
    room_queries: _containers.RepeatedCompositeFieldContainer[_gang_pb2.RoomQuery]
    inventories: _containers.RepeatedCompositeFieldContainer[Inventory]
    inventory_replies: _containers.RepeatedCompositeFieldContainer[InventoryReply]
    resting: _containers.RepeatedScalarFieldContainer[str]
    catalogue_digests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, overlay: _Optional[_Iterable[_Union[_overlay_pb2.OverlayMessage, _Mapping]]] = ..., beacons: _Optional[_Iterable[_Union[Beacon, _Mapping]]] = ..., specs_wanted: _Optional[_Iterable[str]] = ..., stock: _Optional[_Iterable[_Union[_stock_pb2.StockNews, _Mapping]]] = ..., seeks: _Optional[_Iterable[_Union[Seek, _Mapping]]] = ..., roll_calls: _Optional[_Iterable[_Union[_steps_pb2.RollCall, _Mapping]]] = ..., handovers: _Optional[_Iterable[_Union[Handover, _Mapping]]] = ..., handovers_taken: _Optional[_Iterable[int]] = ..., loads: _Optional[_Iterable[_Union[BagLoad, _Mapping]]] = ..., reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., letters: _Optional[_Iterable[_Union[Letter, _Mapping]]] = ..., room_queries: _Optional[_Iterable[_Union[_gang_pb2.RoomQuery, _Mapping]]] = ..., inventories: _Optional[_Iterable[_Union[Inventory, _Mapping]]] = ..., inventory_replies: _Optional[_Iterable[_Union[InventoryReply, _Mapping]]] = ..., resting: _Optional[_Iterable[str]] = ..., catalogue_digests: _Optional[_Iterable[int]] = ...) -> None: ...

class Inventory(_message.Message):
    __slots__ = ("ticket", "bags", "digests")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    bags: _containers.RepeatedScalarFieldContainer[str]
    digests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ticket: _Optional[int] = ..., bags: _Optional[_Iterable[str]] = ..., digests: _Optional[_Iterable[int]] = ...) -> None: ...

class InventoryReply(_message.Message):
    __slots__ = ("ticket", "findings", "declines", "is_leaving")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    DECLINES_FIELD_NUMBER: _ClassVar[int]
    IS_LEAVING_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    findings: bytes
    declines: bool
    is_leaving: bool
    def __init__(self, ticket: _Optional[int] = ..., findings: _Optional[bytes] = ..., declines: bool = ..., is_leaving: bool = ...) -> None: ...

class Beacon(_message.Message):
    __slots__ = ("bag", "term", "keeper", "sequence", "path", "home_s", "forgotten", "progress", "knowledge", "is_waiting")
    BAG_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    KEEPER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    HOME_S_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    KNOWLEDGE_FIELD_NUMBER: _ClassVar[int]
    IS_WAITING_FIELD_NUMBER: _ClassVar[int]
    bag: str
    term: int
    keeper: int
    sequence: int
    path: _containers.RepeatedScalarFieldContainer[int]
    home_s: float
    forgotten: bool
    progress: Progress
    knowledge: int
    is_waiting: bool
    def __init__(self, bag: _Optional[str] = ..., term: _Optional[int] = ..., keeper: _Optional[int] = ..., sequence: _Optional[int] = ..., path: _Optional[_Iterable[int]] = ..., home_s: _Optional[float] = ..., forgotten: bool = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., knowledge: _Optional[int] = ..., is_waiting: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("spec", "settled", "retries", "unreleased", "awaits_grantor", "results_are_awaited", "forecast", "eta_s", "speed", "assurance", "issues", "is_cut_off", "gone", "tenure", "era", "barred", "is_unguarded", "has_line_behind", "fails_left", "norms")
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SETTLED_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    UNRELEASED_FIELD_NUMBER: _ClassVar[int]
    AWAITS_GRANTOR_FIELD_NUMBER: _ClassVar[int]
    RESULTS_ARE_AWAITED_FIELD_NUMBER: _ClassVar[int]
    FORECAST_FIELD_NUMBER: _ClassVar[int]
    ETA_S_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    ASSURANCE_FIELD_NUMBER: _ClassVar[int]
    ISSUES_FIELD_NUMBER: _ClassVar[int]
    IS_CUT_OFF_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    TENURE_FIELD_NUMBER: _ClassVar[int]
    ERA_FIELD_NUMBER: _ClassVar[int]
    BARRED_FIELD_NUMBER: _ClassVar[int]
    IS_UNGUARDED_FIELD_NUMBER: _ClassVar[int]
    HAS_LINE_BEHIND_FIELD_NUMBER: _ClassVar[int]
    FAILS_LEFT_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    spec: _bag_pb2.BagSpec
    settled: bytes
    retries: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Retry]
    unreleased: int
    awaits_grantor: bool
    results_are_awaited: bool
    forecast: Forecast
    eta_s: float
    speed: float
    assurance: Assurance
    issues: _containers.RepeatedCompositeFieldContainer[Issue]
    is_cut_off: bool
    gone: _containers.RepeatedScalarFieldContainer[int]
    tenure: int
    era: int
    barred: str
    is_unguarded: bool
    has_line_behind: bool
    fails_left: int
    norms: _health_pb2.Norms
    def __init__(self, spec: _Optional[_Union[_bag_pb2.BagSpec, _Mapping]] = ..., settled: _Optional[bytes] = ..., retries: _Optional[_Iterable[_Union[_bag_pb2.Retry, _Mapping]]] = ..., unreleased: _Optional[int] = ..., awaits_grantor: bool = ..., results_are_awaited: bool = ..., forecast: _Optional[_Union[Forecast, _Mapping]] = ..., eta_s: _Optional[float] = ..., speed: _Optional[float] = ..., assurance: _Optional[_Union[Assurance, _Mapping]] = ..., issues: _Optional[_Iterable[_Union[Issue, _Mapping]]] = ..., is_cut_off: bool = ..., gone: _Optional[_Iterable[int]] = ..., tenure: _Optional[int] = ..., era: _Optional[int] = ..., barred: _Optional[str] = ..., is_unguarded: bool = ..., has_line_behind: bool = ..., fails_left: _Optional[int] = ..., norms: _Optional[_Union[_health_pb2.Norms, _Mapping]] = ...) -> None: ...

class Assurance(_message.Message):
    __slots__ = ("sent_s", "doubted", "issue")
    SENT_S_FIELD_NUMBER: _ClassVar[int]
    DOUBTED_FIELD_NUMBER: _ClassVar[int]
    ISSUE_FIELD_NUMBER: _ClassVar[int]
    sent_s: float
    doubted: bytes
    issue: int
    def __init__(self, sent_s: _Optional[float] = ..., doubted: _Optional[bytes] = ..., issue: _Optional[int] = ...) -> None: ...

class Issue(_message.Message):
    __slots__ = ("issue", "tasks")
    ISSUE_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    issue: int
    tasks: bytes
    def __init__(self, issue: _Optional[int] = ..., tasks: _Optional[bytes] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("agent", "ledger", "running", "oldest_s", "typical_s", "name", "overdue", "is_slow", "own_failures", "launched")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    LEDGER_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    OLDEST_S_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_S_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OVERDUE_FIELD_NUMBER: _ClassVar[int]
    IS_SLOW_FIELD_NUMBER: _ClassVar[int]
    OWN_FAILURES_FIELD_NUMBER: _ClassVar[int]
    LAUNCHED_FIELD_NUMBER: _ClassVar[int]
    agent: int
    ledger: int
    running: bytes
    oldest_s: float
    typical_s: float
    name: str
    overdue: bytes
    is_slow: bool
    own_failures: int
    launched: bytes
    def __init__(self, agent: _Optional[int] = ..., ledger: _Optional[int] = ..., running: _Optional[bytes] = ..., oldest_s: _Optional[float] = ..., typical_s: _Optional[float] = ..., name: _Optional[str] = ..., overdue: _Optional[bytes] = ..., is_slow: bool = ..., own_failures: _Optional[int] = ..., launched: _Optional[bytes] = ...) -> None: ...

class Forecast(_message.Message):
    __slots__ = ("samples", "base", "margin", "terms")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    samples: int
    base: float
    margin: float
    terms: _containers.RepeatedCompositeFieldContainer[Term]
    def __init__(self, samples: _Optional[int] = ..., base: _Optional[float] = ..., margin: _Optional[float] = ..., terms: _Optional[_Iterable[_Union[Term, _Mapping]]] = ...) -> None: ...

class Term(_message.Message):
    __slots__ = ("trait", "scale", "centre", "slope", "keys", "effects")
    TRAIT_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    CENTRE_FIELD_NUMBER: _ClassVar[int]
    SLOPE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    EFFECTS_FIELD_NUMBER: _ClassVar[int]
    trait: int
    scale: float
    centre: float
    slope: float
    keys: _containers.RepeatedScalarFieldContainer[int]
    effects: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, trait: _Optional[int] = ..., scale: _Optional[float] = ..., centre: _Optional[float] = ..., slope: _Optional[float] = ..., keys: _Optional[_Iterable[int]] = ..., effects: _Optional[_Iterable[float]] = ...) -> None: ...

class Seek(_message.Message):
    __slots__ = ("bag", "nonce")
    BAG_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    bag: str
    nonce: int
    def __init__(self, bag: _Optional[str] = ..., nonce: _Optional[int] = ...) -> None: ...

class Handover(_message.Message):
    __slots__ = ("number", "bag", "tasks", "move", "followers")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BAG_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    MOVE_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    number: int
    bag: str
    tasks: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Task]
    move: _scheduling_pb2.Move
    followers: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Task]
    def __init__(self, number: _Optional[int] = ..., bag: _Optional[str] = ..., tasks: _Optional[_Iterable[_Union[_bag_pb2.Task, _Mapping]]] = ..., move: _Optional[_Union[_scheduling_pb2.Move, _Mapping]] = ..., followers: _Optional[_Iterable[_Union[_bag_pb2.Task, _Mapping]]] = ...) -> None: ...

class BagLoad(_message.Message):
    __slots__ = ("bag", "load", "shares_directory")
    BAG_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SHARES_DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    bag: str
    load: _scheduling_pb2.Load
    shares_directory: bool
    def __init__(self, bag: _Optional[str] = ..., load: _Optional[_Union[_scheduling_pb2.Load, _Mapping]] = ..., shares_directory: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("bag", "results", "claimed", "reissued", "activities", "gone", "returned")
    BAG_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    CLAIMED_FIELD_NUMBER: _ClassVar[int]
    REISSUED_FIELD_NUMBER: _ClassVar[int]
    ACTIVITIES_FIELD_NUMBER: _ClassVar[int]
    GONE_FIELD_NUMBER: _ClassVar[int]
    RETURNED_FIELD_NUMBER: _ClassVar[int]
    bag: str
    results: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Result]
    claimed: bytes
    reissued: bytes
    activities: _containers.RepeatedCompositeFieldContainer[Activity]
    gone: _containers.RepeatedScalarFieldContainer[int]
    returned: _containers.RepeatedCompositeFieldContainer[Issue]
    def __init__(self, bag: _Optional[str] = ..., results: _Optional[_Iterable[_Union[_bag_pb2.Result, _Mapping]]] = ..., claimed: _Optional[bytes] = ..., reissued: _Optional[bytes] = ..., activities: _Optional[_Iterable[_Union[Activity, _Mapping]]] = ..., gone: _Optional[_Iterable[int]] = ..., returned: _Optional[_Iterable[_Union[Issue, _Mapping]]] = ...) -> None: ...

class Letter(_message.Message):
    __slots__ = ("bag", "path", "sync", "permit_request", "permit_reply", "gang_message", "activity", "step_mail", "streak", "health", "swap_request", "swap_reply", "lacks_slot")
    BAG_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    PERMIT_REQUEST_FIELD_NUMBER: _ClassVar[int]
    PERMIT_REPLY_FIELD_NUMBER: _ClassVar[int]
    GANG_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    STEP_MAIL_FIELD_NUMBER: _ClassVar[int]
    STREAK_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    SWAP_REQUEST_FIELD_NUMBER: _ClassVar[int]
    SWAP_REPLY_FIELD_NUMBER: _ClassVar[int]
    LACKS_SLOT_FIELD_NUMBER: _ClassVar[int]
    bag: str
    path: _containers.RepeatedScalarFieldContainer[int]
    sync: Sync
    permit_request: PermitRequest
    permit_reply: PermitReply
    gang_message: _gang_pb2.GangMessage
    activity: Activity
    step_mail: _steps_pb2.StepMail
    streak: _health_pb2.Streak
    health: _health_pb2.HealthMessage
    swap_request: MarkerSwap
    swap_reply: MarkerSwap
    lacks_slot: bool
    def __init__(self, bag: _Optional[str] = ..., path: _Optional[_Iterable[int]] = ..., sync: _Optional[_Union[Sync, _Mapping]] = ..., permit_request: _Optional[_Union[PermitRequest, _Mapping]] = ..., permit_reply: _Optional[_Union[PermitReply, _Mapping]] = ..., gang_message: _Optional[_Union[_gang_pb2.GangMessage, _Mapping]] = ..., activity: _Optional[_Union[Activity, _Mapping]] = ..., step_mail: _Optional[_Union[_steps_pb2.StepMail, _Mapping]] = ..., streak: _Optional[_Union[_health_pb2.Streak, _Mapping]] = ..., health: _Optional[_Union[_health_pb2.HealthMessage, _Mapping]] = ..., swap_request: _Optional[_Union[MarkerSwap, _Mapping]] = ..., swap_reply: _Optional[_Union[MarkerSwap, _Mapping]] = ..., lacks_slot: bool = ...) -> None: ...

class MarkerSwap(_message.Message):
    __slots__ = ("directory", "old", "new", "token", "trouble", "is_unusable")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    OLD_FIELD_NUMBER: _ClassVar[int]
    NEW_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    IS_UNUSABLE_FIELD_NUMBER: _ClassVar[int]
    directory: _bag_pb2.Directory
    old: str
    new: str
    token: str
    trouble: str
    is_unusable: bool
    def __init__(self, directory: _Optional[_Union[_bag_pb2.Directory, _Mapping]] = ..., old: _Optional[str] = ..., new: _Optional[str] = ..., token: _Optional[str] = ..., trouble: _Optional[str] = ..., is_unusable: bool = ...) -> None: ...

class Sync(_message.Message):
    __slots__ = ("term", "role", "rank", "stored", "entries", "wants_reply", "ledger", "declines", "unreleased")
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ROLE_UNSPECIFIED: _ClassVar[Sync.Role]
        ROLE_VISITOR: _ClassVar[Sync.Role]
        ROLE_CATCHING_UP: _ClassVar[Sync.Role]
        ROLE_COPY: _ClassVar[Sync.Role]
        ROLE_SUCCESSOR: _ClassVar[Sync.Role]
        ROLE_SPARE: _ClassVar[Sync.Role]
    ROLE_UNSPECIFIED: Sync.Role
    ROLE_VISITOR: Sync.Role
    ROLE_CATCHING_UP: Sync.Role
    ROLE_COPY: Sync.Role
    ROLE_SUCCESSOR: Sync.Role
    ROLE_SPARE: Sync.Role
    TERM_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    WANTS_REPLY_FIELD_NUMBER: _ClassVar[int]
    LEDGER_FIELD_NUMBER: _ClassVar[int]
    DECLINES_FIELD_NUMBER: _ClassVar[int]
    UNRELEASED_FIELD_NUMBER: _ClassVar[int]
    term: int
    role: Sync.Role
    rank: int
    stored: _bag_pb2.Version
    entries: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Entry]
    wants_reply: bool
    ledger: int
    declines: bool
    unreleased: bytes
    def __init__(self, term: _Optional[int] = ..., role: _Optional[_Union[Sync.Role, str]] = ..., rank: _Optional[int] = ..., stored: _Optional[_Union[_bag_pb2.Version, _Mapping]] = ..., entries: _Optional[_Iterable[_Union[_bag_pb2.Entry, _Mapping]]] = ..., wants_reply: bool = ..., ledger: _Optional[int] = ..., declines: bool = ..., unreleased: _Optional[bytes] = ...) -> None: ...

class PermitRequest(_message.Message):
    __slots__ = ("ticket", "tasks", "alone", "reissued")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    REISSUED_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    tasks: bytes
    alone: bool
    reissued: bool
    def __init__(self, ticket: _Optional[int] = ..., tasks: _Optional[bytes] = ..., alone: bool = ..., reissued: bool = ...) -> None: ...

class PermitReply(_message.Message):
    __slots__ = ("ticket", "tasks", "issue")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    ISSUE_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    tasks: bytes
    issue: int
    def __init__(self, ticket: _Optional[int] = ..., tasks: _Optional[bytes] = ..., issue: _Optional[int] = ...) -> None: ...
