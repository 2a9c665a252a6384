"""`bagflow sim`."""

import json
from pathlib import Path

import click

from bagflow.errors import Error, InputError
from bagflow_agent.sim.scenario import example, read_scenario
from bagflow_agent.sim.simulation import Simulation, Stalled
from bagflow_common.settings import OVERLAYS
from bagflow_common.units import parse_policy
from bagflow_proto.v1 import agent_pb2

_FILE = click.Path(dir_okay=False, path_type=Path)
_EXAMPLES = """\b
Examples:
  bagflow sim --report example.html
  bagflow sim --policy vector --flow queue=-0.7,speed=0.3 --overlay random
  bagflow sim --rtt rtt.csv --agents agents.csv --bag bag.csv --trace trace.csv --json"""


@click.command(epilog=_EXAMPLES)
@click.option("--rtt", type=_FILE, help="Round trips in milliseconds, with site names in the first row and column.")
@click.option("--agents", type=_FILE, help="Columns name, site, slots and speed. The first agent gets the bag.")
@click.option("--bag", type=_FILE, help="Columns task and seconds. Further columns are the task's values.")
@click.option("--seed", type=int, default=1, show_default=True, help="The same seed gives the same trace.")
@click.option("--trace", type=_FILE, help="Write where and when each task ran to this CSV file.")
@click.option("--report", type=_FILE, help="Write charts of the run to this HTML file.")
@click.option("--policy", metavar="adaptive|vector", help="How agents place tasks.  [default: adaptive]")
@click.option("--flow", "flows", multiple=True, metavar="[PHASE:]WEIGHTS", help="The vector policy's weights.")
@click.option(
    "--overlay",
    type=click.Choice(OVERLAYS, case_sensitive=False),
    default=OVERLAYS[0],
    show_default=True,
    help="How agents choose their neighbours.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
def sim(
    rtt: Path | None,
    agents: Path | None,
    bag: Path | None,
    seed: int,
    trace: Path | None,
    report: Path | None,
    policy: str | None,
    flows: tuple[str, ...],
    overlay: str,
    as_json: bool,
) -> None:
    """Run a bag on a simulated mesh, with the agents' real code in virtual time.

    With no files it runs a built-in example: twelve agents at three sites.
    """
    rule = parse_policy(policy, flows)
    files = {"--rtt": rtt, "--agents": agents, "--bag": bag}
    if rtt and agents and bag:
        scenario = read_scenario(rtt, agents, bag)
    elif any(files.values()):
        missing = " and ".join(option for option, path in files.items() if not path)
        raise InputError(f"a scenario needs {missing} too; with no files, the built-in example runs")
    else:
        scenario = example()
    _check_outputs({"--trace": trace, "--report": report}, files)
    simulation = Simulation(scenario, seed, getattr(agent_pb2, f"OVERLAY_KIND_{overlay.upper()}"))
    simulation.form_mesh()
    try:
        outcome = simulation.run_bag(rule)
    except Stalled as error:
        raise Error(str(error)) from None
    if trace:
        with trace.open("w", encoding="utf-8", newline="") as file:
            outcome.write_trace(file)
    if report:
        from bagflow.report.from_simulation import history_of
        from bagflow.report.page import write_page

        choices = [str(bag or "built-in example"), f"{policy or 'adaptive'} policy", *flows, f"{overlay} overlay"]
        write_page(history_of(scenario, simulation, outcome, " · ".join([*choices, f"seed {seed}"])), report)
    summary = {
        "tasks": len(scenario.tasks),
        "agents": len(scenario.agents),
        "makespan_s": round(outcome.makespan_s, 7),
        "utilization": round(outcome.utilization, 4),
        "messages": outcome.messages,
    }
    if as_json:
        print(json.dumps(summary))
    else:
        print(f"tasks        {len(scenario.tasks):,}")
        print(f"agents       {len(scenario.agents):,}")
        print(f"makespan     {outcome.makespan_s:,.3f} s")
        print(f"utilization  {outcome.utilization:.1%}")
        print(f"messages     {outcome.messages:,}")


def _check_outputs(outputs: dict[str, Path | None], inputs: dict[str, Path | None]) -> None:
    """Before the simulation, which may be long."""
    taken = {option: path for option, path in inputs.items() if path}
    for option, path in outputs.items():
        if path is None:
            continue
        try:
            for other_option, other in taken.items():
                if path.is_file() and path.samefile(other):
                    raise InputError(f"{option} would overwrite {other}, the file given to {other_option}")
            if not path.is_fifo():  # its reader would take the closing for the end
                path.open("a").close()
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        taken[option] = path
