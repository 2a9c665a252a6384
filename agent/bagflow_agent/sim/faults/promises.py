"""The promises of docs/reliability.md, checked from outside: on disks, in tasks' starts, and in what keepers show."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pyroaring import BitMap

from bagflow_agent.core.effects import Erase, Start, Store
from bagflow_agent.core.keeping.keeper import Keeper
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.copying import COPIES, DECLINED_S
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.core.versions import Version, covers, keepership_of
from bagflow_agent.sim.faults.drawing import tasks_at_once
from bagflow_agent.sim.faults.graphs import check_graph
from bagflow_agent.sim.faults.machines.machine import FaultyMachine, FaultyMesh, SimulatedDisk
from bagflow_agent.sim.faults.machines.runner import CANNOT_RUN
from bagflow_agent.sim.faults.needs import check_needs_fit, may_have_halted
from bagflow_agent.sim.faults.plans import SimulatedBag, expect
from bagflow_agent.sim.machine import DiskEffect
from bagflow_agent.sim.runner import Execution
from bagflow_proto.v1 import bag_pb2
from bagflow_proto.v1.bag_pb2 import Body, Directory

KILLS_ITS_AGENT = "seems to kill its agent"
LOST_ITS_OUTPUT = "their output was lost"
# A few round trips between the farthest sites, and the time to fetch inputs.
TOGETHER_S = 2.0


def check_start(machine: FaultyMachine, start: Start, lenders: set[tuple[int, str]]) -> None:
    """Other tasks may use the cores of the `lenders`, which are pairs of an agent and a bag."""
    plan, starts, about = machine.plan, [*machine.runner.starts, start], (start.spec.id, start.tasks[0].number)
    cores = sum(each.spec.needs.cores or 1 for each in starts if (machine.id, each.spec.id) not in lenders)
    memory_bytes = sum(each.spec.needs.memory_bytes for each in starts)
    expect(tasks_at_once(start.spec, plan), f"{plan.name} started a task whose needs it does not meet", *about)
    expect(cores <= plan.slots and memory_bytes <= plan.memory_bytes, f"{plan.name} ran more than fits", *about)
    check_needs_fit(plan, starts)
    expect(len({each.slot for each in starts}) == len(starts), "two tasks have one slot's number", *about)


def check_explanations(machine: FaultyMachine) -> None:
    """`bagflow explain` and `bagflow follow` must find a task where it runs."""
    for run in machine.runner.runs.values():
        bag, task, rank = run.execution.bag, run.execution.task, run.start.rank
        if machine.node.spec_of(bag) is not None and not (rank and rank.number):
            position = machine.node.find_task(bag, task)
            expect(position and position.since is not None, f"{machine.plan.name} hides a running task", bag, task)
    for bag, share in machine.node.shares().items():
        positions = filter(None, (machine.node.find_task(bag, task) for task in range(1, 20)))
        expect(
            sum(it.since is None for it in positions) <= share.queued, f"{machine.plan.name} miscounts its queue", bag
        )


class BagPromises:
    """Follows one bag through a trial. Every check raises Violation."""

    def __init__(self, mesh: FaultyMesh, bag: SimulatedBag) -> None:
        self._mesh = mesh
        self._bag, self._id = bag, bag.spec.id
        self._shown: Version = {}  # every entry that any keeper has let a client see
        self._shown_by: dict[int, tuple[Keeper, Version]] = {}
        self._on_disk: dict[int, Version] = {}  # by ledger
        self._is_forgotten = False

    def survives_without(self, disk: SimulatedDisk) -> bool:
        """The promise covers the loss of a disk whose acknowledged entries had time to reach another."""
        others = [other for other in self._mesh.disks if other is not disk]
        return self._is_forgotten or all(self._holders({log: number}, others) for log, number in self._shown.items())

    def used_disk(self, machine: FaultyMachine, effect: DiskEffect) -> None:
        version = self._on_disk.setdefault(machine.disk.ledger.id, {})
        if isinstance(effect, Store):
            for entry in effect.entries:
                log, number, body = (
                    keepership_of(entry.head.stamp),
                    entry.head.stamp.number,
                    Body.FromString(entry.body),
                )
                self._expect(number <= version.get(log, 0) + 1, "a ledger has a gap")
                version[log] = max(number, version.get(log, 0))
                self._expect(machine.has_blobs(blobs_of(results=body.results)), "a ledger lacks a result's output")
                self._expect(machine.has_blobs(blobs_of(body.tasks)), "a ledger lacks a task's input")
        elif isinstance(effect, Erase):
            del self._on_disk[machine.disk.ledger.id]
            self._is_forgotten |= effect.forgotten
            self._expect(self._bag.record.may_be_forgotten or not self._is_forgotten, "a bag was forgotten unasked")
            for log, number in () if self._is_forgotten else version.items():
                holders = self._holders({log: min(number, self._shown.get(log, 0))}, self._mesh.disks)
                self._expect(holders, "the last copy of an acknowledged entry was deleted")

    def stepped(self, machine: FaultyMachine, keeper: Keeper) -> None:
        version = keeper.safe_state.version
        earlier_keeper, earlier = self._shown_by.get(machine.id, (None, {}))
        if keeper is earlier_keeper and version == earlier:
            return
        self._shown_by[machine.id] = (keeper, dict(version))
        # A new keeper shows what it inherits. It acknowledges only its own entries.
        own = {keeper.keepership: version.get(keeper.keepership, 0)}
        if own[keeper.keepership] > earlier.get(keeper.keepership, 0):
            since = self._mesh.clock.now - 2 * DECLINED_S
            willing = {other.id for other in self._mesh.living() if other.declined_at < since}
            needed = 2 if willing & machine.node.overlay.neighbours.keys() else 1
            copies = sum(covers(self._on_disk.get(disk.ledger.id, {}), own) for disk in self._mesh.disks)
            self._expect(copies >= needed, "an entry was acknowledged before a copy had it")
        for log, number in version.items():
            self._shown[log] = max(number, self._shown.get(log, 0))
        self._bag.record.shown_successes |= keeper.safe_state.succeeded
        self._bag.record.was_shown_sealed |= keeper.safe_state.seal is not None

    def check_settled(self) -> FaultyMachine | None:
        """What must hold some time after the last fault. Returns the keeper, unless no agent has the bag."""
        living = self._mesh.living()
        holders = [machine for machine in living if self._id in machine.node.replicas]
        keepers = [(machine, keeper) for machine in holders if (keeper := machine.node.keeper(self._id))]
        if not holders:
            self._expect(self._is_forgotten or not self._bag.record.acknowledged, "an acknowledged bag was lost")
            return None
        self._expect(not any(machine.node.is_forgotten(self._id) for machine in living), "a forgotten bag stays")
        if not keepers and all(machine.node.is_resting(self._id) for machine in holders):
            machine = min(holders, key=lambda it: len(it.node.overlay.neighbours))
            state = machine.node.replicas[self._id].state
        else:
            self._expect(len(keepers) == 1, f"there are {len(keepers)} keepers")
            machine, state = keepers[0][0], keepers[0][1].safe_state
        self._expect(not state.active, f"{machine.plan.name} waits", next(iter(state.unfinished), 0))
        for other in holders:
            is_known = covers(state.version, other.node.replicas[self._id].state.version)
            self._expect(is_known, f"{other.plan.name} has entries that {machine.plan.name} does not show")
        wanted = 1 + min(COPIES, len(machine.node.overlay.neighbours))
        self._expect(self._holders(state.version, self._mesh.disks) >= wanted, "the copies were not repaired")
        return machine

    def check_outcome(self, faults: int) -> None:
        """Call it once the bag has settled."""
        bag, record = self._bag, self._bag.record
        starts = self.starts()
        self.check_one_writer()
        for task, count in starts.items() if bag.spec.at_most_once else ():
            self._expect(count <= 1 + record.retries, "an at-most-once task started twice", task)
        if not faults:
            self._check_undisturbed(starts)
        if (machine := self.check_settled()) is None or self._is_forgotten:
            return
        state = machine.node.replicas[self._id].state
        self._expect(record.shown_successes <= state.succeeded, "a reported success was lost")
        self._expect(state.total >= record.acknowledged, "an acknowledged task was lost")
        may_be_short = record.client_is_gone or state.stopped or record.cancelled
        self._expect(state.total == len(bag.tasks) or may_be_short, "the bag ended without all its tasks")
        errors = defaultdict[int, str](str)
        for entry in machine.disk.ledger.entries(self._id):
            for result in Body.FromString(entry.body).results:
                errors[result.task] += result.error
        for task in range(1, state.total + 1):
            self._check_task(state, task, errors[task], faults)
        check_graph(bag, state, machine.disk.ledger.entries(self._id), faults)
        if faults == 1 and not self._mesh.world.outsiders:
            self.check_last_writer(state.succeeded - BitMap(bag.reused))

    def check_deaths(self, faults: int) -> None:
        """Three deaths end a task, or four one that has parents. Any other fault may hide a death from the keeper."""
        record = self._bag.record
        for task, deaths in record.deaths.items():
            most = 3 + (task in self._bag.parents) + 3 * min(faults - deaths, 5) + 3 * record.retries
            self._expect(deaths <= most, f"a task killed {deaths} agents", task)

    def starts(self) -> Counter[int]:
        """How often each task started. The ranks of one start count once."""
        return Counter(task for task, _ in {(run.task, run.gang or id(run)) for run in self._executions()})

    def check_one_writer(self) -> None:
        """Once a task has started again in a shared directory, its earlier run does nothing more."""
        runs = sorted(self._writers(), key=lambda run: run.task)
        for task, its_runs in itertools.groupby(runs, key=lambda run: run.task):
            for earlier, later in itertools.combinations(list(its_runs), 2):
                is_apart = _ended_at(earlier) <= later.started_at or (earlier.gang and earlier.gang == later.gang)
                self._expect(is_apart, "two runs of a task wrote at once", task)

    def check_last_writer(self, succeeded: Iterable[int]) -> None:
        last_runs = {run.task: run for run in self._writers()}
        for task in last_runs.keys() & succeeded:
            self._expect(last_runs[task].finished_at is not None, "a task succeeded with its last run cut short", task)

    def _check_task(self, state: BagState, task: int, errors: str, faults: int) -> None:
        bag, record = self._bag, self._bag.record
        match state.state_of(task):
            case bag_pb2.TASK_STATE_SUCCEEDED:
                self._expect(task in record.successes or task in bag.reused, "no run of a success succeeded", task)
            case bag_pb2.TASK_STATE_CANCELLED:
                is_asked = task in record.cancelled or (bag.spec.dies_with_client and record.client_is_gone)
                self._expect(is_asked or may_have_halted(bag, faults), "a task was cancelled unasked", task)
            case bag_pb2.TASK_STATE_FAILED:
                # One spell of losing outputs can outlast three short starts.
                is_unlucky = (KILLS_ITS_AGENT in errors and faults >= 3) or (LOST_ITS_OUTPUT in errors and faults)
                is_unfit = CANNOT_RUN in errors and (faults or not self._could_run())
                is_crowded_out = bag.spec.at_most_once and faults and task in bag.output_bytes
                has_failed = record.failures[task] >= max(1, bag.spec.attempts) or task in record.deaths
                has_failed = has_failed or task in record.failed_by_agents
                self._expect(
                    has_failed or is_unlucky or is_unfit or is_crowded_out, "a task failed for no reason", task
                )
            case bag_pb2.TASK_STATE_SKIPPED:
                self._expect(task in bag.parents or bag.spec.after, "a task without parents was skipped", task)
            case _:
                self._expect(
                    faults and (bag.spec.at_most_once or task in record.lacked_values), "a task was lost", task
                )

    def _check_undisturbed(self, starts: Counter[int]) -> None:
        bag, runs, rechecks, paused = self._bag, self._executions(), 0, set[str]()
        last_start = {run.task: position for position, run in enumerate(runs)}
        tasks = sorted(range(1, len(bag.tasks) + 1), key=lambda task: last_start.get(task, 0))
        for task in () if bag.spec.speculate else tasks:
            expected = bag.record.failures[task] + (task in bag.record.successes)
            self._expect(starts[task] == expected, "without faults, a task started for no attempt", task)
            most = max(1, bag.spec.attempts) * (1 + bag.record.retries) + 2 * (task in bag.oversized)
            if starts[task] > most:
                # A recheck that succeeds pauses its agent, whose other failures then run again without an attempt.
                failed_on = {run.agent for run in runs if run.task == task and run.has_failed}
                rechecks += starts[task] - most - bool(failed_on & paused)
                paused |= failed_on if task in bag.record.successes else set()
            is_within = rechecks <= (len(bag.record.failures) > 1) * (1 + bag.record.retries)
            self._expect(is_within and not (starts[task] and task in bag.reused), "a task had too many attempts", task)
        first_rank_at: dict[int, float] = {}
        for run in runs:
            running = (
                {other.task for other in runs if other.started_at <= run.started_at < _ended_at(other)}
                if bag.spec.max_running
                else set()
            )
            self._expect(len(running) <= bag.spec.max_running, "more tasks ran than the bag allows", run.task)
            is_together = (
                not run.gang or run.started_at < first_rank_at.setdefault(run.gang, run.started_at) + TOGETHER_S
            )
            self._expect(is_together, "without faults, a task's ranks did not start together", run.task)

    def _could_run(self) -> bool:
        """Whether the agents that were there from the start have room for one task."""
        plans = [machine.plan for machine in self._mesh.machines.values() if machine.plan.joins_at_s is None]
        fit = [plan for plan in plans if plan.name not in self._bag.unfit_agents and plan.lifetime_s is None]
        return sum(tasks_at_once(self._bag.spec, plan) for plan in fit) >= (self._bag.spec.ranks.count or 1)

    def _executions(self) -> list[Execution]:
        runs = (run for run in self._mesh.world.executions if run.bag == self._id)
        return sorted(runs, key=lambda run: run.started_at)

    def _writers(self) -> list[Execution]:
        spec = self._bag.spec
        if Directory.KIND_PRIVATE in (spec.command.directory.kind, spec.calls.directory.kind):
            return []
        return [run for run in self._executions() if run.agent not in self._mesh.world.outsiders]

    def _holders(self, version: Version, disks: Sequence[SimulatedDisk]) -> int:
        return sum(not disk.is_lost and covers(self._on_disk.get(disk.ledger.id, {}), version) for disk in disks)

    def _expect(self, holds: object, promise: str, task: int = 0) -> None:
        expect(holds, promise, self._id, task)


def _ended_at(run: Execution) -> float:
    """When the run ended, or was paused for good."""
    return min(math.inf if at is None else at for at in (run.finished_at, run.killed_at, run.worked_until))
