from bagflow_proto.v1 import inheritance_pb2 as _inheritance_pb2
from bagflow_proto.v1 import scheduling_pb2 as _scheduling_pb2
from bagflow_proto.v1 import steps_pb2 as _steps_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TaskState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TASK_STATE_UNSPECIFIED: _ClassVar[TaskState]
    TASK_STATE_SUCCEEDED: _ClassVar[TaskState]
    TASK_STATE_FAILED: _ClassVar[TaskState]
    TASK_STATE_LOST: _ClassVar[TaskState]
    TASK_STATE_CANCELLED: _ClassVar[TaskState]
    TASK_STATE_SKIPPED: _ClassVar[TaskState]
TASK_STATE_UNSPECIFIED: TaskState
TASK_STATE_SUCCEEDED: TaskState
TASK_STATE_FAILED: TaskState
TASK_STATE_LOST: TaskState
TASK_STATE_CANCELLED: TaskState
TASK_STATE_SKIPPED: TaskState

class Blob(_message.Message):
    __slots__ = ("digest", "size_bytes")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    size_bytes: int
    def __init__(self, digest: _Optional[bytes] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Data(_message.Message):
    __slots__ = ("inline", "blob", "remote", "pending", "files", "with_client")
    class Files(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FILES_UNWATCHED: _ClassVar[Data.Files]
        FILES_UNCHANGED: _ClassVar[Data.Files]
        FILES_CHANGED: _ClassVar[Data.Files]
    FILES_UNWATCHED: Data.Files
    FILES_UNCHANGED: Data.Files
    FILES_CHANGED: Data.Files
    INLINE_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    REMOTE_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    WITH_CLIENT_FIELD_NUMBER: _ClassVar[int]
    inline: bytes
    blob: Blob
    remote: RemoteBlob
    pending: bool
    files: Data.Files
    with_client: Blob
    def __init__(self, inline: _Optional[bytes] = ..., blob: _Optional[_Union[Blob, _Mapping]] = ..., remote: _Optional[_Union[RemoteBlob, _Mapping]] = ..., pending: bool = ..., files: _Optional[_Union[Data.Files, str]] = ..., with_client: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...

class RemoteBlob(_message.Message):
    __slots__ = ("blob", "holders")
    BLOB_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    blob: Blob
    holders: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, blob: _Optional[_Union[Blob, _Mapping]] = ..., holders: _Optional[_Iterable[int]] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("path", "mode", "blob", "kind", "inline", "mtime_ns", "size_bytes", "digest", "implied")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[File.Kind]
        KIND_REGULAR: _ClassVar[File.Kind]
        KIND_DIRECTORY: _ClassVar[File.Kind]
        KIND_LINK: _ClassVar[File.Kind]
        KIND_SPECIAL: _ClassVar[File.Kind]
        KIND_MISSING: _ClassVar[File.Kind]
    KIND_UNSPECIFIED: File.Kind
    KIND_REGULAR: File.Kind
    KIND_DIRECTORY: File.Kind
    KIND_LINK: File.Kind
    KIND_SPECIAL: File.Kind
    KIND_MISSING: File.Kind
    PATH_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    INLINE_FIELD_NUMBER: _ClassVar[int]
    MTIME_NS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    IMPLIED_FIELD_NUMBER: _ClassVar[int]
    path: bytes
    mode: int
    blob: Blob
    kind: File.Kind
    inline: bytes
    mtime_ns: int
    size_bytes: int
    digest: bytes
    implied: bool
    def __init__(self, path: _Optional[bytes] = ..., mode: _Optional[int] = ..., blob: _Optional[_Union[Blob, _Mapping]] = ..., kind: _Optional[_Union[File.Kind, str]] = ..., inline: _Optional[bytes] = ..., mtime_ns: _Optional[int] = ..., size_bytes: _Optional[int] = ..., digest: _Optional[bytes] = ..., implied: bool = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("after", "before", "appended", "was_read", "moved_from", "source", "real_path")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    APPENDED_FIELD_NUMBER: _ClassVar[int]
    WAS_READ_FIELD_NUMBER: _ClassVar[int]
    MOVED_FROM_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REAL_PATH_FIELD_NUMBER: _ClassVar[int]
    after: File
    before: File
    appended: bool
    was_read: bool
    moved_from: bytes
    source: File
    real_path: bytes
    def __init__(self, after: _Optional[_Union[File, _Mapping]] = ..., before: _Optional[_Union[File, _Mapping]] = ..., appended: bool = ..., was_read: bool = ..., moved_from: _Optional[bytes] = ..., source: _Optional[_Union[File, _Mapping]] = ..., real_path: _Optional[bytes] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("words", "columns", "directory", "inputs", "outputs", "program", "is_lacked", "is_piped", "is_streamed", "strict", "placeholders")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    IS_LACKED_FIELD_NUMBER: _ClassVar[int]
    IS_PIPED_FIELD_NUMBER: _ClassVar[int]
    IS_STREAMED_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    PLACEHOLDERS_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedScalarFieldContainer[bytes]
    columns: _containers.RepeatedScalarFieldContainer[str]
    directory: Directory
    inputs: _containers.RepeatedCompositeFieldContainer[File]
    outputs: _containers.RepeatedScalarFieldContainer[bytes]
    program: File
    is_lacked: bool
    is_piped: bool
    is_streamed: bool
    strict: bool
    placeholders: Placeholders
    def __init__(self, words: _Optional[_Iterable[bytes]] = ..., columns: _Optional[_Iterable[str]] = ..., directory: _Optional[_Union[Directory, _Mapping]] = ..., inputs: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., outputs: _Optional[_Iterable[bytes]] = ..., program: _Optional[_Union[File, _Mapping]] = ..., is_lacked: bool = ..., is_piped: bool = ..., is_streamed: bool = ..., strict: bool = ..., placeholders: _Optional[_Union[Placeholders, _Mapping]] = ...) -> None: ...

class Placeholders(_message.Message):
    __slots__ = ("replace", "plus", "task_count", "most_values", "repeats_words", "keeps_missing")
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    PLUS_FIELD_NUMBER: _ClassVar[int]
    TASK_COUNT_FIELD_NUMBER: _ClassVar[int]
    MOST_VALUES_FIELD_NUMBER: _ClassVar[int]
    REPEATS_WORDS_FIELD_NUMBER: _ClassVar[int]
    KEEPS_MISSING_FIELD_NUMBER: _ClassVar[int]
    replace: bytes
    plus: bool
    task_count: int
    most_values: int
    repeats_words: bool
    keeps_missing: bool
    def __init__(self, replace: _Optional[bytes] = ..., plus: bool = ..., task_count: _Optional[int] = ..., most_values: _Optional[int] = ..., repeats_words: bool = ..., keeps_missing: bool = ...) -> None: ...

class Directory(_message.Message):
    __slots__ = ("kind", "path", "fingerprint", "user_home")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_SUBMITTERS: _ClassVar[Directory.Kind]
        KIND_FIXED: _ClassVar[Directory.Kind]
        KIND_PRIVATE: _ClassVar[Directory.Kind]
    KIND_SUBMITTERS: Directory.Kind
    KIND_FIXED: Directory.Kind
    KIND_PRIVATE: Directory.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    USER_HOME_FIELD_NUMBER: _ClassVar[int]
    kind: Directory.Kind
    path: bytes
    fingerprint: bytes
    user_home: bytes
    def __init__(self, kind: _Optional[_Union[Directory.Kind, str]] = ..., path: _Optional[bytes] = ..., fingerprint: _Optional[bytes] = ..., user_home: _Optional[bytes] = ...) -> None: ...

class Calls(_message.Message):
    __slots__ = ("python", "setup", "directory", "first_bag")
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    FIRST_BAG_FIELD_NUMBER: _ClassVar[int]
    python: str
    setup: Data
    directory: Directory
    first_bag: str
    def __init__(self, python: _Optional[str] = ..., setup: _Optional[_Union[Data, _Mapping]] = ..., directory: _Optional[_Union[Directory, _Mapping]] = ..., first_bag: _Optional[str] = ...) -> None: ...

class Needs(_message.Message):
    __slots__ = ("cores", "memory_bytes", "gpus", "labels", "gpu_millionths", "resources")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CORES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    GPU_MILLIONTHS_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    cores: int
    memory_bytes: int
    gpus: int
    labels: _containers.ScalarMap[str, str]
    gpu_millionths: int
    resources: _containers.ScalarMap[str, int]
    def __init__(self, cores: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., gpus: _Optional[int] = ..., labels: _Optional[_Mapping[str, str]] = ..., gpu_millionths: _Optional[int] = ..., resources: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Flow(_message.Message):
    __slots__ = ("queue", "speed", "load", "latency")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    LATENCY_FIELD_NUMBER: _ClassVar[int]
    queue: float
    speed: float
    load: float
    latency: float
    def __init__(self, queue: _Optional[float] = ..., speed: _Optional[float] = ..., load: _Optional[float] = ..., latency: _Optional[float] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("kind", "flood", "steady", "endgame")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_ADAPTIVE: _ClassVar[Policy.Kind]
        KIND_VECTOR: _ClassVar[Policy.Kind]
    KIND_ADAPTIVE: Policy.Kind
    KIND_VECTOR: Policy.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    FLOOD_FIELD_NUMBER: _ClassVar[int]
    STEADY_FIELD_NUMBER: _ClassVar[int]
    ENDGAME_FIELD_NUMBER: _ClassVar[int]
    kind: Policy.Kind
    flood: Flow
    steady: Flow
    endgame: Flow
    def __init__(self, kind: _Optional[_Union[Policy.Kind, str]] = ..., flood: _Optional[_Union[Flow, _Mapping]] = ..., steady: _Optional[_Union[Flow, _Mapping]] = ..., endgame: _Optional[_Union[Flow, _Mapping]] = ...) -> None: ...

class Ranks(_message.Message):
    __slots__ = ("count", "pattern", "traffic_bytes_per_s", "link_threshold", "split_threshold")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    LINK_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    SPLIT_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    count: int
    pattern: str
    traffic_bytes_per_s: int
    link_threshold: float
    split_threshold: float
    def __init__(self, count: _Optional[int] = ..., pattern: _Optional[str] = ..., traffic_bytes_per_s: _Optional[int] = ..., link_threshold: _Optional[float] = ..., split_threshold: _Optional[float] = ...) -> None: ...

class Halt(_message.Message):
    __slots__ = ("counted", "stops_running")
    class Counted(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COUNTED_FAILURES: _ClassVar[Halt.Counted]
        COUNTED_SUCCESSES: _ClassVar[Halt.Counted]
        COUNTED_BOTH: _ClassVar[Halt.Counted]
    COUNTED_FAILURES: Halt.Counted
    COUNTED_SUCCESSES: Halt.Counted
    COUNTED_BOTH: Halt.Counted
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    STOPS_RUNNING_FIELD_NUMBER: _ClassVar[int]
    counted: Halt.Counted
    stops_running: bool
    def __init__(self, counted: _Optional[_Union[Halt.Counted, str]] = ..., stops_running: bool = ...) -> None: ...

class BagSpec(_message.Message):
    __slots__ = ("id", "name", "command", "calls", "env", "needs", "policy", "attempts", "timeout_s", "estimate_s", "max_running", "priority", "at_most_once", "speculate", "dies_with_client", "submitted_unix_s", "features", "ranks", "umask", "surroundings", "after", "software", "setup", "inheritance", "max_fails", "max_fails_percent", "halt", "delay_s", "submitter", "script")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    ENV_FIELD_NUMBER: _ClassVar[int]
    NEEDS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    ESTIMATE_S_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    AT_MOST_ONCE_FIELD_NUMBER: _ClassVar[int]
    SPECULATE_FIELD_NUMBER: _ClassVar[int]
    DIES_WITH_CLIENT_FIELD_NUMBER: _ClassVar[int]
    SUBMITTED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    UMASK_FIELD_NUMBER: _ClassVar[int]
    SURROUNDINGS_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    INHERITANCE_FIELD_NUMBER: _ClassVar[int]
    MAX_FAILS_FIELD_NUMBER: _ClassVar[int]
    MAX_FAILS_PERCENT_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    DELAY_S_FIELD_NUMBER: _ClassVar[int]
    SUBMITTER_FIELD_NUMBER: _ClassVar[int]
    SCRIPT_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    command: Command
    calls: Calls
    env: _containers.RepeatedScalarFieldContainer[bytes]
    needs: Needs
    policy: Policy
    attempts: int
    timeout_s: float
    estimate_s: float
    max_running: int
    priority: int
    at_most_once: bool
    speculate: bool
    dies_with_client: bool
    submitted_unix_s: float
    features: _containers.RepeatedScalarFieldContainer[str]
    ranks: Ranks
    umask: int
    surroundings: Surroundings
    after: _containers.RepeatedCompositeFieldContainer[_steps_pb2.Parent]
    software: Software
    setup: SetupLine
    inheritance: _inheritance_pb2.Inheritance
    max_fails: int
    max_fails_percent: float
    halt: Halt
    delay_s: float
    submitter: str
    script: bytes
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., command: _Optional[_Union[Command, _Mapping]] = ..., calls: _Optional[_Union[Calls, _Mapping]] = ..., env: _Optional[_Iterable[bytes]] = ..., needs: _Optional[_Union[Needs, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., attempts: _Optional[int] = ..., timeout_s: _Optional[float] = ..., estimate_s: _Optional[float] = ..., max_running: _Optional[int] = ..., priority: _Optional[int] = ..., at_most_once: bool = ..., speculate: bool = ..., dies_with_client: bool = ..., submitted_unix_s: _Optional[float] = ..., features: _Optional[_Iterable[str]] = ..., ranks: _Optional[_Union[Ranks, _Mapping]] = ..., umask: _Optional[int] = ..., surroundings: _Optional[_Union[Surroundings, _Mapping]] = ..., after: _Optional[_Iterable[_Union[_steps_pb2.Parent, _Mapping]]] = ..., software: _Optional[_Union[Software, _Mapping]] = ..., setup: _Optional[_Union[SetupLine, _Mapping]] = ..., inheritance: _Optional[_Union[_inheritance_pb2.Inheritance, _Mapping]] = ..., max_fails: _Optional[int] = ..., max_fails_percent: _Optional[float] = ..., halt: _Optional[_Union[Halt, _Mapping]] = ..., delay_s: _Optional[float] = ..., submitter: _Optional[str] = ..., script: _Optional[bytes] = ...) -> None: ...

class Software(_message.Message):
    __slots__ = ("kind", "prefix", "python", "executable", "base_executable", "machine", "sites", "libraries", "sources", "variables")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_SYSTEM: _ClassVar[Software.Kind]
        KIND_VIRTUAL: _ClassVar[Software.Kind]
        KIND_CONDA: _ClassVar[Software.Kind]
    KIND_SYSTEM: Software.Kind
    KIND_VIRTUAL: Software.Kind
    KIND_CONDA: Software.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    PYTHON_FIELD_NUMBER: _ClassVar[int]
    EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    BASE_EXECUTABLE_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    LIBRARIES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    kind: Software.Kind
    prefix: Directory
    python: str
    executable: bytes
    base_executable: bytes
    machine: str
    sites: _containers.RepeatedCompositeFieldContainer[Directory]
    libraries: _containers.RepeatedCompositeFieldContainer[Directory]
    sources: _containers.RepeatedCompositeFieldContainer[Directory]
    variables: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, kind: _Optional[_Union[Software.Kind, str]] = ..., prefix: _Optional[_Union[Directory, _Mapping]] = ..., python: _Optional[str] = ..., executable: _Optional[bytes] = ..., base_executable: _Optional[bytes] = ..., machine: _Optional[str] = ..., sites: _Optional[_Iterable[_Union[Directory, _Mapping]]] = ..., libraries: _Optional[_Iterable[_Union[Directory, _Mapping]]] = ..., sources: _Optional[_Iterable[_Union[Directory, _Mapping]]] = ..., variables: _Optional[_Iterable[bytes]] = ...) -> None: ...

class SetupLine(_message.Message):
    __slots__ = ("line", "files")
    LINE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    line: bytes
    files: _containers.RepeatedCompositeFieldContainer[File]
    def __init__(self, line: _Optional[bytes] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ...) -> None: ...

class Surroundings(_message.Message):
    __slots__ = ("variables", "has_locale", "time_zone", "time_zone_rule", "active_prefix", "functions")
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    HAS_LOCALE_FIELD_NUMBER: _ClassVar[int]
    TIME_ZONE_FIELD_NUMBER: _ClassVar[int]
    TIME_ZONE_RULE_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_PREFIX_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedScalarFieldContainer[bytes]
    has_locale: bool
    time_zone: str
    time_zone_rule: str
    active_prefix: bytes
    functions: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, variables: _Optional[_Iterable[bytes]] = ..., has_locale: bool = ..., time_zone: _Optional[str] = ..., time_zone_rule: _Optional[str] = ..., active_prefix: _Optional[bytes] = ..., functions: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("number", "values", "inputs", "identity", "outside", "after", "input_values", "stdin", "keeps_stdin", "lacks_client", "parent_values", "round", "failures", "suspicion", "permitted", "route", "last_move", "issue", "reissued", "starts", "avoid", "detours", "races", "is_rival", "origin", "memory_kills")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    OUTSIDE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    INPUT_VALUES_FIELD_NUMBER: _ClassVar[int]
    STDIN_FIELD_NUMBER: _ClassVar[int]
    KEEPS_STDIN_FIELD_NUMBER: _ClassVar[int]
    LACKS_CLIENT_FIELD_NUMBER: _ClassVar[int]
    PARENT_VALUES_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    SUSPICION_FIELD_NUMBER: _ClassVar[int]
    PERMITTED_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    LAST_MOVE_FIELD_NUMBER: _ClassVar[int]
    ISSUE_FIELD_NUMBER: _ClassVar[int]
    REISSUED_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    AVOID_FIELD_NUMBER: _ClassVar[int]
    DETOURS_FIELD_NUMBER: _ClassVar[int]
    RACES_FIELD_NUMBER: _ClassVar[int]
    IS_RIVAL_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    MEMORY_KILLS_FIELD_NUMBER: _ClassVar[int]
    number: int
    values: _containers.RepeatedScalarFieldContainer[bytes]
    inputs: _containers.RepeatedCompositeFieldContainer[File]
    identity: bytes
    outside: _containers.RepeatedCompositeFieldContainer[Directory]
    after: _containers.RepeatedScalarFieldContainer[int]
    input_values: _containers.RepeatedCompositeFieldContainer[Data]
    stdin: Data
    keeps_stdin: bool
    lacks_client: bool
    parent_values: _containers.RepeatedCompositeFieldContainer[Data]
    round: int
    failures: int
    suspicion: int
    permitted: bool
    route: _containers.RepeatedScalarFieldContainer[str]
    last_move: _scheduling_pb2.Move
    issue: int
    reissued: bool
    starts: int
    avoid: _containers.RepeatedScalarFieldContainer[int]
    detours: int
    races: int
    is_rival: bool
    origin: int
    memory_kills: int
    def __init__(self, number: _Optional[int] = ..., values: _Optional[_Iterable[bytes]] = ..., inputs: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., identity: _Optional[bytes] = ..., outside: _Optional[_Iterable[_Union[Directory, _Mapping]]] = ..., after: _Optional[_Iterable[int]] = ..., input_values: _Optional[_Iterable[_Union[Data, _Mapping]]] = ..., stdin: _Optional[_Union[Data, _Mapping]] = ..., keeps_stdin: bool = ..., lacks_client: bool = ..., parent_values: _Optional[_Iterable[_Union[Data, _Mapping]]] = ..., round: _Optional[int] = ..., failures: _Optional[int] = ..., suspicion: _Optional[int] = ..., permitted: bool = ..., route: _Optional[_Iterable[str]] = ..., last_move: _Optional[_Union[_scheduling_pb2.Move, _Mapping]] = ..., issue: _Optional[int] = ..., reissued: bool = ..., starts: _Optional[int] = ..., avoid: _Optional[_Iterable[int]] = ..., detours: _Optional[int] = ..., races: _Optional[int] = ..., is_rival: bool = ..., origin: _Optional[int] = ..., memory_kills: _Optional[int] = ...) -> None: ...

class JoinedTasks(_message.Message):
    __slots__ = ("inputs", "stdins")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    STDINS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[bytes]
    stdins: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, inputs: _Optional[_Iterable[bytes]] = ..., stdins: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("task", "state", "exit_code", "signal", "error", "agent", "attempt", "started_unix_s", "seconds", "max_rss_bytes", "stdout", "stderr", "stdin", "value", "files", "private_directory", "reused", "round", "route", "last_move", "ranks", "rank", "memory_bytes", "is_out_of_memory", "changes", "footprint", "is_isolated", "inputs_digest", "inherited", "starts", "parents_fingerprint", "lost_values", "software", "issue", "sample")
    TASK_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    EXIT_CODE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    STARTED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_RSS_BYTES_FIELD_NUMBER: _ClassVar[int]
    STDOUT_FIELD_NUMBER: _ClassVar[int]
    STDERR_FIELD_NUMBER: _ClassVar[int]
    STDIN_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    PRIVATE_DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    REUSED_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    LAST_MOVE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_OUT_OF_MEMORY_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    FOOTPRINT_FIELD_NUMBER: _ClassVar[int]
    IS_ISOLATED_FIELD_NUMBER: _ClassVar[int]
    INPUTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    INHERITED_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LOST_VALUES_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    ISSUE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    task: int
    state: TaskState
    exit_code: int
    signal: int
    error: str
    agent: str
    attempt: int
    started_unix_s: float
    seconds: float
    max_rss_bytes: int
    stdout: Data
    stderr: Data
    stdin: Blob
    value: Data
    files: _containers.RepeatedCompositeFieldContainer[File]
    private_directory: bool
    reused: bool
    round: int
    route: _containers.RepeatedScalarFieldContainer[str]
    last_move: _scheduling_pb2.Move
    ranks: _containers.RepeatedCompositeFieldContainer[Result]
    rank: int
    memory_bytes: int
    is_out_of_memory: bool
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    footprint: Footprint
    is_isolated: bool
    inputs_digest: bytes
    inherited: _containers.RepeatedCompositeFieldContainer[_inheritance_pb2.InheritedResults]
    starts: int
    parents_fingerprint: int
    lost_values: _containers.RepeatedScalarFieldContainer[bytes]
    software: bytes
    issue: int
    sample: Sample
    def __init__(self, task: _Optional[int] = ..., state: _Optional[_Union[TaskState, str]] = ..., exit_code: _Optional[int] = ..., signal: _Optional[int] = ..., error: _Optional[str] = ..., agent: _Optional[str] = ..., attempt: _Optional[int] = ..., started_unix_s: _Optional[float] = ..., seconds: _Optional[float] = ..., max_rss_bytes: _Optional[int] = ..., stdout: _Optional[_Union[Data, _Mapping]] = ..., stderr: _Optional[_Union[Data, _Mapping]] = ..., stdin: _Optional[_Union[Blob, _Mapping]] = ..., value: _Optional[_Union[Data, _Mapping]] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., private_directory: bool = ..., reused: bool = ..., round: _Optional[int] = ..., route: _Optional[_Iterable[str]] = ..., last_move: _Optional[_Union[_scheduling_pb2.Move, _Mapping]] = ..., ranks: _Optional[_Iterable[_Union[Result, _Mapping]]] = ..., rank: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., is_out_of_memory: bool = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., footprint: _Optional[_Union[Footprint, _Mapping]] = ..., is_isolated: bool = ..., inputs_digest: _Optional[bytes] = ..., inherited: _Optional[_Iterable[_Union[_inheritance_pb2.InheritedResults, _Mapping]]] = ..., starts: _Optional[int] = ..., parents_fingerprint: _Optional[int] = ..., lost_values: _Optional[_Iterable[bytes]] = ..., software: _Optional[bytes] = ..., issue: _Optional[int] = ..., sample: _Optional[_Union[Sample, _Mapping]] = ...) -> None: ...

class Footprint(_message.Message):
    __slots__ = ("read", "written", "common", "host")
    READ_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    COMMON_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    read: _containers.RepeatedCompositeFieldContainer[File]
    written: _containers.RepeatedCompositeFieldContainer[Change]
    common: Blob
    host: str
    def __init__(self, read: _Optional[_Iterable[_Union[File, _Mapping]]] = ..., written: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., common: _Optional[_Union[Blob, _Mapping]] = ..., host: _Optional[str] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("keys", "numbers", "speed", "running")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[int]
    numbers: _containers.RepeatedScalarFieldContainer[float]
    speed: float
    running: int
    def __init__(self, keys: _Optional[_Iterable[int]] = ..., numbers: _Optional[_Iterable[float]] = ..., speed: _Optional[float] = ..., running: _Optional[int] = ...) -> None: ...

class Stamp(_message.Message):
    __slots__ = ("term", "keeper", "number")
    TERM_FIELD_NUMBER: _ClassVar[int]
    KEEPER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    term: int
    keeper: int
    number: int
    def __init__(self, term: _Optional[int] = ..., keeper: _Optional[int] = ..., number: _Optional[int] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("stamps",)
    STAMPS_FIELD_NUMBER: _ClassVar[int]
    stamps: _containers.RepeatedCompositeFieldContainer[Stamp]
    def __init__(self, stamps: _Optional[_Iterable[_Union[Stamp, _Mapping]]] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("head", "body")
    HEAD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    head: Head
    body: bytes
    def __init__(self, head: _Optional[_Union[Head, _Mapping]] = ..., body: _Optional[bytes] = ...) -> None: ...

class Body(_message.Message):
    __slots__ = ("tasks", "results")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    results: _containers.RepeatedCompositeFieldContainer[Result]
    def __init__(self, tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ...) -> None: ...

class EncodedBody(_message.Message):
    __slots__ = ("tasks", "results")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedScalarFieldContainer[bytes]
    results: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, tasks: _Optional[_Iterable[bytes]] = ..., results: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Head(_message.Message):
    __slots__ = ("stamp", "round", "recorded_unix_s", "spec", "total", "horizon", "succeeded", "failed", "lost", "cancelled", "permitted", "permitted_alone", "skipped", "dependent", "voided", "blobs", "seal", "abandoned", "stopped", "retry", "grantor", "parent_news", "children", "delivered", "delivered_age_s", "paused_agents")
    class PausedAgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    STAMP_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    RECORDED_UNIX_S_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    HORIZON_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    PERMITTED_FIELD_NUMBER: _ClassVar[int]
    PERMITTED_ALONE_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    DEPENDENT_FIELD_NUMBER: _ClassVar[int]
    VOIDED_FIELD_NUMBER: _ClassVar[int]
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    GRANTOR_FIELD_NUMBER: _ClassVar[int]
    PARENT_NEWS_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_AGE_S_FIELD_NUMBER: _ClassVar[int]
    PAUSED_AGENTS_FIELD_NUMBER: _ClassVar[int]
    stamp: Stamp
    round: int
    recorded_unix_s: float
    spec: BagSpec
    total: int
    horizon: int
    succeeded: bytes
    failed: bytes
    lost: bytes
    cancelled: bytes
    permitted: bytes
    permitted_alone: bytes
    skipped: bytes
    dependent: bytes
    voided: bytes
    blobs: _containers.RepeatedCompositeFieldContainer[Blob]
    seal: Seal
    abandoned: bool
    stopped: bool
    retry: Retry
    grantor: Grantor
    parent_news: _containers.RepeatedCompositeFieldContainer[_steps_pb2.ParentNews]
    children: _containers.RepeatedCompositeFieldContainer[_steps_pb2.Child]
    delivered: bool
    delivered_age_s: int
    paused_agents: _containers.ScalarMap[str, str]
    def __init__(self, stamp: _Optional[_Union[Stamp, _Mapping]] = ..., round: _Optional[int] = ..., recorded_unix_s: _Optional[float] = ..., spec: _Optional[_Union[BagSpec, _Mapping]] = ..., total: _Optional[int] = ..., horizon: _Optional[int] = ..., succeeded: _Optional[bytes] = ..., failed: _Optional[bytes] = ..., lost: _Optional[bytes] = ..., cancelled: _Optional[bytes] = ..., permitted: _Optional[bytes] = ..., permitted_alone: _Optional[bytes] = ..., skipped: _Optional[bytes] = ..., dependent: _Optional[bytes] = ..., voided: _Optional[bytes] = ..., blobs: _Optional[_Iterable[_Union[Blob, _Mapping]]] = ..., seal: _Optional[_Union[Seal, _Mapping]] = ..., abandoned: bool = ..., stopped: bool = ..., retry: _Optional[_Union[Retry, _Mapping]] = ..., grantor: _Optional[_Union[Grantor, _Mapping]] = ..., parent_news: _Optional[_Iterable[_Union[_steps_pb2.ParentNews, _Mapping]]] = ..., children: _Optional[_Iterable[_Union[_steps_pb2.Child, _Mapping]]] = ..., delivered: bool = ..., delivered_age_s: _Optional[int] = ..., paused_agents: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Seal(_message.Message):
    __slots__ = ("fingerprint", "snapshot")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    fingerprint: bytes
    snapshot: _containers.RepeatedCompositeFieldContainer[Blob]
    def __init__(self, fingerprint: _Optional[bytes] = ..., snapshot: _Optional[_Iterable[_Union[Blob, _Mapping]]] = ...) -> None: ...

class Retry(_message.Message):
    __slots__ = ("round", "tasks", "timeout_s", "memory_bytes", "snapshot", "succeeded_before", "only_snapshot", "is_revival", "is_implied")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_BEFORE_FIELD_NUMBER: _ClassVar[int]
    ONLY_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    IS_REVIVAL_FIELD_NUMBER: _ClassVar[int]
    IS_IMPLIED_FIELD_NUMBER: _ClassVar[int]
    round: int
    tasks: bytes
    timeout_s: float
    memory_bytes: int
    snapshot: _containers.RepeatedCompositeFieldContainer[Blob]
    succeeded_before: int
    only_snapshot: bool
    is_revival: bool
    is_implied: bool
    def __init__(self, round: _Optional[int] = ..., tasks: _Optional[bytes] = ..., timeout_s: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., snapshot: _Optional[_Iterable[_Union[Blob, _Mapping]]] = ..., succeeded_before: _Optional[int] = ..., only_snapshot: bool = ..., is_revival: bool = ..., is_implied: bool = ...) -> None: ...

class Grantor(_message.Message):
    __slots__ = ("generation", "ledger", "name")
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    LEDGER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    generation: int
    ledger: int
    name: str
    def __init__(self, generation: _Optional[int] = ..., ledger: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...
