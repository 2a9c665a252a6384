"""What is simulated: sites, agents and a bag, from three CSV files or built in."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bagflow_agent.core.shared.tuning import DEFAULT_TUNING, Tuning
from bagflow_agent.sim.trouble import Trouble
from bagflow_common.errors import BadInput
from bagflow_common.tables import CsvRow, CsvTable, RttMatrix, read_rtt_matrix
from bagflow_common.units import shorten
from bagflow_proto.v1.bag_pb2 import BagSpec, Needs

# Everything is held in memory, and every heartbeat of a simulated second is played.
MAX_AGENTS = 10_000
MAX_SLOTS = 10_000
MAX_TASKS = 2_000_000
MAX_TASK_S = 7 * 86400
MIN_SPEED, MAX_SPEED = 0.001, 1000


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
    trouble: Trouble | None = None


@dataclass(frozen=True, slots=True)
class TaskPlan:
    """A task, with the run time that the simulator keeps from the scheduler."""

    name: str
    seconds: float  # at speed 1; no node ever sees it
    values: tuple[bytes, ...] = ()
    inputs: Sequence[FilePlan] = ()


@dataclass(frozen=True, slots=True)
class Scenario:
    """A mesh and one bag, which is submitted to the first agent."""

    matrix: RttMatrix
    agents: Sequence[AgentPlan]
    tasks: Sequence[TaskPlan]
    columns: Sequence[str] = ()
    needs: Needs | None = None
    inputs: Sequence[FilePlan] = ()  # those that every task reads
    wan_bytes_per_s: float = 12.5e6  # each way, between any two sites
    options: BagSpec | None = None  # merged into the bag's description


def read_scenario(rtt_path: Path, agents_path: Path, bag_path: Path) -> Scenario:
    matrix = read_rtt_matrix(rtt_path)
    agents = _read_agents(agents_path, matrix, rtt_path)
    tasks, columns = _read_bag(bag_path)
    return Scenario(matrix, agents, tasks, columns)


def _read_agents(path: Path, matrix: RttMatrix, rtt_path: Path) -> list[AgentPlan]:
    table = CsvTable(path, required=("name", "site", "slots", "speed"))
    agents: dict[str, AgentPlan] = {}
    for row in table:
        name, site = table.text(row, "name"), table.text(row, "site")
        slots, speed = table.number(row, "slots"), table.number(row, "speed")
        _check_name(table, row, "agent", name, name in agents)
        if site not in matrix.rtt_ms:
            site = next((known for known in matrix.sites if known.lower() == site.lower()), site)
        if site not in matrix.rtt_ms:
            raise table.error(row.line, f"{rtt_path} has no site {shorten(site)}")
        if not slots.is_integer() or slots > MAX_SLOTS:
            raise table.error(row.line, f"slots must be a whole number up to {MAX_SLOTS:,}, not {slots:g}")
        if not MIN_SPEED <= speed <= MAX_SPEED:
            raise table.error(row.line, f"speed must be from {MIN_SPEED} to {MAX_SPEED}, not {speed:g}")
        if len(agents) == MAX_AGENTS:
            raise table.error(row.line, f"the simulator takes at most {MAX_AGENTS:,} agents")
        agents[name] = AgentPlan(name, site, int(slots), speed)
    if not any(agent.slots for agent in agents.values()):
        raise BadInput(f"{path} lists no agent with a slot")
    return list(agents.values())


def _read_bag(path: Path) -> tuple[list[TaskPlan], list[str]]:
    required = ("task", "seconds")
    table = CsvTable(path, required=required)
    further = [position for position, name in enumerate(table.columns) if name.lower() not in required]
    tasks: dict[str, TaskPlan] = {}
    for row in table:
        name, seconds = table.text(row, "task"), table.number(row, "seconds")
        _check_name(table, row, "task", name, name in tasks)
        if seconds > MAX_TASK_S:
            raise table.error(row.line, f"a simulated task takes at most {MAX_TASK_S:,} seconds, not {seconds:g}")
        if len(tasks) == MAX_TASKS:
            raise table.error(row.line, f"the simulator takes at most {MAX_TASKS:,} tasks")
        values = tuple(row.cells[position].encode(errors="surrogateescape") for position in further)
        tasks[name] = TaskPlan(name, seconds, values)
    if not tasks:
        raise BadInput(f"{path} lists no task")
    return list(tasks.values()), [table.columns[position] for position in further]


def _check_name(table: CsvTable, row: CsvRow, kind: str, name: str, taken: bool) -> None:
    if taken:
        raise table.error(row.line, f"{kind} {shorten(name)} is listed twice")
    try:
        name.encode()
    except UnicodeEncodeError:
        raise table.error(row.line, f"the {kind}'s name is not UTF-8; save the file as CSV UTF-8") from None


def example() -> Scenario:
    """A lab, a campus cluster and a distant cloud share 2,000 tasks of about 50 ms."""
    sites = ["lab", "campus", "cloud"]
    rows = [[0.5, 6.0, 70.0], [6.0, 0.5, 74.0], [70.0, 74.0, 0.5]]
    matrix = RttMatrix(sites, {site: dict(zip(sites, row, strict=True)) for site, row in zip(sites, rows, strict=True)})
    agents = [
        AgentPlan(f"{site}{number}", site, 4, speed)
        for site, speed in zip(sites, (1.0, 0.5, 2.0), strict=True)
        for number in range(1, 5)
    ]
    rng = random.Random(0)
    return Scenario(matrix, agents, [TaskPlan(str(number), rng.uniform(0.025, 0.075)) for number in range(1, 2001)])
