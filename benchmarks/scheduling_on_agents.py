"""Compares nine real agents at three emulated sites with the simulator, and counts their hand-overs.

    python benchmarks/scheduling_on_agents.py [--rtt RTT.csv] [--rounds N]

Each round is 120 tasks of `sleep 0.25`. Run it on a quiet machine. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import sys
import time
from pathlib import Path
from statistics import median

import bagflow
from bagflow_agent.sim.reading import read_scenario
from bagflow_agent.sim.scenario import Scenario, TaskPlan
from bagflow_agent.sim.simulation import simulate
from measuring import fresh_mesh, summary

SCENARIO = Path(__file__).resolve().parents[1] / "examples" / "three-sites"
TASKS, TASK_S = 120, 0.25
SETTLE_S = 8
MAX_LATENESS = 0.1
MAX_HANDOVERS = 2


def real_rounds(scenario, rtt_path, rounds):
    """Each round's makespan, and its hand-overs a task."""
    with fresh_mesh() as mesh:
        for plan in scenario.agents:
            mesh.start("--label", f"site={plan.site}", "--emulate-rtt", rtt_path, name=plan.name, slots=plan.slots)
        time.sleep(SETTLE_S)
        for _ in range(1 + rounds):
            mesh.run("run", "sleep", "{}", input=f"{TASK_S}\n" * TASKS)
            yield asyncio.run(figures_of_last_bag(mesh.address, mesh.key_file))


async def figures_of_last_bag(address, key_file):
    async with bagflow.AsyncClient(address, key_file=key_file) as client:
        bag = await client.bag("last")
        makespan_s = max([timing.recorded async for timing in bag.trace()])
        # `explain` gives routes too, but asks the whole mesh about each task.
        routes = [row.result.route async for page in bag._remote.pages(with_output=False) for row in page]
        return makespan_s, sum(map(len, routes)) / TASKS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rtt", type=Path, default=SCENARIO / "rtt.csv", help="for the sites lab, cloud and overseas")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    sites = read_scenario(options.rtt, SCENARIO / "agents.csv", SCENARIO / "bag.csv")
    scenario = Scenario(sites.matrix, sites.agents, [TaskPlan(str(number), TASK_S) for number in range(TASKS)])
    outcomes = [simulate(scenario, seed) for seed in range(1, options.rounds + 1)]
    # The first round is not counted: in it, an agent loads code and starts the processes that run tasks.
    _, *rounds = real_rounds(scenario, options.rtt.resolve(), options.rounds)
    real_s, handovers = zip(*rounds, strict=True)
    simulated_s = [outcome.makespan_s for outcome in outcomes]
    lateness = median(real_s) / median(simulated_s) - 1
    print(
        f"simulated  {summary(simulated_s)} s, {summary([it.handovers / TASKS for it in outcomes])} hand-overs a task"
    )
    print(f"real       {summary(real_s)} s, {summary(handovers)} hand-overs a task; target: at most {MAX_HANDOVERS}")
    print(f"real against simulated: {lateness:+.1%}; target: within {MAX_LATENESS:.0%}")
    sys.exit(abs(lateness) > MAX_LATENESS or median(handovers) > MAX_HANDOVERS)


if __name__ == "__main__":
    main()
