"""What one trial's bags will do, and the record of what they did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow_agent.sim.scenario import TaskPlan
from bagflow_proto.v1.bag_pb2 import BagSpec


class Violation(Exception):
    """A promise was broken. It names the bag and the task if it is about one."""

    def __init__(self, promise: str, bag: str = "", task: int = 0) -> None:
        super().__init__(promise + (f" (bag {bag}{f', task {task}' if task else ''})" if bag else ""))
        self.promise, self.bag, self.task = promise, bag, task


def expect(holds: object, promise: str, bag: str = "", task: int = 0) -> None:
    if not holds:
        raise Violation(promise, bag, task)


@dataclass(slots=True)
class BagRecord:
    """What a bag's tasks and users really did. Results are judged against this."""

    successes: BitMap = field(default_factory=BitMap)  # some run of each did succeed
    failures: Counter[int] = field(default_factory=Counter)  # how often each task failed through its own fault
    failed_by_agents: BitMap = field(default_factory=BitMap)  # some run of each failed through its agent's fault
    lacked_values: BitMap = field(default_factory=BitMap)  # some run of each could not get a large value
    deaths: Counter[int] = field(default_factory=Counter)  # how many agents each task killed
    made_by: dict[bytes, int] = field(default_factory=dict)  # in a graph, the task of each value
    seen: dict[bytes, list[bytes]] = field(default_factory=dict)  # the parents' values from which each was made
    shown_successes: BitMap = field(default_factory=BitMap)  # some keeper has let clients see each
    was_shown_sealed: bool = False
    acknowledged: int = 0  # the client was told that so many tasks are safe
    cancelled: BitMap = field(default_factory=BitMap)  # a user asked for that
    retries: int = 0
    may_be_forgotten: bool = False
    is_created: bool = False
    is_sealed: bool = False
    client_is_gone: bool = False


@dataclass(frozen=True, slots=True)
class CallPlan:
    """One call of an Executor. It becomes a new task each time that it is sent."""

    task: TaskPlan
    parents: Sequence[int]  # calls, counted from 1
    failing: int  # so many of each task's first runs fail
    is_large: bool  # its value stays on its agent


@dataclass(slots=True)
class SimulatedBag:
    """A bag, the ways in which its tasks misbehave, and what its client does. Tasks are named by number."""

    spec: BagSpec
    tasks: list[TaskPlan]
    parents: dict[int, list[int]] = field(default_factory=dict)
    calls: Sequence[CallPlan] = ()  # if there are any, the client adds tasks for them as it goes
    large: set[int] = field(default_factory=set)  # their values stay on their agents
    failing: dict[int, int] = field(default_factory=dict)  # so many of the task's first runs fail
    output_bytes: dict[int, int] = field(default_factory=dict)
    deadly: Sequence[int] = ()  # they kill their agents
    oversized: Sequence[int] = ()  # their output fills any disk
    reused: Sequence[int] = ()  # the client submits them with the results of an earlier bag
    unfit_agents: Sequence[str] = ()  # they find out only when a task starts, as with a missing program
    demanding: Sequence[int] = ()  # if there are any, those agents can run all other tasks
    is_impossible: bool = False  # no agent has what the tasks need, so the bag waits until it is cancelled
    submit_at_s: float = 0.0
    append_tasks: int = 2000
    append_gap_s: float = 0.0
    is_followed: bool = True  # otherwise its client leaves once the bag is sealed
    retries_failures: bool = False
    is_forgotten_at_end: bool = False
    record: BagRecord = field(default_factory=BagRecord)

    @property
    def is_graph(self) -> bool:
        return bool(self.parents or self.calls)
