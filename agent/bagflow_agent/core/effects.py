"""What a node asks of its driver, and how the driver reports on tasks.

A driver performs one bag's storage effects in order, so a read sees every earlier write.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from bagflow_agent.core.versions import Version
from bagflow_overlay.actions import Close, Dial, RttProbe
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, Directory, Entry, Result, Task
from bagflow_proto.v1.peer_pb2 import Frame


@dataclass(slots=True)
class Send:
    """Each of a link's two lanes keeps its own order. A frame is lost only with its link."""

    peer: int
    frame: Frame
    bulk: bool = False


@dataclass(slots=True)
class Rank:
    """One of the processes of a task that has several."""

    number: int  # from 0
    hosts: Sequence[str]  # of all, by rank
    port: int  # free at rank 0
    secret: int  # 64 random bits that only the agents of this start know


@dataclass(slots=True)
class Start:
    """Run the tasks one after another, and answer with `Node.ran` until one says `ended`.

    There are several only when they are expected to be tiny. Once the run has lasted
    RUN_BUDGET_S, report what has finished and return what has not started, at once.

    A `pending` one among a task's `parent_values` is that of an earlier task of this run. The task starts only if
    that one has succeeded in this run, and is otherwise returned as unstarted, as the tasks after it may be.
    """

    run: int
    spec: BagSpec
    tasks: Sequence[Task]
    slot: int  # from 1
    gpus: Sequence[int] = ()  # positions in the agent's list of GPUs
    last_resort: bool = False  # no agent is fit: fail what cannot run instead of saying `unfit`
    rank: Rank | None = None  # if it is stopped, what it printed may come back in a cancelled result
    # In a shared directory, start no task after this time, and pause the current one until `Renew` moves it on.
    lease_until: float = math.inf


RUN_BUDGET_S = 0.05


@dataclass(slots=True)
class Renew:
    """Extend a run's lease."""

    run: int
    until: float


@dataclass(slots=True)
class Stop:
    """End a run early, killing its current task. The run ends once the processes are gone."""

    run: int


@dataclass(slots=True)
class FreeResources:
    """The bag is over for now: free whatever was kept ready for its tasks."""

    bag: str


@dataclass(slots=True)
class Ran:
    """News of a run. A task that it never mentions was killed through no fault of its own.

    The node fills in each result's agent, attempt, round, route and fingerprint. It ignores news of a run that has
    ended, and of a task that the run no longer has.
    """

    run: int
    results: Sequence[Result] = field(default_factory=list)
    unstarted: Sequence[int] = field(default_factory=list)
    ended: bool = True
    # Why this agent can start none of the bag's tasks, such as a missing program.
    unfit: str = ""
    # If no agent is fit, the tasks wait for one instead of failing.
    may_wait: bool = False
    # In a bag with a delay: its task's process is being started.
    launched: bool = False
    # Its processes are gone, so its slot is free, though results are still to come.
    vacated: bool = False
    # Only some of the bag's tasks meet the obstacle. If no agent is fit, the tasks are started as a last resort.
    only_some: bool = False
    # The tasks among the results that failed because this agent's disk had no room for what they made.
    lacked_room: Sequence[int] = ()
    # It has next to none, so the size of their output is not to blame.
    is_disk_full: bool = False
    # While the last value given is True, its task only waits, and other bags may use its cores. None changes nothing.
    lends_cores: bool | None = None
    # The tasks among the results that the kernel killed for want of memory.
    out_of_memory: Sequence[int] = ()


@dataclass(slots=True)
class Store:
    """Add entries to the ledger, and call `Node.stored` with `version` once they are on disk.

    A write that fails is repeated until it works; meanwhile `Node.storage_trouble` says why.
    """

    bag: str
    entries: Sequence[Entry]
    version: Version


@dataclass(slots=True)
class Erase:
    """Delete a bag from the ledger. Of a forgotten bag, keep a tombstone."""

    bag: str
    forgotten: bool


@dataclass(slots=True)
class ReadTasks:
    """Answer with `Node.tasks_read`: these tasks, or the first BATCH_BYTES or so of them."""

    bag: str
    numbers: Sequence[int]  # ascending


@dataclass(slots=True)
class ReadValues:
    """Answer with `Node.values_read`: the successes that count for these tasks, or the first BATCH_BYTES or so."""

    bag: str
    numbers: Sequence[int]  # ascending


@dataclass(slots=True)
class ReadEntries:
    """Answer with `Node.entries_read`: about BATCH_BYTES of what follows `after`, in stamp order."""

    bag: str
    peer: int
    after: Version


@dataclass(slots=True)
class Fetch:
    """Bring blobs into this agent's store from whoever has them, and call `Node.fetched`."""

    bag: str
    ticket: int
    blobs: Sequence[Blob]


@dataclass(slots=True)
class Prefetch:
    """Tasks that start soon will need these blobs. Nothing is answered."""

    bag: str
    blobs: Sequence[Blob]


@dataclass(slots=True)
class CheckDirectory:
    """Answer with `Node.directory_checked`: whether this agent shares the bag's directory."""

    bag: str
    directory: Directory


@dataclass(slots=True)
class SwapMarker:
    """Replace the token in the bag's marker if it is `old`, atomically, and answer with `Node.marker_swapped`.

    An empty token stands for no marker. If the two are equal, only look.
    """

    bag: str
    directory: Directory
    old: str
    new: str
    path_back: Sequence[int] = ()  # to the keeper, if this agent swaps as its proxy


MARKER_TOKEN = re.compile(r"[0-9]{1,20}\.[0-9]{1,20}")


@dataclass(slots=True)
class MarkerNews:
    """The answer to `SwapMarker`."""

    token: str = ""  # what the marker holds now
    trouble: str = ""  # why that is not known
    is_unusable: bool = False  # this agent does not share the directory, or may not write in it


@dataclass(slots=True)
class FindPort:
    """Answer with `Node.port_found`: a TCP port on which nothing on this machine listens."""

    gang: int


@dataclass(slots=True)
class Notice:
    """Something that the agent's log should say."""

    text: str


Effect: TypeAlias = (
    Send
    | Dial
    | Close
    | RttProbe
    | Start
    | Renew
    | Stop
    | FreeResources
    | Store
    | Erase
    | ReadTasks
    | ReadValues
    | ReadEntries
    | Fetch
    | CheckDirectory
    | SwapMarker
    | FindPort
    | Prefetch
    | Notice
)
