"""Scores the run-time predictor on real bags, and its effect on a simulated sweep.

    python benchmarks/prediction.py PATH/TO/bags [--only errors|sweep] [--first-seed N]

The directory holds WfCommons runs as CSV files. Exits 1 if a target is missed.
"""

import argparse
import csv
import dataclasses
import itertools
import random
import sys
from pathlib import Path
from statistics import mean

from bagflow_agent.core.prediction.predictor import Model, Predictor, traits_of
from bagflow_agent.sim.scenario import TaskPlan, example
from bagflow_agent.sim.simulation import simulate

# The highest error allowed, as a share of a running mean's.
ERROR_TARGETS = {"soykb": 0.75, "seismology": 0.75, "blast": 1.05, "bwa": 1.05, "cycles": 1.05, "montage": 1.05}
SWEEP_TARGET = 0.9
SEEDS = 10
TASKS_PER_SLOT = 5
# Seconds at speed 1, for a size from 1 to 100.
SWEEPS = {"linear": lambda size: 0.6 * size, "quadratic": lambda size: 0.006 * size**2}
SWEEP_NOISE = 0.1


def read_tasks(path):
    """Of the columns before the application's parameters, only the input size is known in advance."""
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    columns = list(rows[0])
    parameters = columns[columns.index("avg_cpu_percent") + 1 :]
    tasks = []
    for row in rows:
        own_bytes = int(row["input_bytes"]) - int(row["shared_input_bytes"])
        tasks.append((traits_of([row[name].encode() for name in parameters], own_bytes), float(row["seconds"])))
    return tasks


def errors(tasks, seed):
    """The mean absolute error of a running mean, of the predictor without traits, and of the predictor.

    Then the share of tasks that ended within their high guess. Nothing can predict the first task.
    """
    blind, predictor, total_s, rows = Predictor(), Predictor(), 0.0, []
    for seen, (traits, seconds) in enumerate(random.Random(seed).sample(tasks, len(tasks))):
        if predictor.is_due:
            blind.fit(use_traits=False)
            predictor.fit()
        if guess := Model(predictor.forecast).guess(traits):
            guesses_s = (total_s / seen, Model(blind.forecast).unit_s(traits), guess.typical_s)
            rows.append([*(abs(guess_s - seconds) for guess_s in guesses_s), seconds <= guess.high_s])
        blind.learn(traits, seconds)
        predictor.learn(traits, seconds)
        total_s += seconds
    return [mean(column) for column in zip(*rows, strict=True)]


def report_errors(directory, seeds):
    print("| Bag | Running mean, s | Without traits, s | Predictor, s | Against the mean | Within the high guess |")
    print("| --- " * 6 + "|")
    met = True
    for name, target in ERROR_TARGETS.items():
        tasks = read_tasks(directory / f"{name}.csv")
        mean_s, blind_s, ours_s, within = map(mean, zip(*(errors(tasks, seed) for seed in seeds), strict=True))
        print(f"| {name} | {mean_s:.3f} | {blind_s:.3f} | {ours_s:.3f} | {ours_s / mean_s - 1:+.1%} | {within:.0%} |")
        met &= ours_s <= target * mean_s
    return met


def makespans(seconds_of, mixed, seed):
    """With the parameter hidden from the scheduler, which switches ordering off, and with it shown."""
    rng, mesh = random.Random(seed), example()
    if not mixed:
        mesh = dataclasses.replace(mesh, agents=[dataclasses.replace(agent, speed=1.0) for agent in mesh.agents])
    count = TASKS_PER_SLOT * sum(agent.slots for agent in mesh.agents)
    sizes = rng.sample([1 + 99 * step / (count - 1) for step in range(count)], count)
    shown = [
        TaskPlan(str(number), seconds_of(size) * rng.lognormvariate(0, SWEEP_NOISE), (b"%.2f" % size,))
        for number, size in enumerate(sizes)
    ]
    hidden = [dataclasses.replace(task, values=(b"?",)) for task in shown]
    scenarios = (dataclasses.replace(mesh, tasks=tasks, columns=["size"]) for tasks in (hidden, shown))
    return [simulate(scenario, seed).makespan_s for scenario in scenarios]


def report_sweeps(seeds):
    print("| Sweep | Without prediction, s | With, s | Change | Best and worst seed |")
    print("| --- " * 5 + "|")
    met = True
    for mixed, (shape, seconds_of) in itertools.product((False, True), SWEEPS.items()):
        name = f"{shape}, {'speeds from 0.5 to 2' if mixed else 'equal speeds'}"
        pairs = [makespans(seconds_of, mixed, seed) for seed in seeds]
        without_s, with_s = map(mean, zip(*pairs, strict=True))
        changes = [on_s / off_s - 1 for off_s, on_s in pairs]
        extremes = f"{min(changes):+.1%}, {max(changes):+.1%}"
        print(f"| {name} | {without_s:.1f} | {with_s:.1f} | {with_s / without_s - 1:+.1%} | {extremes} |")
        met &= with_s <= SWEEP_TARGET * without_s
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bags", type=Path)
    parser.add_argument("--only", choices=["errors", "sweep"])
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    met = arguments.only == "sweep" or report_errors(arguments.bags, seeds)
    met &= arguments.only == "errors" or report_sweeps(seeds)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
