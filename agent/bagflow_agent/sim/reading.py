"""Reads a scenario from its three CSV files."""

import difflib
import heapq
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from bagflow_agent.sim.scenario import PROCESS_START_S, WAN_BYTES_PER_S, AgentPlan, Scenario, TaskPlan
from bagflow_agent.sim.trouble import Trouble
from bagflow_common.errors import BadInput
from bagflow_common.parents import MAX_PARENT_VALUE_BYTES, MAX_PARENTS
from bagflow_common.tables import CsvRow, CsvTable, RttMatrix, read_rtt_matrix
from bagflow_common.units import shorten
from bagflow_proto.limits import MAX_INLINE_BYTES

# Everything is held in memory, and every heartbeat of a simulated second is played.
MAX_AGENTS = 10_000
MAX_SLOTS = 10_000
MAX_TASKS = 2_000_000
MAX_TASK_S = 7 * 86400
MAX_START_MS = 3_600_000
MAX_OUTPUT_BYTES = 10**12
MAX_INLINE_TOTAL_BYTES = 10**9
MIN_SPEED, MAX_SPEED = 0.001, 1000
MIN_MBIT_S, MAX_MBIT_S = 0.1, 1_000_000
MAX_SLOWDOWN = 1000

_ONSETS = ("slows_at", "hangs_at", "fails_at")
_AGENT_OPTIONS = ("start_ms", "mbit_s", *_ONSETS, "slowdown", "recovers_at")
_TASK_OPTIONS = ("after", "output_bytes")


class _Table:
    """A CSV file with optional columns, whose cells may be empty."""

    def __init__(self, path: Path, required: Sequence[str], optional: Sequence[str]) -> None:
        self.rows = CsvTable(path, required=required)
        names, known = [name.lower() for name in self.rows.columns], (*required, *optional)
        if repeated := [name for name in known if names.count(name) > 1]:
            raise self.rows.error(self.rows.header_line, f"two columns are named {repeated[0]}; delete one")
        self._positions = {name: position for position, name in enumerate(names)}
        self.further = [at for at, name in enumerate(names) if name not in known]
        absent = [name for name in optional if name not in self._positions]
        for name in (self.rows.columns[position] for position in self.further):
            # Other columns are allowed, so a misspelt one would silently have no effect.
            if meant := difflib.get_close_matches(name.lower(), absent, 1, cutoff=0.85):
                cause = f"{shorten(name)} looks like {meant[0]}; spell it so, or give it a different name"
                raise self.rows.error(self.rows.header_line, cause)

    def text(self, row: CsvRow, column: str) -> str:
        return row.cells[self._positions[column]].strip() if column in self._positions else ""

    def number(self, row: CsvRow, column: str, least: float, most: float, default: float | None = None) -> float:
        if default is not None and not self.text(row, column):
            return default
        if least <= (number := self.rows.number(row, column)) <= most:
            return number
        raise self.rows.error(row.line, f"{column} must be from {least:,} to {most:,}, not {number:g}")

    def whole_number(self, row: CsvRow, column: str, most: int, default: float | None = None) -> int:
        number = self.number(row, column, 0, math.inf, default)
        if number % 1 or number > most:
            raise self.rows.error(row.line, f"{column} must be a whole number up to {most:,}, not {number:g}")
        return int(number)

    def new_name(self, row: CsvRow, column: str, kind: str, taken: Mapping[str, object]) -> str:
        name = self.rows.text(row, column)
        if name in taken:
            raise self.rows.error(row.line, f"{kind} {shorten(name)} is listed twice")
        try:
            name.encode()
        except UnicodeEncodeError:
            raise self.rows.error(row.line, f"the {kind}'s name is not UTF-8; save the file as CSV UTF-8") from None
        return name


def read_scenario(rtt_path: Path, agents_path: Path, bag_path: Path, start_s: float = PROCESS_START_S) -> Scenario:
    """`start_s` is for agents with no `start_ms` of their own."""
    matrix = read_rtt_matrix(rtt_path)
    agents = _read_agents(agents_path, matrix, rtt_path, start_s)
    tasks, columns = _read_bag(bag_path)
    return Scenario(matrix, agents, tasks, columns)


def _read_agents(path: Path, matrix: RttMatrix, rtt_path: Path, start_s: float) -> list[AgentPlan]:
    table = _Table(path, ("name", "site", "slots", "speed"), _AGENT_OPTIONS)
    agents: dict[str, AgentPlan] = {}
    for row in table.rows:
        name, site = table.new_name(row, "name", "agent", agents), table.rows.text(row, "site")
        if site not in matrix.rtt_ms:
            site = next((known for known in matrix.sites if known.lower() == site.lower()), site)
        if site not in matrix.rtt_ms:
            raise table.rows.error(row.line, f"{rtt_path} has no site {shorten(site)}")
        if len(agents) == MAX_AGENTS:
            raise table.rows.error(row.line, f"the simulator takes at most {MAX_AGENTS:,} agents")
        agents[name] = AgentPlan(
            name,
            site,
            table.whole_number(row, "slots", MAX_SLOTS),
            table.number(row, "speed", MIN_SPEED, MAX_SPEED),
            start_s=table.number(row, "start_ms", 0, MAX_START_MS, 1000 * start_s) / 1000,
            wan_bytes_per_s=table.number(row, "mbit_s", MIN_MBIT_S, MAX_MBIT_S, WAN_BYTES_PER_S * 8e-6) / 8e-6,
            trouble=_read_trouble(table, row),
        )
    if not any(agent.slots for agent in agents.values()):
        raise BadInput(f"{path} lists no agent with a slot")
    return list(agents.values())


def _read_trouble(table: _Table, row: CsvRow) -> Trouble | None:
    slows_s, hangs_s, fails_s, recovers_s = (
        table.number(row, column, 0, MAX_TASK_S, math.inf) for column in (*_ONSETS, "recovers_at")
    )
    slowdown = table.number(row, "slowdown", 1, MAX_SLOWDOWN, 1)
    if slows_s < math.inf and not table.text(row, "slowdown"):
        raise table.rows.error(row.line, "slows_at needs a slowdown, such as 10 for tasks that take ten times as long")
    if slows_s == math.inf and slowdown > 1:
        raise table.rows.error(row.line, "slowdown needs slows_at, in seconds since the submission")
    onsets_s = [at_s for at_s in (slows_s, hangs_s, fails_s) if at_s < math.inf]
    if recovers_s < math.inf and recovers_s <= max(onsets_s, default=math.inf):
        raise table.rows.error(row.line, "recovers_at must be later than the agent's slows_at, hangs_at or fails_at")
    return Trouble(slows_s, slowdown, hangs_s, fails_s, recovers_s) if onsets_s else None


def _read_bag(path: Path) -> tuple[list[TaskPlan], list[str]]:
    table = _Table(path, ("task", "seconds"), _TASK_OPTIONS)
    tasks: dict[str, TaskPlan] = {}
    dependent: dict[str, CsvRow] = {}
    inline_bytes = 0
    for row in table.rows:
        name, seconds = table.new_name(row, "task", "task", tasks), table.rows.number(row, "seconds")
        if seconds > MAX_TASK_S:
            raise table.rows.error(row.line, f"a simulated task takes at most {MAX_TASK_S:,} seconds, not {seconds:g}")
        if len(tasks) == MAX_TASKS:
            raise table.rows.error(row.line, f"the simulator takes at most {MAX_TASKS:,} tasks")
        output_bytes = table.whole_number(row, "output_bytes", MAX_OUTPUT_BYTES, 0)
        inline_bytes += _inline(output_bytes)
        if inline_bytes > MAX_INLINE_TOTAL_BYTES:
            cause = f"outputs of up to {MAX_INLINE_BYTES:,} bytes are held in memory, and may add up to 1 GB"
            raise table.rows.error(row.line, cause)
        values = tuple(row.cells[position].encode(errors="surrogateescape") for position in table.further)
        tasks[name] = TaskPlan(name, seconds, values, output_bytes=output_bytes)
        if table.text(row, "after"):
            dependent[name] = row
    if not tasks:
        raise BadInput(f"{path} lists no task")
    plans = _linked(table, tasks, dependent) if dependent else list(tasks.values())
    return plans, [table.rows.columns[position] for position in table.further]


def _linked(table: _Table, tasks: Mapping[str, TaskPlan], dependent: Mapping[str, CsvRow]) -> list[TaskPlan]:
    """The tasks with their parents. They keep the file's order, except that each follows its parents."""
    names = list(tasks)
    positions = {name: position for position, name in enumerate(names)}
    parents: list[set[int]] = [set() for _ in names]
    for name, row in dependent.items():
        parents[positions[name]] = {positions[parent] for parent in _read_parents(table, row, tasks)}
    sorter = TopologicalSorter(dict(enumerate(parents)))
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = [names[position] for position in reversed(error.args[1])]
        shown = [*map(shorten, cycle[:8]), *["..."] * (len(cycle) > 8)]
        cause = f"a cycle of tasks could never start: {' is after '.join(shown)}"
        raise table.rows.error(dependent[cycle[0]].line, cause) from None
    numbers: dict[int, int] = {}
    ready: list[int] = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(position := heapq.heappop(ready))
        numbers[position] = len(numbers) + 1
    return [replace(tasks[names[at]], after=sorted(numbers[parent] for parent in parents[at])) for at in numbers]


def _read_parents(table: _Table, row: CsvRow, tasks: Mapping[str, TaskPlan]) -> set[str]:
    cell = table.text(row, "after")
    names = [cell] if cell in tasks else [name for name in re.split(r"[\s,;]+", cell) if name]
    # A spreadsheet may write a whole number as 3 in one column, and as 3.0 in another.
    names = [next((it for it in (name, name.removesuffix(".0"), f"{name}.0") if it in tasks), name) for name in names]
    if unknown := [name for name in names if name not in tasks]:
        cause = f"after names {shorten(unknown[0])}, but no task has that name; put spaces between several"
        raise table.rows.error(row.line, cause)
    if len(parents := set(names)) > MAX_PARENTS:
        raise table.rows.error(row.line, f"a task has at most {MAX_PARENTS:,} parents")
    if sum(_inline(tasks[name].output_bytes) for name in parents) > MAX_PARENT_VALUE_BYTES:
        cause = f"the small outputs of one task's parents may add up to {MAX_PARENT_VALUE_BYTES:,} bytes"
        raise table.rows.error(row.line, cause)
    return parents


def _inline(output_bytes: int) -> int:
    return output_bytes if output_bytes <= MAX_INLINE_BYTES else 0
