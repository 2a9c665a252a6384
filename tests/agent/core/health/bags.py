"""Simulated bags whose tasks may fail on their own account, on agents that may have trouble."""

from collections import Counter
from typing import NamedTuple
from unittest import mock

from bagflow_agent.sim.runner import SimulatedRunner
from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import BAG, Simulation
from bagflow_agent.sim.trouble import Trouble
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, BagSpec, Seal, Task
from bagflow_proto.v1.client_pb2 import Append

FAILS, HANGS = Trouble(fails_at_s=0), Trouble(hangs_at_s=0)
START_S = 0.005


class Played(NamedTuple):
    results: dict
    executions: list
    paused: list
    makespan_s: float

    @property
    def failed(self):
        return {task for task, result in self.results.items() if result.state == TASK_STATE_FAILED}

    @property
    def starts(self):
        return Counter(run.task for run in self.executions)


def first_task_ahead_by(seconds):
    """Within it, the client sends the other tasks so much later than the first."""

    def submit(simulation, machine, spec, now):
        first, *others = (Task(number=at, values=it.values) for at, it in enumerate(simulation._scenario.tasks, 1))
        keeper = machine.node.create(spec, now)
        keeper.append(Append(tasks=[first], total=1), now)
        rest = Append(tasks=others, total=1 + len(others), seal=Seal())
        simulation.clock.call_at(now + seconds, machine.post, 0.0, keeper.append, rest)

    return mock.patch.object(Simulation, "_submit", submit)


def play(seconds, troubles, slots=1, fails=lambda task, agent: False, seed=1, **options):
    """There is an agent for each trouble, named a1, a2 and so on, and a1 is the keeper. `slots` may be a list."""
    slots = slots if isinstance(slots, list) else [slots] * len(troubles)
    agents = [
        AgentPlan(f"a{at + 1}", "lab", slots[at], 1, start_s=START_S, trouble=trouble or Trouble())
        for at, trouble in enumerate(troubles)
    ]
    tasks = [TaskPlan(str(number), each) for number, each in enumerate(seconds, 1)]
    simulation = Simulation(Scenario(example().matrix, agents, tasks, options=BagSpec(**options)), seed)
    begin = SimulatedRunner._begin

    def begin_or_doom(runner, run):
        seconds = begin(runner, run)
        run.is_doomed |= bool(fails(run.execution.task, run.execution.agent))
        return seconds

    simulation.form_mesh()
    with mock.patch.object(SimulatedRunner, "_begin", begin_or_doom):
        outcome = simulation.run_bag()
    paused = sorted(simulation.machines[0].node.replicas[BAG].state.paused_agents)
    results = {result.task: result for result in simulation.results()}
    return Played(results, simulation.world.executions, paused, outcome.makespan_s)
