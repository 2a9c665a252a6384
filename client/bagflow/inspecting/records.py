"""The public records, whose attributes are the fields of `--json`, and how they are made from messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from bagflow.errors import Error
from bagflow.inspecting.origin import command_of, directory_of
from bagflow_common.failure_limit import is_halted
from bagflow_common.templates.command import named_values
from bagflow_proto.v1 import bag_pb2, client_pb2

_BAG_STATES = {number: name.removeprefix("BAG_STATE_").lower() for name, number in client_pb2.BagState.items()}
TASK_STATES = {number: name.removeprefix("TASK_STATE_").lower() for name, number in bag_pb2.TaskState.items()}


@dataclass(frozen=True, slots=True)
class Status:
    """A bag and its counts. `pending` counts every unfinished task, also those `running` or `blocked`."""

    bag: str
    name: str | None
    state: str  # running, finished, cancelled or incomplete
    keeper: str | None
    copies: list[str]
    total: int
    pending: int
    running: int
    blocked: int  # they wait for a parent
    succeeded: int
    failed: int
    cancelled: int
    lost: int
    skipped: int  # a parent did not succeed
    eta_s: float | None  # until it ends, if that can be told
    after: list[str]  # the ids of the bags that it waits for
    halted: bool  # --max-fails has kept tasks from starting
    submitted: float  # Unix time
    submitter: str | None  # USER@HOST
    command: str | None  # or the name of an Executor's script
    directory: str | None


@dataclass(frozen=True, slots=True)
class Result:
    """A finished task. A field that does not apply is None."""

    task: int
    values: dict[str, str]  # by column name or source number; os.fsencode gives the exact bytes
    state: str  # succeeded, failed, cancelled, lost or skipped
    exit_code: int | None
    signal: int | None
    error: str | None
    agent: str | None
    attempt: int | None
    started: float | None  # Unix time
    seconds: float | None
    max_rss_bytes: int | None
    starts: int | None  # how often it is known to have started


@dataclass(frozen=True, slots=True)
class RunningTask:
    """A task that has started and not ended."""

    task: int
    values: dict[str, str]
    agent: str
    seconds: float  # so far
    overdue: bool  # it has run for far longer than the bag's other tasks


@dataclass(frozen=True, slots=True)
class Peer:
    """An agent. One that only dials out has no address."""

    name: str
    address: str | None
    slots: int
    running: int
    queued: int
    speed: float
    load: float  # the share of its cores that other programs use
    labels: dict[str, str]
    fetched_bytes: int
    memory_bytes: int
    gpus: int
    resources: dict[str, int]


@dataclass(frozen=True, slots=True)
class Link:
    """A link of the overlay, between the agents named `a` and `b`."""

    a: str
    b: str
    rtt_ms: float


@dataclass(frozen=True, slots=True)
class Obstacle:
    """One reason why tasks wait. Programs should go by `kind`, since the wording may change."""

    kind: str
    message: str
    advice: str


@dataclass(frozen=True, slots=True)
class Example:
    """A failed task that stands for `count` with much the same last line of standard error."""

    task: int
    agent: str | None
    command: str | None
    last_words: str | None
    count: int


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """The tasks that failed, were lost or were skipped for one cause."""

    state: str
    cause: str
    count: int
    first_tasks: list[int]
    agents: dict[str, int]  # how many on each, most first
    examples: list[Example]
    advice: str


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why a bag's tasks wait, and why they failed."""

    status: Status
    obstacles: list[Obstacle]
    failures: list[FailureGroup]  # the largest, largest first
    other_failures: int


@dataclass(frozen=True, slots=True)
class Move:
    """What the giver knew when it handed a task on."""

    giver: str
    taker: str
    phase: str | None  # flood, steady or endgame
    giver_queued: int
    taker_queued: int
    giver_finish_s: float | None  # when the giver would have been done, had it kept its queue
    taker_finish_s: float | None  # when the taker would be, with what it was given
    rtt_ms: float


@dataclass(frozen=True, slots=True)
class TaskExplanation:
    """Where a task ran or waits, and how it came there."""

    task: int
    state: str  # that of a Result, or running, queued, blocked, or waiting if no agent has it yet
    command: str | None
    agent: str | None
    attempt: int | None
    seconds: float | None  # so far, if it is running
    reused: bool
    queued_ahead: int | None
    route: list[str]  # the agents that had it, ending with `agent`
    last_move: Move | None
    cause: str | None
    last_words: str | None
    advice: str | None
    obstacles: list[Obstacle]


@dataclass(frozen=True, slots=True)
class Timing:
    """When a task ran and when the keeper recorded its result, in seconds since the bag's submission."""

    task: int
    agent: str
    started: float
    finished: float
    recorded: float


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a bag has come, for a progress bar."""

    status: Status
    reused: int  # finished tasks whose results came from an earlier bag, and so say nothing about the rate
    obstacles: list[Obstacle]  # only those that waiting will not clear
    earlier: Status | None = None  # the first of the steps before it that still runs


@dataclass(frozen=True, slots=True)
class RunSummary:
    """How a `run` ended."""

    status: Status
    failures: list[FailureGroup]  # the largest, largest first
    other_failures: int
    is_stale: bool  # the run attached to a bag that had read a file before the file changed
    error: Error | None  # bad input after the first tasks, or a file that could not be brought back
    halt_status: int | None = None  # with `halt`, the exit status that GNU parallel would give


def status_of(
    status: client_pb2.BagStatus, spec: bag_pb2.BagSpec, others: Mapping[str, Status] | None = None
) -> Status:
    """A step that waits for a parent has an ETA only if `others` has that parent's."""
    pending = status.total - status.succeeded - status.failed - status.cancelled - status.lost - status.skipped
    return Status(
        bag=status.bag,
        name=spec.name or None,
        state=_BAG_STATES[status.state],
        keeper=status.keeper or None,
        copies=list(status.copies),
        total=status.total,
        pending=pending,
        running=min(pending, sum(share.running for share in status.shares)),
        blocked=status.blocked,
        succeeded=status.succeeded,
        failed=status.failed,
        cancelled=status.cancelled,
        lost=status.lost,
        skipped=status.skipped,
        eta_s=_eta_s(status, others or {}),
        after=[each.parent.bag for each in status.parents],
        halted=is_halted(status, spec),
        submitted=spec.submitted_unix_s or status.created_unix_s,
        submitter=spec.submitter or None,
        command=command_of(spec),
        directory=directory_of(spec),
    )


def statuses_of(oldest_first: Iterable[client_pb2.BagStatus]) -> list[Status]:
    statuses: dict[str, Status] = {}
    for status in oldest_first:
        statuses[status.bag] = status_of(status, status.spec, statuses)
    return list(statuses.values())


def _eta_s(status: client_pb2.BagStatus, others: Mapping[str, Status]) -> float | None:
    """A step cannot end before those that it waits for, though its keeper predicts only its own work."""
    if not status.HasField("eta_s"):
        return None
    eta_s = status.eta_s
    for awaited in (others.get(each.parent.bag) for each in status.parents if each.blocked):
        if awaited is None:
            return None
        if awaited.state == "running":
            if awaited.eta_s is None:
                return None
            eta_s = max(eta_s, awaited.eta_s)
    return eta_s


def streams_of(result: bag_pb2.Result, stderr: bool, rank: int | None = None) -> list[bag_pb2.Data]:
    """What a task printed. That of a task with ranks is each rank's, in order, or only that of `rank`."""
    printers = [each for each in result.ranks if rank in (None, each.rank)] if result.ranks else [result]
    return [printer.stderr if stderr else printer.stdout for printer in printers]


def result_of(row: client_pb2.Row, command: bag_pb2.Command) -> Result:
    result = row.result
    return Result(
        task=result.task,
        values=named_values(command, row.task.values),
        state=TASK_STATES[result.state],
        exit_code=result.exit_code if result.HasField("exit_code") else None,
        signal=result.signal if result.HasField("signal") else None,
        error=result.error or None,
        agent=result.agent or None,
        attempt=result.attempt or None,
        started=result.started_unix_s if result.HasField("started_unix_s") else None,
        seconds=result.seconds if result.HasField("seconds") else None,
        max_rss_bytes=result.max_rss_bytes if result.HasField("max_rss_bytes") else None,
        starts=result.starts or (1 if result.HasField("started_unix_s") else None),
    )


def peers_of(peers: Sequence[client_pb2.Peer]) -> list[Peer]:
    return [
        Peer(
            name=peer.agent.name,
            address=next(iter(peer.agent.addresses), None),
            slots=peer.agent.slots,
            running=peer.running,
            queued=peer.queued,
            speed=peer.agent.speed,
            load=peer.load,
            labels=dict(sorted(peer.agent.labels.items())),
            fetched_bytes=peer.fetched_bytes,
            memory_bytes=peer.agent.memory_bytes,
            gpus=peer.agent.gpus,
            resources=dict(sorted(peer.agent.resources.items())),
        )
        for peer in sorted(peers, key=lambda peer: peer.agent.name)
    ]


def links_of(peers: Sequence[client_pb2.Peer]) -> list[Link]:
    """Each link once, with the mean of what its ends measure."""
    names = {peer.agent.id: peer.agent.name for peer in peers}
    samples_s: dict[tuple[int, int], list[float]] = {}
    for peer in peers:
        for link in peer.links:
            if link.peer in names:
                first, second = sorted((peer.agent.id, link.peer), key=lambda end: (names[end], end))
                samples_s.setdefault((first, second), []).append(link.rtt_s)
    links = [Link(names[a], names[b], 1000 * sum(rtts) / len(rtts)) for (a, b), rtts in samples_s.items()]
    return sorted(links, key=lambda link: (link.a, link.b))
