from bagflow_proto.v1 import agent_pb2 as _agent_pb2
from bagflow_proto.v1 import bag_pb2 as _bag_pb2
from bagflow_proto.v1 import browsing_pb2 as _browsing_pb2
from bagflow_proto.v1 import health_pb2 as _health_pb2
from bagflow_proto.v1 import home_pb2 as _home_pb2
from bagflow_proto.v1 import probe_pb2 as _probe_pb2
from bagflow_proto.v1 import software_pb2 as _software_pb2
from bagflow_proto.v1 import steps_pb2 as _steps_pb2
from bagflow_proto.v1 import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BagState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BAG_STATE_UNSPECIFIED: _ClassVar[BagState]
    BAG_STATE_RUNNING: _ClassVar[BagState]
    BAG_STATE_FINISHED: _ClassVar[BagState]
    BAG_STATE_CANCELLED: _ClassVar[BagState]
    BAG_STATE_INCOMPLETE: _ClassVar[BagState]
BAG_STATE_UNSPECIFIED: BagState
BAG_STATE_RUNNING: BagState
BAG_STATE_FINISHED: BagState
BAG_STATE_CANCELLED: BagState
BAG_STATE_INCOMPLETE: BagState

class Request(_message.Message):
    __slots__ = ("id", "bag", "greeting", "create", "append", "cancel", "retry", "forget", "forget_bags", "delivered", "watch", "read_rows", "search_tasks", "sample_runs", "list_bags", "list_peers", "put_blob", "get_blob", "find_task", "offer_home", "await_questions", "client_answer", "find_sharers", "find_lacked", "parent_news", "values", "find_hindrance", "probe", "gate_calls", "first_try", "first_append", "only_if_ended", "homes")
    ID_FIELD_NUMBER: _ClassVar[int]
    BAG_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    FORGET_BAGS_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    WATCH_FIELD_NUMBER: _ClassVar[int]
    READ_ROWS_FIELD_NUMBER: _ClassVar[int]
    SEARCH_TASKS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_RUNS_FIELD_NUMBER: _ClassVar[int]
    LIST_BAGS_FIELD_NUMBER: _ClassVar[int]
    LIST_PEERS_FIELD_NUMBER: _ClassVar[int]
    PUT_BLOB_FIELD_NUMBER: _ClassVar[int]
    GET_BLOB_FIELD_NUMBER: _ClassVar[int]
    FIND_TASK_FIELD_NUMBER: _ClassVar[int]
    OFFER_HOME_FIELD_NUMBER: _ClassVar[int]
    AWAIT_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ANSWER_FIELD_NUMBER: _ClassVar[int]
    FIND_SHARERS_FIELD_NUMBER: _ClassVar[int]
    FIND_LACKED_FIELD_NUMBER: _ClassVar[int]
    PARENT_NEWS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    FIND_HINDRANCE_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    GATE_CALLS_FIELD_NUMBER: _ClassVar[int]
    FIRST_TRY_FIELD_NUMBER: _ClassVar[int]
    FIRST_APPEND_FIELD_NUMBER: _ClassVar[int]
    ONLY_IF_ENDED_FIELD_NUMBER: _ClassVar[int]
    HOMES_FIELD_NUMBER: _ClassVar[int]
    id: int
    bag: str
    greeting: Greeting
    create: _bag_pb2.BagSpec
    append: Append
    cancel: Cancel
    retry: _bag_pb2.Retry
    forget: Nothing
    forget_bags: BagIds
    delivered: Nothing
    watch: Watch
    read_rows: ReadRows
    search_tasks: _browsing_pb2.SearchTasks
    sample_runs: _browsing_pb2.SampleRuns
    list_bags: ListBags
    list_peers: Nothing
    put_blob: PutBlob
    get_blob: GetBlob
    find_task: FindTask
    offer_home: Nothing
    await_questions: Nothing
    client_answer: ClientAnswer
    find_sharers: _bag_pb2.Directory
    find_lacked: _software_pb2.PackageKeys
    parent_news: _steps_pb2.ParentNews
    values: _values_pb2.ValueOrder
    find_hindrance: int
    probe: _probe_pb2.Probes
    gate_calls: int
    first_try: bool
    first_append: Append
    only_if_ended: bool
    homes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[int] = ..., bag: _Optional[str] = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ..., create: _Optional[_Union[_bag_pb2.BagSpec, _Mapping]] = ..., append: _Optional[_Union[Append, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., retry: _Optional[_Union[_bag_pb2.Retry, _Mapping]] = ..., forget: _Optional[_Union[Nothing, _Mapping]] = ..., forget_bags: _Optional[_Union[BagIds, _Mapping]] = ..., delivered: _Optional[_Union[Nothing, _Mapping]] = ..., watch: _Optional[_Union[Watch, _Mapping]] = ..., read_rows: _Optional[_Union[ReadRows, _Mapping]] = ..., search_tasks: _Optional[_Union[_browsing_pb2.SearchTasks, _Mapping]] = ..., sample_runs: _Optional[_Union[_browsing_pb2.SampleRuns, _Mapping]] = ..., list_bags: _Optional[_Union[ListBags, _Mapping]] = ..., list_peers: _Optional[_Union[Nothing, _Mapping]] = ..., put_blob: _Optional[_Union[PutBlob, _Mapping]] = ..., get_blob: _Optional[_Union[GetBlob, _Mapping]] = ..., find_task: _Optional[_Union[FindTask, _Mapping]] = ..., offer_home: _Optional[_Union[Nothing, _Mapping]] = ..., await_questions: _Optional[_Union[Nothing, _Mapping]] = ..., client_answer: _Optional[_Union[ClientAnswer, _Mapping]] = ..., find_sharers: _Optional[_Union[_bag_pb2.Directory, _Mapping]] = ..., find_lacked: _Optional[_Union[_software_pb2.PackageKeys, _Mapping]] = ..., parent_news: _Optional[_Union[_steps_pb2.ParentNews, _Mapping]] = ..., values: _Optional[_Union[_values_pb2.ValueOrder, _Mapping]] = ..., find_hindrance: _Optional[int] = ..., probe: _Optional[_Union[_probe_pb2.Probes, _Mapping]] = ..., gate_calls: _Optional[int] = ..., first_try: bool = ..., first_append: _Optional[_Union[Append, _Mapping]] = ..., only_if_ended: bool = ..., homes: _Optional[_Iterable[str]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "failure", "greeting", "status", "news", "rows", "found_tasks", "run_sample", "bags", "peers", "blob_chunk", "done", "sighting", "client_questions", "sharers", "lacked", "values", "hindrance", "readings", "started_calls")
    ID_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    NEWS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FOUND_TASKS_FIELD_NUMBER: _ClassVar[int]
    RUN_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    BLOB_CHUNK_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    SIGHTING_FIELD_NUMBER: _ClassVar[int]
    CLIENT_QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    SHARERS_FIELD_NUMBER: _ClassVar[int]
    LACKED_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    HINDRANCE_FIELD_NUMBER: _ClassVar[int]
    READINGS_FIELD_NUMBER: _ClassVar[int]
    STARTED_CALLS_FIELD_NUMBER: _ClassVar[int]
    id: int
    failure: Failure
    greeting: Greeting
    status: BagStatus
    news: News
    rows: Rows
    found_tasks: _browsing_pb2.FoundTasks
    run_sample: _browsing_pb2.RunSample
    bags: Bags
    peers: Peers
    blob_chunk: BlobChunk
    done: Nothing
    sighting: TaskSighting
    client_questions: ClientQuestions
    sharers: Sharers
    lacked: _software_pb2.PackageKeys
    values: _values_pb2.ValueReport
    hindrance: Hindrance
    readings: _probe_pb2.Readings
    started_calls: StartedCalls
    def __init__(self, id: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., greeting: _Optional[_Union[Greeting, _Mapping]] = ..., status: _Optional[_Union[BagStatus, _Mapping]] = ..., news: _Optional[_Union[News, _Mapping]] = ..., rows: _Optional[_Union[Rows, _Mapping]] = ..., found_tasks: _Optional[_Union[_browsing_pb2.FoundTasks, _Mapping]] = ..., run_sample: _Optional[_Union[_browsing_pb2.RunSample, _Mapping]] = ..., bags: _Optional[_Union[Bags, _Mapping]] = ..., peers: _Optional[_Union[Peers, _Mapping]] = ..., blob_chunk: _Optional[_Union[BlobChunk, _Mapping]] = ..., done: _Optional[_Union[Nothing, _Mapping]] = ..., sighting: _Optional[_Union[TaskSighting, _Mapping]] = ..., client_questions: _Optional[_Union[ClientQuestions, _Mapping]] = ..., sharers: _Optional[_Union[Sharers, _Mapping]] = ..., lacked: _Optional[_Union[_software_pb2.PackageKeys, _Mapping]] = ..., values: _Optional[_Union[_values_pb2.ValueReport, _Mapping]] = ..., hindrance: _Optional[_Union[Hindrance, _Mapping]] = ..., readings: _Optional[_Union[_probe_pb2.Readings, _Mapping]] = ..., started_calls: _Optional[_Union[StartedCalls, _Mapping]] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_INTERNAL: _ClassVar[Failure.Kind]
        KIND_REFUSED: _ClassVar[Failure.Kind]
        KIND_NOT_FOUND: _ClassVar[Failure.Kind]
        KIND_UNAVAILABLE: _ClassVar[Failure.Kind]
        KIND_STORAGE: _ClassVar[Failure.Kind]
    KIND_INTERNAL: Failure.Kind
    KIND_REFUSED: Failure.Kind
    KIND_NOT_FOUND: Failure.Kind
    KIND_UNAVAILABLE: Failure.Kind
    KIND_STORAGE: Failure.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: Failure.Kind
    message: str
    def __init__(self, kind: _Optional[_Union[Failure.Kind, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Greeting(_message.Message):
    __slots__ = ("protocol", "agent", "fallbacks")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    agent: _agent_pb2.AgentInfo
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol: _Optional[int] = ..., agent: _Optional[_Union[_agent_pb2.AgentInfo, _Mapping]] = ..., fallbacks: _Optional[_Iterable[str]] = ...) -> None: ...

class Append(_message.Message):
    __slots__ = ("tasks", "reused", "seal", "total")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    REUSED_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Task]
    reused: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Result]
    seal: _bag_pb2.Seal
    total: int
    def __init__(self, tasks: _Optional[_Iterable[_Union[_bag_pb2.Task, _Mapping]]] = ..., reused: _Optional[_Iterable[_Union[_bag_pb2.Result, _Mapping]]] = ..., seal: _Optional[_Union[_bag_pb2.Seal, _Mapping]] = ..., total: _Optional[int] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("tasks",)
    TASKS_FIELD_NUMBER: _ClassVar[int]
    tasks: bytes
    def __init__(self, tasks: _Optional[bytes] = ...) -> None: ...

class Watch(_message.Message):
    __slots__ = ("seen", "with_results", "keeps_open")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    WITH_RESULTS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_OPEN_FIELD_NUMBER: _ClassVar[int]
    seen: _bag_pb2.Version
    with_results: bool
    keeps_open: bool
    def __init__(self, seen: _Optional[_Union[_bag_pb2.Version, _Mapping]] = ..., with_results: bool = ..., keeps_open: bool = ...) -> None: ...

class News(_message.Message):
    __slots__ = ("seen", "status", "results", "cancelled", "skipped", "more", "storage_trouble")
    SEEN_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    STORAGE_TROUBLE_FIELD_NUMBER: _ClassVar[int]
    seen: _bag_pb2.Version
    status: BagStatus
    results: _containers.RepeatedCompositeFieldContainer[_bag_pb2.Result]
    cancelled: bytes
    skipped: bytes
    more: bool
    storage_trouble: str
    def __init__(self, seen: _Optional[_Union[_bag_pb2.Version, _Mapping]] = ..., status: _Optional[_Union[BagStatus, _Mapping]] = ..., results: _Optional[_Iterable[_Union[_bag_pb2.Result, _Mapping]]] = ..., cancelled: _Optional[bytes] = ..., skipped: _Optional[bytes] = ..., more: bool = ..., storage_trouble: _Optional[str] = ...) -> None: ...

class ReadRows(_message.Message):
    __slots__ = ("first", "last", "with_output", "only_failures")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    WITH_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    ONLY_FAILURES_FIELD_NUMBER: _ClassVar[int]
    first: int
    last: int
    with_output: bool
    only_failures: bool
    def __init__(self, first: _Optional[int] = ..., last: _Optional[int] = ..., with_output: bool = ..., only_failures: bool = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("task", "result", "recorded_unix_s")
    TASK_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    RECORDED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    task: _bag_pb2.Task
    result: _bag_pb2.Result
    recorded_unix_s: float
    def __init__(self, task: _Optional[_Union[_bag_pb2.Task, _Mapping]] = ..., result: _Optional[_Union[_bag_pb2.Result, _Mapping]] = ..., recorded_unix_s: _Optional[float] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("rows", "next")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    next: int
    def __init__(self, rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., next: _Optional[int] = ...) -> None: ...

class FindTask(_message.Message):
    __slots__ = ("task", "stream", "offset")
    class Stream(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STREAM_NONE: _ClassVar[FindTask.Stream]
        STREAM_STDOUT: _ClassVar[FindTask.Stream]
        STREAM_STDERR: _ClassVar[FindTask.Stream]
    STREAM_NONE: FindTask.Stream
    STREAM_STDOUT: FindTask.Stream
    STREAM_STDERR: FindTask.Stream
    TASK_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    task: int
    stream: FindTask.Stream
    offset: int
    def __init__(self, task: _Optional[int] = ..., stream: _Optional[_Union[FindTask.Stream, str]] = ..., offset: _Optional[int] = ...) -> None: ...

class TaskSighting(_message.Message):
    __slots__ = ("agent", "task", "running_s", "queued_ahead", "started_unix_s", "data")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    RUNNING_S_FIELD_NUMBER: _ClassVar[int]
    QUEUED_AHEAD_FIELD_NUMBER: _ClassVar[int]
    STARTED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    agent: str
    task: _bag_pb2.Task
    running_s: float
    queued_ahead: int
    started_unix_s: float
    data: bytes
    def __init__(self, agent: _Optional[str] = ..., task: _Optional[_Union[_bag_pb2.Task, _Mapping]] = ..., running_s: _Optional[float] = ..., queued_ahead: _Optional[int] = ..., started_unix_s: _Optional[float] = ..., data: _Optional[bytes] = ...) -> None: ...

class Hindrance(_message.Message):
    __slots__ = ("values", "bags", "parents", "root", "depth")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    BAGS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    ROOT_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[bytes]
    bags: _containers.RepeatedScalarFieldContainer[str]
    parents: _containers.RepeatedScalarFieldContainer[int]
    root: int
    depth: int
    def __init__(self, values: _Optional[_Iterable[bytes]] = ..., bags: _Optional[_Iterable[str]] = ..., parents: _Optional[_Iterable[int]] = ..., root: _Optional[int] = ..., depth: _Optional[int] = ...) -> None: ...

class StartedCalls(_message.Message):
    __slots__ = ("tasks", "is_partial")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    IS_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    tasks: bytes
    is_partial: bool
    def __init__(self, tasks: _Optional[bytes] = ..., is_partial: bool = ...) -> None: ...

class Sharers(_message.Message):
    __slots__ = ("are_all", "room_bytes")
    ARE_ALL_FIELD_NUMBER: _ClassVar[int]
    ROOM_BYTES_FIELD_NUMBER: _ClassVar[int]
    are_all: bool
    room_bytes: int
    def __init__(self, are_all: bool = ..., room_bytes: _Optional[int] = ...) -> None: ...

class ClientQuestions(_message.Message):
    __slots__ = ("questions",)
    class QuestionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _home_pb2.HomeQuestion
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_home_pb2.HomeQuestion, _Mapping]] = ...) -> None: ...
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    questions: _containers.MessageMap[int, _home_pb2.HomeQuestion]
    def __init__(self, questions: _Optional[_Mapping[int, _home_pb2.HomeQuestion]] = ...) -> None: ...

class ClientAnswer(_message.Message):
    __slots__ = ("key", "answer")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    key: int
    answer: _home_pb2.HomeAnswer
    def __init__(self, key: _Optional[int] = ..., answer: _Optional[_Union[_home_pb2.HomeAnswer, _Mapping]] = ...) -> None: ...

class BagIds(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class ListBags(_message.Message):
    __slots__ = ("with_running", "id_or_name", "id_start", "last_of")
    WITH_RUNNING_FIELD_NUMBER: _ClassVar[int]
    ID_OR_NAME_FIELD_NUMBER: _ClassVar[int]
    ID_START_FIELD_NUMBER: _ClassVar[int]
    LAST_OF_FIELD_NUMBER: _ClassVar[int]
    with_running: bool
    id_or_name: str
    id_start: str
    last_of: str
    def __init__(self, with_running: bool = ..., id_or_name: _Optional[str] = ..., id_start: _Optional[str] = ..., last_of: _Optional[str] = ...) -> None: ...

class Bags(_message.Message):
    __slots__ = ("bags",)
    BAGS_FIELD_NUMBER: _ClassVar[int]
    bags: _containers.RepeatedCompositeFieldContainer[BagStatus]
    def __init__(self, bags: _Optional[_Iterable[_Union[BagStatus, _Mapping]]] = ...) -> None: ...

class BagStatus(_message.Message):
    __slots__ = ("bag", "state", "term", "keeper", "copies", "total", "succeeded", "failed", "cancelled", "lost", "skipped", "blocked", "parents", "children", "round", "seal", "awaited_grantor", "created_unix_s", "eta_s", "ended_unix_s", "paused_agents", "health", "spec", "shares")
    class PausedAgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BAG_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    KEEPER_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    AWAITED_GRANTOR_FIELD_NUMBER: _ClassVar[int]
    CREATED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    ETA_S_FIELD_NUMBER: _ClassVar[int]
    ENDED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    PAUSED_AGENTS_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    bag: str
    state: BagState
    term: int
    keeper: str
    copies: _containers.RepeatedScalarFieldContainer[str]
    total: int
    succeeded: int
    failed: int
    cancelled: int
    lost: int
    skipped: int
    blocked: int
    parents: _containers.RepeatedCompositeFieldContainer[_steps_pb2.ParentStatus]
    children: int
    round: int
    seal: _bag_pb2.Seal
    awaited_grantor: str
    created_unix_s: float
    eta_s: float
    ended_unix_s: float
    paused_agents: _containers.ScalarMap[str, str]
    health: _health_pb2.BagHealth
    spec: _bag_pb2.BagSpec
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    def __init__(self, bag: _Optional[str] = ..., state: _Optional[_Union[BagState, str]] = ..., term: _Optional[int] = ..., keeper: _Optional[str] = ..., copies: _Optional[_Iterable[str]] = ..., total: _Optional[int] = ..., succeeded: _Optional[int] = ..., failed: _Optional[int] = ..., cancelled: _Optional[int] = ..., lost: _Optional[int] = ..., skipped: _Optional[int] = ..., blocked: _Optional[int] = ..., parents: _Optional[_Iterable[_Union[_steps_pb2.ParentStatus, _Mapping]]] = ..., children: _Optional[int] = ..., round: _Optional[int] = ..., seal: _Optional[_Union[_bag_pb2.Seal, _Mapping]] = ..., awaited_grantor: _Optional[str] = ..., created_unix_s: _Optional[float] = ..., eta_s: _Optional[float] = ..., ended_unix_s: _Optional[float] = ..., paused_agents: _Optional[_Mapping[str, str]] = ..., health: _Optional[_Union[_health_pb2.BagHealth, _Mapping]] = ..., spec: _Optional[_Union[_bag_pb2.BagSpec, _Mapping]] = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("agent", "running", "queued", "unfit", "paused", "running_tasks", "running_details", "fit_in_memory", "awaited_paths", "preparing")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    UNFIT_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_TASKS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_DETAILS_FIELD_NUMBER: _ClassVar[int]
    FIT_IN_MEMORY_FIELD_NUMBER: _ClassVar[int]
    AWAITED_PATHS_FIELD_NUMBER: _ClassVar[int]
    PREPARING_FIELD_NUMBER: _ClassVar[int]
    agent: str
    running: int
    queued: int
    unfit: str
    paused: bool
    running_tasks: bytes
    running_details: _containers.RepeatedCompositeFieldContainer[_health_pb2.RunningTask]
    fit_in_memory: int
    awaited_paths: _containers.RepeatedScalarFieldContainer[bytes]
    preparing: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, agent: _Optional[str] = ..., running: _Optional[int] = ..., queued: _Optional[int] = ..., unfit: _Optional[str] = ..., paused: bool = ..., running_tasks: _Optional[bytes] = ..., running_details: _Optional[_Iterable[_Union[_health_pb2.RunningTask, _Mapping]]] = ..., fit_in_memory: _Optional[int] = ..., awaited_paths: _Optional[_Iterable[bytes]] = ..., preparing: _Optional[_Iterable[str]] = ...) -> None: ...

class Peers(_message.Message):
    __slots__ = ("peers",)
    PEERS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    def __init__(self, peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("agent", "running", "queued", "load", "fetched_bytes", "links", "storage_trouble", "is_leaving")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    FETCHED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_TROUBLE_FIELD_NUMBER: _ClassVar[int]
    IS_LEAVING_FIELD_NUMBER: _ClassVar[int]
    agent: _agent_pb2.AgentInfo
    running: int
    queued: int
    load: float
    fetched_bytes: int
    links: _containers.RepeatedCompositeFieldContainer[PeerLink]
    storage_trouble: str
    is_leaving: bool
    def __init__(self, agent: _Optional[_Union[_agent_pb2.AgentInfo, _Mapping]] = ..., running: _Optional[int] = ..., queued: _Optional[int] = ..., load: _Optional[float] = ..., fetched_bytes: _Optional[int] = ..., links: _Optional[_Iterable[_Union[PeerLink, _Mapping]]] = ..., storage_trouble: _Optional[str] = ..., is_leaving: bool = ...) -> None: ...

class PeerLink(_message.Message):
    __slots__ = ("peer", "rtt_s", "tasks_per_s", "results_per_s")
    PEER_FIELD_NUMBER: _ClassVar[int]
    RTT_S_FIELD_NUMBER: _ClassVar[int]
    TASKS_PER_S_FIELD_NUMBER: _ClassVar[int]
    RESULTS_PER_S_FIELD_NUMBER: _ClassVar[int]
    peer: int
    rtt_s: float
    tasks_per_s: float
    results_per_s: float
    def __init__(self, peer: _Optional[int] = ..., rtt_s: _Optional[float] = ..., tasks_per_s: _Optional[float] = ..., results_per_s: _Optional[float] = ...) -> None: ...

class PutBlob(_message.Message):
    __slots__ = ("blob", "offset", "data")
    BLOB_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    blob: _bag_pb2.Blob
    offset: int
    data: bytes
    def __init__(self, blob: _Optional[_Union[_bag_pb2.Blob, _Mapping]] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class GetBlob(_message.Message):
    __slots__ = ("blob", "offset", "size_bytes")
    BLOB_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    blob: _bag_pb2.Blob
    offset: int
    size_bytes: int
    def __init__(self, blob: _Optional[_Union[_bag_pb2.Blob, _Mapping]] = ..., offset: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class BlobChunk(_message.Message):
    __slots__ = ("offset", "data")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    offset: int
    data: bytes
    def __init__(self, offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
