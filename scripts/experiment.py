#!/usr/bin/env python3
"""Compare each overlay builder, with and without latency, and write runs.csv, makespan.png and utilization.png.

    scripts/experiment.py SCENARIO OUT --on sim emulated
    scripts/experiment.py SCENARIO OUT --on hosts [--shell 'ssh {name}']

SCENARIO is a folder with rtt.csv, agents.csv and bag.csv, as for `bagflow sim`. Real tasks sleep, so give every
agent the speed 1 when comparing them with simulated ones.

sim       the simulator
emulated  real agents on this machine, which delay what they send by rtt.csv
hosts     real agents wherever --shell runs a shell line. Each host needs `bagflow` on its PATH and the mesh key,
          and agents.csv needs a column `address` with the IP address to listen on.
"""

import argparse
import contextlib
import csv
import json
import os
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bagflow_agent.sim.reading import read_scenario
from bagflow_agent.sim.scenario import Scenario
from bagflow_agent.sim.simulation import simulate
from bagflow_common.errors import BadInput
from bagflow_common.security.keys import write_new_key
from bagflow_common.tables import CsvTable
from bagflow_common.units import parse_policy
from bagflow_proto.v1.agent_pb2 import OverlayKind

OVERLAYS = ("decentralized", "centralized", "random")
RULES = {
    "adaptive": ("adaptive", []),
    "vector": ("vector", []),
    "vector without latency": ("vector", ["queue=-0.7,speed=0.3,load=-0.1"]),
}
START_S = 60
# The agent leaves when its input closes, which also works through ssh.
AGENT_LINE = 'd=$(mktemp -d); bagflow agent --state-dir "$d" {options} & read -r _; kill $!; wait; rm -r "$d"'


class Run(NamedTuple):
    on: str
    overlay: str
    rule: str
    round: int
    makespan_s: float
    utilization: float


class RealMesh:
    def __init__(self, scenario: Scenario, folder: Path, shell: str | None) -> None:
        """With no `shell`, the agents are emulated here."""
        self._scenario = scenario
        self._shell = shell or "sh -c"
        self._options = [] if shell else ["--emulate-rtt", str((folder / "rtt.csv").resolve())]
        self._addresses = ["127.0.0.1"] * len(scenario.agents)
        self._entrance = ""
        if shell:
            table = CsvTable(folder / "agents.csv", required=("address",))
            self._addresses = [table.text(row, "address") for row in table]

    @contextlib.contextmanager
    def started(self, overlay: str) -> Iterator[None]:
        self._entrance = ""
        with contextlib.ExitStack() as stack:
            for position, (plan, address) in enumerate(zip(self._scenario.agents, self._addresses, strict=True)):
                options = ["--name", plan.name, "--slots", str(plan.slots), "--label", f"site={plan.site}"]
                options += ["--listen", f"{address}:0", "--overlay", overlay, *self._options]
                options += ["--join", self._entrance] if self._entrance else []
                argv = self._argv(position, AGENT_LINE.format(options=shlex.join(options)))
                log = stack.enter_context(tempfile.TemporaryFile("w+"))
                agent = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
                stack.enter_context(agent)
                # The shell keeps the pipe open, so an agent that fails to start is noticed by its silence.
                if not select.select([agent.stdout], [], [], START_S)[0] or not (line := agent.stdout.readline()):
                    log.seek(0)
                    raise BadInput(f"agent {plan.name} did not start:\n{log.read()}")
                self._entrance = self._entrance or line.split()[-1]
            yield

    def run_bag(self, rule: str) -> tuple[float, float]:
        policy, flows = RULES[rule]
        options = ["--policy", policy, *(word for flow in flows for word in ("--flow", flow))]
        durations = "".join(f"{task.seconds}\n" for task in self._scenario.tasks)
        # Unnamed, as in the simulator: a name is first checked with every agent.
        self._bagflow("run", *options, "sleep", "{}", stdin=durations)
        bag = json.loads(self._bagflow("status", "--json").splitlines()[-1])["bag"]
        trace = list(csv.DictReader(self._bagflow("results", "--trace", bag).splitlines()))
        self._bagflow("forget", bag)
        makespan_s = max(float(row["recorded"]) for row in trace)
        busy_s = sum(float(row["finished"]) - float(row["started"]) for row in trace)
        return makespan_s, busy_s / makespan_s / sum(plan.slots for plan in self._scenario.agents)

    def _argv(self, position: int, line: str) -> list[str]:
        plan = self._scenario.agents[position]
        return [*(word.format(name=plan.name, site=plan.site) for word in shlex.split(self._shell)), line]

    def _bagflow(self, command: str, *arguments: str, stdin: str = "") -> str:
        argv = self._argv(0, shlex.join(["bagflow", command, "--connect", self._entrance, *arguments]))
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise BadInput(f"bagflow {command} failed:\n{done.stderr}")
        return done.stdout


def simulated_runs(scenario: Scenario, overlays: list[str], rounds: int) -> Iterator[Run]:
    for overlay in overlays:
        for seed in range(1, rounds + 1):
            for rule, policy in RULES.items():
                kind = OverlayKind.Value(f"OVERLAY_KIND_{overlay.upper()}")
                outcome = simulate(scenario, seed, parse_policy(*policy), kind)
                yield Run("sim", overlay, rule, seed, outcome.makespan_s, outcome.utilization)


def real_runs(on: str, mesh: RealMesh, overlays: list[str], rounds: int, settle_s: float) -> Iterator[Run]:
    """As in the simulator, each round has a new mesh: one graph, above all a random one, may be lucky or not."""
    for number, overlay in product(range(1, rounds + 1), overlays):
        with mesh.started(overlay):
            time.sleep(settle_s)
            # Not counted: in its first bag, an agent loads code and starts the processes that run tasks.
            mesh.run_bag("vector without latency")
            for rule in RULES:
                yield Run(on, overlay, rule, number, *mesh.run_bag(rule))


def figures_of(runs: list[Run], field: str, on: str, overlay: str, rule: str) -> list[float]:
    return [getattr(run, field) for run in runs if run[:3] == (on, overlay, rule)]


def plot(runs: list[Run], field: str, label: str, path: Path) -> None:
    """Bars are medians, and dots are single runs."""
    from matplotlib.figure import Figure

    places = list(dict.fromkeys(run.on for run in runs))
    overlays = list(dict.fromkeys(run.overlay for run in runs))
    figure = Figure(figsize=(1 + 3.8 * len(places), 3.4), layout="constrained")
    panels = figure.subplots(1, len(places), sharey=True, squeeze=False)[0]
    for on, panel in zip(places, panels, strict=True):
        for shift, rule in enumerate(RULES, -1):
            groups = [figures_of(runs, field, on, overlay, rule) for overlay in overlays]
            positions = [position + 0.28 * shift for position in range(len(overlays))]
            panel.bar(positions, [median(group) for group in groups], 0.26, label=rule)
            for position, group in zip(positions, groups, strict=True):
                panel.plot([position] * len(group), group, "k.", markersize=3)
        panel.set(title=on, xticks=range(len(overlays)), xticklabels=overlays)
    panels[0].set_ylabel(label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def run_experiment(options: argparse.Namespace) -> None:
    folder, runs = options.scenario, []
    scenario = read_scenario(folder / "rtt.csv", folder / "agents.csv", folder / "bag.csv")
    options.out.mkdir(parents=True, exist_ok=True)
    for on in options.on:
        if on == "sim":
            runs += simulated_runs(scenario, options.overlays, options.rounds)
        else:
            mesh = RealMesh(scenario, folder, options.shell if on == "hosts" else None)
            runs += real_runs(on, mesh, options.overlays, options.rounds, options.settle)
        with (options.out / "runs.csv").open("w", newline="") as file:
            csv.writer(file).writerows([Run._fields, *runs])
    plot(runs, "makespan_s", "makespan (s)", options.out / "makespan.png")
    plot(runs, "utilization", "utilization", options.out / "utilization.png")
    for case in dict.fromkeys(run[:3] for run in runs):
        makespan_s, utilization = (median(figures_of(runs, field, *case)) for field in Run._fields[-2:])
        print("{:9} {:14} {:23}".format(*case), f"{makespan_s:7.3f} s  {utilization:4.0%} busy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--on", nargs="+", choices=("sim", "emulated", "hosts"), default=["sim"])
    parser.add_argument("--overlays", nargs="+", choices=OVERLAYS, default=OVERLAYS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--settle", type=float, default=15, help="seconds for a real overlay to form")
    parser.add_argument("--shell", default="ssh {name}", help="may use {name} and {site} (default: %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # Local agents use the bagflow beside this Python, and a key of their own.
        os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        os.environ["BAGFLOW_KEY_FILE"] = f"{scratch}/mesh.key"
        write_new_key(Path(scratch, "mesh.key"))
        try:
            run_experiment(options)
        except BadInput as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
