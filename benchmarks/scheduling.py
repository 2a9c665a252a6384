"""Scores the scheduler in the simulator, against a yardstick's ideal central queue.

    python benchmarks/scheduling.py PATH/TO/yardstick.py [--only bursts real ...] [--first-seed N] [--csv runs.csv]

The yardstick writes each scenario, checks each trace and scores it. Exits 1 if a target is missed.
"""

import argparse
import csv
import functools
import resource
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean, mean
from typing import NamedTuple

from bagflow_agent.sim.reading import read_scenario
from bagflow_agent.sim.simulation import Simulation
from bagflow_common.units import parse_policy
from bagflow_proto.v1 import agent_pb2

BURSTS = ("burst-100", "burst-500", "burst-2000")
REAL_BAGS = ("blast", "bwa", "cycles", "montage", "seismology", "soykb")
LARGE = ("planetlab-490", "world-1000")
BUILDERS = ("decentralized", "centralized")
# One agent at each site: the matrix, the sites, agents at each, their slots, and the tasks' count and mean seconds.
SCATTERED = {
    "scattered-32": ("aws-32", 32, 1, 4, (3000, 0.05)),
    "scattered-60": ("wondernetwork-222", 60, 1, 2, (3000, 0.2)),
    "scattered-100": ("planetlab-490", 100, 1, 2, (5000, 0.2)),
}
SEEDS = {"steady-64": 3, **dict.fromkeys(SCATTERED, 3), **dict.fromkeys(LARGE, 1)}
RULES = {
    "adaptive": parse_policy("adaptive"),
    "vector": parse_policy("vector"),
    "vector without latency": parse_policy("vector", ["queue=-0.7,speed=0.3,load=-0.1"]),
}
IDLE_S = 5


class Case(NamedTuple):
    scenario: str
    rule: str
    overlay: str
    seed: int


class Run(NamedTuple):
    efficiency: float
    makespan_s: float
    utilization: float
    messages_per_task: float
    handovers_per_task: float
    idle_messages_per_agent_s: float
    cpu_s: float
    peak_gb: float


class Figure(NamedTuple):
    what: str
    value: float
    at_least: float = 0.0
    at_most: float = float("inf")


def play(yardstick_path: Path, case: Case) -> Run:
    yardstick = runpy.run_path(str(yardstick_path))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plans = yardstick["SCENARIOS"] | {key: yardstick["Scenario"](*plan) for key, plan in SCATTERED.items()}
        yardstick["make"](plans[case.scenario], folder, case.seed)
        began_s = time.process_time()
        scenario = read_scenario(folder / "rtt.csv", folder / "agents.csv", folder / "bag.csv", start_s=0)
        simulation = Simulation(scenario, case.seed, getattr(agent_pb2, f"OVERLAY_KIND_{case.overlay.upper()}"))
        simulation.form_mesh()
        before = simulation.network.messages
        simulation.clock.run(simulation.clock.now + IDLE_S)
        idle_rate = (simulation.network.messages - before) / IDLE_S / len(scenario.agents)
        outcome = simulation.run_bag(RULES[case.rule])
        cpu_s = time.process_time() - began_s
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        with (folder / "trace.csv").open("w", newline="") as file:
            outcome.write_trace(file)
        efficiency = yardstick["score"](folder, folder / "trace.csv")["efficiency"]
    if outcome.starts != len(scenario.tasks):
        raise AssertionError(f"{case}: {outcome.starts} starts of {len(scenario.tasks)} tasks, without any fault")
    per_task = [count / len(scenario.tasks) for count in (outcome.messages, outcome.handovers)]
    return Run(efficiency, outcome.makespan_s, outcome.utilization, *per_task, idle_rate, cpu_s, peak_gb)


class Bench:
    def __init__(self, yardstick_path: Path, first_seed: int, seeds: int, jobs: int) -> None:
        self.done: dict[Case, Run] = {}
        self._play = functools.partial(play, yardstick_path)
        self._first_seed = first_seed
        self._seeds = seeds
        self._jobs = jobs

    def runs(self, scenario: str, rule: str, overlay: str) -> list[Run]:
        count = min(self._seeds, SEEDS.get(scenario, self._seeds))
        cases = [Case(scenario, rule, overlay, self._first_seed + offset) for offset in range(count)]
        if missing := [case for case in cases if case not in self.done]:
            # New processes, so that the peak memory is this scenario's.
            with ProcessPoolExecutor(self._jobs) as pool:
                self.done.update(zip(missing, pool.map(self._play, missing), strict=True))
        return [self.done[case] for case in cases]

    def mean(self, field: str, scenario: str, overlay: str, rule: str = "adaptive") -> float:
        return mean(getattr(run, field) for run in self.runs(scenario, rule, overlay))

    def ratio(self, field: str, rule: str, overlay: str, baseline_rule: str) -> float:
        """Against the baseline on the random overlay, as a geometric mean over the bursts."""
        return geometric_mean(
            self.mean(field, burst, overlay, rule) / self.mean(field, burst, "random", baseline_rule)
            for burst in BURSTS
        )


def efficiencies(scenarios: Sequence[str], bench: Bench) -> Iterator[Figure]:
    for scenario in scenarios:
        for overlay in BUILDERS:
            yield Figure(f"{scenario}, {overlay}: efficiency", bench.mean("efficiency", scenario, overlay), 1.0)


def steady(bench: Bench) -> Iterator[Figure]:
    yield from efficiencies(["steady-64"], bench)
    for overlay in BUILDERS:
        handovers = bench.mean("handovers_per_task", "steady-64", overlay)
        yield Figure(f"steady-64, {overlay}: hand-overs a task", handovers, at_most=2)


def real_bags(bench: Bench) -> Iterator[Figure]:
    yield from efficiencies(REAL_BAGS, bench)
    for overlay in BUILDERS:
        value = geometric_mean(bench.mean("efficiency", bag, overlay) for bag in REAL_BAGS)
        yield Figure(f"real bags, {overlay}: geometric mean", value, 1.0)


def latency_gains(bench: Bench) -> Iterator[Figure]:
    for overlay in BUILDERS:
        what = f"vector, {overlay}, over latency-blind on random"
        yield Figure(f"{what}: speed", bench.ratio("efficiency", "vector", overlay, "vector without latency"), 1.3)
        yield Figure(f"{what}: utilization", bench.ratio("utilization", "vector", overlay, "vector without latency"), 1)
        speed = bench.ratio("efficiency", "adaptive", overlay, "adaptive")
        yield Figure(f"adaptive, {overlay}, over random: speed", speed, 1.15)


def large_meshes(bench: Bench) -> Iterator[Figure]:
    yield from efficiencies(LARGE, bench)
    for overlay in BUILDERS:
        many, few = (bench.mean("idle_messages_per_agent_s", name, overlay) for name in ("world-1000", "burst-100"))
        yield Figure(f"idle messages per agent, 1,000 over 64 agents, {overlay}", many / few, at_most=1.5)
        yield Figure(f"world-1000, {overlay}: CPU seconds", bench.mean("cpu_s", "world-1000", overlay), at_most=300)
        yield Figure(f"world-1000, {overlay}: GB", bench.mean("peak_gb", "world-1000", overlay), at_most=4)


def plot_bursts(done: dict[Case, Run], path: Path) -> None:
    from matplotlib import figure

    makespans_s: dict[str, dict[str, list[float]]] = {}
    for case, run in sorted(done.items()):
        makespans_s.setdefault(case.scenario, {}).setdefault(f"{case.rule}, {case.overlay}", []).append(run.makespan_s)
    drawing = figure.Figure(figsize=(9, 2.8), layout="constrained")
    for burst, panel in zip(BURSTS, drawing.subplots(1, len(BURSTS), sharey=True), strict=True):
        for label, seeds_s in makespans_s.get(burst, {}).items():
            panel.barh(label, mean(seeds_s), color="C7" if label.endswith("random") else "C0")
            panel.plot(seeds_s, [label] * len(seeds_s), "k.", markersize=3)
        panel.set(title=burst)
    drawing.supxlabel("makespan (s); a dot for each seed", fontsize="medium")
    drawing.savefig(path, dpi=90)


GROUPS: dict[str, Callable[[Bench], Iterator[Figure]]] = {
    "bursts": functools.partial(efficiencies, BURSTS),
    "latency": latency_gains,
    "steady": steady,
    "scattered": functools.partial(efficiencies, list(SCATTERED)),
    "real": real_bags,
    "large": large_meshes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("yardstick", type=Path)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=10, help="at most this many for each scenario")
    parser.add_argument("--jobs", type=int, default=1, help="simulations at once")
    parser.add_argument("--csv", type=Path, help="write every run's figures here")
    parser.add_argument("--plot", type=Path, help="draw the bursts' makespans here")
    arguments = parser.parse_args()
    bench = Bench(arguments.yardstick, arguments.first_seed, arguments.seeds, arguments.jobs)
    missed = False
    for group in arguments.only:
        for what, value, at_least, at_most in GROUPS[group](bench):
            holds = at_least <= value <= at_most
            missed |= not holds
            target = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
            print(f"{what:68} {value:8.3f}  {target:14} {'ok' if holds else 'MISSED'}", flush=True)
    if arguments.csv:
        with arguments.csv.open("w", newline="") as file:
            csv.writer(file).writerows([Case._fields + Run._fields, *(case + run for case, run in bench.done.items())])
    if arguments.plot:
        plot_bursts(bench.done, arguments.plot)
    sys.exit(missed)


if __name__ == "__main__":
    main()
