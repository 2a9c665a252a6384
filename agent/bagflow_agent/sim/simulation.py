"""Forms a mesh, submits a bag to it, and records what happens."""

import csv
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from bagflow_agent.core.effects import Store
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.files import FileTransfers, file_of
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import Machine, World
from bagflow_agent.sim.network import Network
from bagflow_agent.sim.scenario import AgentPlan, Scenario
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.agent_pb2 import OVERLAY_KIND_DECENTRALIZED, OverlayKind
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Body, Command, Entry, Policy, Result, Seal, Task
from bagflow_proto.v1.client_pb2 import Append

BAG = "simulated"
APPEND_TASKS = 2000
# Agents start one after another within this time.
START_UP_S = 2.0
# The mesh has formed once at most this share of its links has changed in QUIET_S, and after MAX_FORMING_S anyway.
QUIET_SHARE = 0.02
QUIET_S = 10
MAX_FORMING_S = 60
# Far longer than any lease.
STALL_S = 120.0
# A hung task has this many times the longest task's time in which to be raced.
HUNG_TASKS = 10
# Checking the invariants after every step takes a third longer, so larger scenarios do it only now and then.
MAX_CHECKED_TASKS, MAX_CHECKED_AGENTS = 2000, 16
LARGE_STEPS_PER_CHECK = 16


class Stalled(Exception):
    """Tasks are unfinished, yet none makes progress."""


class TraceRow(NamedTuple):
    """Where and when one task ran, in seconds since the submission."""

    task: str
    agent: str
    started: float
    finished: float
    recorded: float


@dataclass(frozen=True, slots=True)
class Outcome:
    """The figures of one simulated bag."""

    trace: list[TraceRow]  # of the tasks that succeeded, in the bag's order
    makespan_s: float
    utilization: float  # of all slots, over the makespan
    messages: int  # since the submission
    starts: int
    handovers: int  # counted for each task and each link that it crosses
    far_handovers: int  # those between sites
    work_s: float  # for how long tasks held slots, in all
    wasted_s: float  # the part of that which led to no success that counts

    def write_trace(self, file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(TraceRow._fields)
        writer.writerows((task, agent, *(f"{time_s:.7f}" for time_s in times)) for task, agent, *times in self.trace)


class Simulation:
    """One seeded run of a scenario: call `form_mesh`, and then `run_bag`."""

    def __init__(self, scenario: Scenario, seed: int, overlay: OverlayKind = OVERLAY_KIND_DECENTRALIZED) -> None:
        self._scenario = scenario
        self._rng = random.Random(seed)
        self.clock = Clock()
        self.network = Network(scenario.matrix, self.clock, random.Random(self._rng.getrandbits(64)))
        has_inputs = scenario.inputs or any(task.inputs or task.output_bytes for task in scenario.tasks)
        is_small = len(scenario.tasks) <= MAX_CHECKED_TASKS and len(scenario.agents) <= MAX_CHECKED_AGENTS
        self.world = World(
            self.clock,
            self.network,
            overlay,
            {BAG: scenario.tasks},
            self._note_results,
            steps_per_check=1 if is_small else LARGE_STEPS_PER_CHECK,
            files=FileTransfers(scenario, self.clock) if has_inputs else None,
        )
        self.machines: list[Machine] = []
        self._recorded_at: dict[int, float] = {}
        self._entries: list[Entry] = []
        self._submitted_at = 0.0

    def form_mesh(self) -> None:
        plans = [plan for plan in self._scenario.agents if plan.joins_at_s is None]
        # Agents that listen start first, so that the others have an address to join.
        for position, plan in enumerate(sorted(plans, key=lambda plan: not plan.listens)):
            self.clock.call_at(START_UP_S * position / len(plans), self._start_agent, plan)
        self.clock.run(START_UP_S)
        changes: list[int] = []
        while self.clock.now < MAX_FORMING_S:
            self.clock.run(self.clock.now + 1)
            changes.append(sum(machine.node.overlay.revision for machine in self.machines))
            links = sum(len(machine.links) for machine in self.machines)
            if len(changes) > QUIET_S and changes[-1] - changes[-1 - QUIET_S] <= QUIET_SHARE * links:
                return

    def run_bag(self, policy: Policy | None = None) -> Outcome:
        clock, scenario = self.clock, self._scenario
        submitted_at, messages = clock.now, self.network.messages
        self._submitted_at = submitted_at
        for machine in self.machines:
            machine.runner.count_from(submitted_at)
        first = next(machine for machine in self.machines if machine.plan is scenario.agents[0])
        command = Command(words=[b"simulated"], columns=scenario.columns, inputs=map(file_of, scenario.inputs))
        spec = BagSpec(id=BAG, command=command, needs=scenario.needs, policy=policy)
        spec.MergeFrom(scenario.options or BagSpec())
        if files := self.world.files:
            files.put(first, [*scenario.inputs, *(file for task in scenario.tasks for file in task.inputs)])
        first.post(0.0, self._submit, first, spec)
        for plan in scenario.agents:
            if plan.joins_at_s is not None:
                clock.call_at(submitted_at + plan.joins_at_s, self._start_agent, plan)
        self._run_to_the_end()
        return self._outcome(submitted_at, self.network.messages - messages)

    def results(self) -> Iterator[Result]:
        """The results in the first agent's ledger."""
        for entry in self._entries:
            yield from Body.FromString(entry.body).results

    def _run_to_the_end(self) -> None:
        clock, total, recorded_at = self.clock, len(self._scenario.tasks), self._recorded_at
        files = self.world.files
        longest_s, progress_at = max(task.seconds for task in self._scenario.tasks), clock.now
        while len(recorded_at) < total:
            is_fetching = files is not None and files.arrives_until > clock.now
            before = len(self.world.executions), is_fetching or any(it.runner.progresses for it in self.machines)
            clock.run(clock.now + STALL_S, lambda: len(recorded_at) == total)
            left = total - len(recorded_at)
            if not left or before != (len(self.world.executions), False):
                progress_at = clock.now
            elif not (hung := [machine.plan for machine in self.machines if machine.runner.hangs]):
                raise Stalled(f"{left} tasks did not start within {STALL_S:g} simulated seconds")
            elif clock.now - progress_at > HUNG_TASKS * longest_s / hung[0].speed:
                raise Stalled(f"{left} tasks never end, since {hung[0].name} hangs; let it recover, or add --speculate")

    def _start_agent(self, plan: AgentPlan) -> None:
        seeds = list(self.network.listeners)[:1]
        ledger = MemoryLedger(self._rng.randrange(1, 2**64))
        self.machines.append(Machine(plan, self.world, ledger, seeds, self._rng.getrandbits(64)))
        self.machines[-1].runner.count_from(self._submitted_at)
        if self.world.files:
            self.world.files.put(self.machines[-1], plan.files)

    def _submit(self, machine: Machine, spec: BagSpec, now: float) -> None:
        keeper = machine.node.create(spec, now)
        plans = self._scenario.tasks
        for start in range(0, len(plans), APPEND_TASKS):
            batch = enumerate(plans[start : start + APPEND_TASKS], start + 1)
            tasks = [
                Task(number=number, values=plan.values, inputs=map(file_of, plan.inputs), after=plan.after)
                for number, plan in batch
            ]
            total = start + len(tasks)
            keeper.append(Append(tasks=tasks, total=total, seal=Seal() if total == len(plans) else None), now)

    def _note_results(self, machine: Machine, store: Store, now: float) -> None:
        if machine.plan is self._scenario.agents[0]:
            self._entries += store.entries
            for entry in store.entries:
                for number in unpack(entry.head.succeeded) | unpack(entry.head.failed) | unpack(entry.head.skipped):
                    self._recorded_at.setdefault(number, now)

    def _outcome(self, zero: float, messages: int) -> Outcome:
        rows: dict[int, TraceRow] = {}
        ended_at, work_s, useful_s = max(self._recorded_at.values()), 0.0, 0.0
        winners = {result.task: result.agent for result in self.results() if result.state == TASK_STATE_SUCCEEDED}
        for run in self.world.executions:
            took_s = max(0.0, (run.finished_at or run.killed_at or ended_at) - run.started_at)
            work_s += took_s
            if run.finished_at and not run.has_failed and winners.get(run.task) == run.agent and run.task not in rows:
                useful_s += took_s
                times = run.started_at, run.finished_at, self._recorded_at[run.task]
                name = self._scenario.tasks[run.task - 1].name
                rows[run.task] = TraceRow(name, run.agent, *(at - zero for at in times))
        makespan_s = ended_at - zero
        slot_s = makespan_s * sum(plan.slots for plan in self._scenario.agents)
        return Outcome(
            trace=[rows[number] for number in sorted(rows)],
            makespan_s=makespan_s,
            utilization=useful_s / slot_s if slot_s else 0.0,
            messages=messages,
            starts=len(self.world.executions),
            handovers=self.network.handovers,
            far_handovers=self.network.far_handovers,
            work_s=work_s,
            wasted_s=work_s - useful_s,
        )


def simulate(
    scenario: Scenario, seed: int = 1, policy: Policy | None = None, overlay: OverlayKind = OVERLAY_KIND_DECENTRALIZED
) -> Outcome:
    simulation = Simulation(scenario, seed, overlay)
    simulation.form_mesh()
    return simulation.run_bag(policy)
