"""Measures what --speculate gains where agents hang or slow down. Exits 1 if a target is missed.

    python benchmarks/bad_machines.py [--only real simulated] [--bags PATH/TO/bags] [--seed N]

`real` runs 90 tasks of 1 s on three agents, and again with a fourth on which every task hangs. `simulated` plays each
CSV file in `--bags`, by its column `seconds`, while a tenth of the agents become ten times slower in mid-run.
"""

import argparse
import csv
import dataclasses
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, mean

from bagflow_agent.sim.scenario import AgentPlan, Scenario, TaskPlan, example
from bagflow_agent.sim.simulation import simulate
from bagflow_agent.sim.trouble import Trouble
from bagflow_proto.v1.bag_pb2 import BagSpec
from measuring import fresh_mesh

TASKS, REAL_SLOTS, MOST_DELAY = 90, 2, 1.25
AGENTS, SLOTS, SLOWDOWN = 20, 4, 10
LEAST_GAIN, MOST_EXTRA_WORK = 0.3, 0.05
# Every simulated heartbeat is played, so bags of longer tasks are scaled down to this mean.
MAX_MEAN_S = 4.0


def real() -> Iterator[bool]:
    with fresh_mesh() as mesh:
        mesh.start_many(3, slots=REAL_SLOTS)
        without_s = timed_run(mesh)
        mesh.start(name="hung", slots=REAL_SLOTS)
        with_s = timed_run(mesh)
    ratio = with_s / without_s
    print(f"three agents {without_s:.1f} s; with a fourth that hangs {with_s:.1f} s: {ratio:.2f}, at most {MOST_DELAY}")
    yield ratio <= MOST_DELAY


def timed_run(mesh) -> float:
    began_s = time.monotonic()
    mesh.run("run", "--speculate", "--range", f"1-{TASKS}", ': {}; [ "$BAGFLOW_AGENT" != hung ] || sleep 600; sleep 1')
    return time.monotonic() - began_s


def simulated(paths: Sequence[Path], seed: int) -> Iterator[bool]:
    ratios, extras = [], []
    for path in paths:
        scenario = scenario_of(path, seed)
        plain = simulate(scenario, seed)
        raced = simulate(dataclasses.replace(scenario, options=BagSpec(speculate=True)), seed)
        ratios.append(raced.makespan_s / plain.makespan_s)
        extras.append(raced.work_s / plain.work_s - 1)
        print(
            f"{path.stem:12} {plain.makespan_s:6.1f} s, raced {raced.makespan_s:6.1f} s: {1 - ratios[-1]:4.0%} sooner, "
            f"{extras[-1]:+6.1%} slot time, {raced.starts - plain.starts} races",
            flush=True,
        )
    gain, extra = 1 - geometric_mean(ratios), mean(extras)
    print(f"all: {gain:.0%} sooner, at least {LEAST_GAIN:.0%}; {extra:+.1%} slot time, under {MOST_EXTRA_WORK:.0%}")
    yield gain >= LEAST_GAIN and extra < MOST_EXTRA_WORK


def scenario_of(path: Path, seed: int) -> Scenario:
    rng, matrix = random.Random(seed), example().matrix
    with path.open(newline="") as file:
        seconds = [float(row["seconds"]) for row in csv.DictReader(file)]
    rng.shuffle(seconds)
    scale = min(1.0, MAX_MEAN_S / mean(seconds))
    tasks = [TaskPlan(str(number), each * scale) for number, each in enumerate(seconds, 1)]
    trouble = Trouble(slows_at_s=scale * sum(seconds) / (AGENTS * SLOTS) / 2, slowdown=SLOWDOWN)
    slow = rng.sample(range(AGENTS), AGENTS // 10)
    agents = [
        AgentPlan(f"a{number}", matrix.sites[number % 2], SLOTS, 1, trouble=trouble if number in slow else None)
        for number in range(AGENTS)
    ]
    return Scenario(matrix, agents, tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=("real", "simulated"), default=("real", "simulated"))
    parser.add_argument("--bags", type=Path, help="a folder of CSV files with a column `seconds`")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    paths = sorted(arguments.bags.glob("*.csv")) if arguments.bags else []
    if "simulated" in arguments.only and not paths:
        parser.error("the simulated part needs --bags, a folder of CSV files")
    held = [*(real() if "real" in arguments.only else ())]
    held += simulated(paths, arguments.seed) if "simulated" in arguments.only else ()
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
