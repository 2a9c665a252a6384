"""Tasks go to their data, on real nodes in virtual time."""

import math
import random
from types import SimpleNamespace

import pytest

from bagflow_agent.core.locality import stock
from bagflow_agent.core.locality.affinity import Affinity
from bagflow_agent.core.locality.bandwidth import FASTEST_GUESS_BYTES_PER_S
from bagflow_agent.sim.scenario import AgentPlan, FilePlan, Scenario, TaskPlan
from bagflow_agent.sim.simulation import Simulation
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, File, Needs, Task

MB = 10**6
MATRIX = RttMatrix(["home", "away"], {"home": {"home": 0.5, "away": 40}, "away": {"home": 40, "away": 0.5}})
IMAGES = [FilePlan(f"{number}.png", MB) for number in range(200)]


def agents(**away):
    return [AgentPlan(f"home{n}", "home", 1, 1) for n in range(4)] + [
        AgentPlan(f"away{n}", "away", 1, 1, **{name: values[n] for name, values in away.items()}) for n in range(4)
    ]


def run(scenario, seed=1):
    simulation = Simulation(scenario, seed)
    simulation.form_mesh()
    return simulation.run_bag(), simulation.world.files


def ran_away(outcome):
    return sum(row.agent.startswith("away") for row in outcome.trace)


def second_pass(seed):
    left = random.Random(seed).sample(IMAGES, 100)
    tasks = [TaskPlan(image.name, 0.2, inputs=[image]) for image in IMAGES]
    return run(
        Scenario(MATRIX, agents(files=[left[n::4] for n in range(4)], wan_bytes_per_s=[2 * MB] * 4), tasks), seed
    )


@pytest.mark.parametrize("seed", range(2))
def test_tasks_go_to_the_site_that_has_their_inputs(seed, monkeypatch):
    outcome, files = second_pass(seed)
    monkeypatch.setattr(stock, "WORTH_PLACING_BYTES", math.inf)
    blind, blind_files = second_pass(seed)
    assert ran_away(outcome) > 70 and files.crossed_bytes < blind_files.crossed_bytes / 3
    assert outcome.makespan_s < 0.75 * blind.makespan_s


@pytest.mark.parametrize(("task_s", "is_worth_it"), [(0.05, False), (2, True)])
def test_a_shared_input_crosses_once_and_only_if_the_bag_outlasts_the_fetch(task_s, is_worth_it):
    tasks = [TaskPlan(str(number), task_s) for number in range(100)]
    outcome, files = run(Scenario(MATRIX, agents(), tasks, inputs=[FilePlan("model", 100 * MB)]))
    assert files.crossed_bytes == 100 * MB * is_worth_it
    assert (ran_away(outcome) > 30) == is_worth_it


def test_fetching_overlaps_with_running():
    plans = [AgentPlan("keeper", "home", 0, 1), AgentPlan("near1", "home", 0, 1), AgentPlan("near2", "home", 0, 1)]
    tasks = [TaskPlan(image.name, 1, inputs=[image]) for image in IMAGES[:20]]
    outcome, _ = run(Scenario(MATRIX, [*plans, AgentPlan("worker", "away", 1, 1, wan_bytes_per_s=1.5 * MB)], tasks))
    assert outcome.makespan_s < 23  # one after the other, they take 35 s


def test_tasks_find_the_one_agent_with_what_they_need():
    tasks = [TaskPlan(str(number), 1) for number in range(5)]
    outcome, _ = run(Scenario(MATRIX, agents(gpus=[0, 0, 1, 0]), tasks, needs=Needs(gpus=1)))
    assert {row.agent for row in outcome.trace} == {"away2"}


@pytest.mark.parametrize("has_own_input", [False, True])
def test_prices_are_kept_only_for_about_as_many_tasks_as_are_queued(has_own_input):
    affinity = Affinity(SimpleNamespace(mine=stock.Stock(), revision=0, of=lambda peer: stock.Stock()), BagSpec())
    inputs = [File(blob=Blob(digest=b"same", size_bytes=MB))] * has_own_input
    for first in range(1, 5000, 100):
        queue = [Task(number=number, inputs=inputs) for number in range(first, first + 100)]
        fetching = affinity.fetching(queue, [7], now=0)
    assert fetching[7] == (0, MB / FASTEST_GUESS_BYTES_PER_S * has_own_input, False, 100)
    assert len(affinity._costs_s) == len(affinity._sizes_bytes) <= 300 * has_own_input


def test_a_named_file_costs_nothing_where_the_directory_is_shared():
    def task(number, path, implied):
        blob = Blob(digest=bytes([number]) * 32, size_bytes=100 * MB)
        return Task(number=number, inputs=[File(path=path, blob=blob, implied=implied)])

    adverts = SimpleNamespace(mine=stock.Stock(), of=lambda peer: stock.Stock(), revision=0)
    affinity, sharer, other = Affinity(adverts, BagSpec()), 1, 2
    affinity.set_sharing(sharer, True)
    costs = affinity.fetching([task(1, b"named", True)], [sharer, other], now=0)
    assert costs[sharer].each_s == 0 < costs[other].each_s
    for elsewhere in (task(2, b"declared", False), task(3, b"/outside", True)):
        assert affinity.to_fetch(elsewhere.inputs, sharer) == [elsewhere.inputs[0].blob]
