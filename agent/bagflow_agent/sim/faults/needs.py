"""Shares of GPUs, named resources and `--max-fails` in a trial: how they are drawn, and what they promise."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bagflow_agent.core.effects import Start
from bagflow_agent.sim.faults.plans import SimulatedBag, expect
from bagflow_agent.sim.scenario import AgentPlan
from bagflow_common.needs import WHOLE_GPU

_RESOURCE = "licence"


def draw_needs(rng: random.Random, agents: Sequence[AgentPlan], bags: Sequence[SimulatedBag]) -> list[AgentPlan]:
    """Adds to the bags' specs, and returns the agents with their resources. Each can still run what it could."""
    for spec in (bag.spec for bag in bags):
        if spec.needs.gpus and rng.random() < 0.6:
            spec.needs.gpu_millionths = rng.choice([250_000, 333_333, 600_000])
        if not spec.ranks.count and rng.random() < 0.15:
            spec.needs.resources[_RESOURCE] = rng.randint(1, 2)
    for bag in bags:
        if bag.spec.HasField("command") and rng.random() < (0.4 if bag.failing else 0.05):
            bag.spec.max_fails = rng.choice([1, 1, 2, 3])
    return [replace(agent, resources={_RESOURCE: rng.randint(2, 4)}) for agent in agents]


def check_needs_fit(agent: AgentPlan, starts: Sequence[Start]) -> None:
    """`starts` run together on the agent, and the last is new."""
    new, gpus, resources = starts[-1], Counter[int](), Counter[str]()
    about = new.spec.id, new.tasks[0].number
    for start in starts:
        gpus.update(dict.fromkeys(start.gpus, start.spec.needs.gpu_millionths or WHOLE_GPU))
        resources.update(dict(start.spec.needs.resources))
    expect(len(set(new.gpus)) == new.spec.needs.gpus, "a task lacks its GPUs", *about)
    expect(max(gpus.values(), default=0) <= WHOLE_GPU, "tasks took more than all of a GPU", *about)
    expect(resources <= Counter(agent.resources), "tasks took more than all of a resource", *about)


def may_have_halted(bag: SimulatedBag, faults: int) -> bool:
    """Whether enough tasks can have failed. Any task can after a fault, or where its program is missing."""
    failed = [task for task, count in bag.record.failures.items() if count >= max(1, bag.spec.attempts)]
    return bag.spec.max_fails > 0 and bool(faults or bag.unfit_agents or len(failed) >= bag.spec.max_fails)
