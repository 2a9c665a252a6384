"""Draws a trial's mesh and bags from its seed. Both are small, and the limits are drawn so that they still bind."""

import enum
import math
import random
from collections.abc import Sequence
from dataclasses import replace

from bagflow_agent.core.shared.tuning import DEFAULT_TUNING, Tuning
from bagflow_agent.sim.faults.graphs import draw_parents
from bagflow_agent.sim.faults.plans import CallPlan, SimulatedBag
from bagflow_agent.sim.files import file_of
from bagflow_agent.sim.scenario import AgentPlan, FilePlan, TaskPlan
from bagflow_common.needs import RANK_PATTERNS, RANKS_FEATURE, WHOLE_GPU
from bagflow_common.tables import RttMatrix
from bagflow_common.units import parse_policy
from bagflow_proto.limits import GIB, KIB, MIB
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory, Needs

SITES = ("a", "b", "c")
PYTHON = "cpython-3.11"
# The mesh has this long to form before the first bag comes.
FORMING_S = 1.5
ALWAYS = 1_000_000
# The bags of one trial keep its agents busy for about this long together.
WORK_S = 6.0
# This share of the bags that may be graphs are.
GRAPH_SHARE = 0.35
MAX_CALLS = 60


class Kind(enum.Enum):
    """What a trial's bags have to do with each other."""

    BAGS = enum.auto()  # nothing
    PIPELINE = enum.auto()  # each comes after earlier ones
    EXECUTOR = enum.auto()  # the first is a graph of calls whose large values stay on the agents
    CROWD = enum.auto()  # there are so many that some wait in line or rest, and half the time some are steps


def draw_kind(rng: random.Random) -> Kind:
    return rng.choices(list(Kind), weights=[53, 22, 20, 5])[0]


def draw_matrix(rng: random.Random) -> RttMatrix:
    far_ms = rng.choice([2.0, 40.0, 200.0])
    return RttMatrix(list(SITES), {a: {b: 0.5 if a == b else far_ms for b in SITES} for a in SITES})


def draw_tuning(rng: random.Random) -> Tuning:
    """Each limit is either the default, or so small that a few dozen tasks meet it."""
    small: dict[str, Sequence[float]] = {
        "window_tasks": [2, 5, 16, 64],
        "window_bytes": [100, 2000],
        "batch_bytes": [60, 400, 4000],
        "max_control_bytes": [30, 300],
        "repeated_spec_bytes": [10],
        "tiny_task_s": [0.02],
        "max_batch_tasks": [2, 8],
        "linger_s": [0.0, 0.3],
        "brief_task_s": [0.3],
        "brief_linger_s": [0.05],
        "retained_batches": [1, 3],
        "commit_gap_s": [0.05, 1.0],
        "far_from_end_s": [0.0, 1.0],
        "far_from_end_tasks": [0, 4],
        "remembered_permits": [1, 4],
        "few_bags": [0, 0, 1],
        "parent_patience_s": [10.0],
    }
    share = rng.choice([0.0, 0.5, 0.5, 0.9])
    drawn = {name: rng.choice(values) for name, values in small.items() if rng.random() < share}
    if rng.random() < 0.1:
        drawn |= {"expiry_s": 4, "ageing_step_s": 2}
    # A parent that was lost unnoticed must be missed within the time that a trial allows for healing.
    return replace(DEFAULT_TUNING, roll_call_gap_s=rng.choice([20.0, 100.0]), **drawn)  # type: ignore[arg-type]


def draw_agents(rng: random.Random, has_ranks: bool) -> list[AgentPlan]:
    (count,) = rng.choices([1, 2, 3, 4, 5, 6, 8], weights=[5, 25, 36, 22, 7, 3, 2])
    shape = rng.choice(["", "sites", "star", "torus"]) if has_ranks else ""
    size = rng.choice([(2, 2, 2), (4, 2, 1), (8, 1, 1), (3, 3, 1), (2, 2, 1), (5, 1, 1)])
    sites, tuning, agents = SITES[: rng.choice([1, 2, 2, 3])], draw_tuning(rng), []
    is_mixed, has_lifetimes = rng.random() < 0.5, rng.random() < 0.15
    for number in range(count):
        site, labels = rng.choice(sites), {"kind": rng.choice(["new", "new", "old"])}
        if shape == "torus":
            point = number % size[0], number // size[0] % size[1], number // (size[0] * size[1]) % size[2]
            labels |= {"torus": ",".join(map(str, point)), "torus-size": ",".join(map(str, size))}
            if rng.random() < 0.03:
                labels["torus-size"] = "9,9,9"
        elif shape:
            labels |= {"topology": shape, "site": site, "uplink": rng.choice(["10M", "100M", "1G"])}
        agent = AgentPlan(
            f"agent{number}",
            site,
            slots=rng.randint(number == 0, 3),
            speed=rng.choice([0.4, 1.0, 1.0, 2.0]) if is_mixed else 1.0,
            load=rng.choice([0.0, 0.0, 0.5]) if is_mixed else 0.0,
            listens=number < 2 or rng.random() < 0.8,
            joins_at_s=rng.uniform(0, 5) if number > 1 and rng.random() < 0.05 else None,
            memory_bytes=rng.choice([2, 4, 8]) * GIB,
            gpus=rng.choice([0, 1, 2]),
            labels=labels,
            python=PYTHON if number == 0 or rng.random() < 0.9 else "cpython-3.12",
            lifetime_s=rng.uniform(3, 25) if has_lifetimes and rng.random() < 0.5 else None,
            tuning=tuning if rng.random() < 0.9 else draw_tuning(rng),
        )
        agents.append(agent)
    return agents


def tasks_at_once(spec: BagSpec, agent: AgentPlan) -> int:
    """This says it again without the core's help, since the promises are checked from outside."""
    needs = spec.needs
    if not needs.labels.items() <= agent.labels.items() or (spec.calls.python or agent.python) != agent.python:
        return 0
    shares = agent.gpus * (WHOLE_GPU // (needs.gpu_millionths or WHOLE_GPU))
    wants = (agent.slots, needs.cores or 1), (agent.memory_bytes, needs.memory_bytes), (shares, needs.gpus)
    return min(has // need for has, need in wants if need)


def draw_bags(rng: random.Random, kind: Kind, agents: Sequence[AgentPlan], has_ranks: bool) -> list[SimulatedBag]:
    # Each step costs more with every agent and every bag, so a large mesh gets few bags.
    count = min(rng.choice([1, 1, 1, 1, 1, 2, 2, 2, 3, 4]), 12 // len(agents))
    count = rng.randint(9, 11) if kind is Kind.CROWD else count + (kind is Kind.PIPELINE) * rng.randint(1, 2)
    has_steps = kind is Kind.PIPELINE or (kind is Kind.CROWD and rng.random() < 0.5)
    followed_share = rng.choice([0.0, 0.5, 1.0]) if has_steps or kind is Kind.CROWD else 0.9
    bags: list[SimulatedBag] = []
    for number in range(count):
        is_executor = kind is Kind.EXECUTOR and number == 0
        with_ranks = has_ranks and not is_executor and (number == 0 or rng.random() < 0.5)
        has_calls = is_executor or (not (with_ranks or has_steps) and rng.random() < 0.25)
        spec, size = _draw_spec(rng, f"bag{number}", agents[0], has_calls), 0
        if has_steps and bags and (kind is Kind.PIPELINE or rng.random() < 0.5):
            size = _draw_earlier_steps(rng, spec, bags, 10 if with_ranks else 36)
        size = size or (kind is Kind.CROWD) * rng.choice([1, 1, 1, 2, 4])
        spec.at_most_once &= not is_executor
        spec.speculate = not (with_ranks or spec.at_most_once) and rng.random() < 0.2
        bag = _draw_bag(rng, spec, agents, with_ranks, WORK_S * (1 + is_executor) / count, size)
        bag.is_followed = has_calls or rng.random() < (0.9 if bag.retries_failures else followed_share)
        if is_executor:
            bag = _as_executor(rng, bag)
        elif not (with_ranks or spec.after) and rng.random() < GRAPH_SHARE:
            bag.parents = draw_parents(rng, bag)
            if bag.parents and not bag.retries_failures and rng.random() < 0.08:
                bag.deadly = [rng.choice(list(bag.parents))]
        bags.append(bag)
    return bags


def _draw_earlier_steps(rng: random.Random, spec: BagSpec, earlier: Sequence[SimulatedBag], most_tasks: int) -> int:
    """Gives the bag parents, and returns the size that they demand of it, or 0."""
    size = 0
    for parent in rng.sample(earlier[-3:], min(len(earlier), rng.choice([1, 1, 2]))):
        each = rng.random() < 0.6 and len(parent.tasks) <= most_tasks and size in (0, len(parent.tasks))
        spec.after.add(bag=parent.spec.id, each=each)
        size = len(parent.tasks) if each else size
    return size + (size > 0 and rng.random() < 0.05)


def _as_executor(rng: random.Random, bag: SimulatedBag) -> SimulatedBag:
    parents, large_share = draw_parents(rng, bag), rng.choice([0.3, 0.7, 1.0])
    calls = [
        CallPlan(replace(task, inputs=()), parents.get(n, ()), bag.failing.get(n, 0), rng.random() < large_share)
        for n, task in enumerate(bag.tasks[:MAX_CALLS], 1)
    ]
    return replace(bag, tasks=[], calls=calls, failing={}, output_bytes={}, deadly=(), oversized=())


def _draw_bag(
    rng: random.Random, spec: BagSpec, agents: Sequence[AgentPlan], has_ranks: bool, work_s: float, size: int
) -> SimulatedBag:
    """The bag keeps the agents busy for up to about `work_s`, or for as long as its longest task takes."""
    bag = SimulatedBag(spec, [])
    if rng.random() < 0.1:
        bag.unfit_agents = [agent.name for agent in agents if rng.random() < 0.5]
    room = sum(tasks_at_once(spec, agent) for agent in agents if agent.name not in bag.unfit_agents) or 1
    if has_ranks:
        _draw_ranks(rng, spec, room)
    at_once = min(room // (spec.ranks.count or 1), spec.max_running or room)
    longest_s = rng.choice([0.3, 1.0, 1.0, 4.0] if has_ranks else [0.004, 0.004, 0.1, 0.3, 1.0, 1.0, 4.0])
    longest_s = 20.0 if rng.random() < 0.03 else longest_s
    most = 10 if has_ranks else 200 if longest_s < 0.01 and not (spec.at_most_once or spec.max_running) else 36
    count = rng.randint(1, max(2, min(most, math.ceil(2 * work_s * at_once / longest_s))))
    if size:
        count, longest_s = size, min(longest_s, 4 * work_s * max(1, at_once) / size)
    bag.tasks = _draw_tasks(rng, spec, count, longest_s)
    spec.timeout_s = rng.choice([0.9, 10]) * longest_s if rng.random() < 0.15 else 0.0
    spec.estimate_s = rng.choice([0.1, 0.5, 3]) * longest_s if rng.random() < 0.2 else 0.0

    def some(chance: float, most: int) -> list[int]:
        return rng.sample(range(1, count + 1), rng.randint(1, min(most, count))) if rng.random() < chance else []

    bag.failing = {task: rng.choice([1, 2, ALWAYS]) for task in some(0.3, 4)}
    bag.output_bytes = {task: rng.choice([KIB, 70 * KIB, 70 * KIB]) for task in some(0.4, rng.choice([3, 20]))}
    bag.deadly, bag.oversized = some(0.06 if has_ranks else 0.025, 1), some(0.004, 1)
    bag.reused = some(0.3, 5) if spec.name else []
    bag.demanding = some(0.4, 3) if bag.unfit_agents and not has_ranks else []
    if bag.unfit_agents and has_ranks and rng.random() < 0.7:
        bag.unfit_agents = []
    if rng.random() < 0.02:
        bag.is_impossible = True
        if has_ranks and rng.random() < 0.7:
            spec.ranks.count = 100
        elif rng.random() < 0.5:
            spec.features.append("from the future")
        else:
            spec.needs.labels["kind"] = "unheard of"
    bag.submit_at_s = FORMING_S + rng.choice([0, 0, rng.uniform(0, 3)])
    bag.append_tasks, bag.append_gap_s = count // rng.choice([1, 1, 3, 8]) + 1, rng.choice([0.0, 0.0, 0.5])
    bag.retries_failures = rng.random() < 0.3 and not (bag.deadly or bag.oversized or bag.is_impossible)
    bag.is_forgotten_at_end = rng.random() < 0.15
    return bag


def _draw_spec(rng: random.Random, name: str, first: AgentPlan, has_calls: bool) -> BagSpec:
    """The first agent always meets the bag's needs."""
    spec = BagSpec(id=name, priority=rng.choice([0, 0, 0, 1, -1]), max_running=rng.choice([0] * 8 + [1, 4]))
    directory = Directory(kind=rng.choice([Directory.KIND_SUBMITTERS] * 3 + [Directory.KIND_PRIVATE]), path=b"/work")
    if has_calls:
        spec.dies_with_client, spec.calls.python = True, PYTHON
        spec.calls.directory.CopyFrom(directory)
        if rng.random() < 0.5:
            spec.calls.setup.blob.CopyFrom(file_of(FilePlan(f"{name} function", 100 * KIB)).blob)
    else:
        spec.name = rng.choice(["", "", name])
        spec.command.words.extend(rng.choice([[b"simulated"], [b"simulated"], [name.encode()], []]))
        spec.command.directory.CopyFrom(directory)
        spec.command.outputs.extend([b"out"] * rng.randrange(2))
        if rng.random() < 0.15:
            spec.command.inputs.append(file_of(FilePlan("common", rng.choice([KIB, 20 * MIB]))))
    spec.at_most_once = rng.random() < 0.2
    spec.attempts = 0 if spec.at_most_once else rng.choice([0, 0, 2, 3])
    if rng.random() < 0.35:
        needs = Needs(cores=rng.randint(1, first.slots), gpus=rng.randint(0, min(1, first.gpus)))
        needs.memory_bytes = first.memory_bytes // rng.choice([1, 2, 8]) * rng.randrange(2)
        needs.labels.update({"kind": first.labels["kind"]} if rng.random() < 0.3 else {})
        spec.needs.CopyFrom(needs)
    if rng.random() < 0.15:
        spec.policy.CopyFrom(parse_policy("vector", rng.choice([[], ["queue=-1,latency=-0.5,speed=0.5,load=-0.5"]])))
    return spec


def _draw_ranks(rng: random.Random, spec: BagSpec, room: int) -> None:
    spec.features.append(RANKS_FEATURE)
    spec.ranks.count = rng.choice([room, rng.randint(1, room), rng.randint(1, min(room, 4))])
    spec.ranks.pattern = rng.choice(RANK_PATTERNS)
    spec.ranks.traffic_bytes_per_s = rng.choice([0, 100 * KIB, 1 * MIB, 4 * MIB, 20 * MIB])
    if rng.random() < 0.2:
        spec.ranks.link_threshold = rng.choice([0.8, 1.0])
    if rng.random() < 0.2:
        spec.ranks.split_threshold = rng.choice([0.0, 0.5, 1.0])


def _draw_tasks(rng: random.Random, spec: BagSpec, count: int, longest_s: float) -> list[TaskPlan]:
    """A task's values may hint at its run time, as a size or a kind of model would."""
    files = [FilePlan(f"file{number}", rng.choice([KIB, 100 * KIB, 20 * MIB])) for number in range(4)]
    has_inputs, has_hints, tasks = rng.random() < 0.25 and count <= 50, rng.random() < 0.5, []
    for number in range(count):
        size, is_heavy = rng.randint(2, 10), rng.random() < 0.5
        seconds = longest_s * size / 10 * (1 if is_heavy else 0.3) * rng.uniform(0.9, 1)
        values: tuple[bytes, ...] = (
            (b"%d" % size, b"heavy" if is_heavy else b"light") if has_hints else (b"%d" % number,)
        )
        values += (b"a further word",) * (rng.random() < 0.02)
        inputs = rng.sample(files, rng.randint(0, 2)) if has_inputs else []
        tasks.append(TaskPlan(str(number), seconds, values, inputs))
    return tasks
