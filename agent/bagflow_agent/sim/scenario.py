"""What is simulated: sites, agents and a bag."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from bagflow_agent.core.shared.tuning import DEFAULT_TUNING, Tuning
from bagflow_agent.sim.trouble import Trouble
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs

# Measured with `sleep` on real agents: from one task's end on a slot to the next one's, less the time slept.
PROCESS_START_S = 0.005
WAN_BYTES_PER_S = 12.5e6
# Measured with grpc.aio under TLS. Inside a site, each agent receives at this rate.
LAN_BYTES_PER_S = 150e6


@dataclass(frozen=True, slots=True)
class FilePlan:
    """An input file. Files of one name are the same file."""

    name: str
    size_bytes: int


@dataclass(frozen=True, slots=True)
class AgentPlan:
    """A machine, and the options with which its agent starts."""

    name: str
    site: str
    slots: int
    speed: float
    load: float = 0.0  # the share of its cores that other programs use; tasks take 1 + load times as long
    benchmark: float | None = None  # what its benchmark says, if that misleads
    listens: bool = True
    has_program: bool = True
    joins_at_s: float | None = None  # after the submission; None if it is there before
    memory_bytes: int = 0
    gpus: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    files: Sequence[FilePlan] = ()  # left by earlier bags
    python: str = ""
    lifetime_s: float | None = None
    tuning: Tuning = DEFAULT_TUNING
    start_s: float = 0.0  # what starting a process adds to each task
    wan_bytes_per_s: float = WAN_BYTES_PER_S  # each way, to any other site
    trouble: Trouble | None = None
    resources: Mapping[str, int] = field(default_factory=dict)

    def bytes_per_s(self, other: "AgentPlan") -> float:
        return LAN_BYTES_PER_S if other.site == self.site else min(self.wan_bytes_per_s, other.wan_bytes_per_s)


@dataclass(frozen=True, slots=True)
class TaskPlan:
    """A task, with the run time that the simulator keeps from the scheduler."""

    name: str
    seconds: float  # at speed 1; no node ever sees it
    values: tuple[bytes, ...] = ()
    inputs: Sequence[FilePlan] = ()
    after: Sequence[int] = ()  # the numbers of its parents, ascending; the first task is 1
    output_bytes: int = 0  # the size of its value


@dataclass(frozen=True, slots=True)
class Scenario:
    """A mesh and one bag, which is submitted to the first agent."""

    matrix: RttMatrix
    agents: Sequence[AgentPlan]
    tasks: Sequence[TaskPlan]
    columns: Sequence[str] = ()
    needs: Needs | None = None
    inputs: Sequence[FilePlan] = ()  # those that every task reads
    options: BagSpec | None = None  # merged into the bag's description


def example(start_s: float = 0.0) -> Scenario:
    """A lab, a campus cluster and a distant cloud share 2,000 tasks of about 50 ms."""
    sites = ["lab", "campus", "cloud"]
    rows = [[0.5, 6.0, 70.0], [6.0, 0.5, 74.0], [70.0, 74.0, 0.5]]
    matrix = RttMatrix(sites, {site: dict(zip(sites, row, strict=True)) for site, row in zip(sites, rows, strict=True)})
    agents = [
        AgentPlan(f"{site}{number}", site, 4, speed, start_s=start_s)
        for site, speed in zip(sites, (1.0, 0.5, 2.0), strict=True)
        for number in range(1, 5)
    ]
    rng = random.Random(0)
    return Scenario(matrix, agents, [TaskPlan(str(number), rng.uniform(0.025, 0.075)) for number in range(1, 2001)])
