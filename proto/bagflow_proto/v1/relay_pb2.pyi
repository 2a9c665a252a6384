from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from bagflow_proto.v1 import client_pb2 as _client_pb2
from bagflow_proto.v1 import home_pb2 as _home_pb2
from bagflow_proto.v1 import probe_pb2 as _probe_pb2
from bagflow_proto.v1 import software_pb2 as _software_pb2
from bagflow_proto.v1 import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BagRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BAG_ROLE_UNSPECIFIED: _ClassVar[BagRole]
    BAG_ROLE_KEEPER: _ClassVar[BagRole]
    BAG_ROLE_HOLDER: _ClassVar[BagRole]
    BAG_ROLE_FORGOTTEN: _ClassVar[BagRole]

class BlobRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BLOB_ROLE_UNSPECIFIED: _ClassVar[BlobRole]
    BLOB_ROLE_HAS: _ClassVar[BlobRole]
    BLOB_ROLE_LEADING: _ClassVar[BlobRole]
    BLOB_ROLE_CHOOSING: _ClassVar[BlobRole]
BAG_ROLE_UNSPECIFIED: BagRole
BAG_ROLE_KEEPER: BagRole
BAG_ROLE_HOLDER: BagRole
BAG_ROLE_FORGOTTEN: BagRole
BLOB_ROLE_UNSPECIFIED: BlobRole
BLOB_ROLE_HAS: BlobRole
BLOB_ROLE_LEADING: BlobRole
BLOB_ROLE_CHOOSING: BlobRole

class Relayed(_message.Message):
    __slots__ = ("id", "question", "answer")
    ID_FIELD_NUMBER: _ClassVar[int]
    QUESTION_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    id: int
    question: Question
    answer: Answer
    def __init__(self, id: _Optional[int] = ..., question: _Optional[_Union[Question, _Mapping]] = ..., answer: _Optional[_Union[Answer, _Mapping]] = ...) -> None: ...

class Question(_message.Message):
    __slots__ = ("onward", "back", "survey", "request", "touch", "find_bag", "list_bags", "describe", "find_blob", "get_blob", "find_task", "find_home", "ask_home", "find_snapshot", "find_sharers", "fetched_from_home", "count_tasks", "find_lacked", "values", "probe", "gate_calls")
    ONWARD_FIELD_NUMBER: _ClassVar[int]
    BACK_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    TOUCH_FIELD_NUMBER: _ClassVar[int]
    FIND_BAG_FIELD_NUMBER: _ClassVar[int]
    LIST_BAGS_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    FIND_BLOB_FIELD_NUMBER: _ClassVar[int]
    GET_BLOB_FIELD_NUMBER: _ClassVar[int]
    FIND_TASK_FIELD_NUMBER: _ClassVar[int]
    FIND_HOME_FIELD_NUMBER: _ClassVar[int]
    ASK_HOME_FIELD_NUMBER: _ClassVar[int]
    FIND_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    FIND_SHARERS_FIELD_NUMBER: _ClassVar[int]
    FETCHED_FROM_HOME_FIELD_NUMBER: _ClassVar[int]
    COUNT_TASKS_FIELD_NUMBER: _ClassVar[int]
    FIND_LACKED_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    GATE_CALLS_FIELD_NUMBER: _ClassVar[int]
    onward: _containers.RepeatedScalarFieldContainer[int]
    back: _containers.RepeatedScalarFieldContainer[int]
    survey: Survey
    request: _client_pb2.Request
    touch: Touch
    find_bag: str
    list_bags: _client_pb2.ListBags
    describe: _client_pb2.Nothing
    find_blob: FindBlob
    get_blob: _client_pb2.GetBlob
    find_task: _client_pb2.Request
    find_home: _home_pb2.HomeQuestion
    ask_home: _home_pb2.HomeQuestion
    find_snapshot: str
    find_sharers: _bag_pb2.Directory
    fetched_from_home: _bag_pb2.Blob
    count_tasks: str
    find_lacked: _software_pb2.PackageKeys
    values: _values_pb2.ValueOrder
    probe: _probe_pb2.Probes
    gate_calls: _client_pb2.Request
    def __init__(self, onward: _Optional[_Iterable[int]] = ..., back: _Optional[_Iterable[int]] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., request: _Optional[_Union[_client_pb2.Request, _Mapping]] = ..., touch: _Optional[_Union[Touch, _Mapping]] = ..., find_bag: _Optional[str] = ..., list_bags: _Optional[_Union[_client_pb2.ListBags, _Mapping]] = ..., describe: _Optional[_Union[_client_pb2.Nothing, _Mapping]] = ..., find_blob: _Optional[_Union[FindBlob, _Mapping]] = ..., get_blob: _Optional[_Union[_client_pb2.GetBlob, _Mapping]] = ..., find_task: _Optional[_Union[_client_pb2.Request, _Mapping]] = ..., find_home: _Optional[_Union[_home_pb2.HomeQuestion, _Mapping]] = ..., ask_home: _Optional[_Union[_home_pb2.HomeQuestion, _Mapping]] = ..., find_snapshot: _Optional[str] = ..., find_sharers: _Optional[_Union[_bag_pb2.Directory, _Mapping]] = ..., fetched_from_home: _Optional[_Union[_bag_pb2.Blob, _Mapping]] = ..., count_tasks: _Optional[str] = ..., find_lacked: _Optional[_Union[_software_pb2.PackageKeys, _Mapping]] = ..., values: _Optional[_Union[_values_pb2.ValueOrder, _Mapping]] = ..., probe: _Optional[_Union[_probe_pb2.Probes, _Mapping]] = ..., gate_calls: _Optional[_Union[_client_pb2.Request, _Mapping]] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("nonce", "budget_s", "max_rtt_s")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_S_FIELD_NUMBER: _ClassVar[int]
    MAX_RTT_S_FIELD_NUMBER: _ClassVar[int]
    nonce: int
    budget_s: float
    max_rtt_s: float
    def __init__(self, nonce: _Optional[int] = ..., budget_s: _Optional[float] = ..., max_rtt_s: _Optional[float] = ...) -> None: ...

class Answer(_message.Message):
    __slots__ = ("findings", "partial", "failure")
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    findings: _containers.RepeatedCompositeFieldContainer[Finding]
    partial: bool
    failure: _client_pb2.Failure
    def __init__(self, findings: _Optional[_Iterable[_Union[Finding, _Mapping]]] = ..., partial: bool = ..., failure: _Optional[_Union[_client_pb2.Failure, _Mapping]] = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ("path", "rtt_s", "decisive", "reply", "touch_again", "bag_role", "holdings", "peer", "blob_role", "data", "sighting", "home_answer", "snapshot", "sharing", "total", "lacked", "values", "readings", "started_calls")
    PATH_FIELD_NUMBER: _ClassVar[int]
    RTT_S_FIELD_NUMBER: _ClassVar[int]
    DECISIVE_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    TOUCH_AGAIN_FIELD_NUMBER: _ClassVar[int]
    BAG_ROLE_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    BLOB_ROLE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SIGHTING_FIELD_NUMBER: _ClassVar[int]
    HOME_ANSWER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SHARING_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    LACKED_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    STARTED_CALLS_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[int]
    rtt_s: float
    decisive: bool
    reply: _client_pb2.Reply
    touch_again: bool
    bag_role: BagRole
    holdings: Holdings
    peer: _client_pb2.Peer
    blob_role: BlobRole
    data: bytes
    sighting: _client_pb2.TaskSighting
    home_answer: _home_pb2.HomeAnswer
    snapshot: _bag_pb2.Retry
    sharing: Sharing
    total: int
    lacked: _software_pb2.PackageKeys
    values: _values_pb2.ValueReport
    readings: _probe_pb2.Readings
    started_calls: bytes
    def __init__(self, path: _Optional[_Iterable[int]] = ..., rtt_s: _Optional[float] = ..., decisive: bool = ..., reply: _Optional[_Union[_client_pb2.Reply, _Mapping]] = ..., touch_again: bool = ..., bag_role: _Optional[_Union[BagRole, str]] = ..., holdings: _Optional[_Union[Holdings, _Mapping]] = ..., peer: _Optional[_Union[_client_pb2.Peer, _Mapping]] = ..., blob_role: _Optional[_Union[BlobRole, str]] = ..., data: _Optional[bytes] = ..., sighting: _Optional[_Union[_client_pb2.TaskSighting, _Mapping]] = ..., home_answer: _Optional[_Union[_home_pb2.HomeAnswer, _Mapping]] = ..., snapshot: _Optional[_Union[_bag_pb2.Retry, _Mapping]] = ..., sharing: _Optional[_Union[Sharing, _Mapping]] = ..., total: _Optional[int] = ..., lacked: _Optional[_Union[_software_pb2.PackageKeys, _Mapping]] = ..., values: _Optional[_Union[_values_pb2.ValueReport, _Mapping]] = ..., readings: _Optional[_Union[_probe_pb2.Readings, _Mapping]] = ..., started_calls: _Optional[bytes] = ...) -> None: ...

class Touch(_message.Message):
    __slots__ = ("bag", "lease_s")
    BAG_FIELD_NUMBER: _ClassVar[int]
    LEASE_S_FIELD_NUMBER: _ClassVar[int]
    bag: str
    lease_s: float
    def __init__(self, bag: _Optional[str] = ..., lease_s: _Optional[float] = ...) -> None: ...

class Holdings(_message.Message):
    __slots__ = ("bags", "shares", "forgotten")
    class SharesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _client_pb2.Share
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_client_pb2.Share, _Mapping]] = ...) -> None: ...
    BAGS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    bags: _containers.RepeatedCompositeFieldContainer[_client_pb2.BagStatus]
    shares: _containers.MessageMap[str, _client_pb2.Share]
    forgotten: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, bags: _Optional[_Iterable[_Union[_client_pb2.BagStatus, _Mapping]]] = ..., shares: _Optional[_Mapping[str, _client_pb2.Share]] = ..., forgotten: _Optional[_Iterable[str]] = ...) -> None: ...

class Sharing(_message.Message):
    __slots__ = ("shares", "room_bytes")
    SHARES_FIELD_NUMBER: _ClassVar[int]
    ROOM_BYTES_FIELD_NUMBER: _ClassVar[int]
    shares: bool
    room_bytes: int
    def __init__(self, shares: bool = ..., room_bytes: _Optional[int] = ...) -> None: ...

class FindBlob(_message.Message):
    __slots__ = ("blob", "choosing", "suspects")
    BLOB_FIELD_NUMBER: _ClassVar[int]
    CHOOSING_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    blob: _bag_pb2.Blob
    choosing: bool
    suspects: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, blob: _Optional[_Union[_bag_pb2.Blob, _Mapping]] = ..., choosing: bool = ..., suspects: _Optional[_Iterable[int]] = ...) -> None: ...
