"""`bagflow sim`."""

import contextlib
import json
from pathlib import Path

import click

from bagflow.errors import Error, InputError
from bagflow_agent.daemon.settings import OVERLAYS
from bagflow_agent.sim.scenario import example, read_scenario
from bagflow_agent.sim.simulation import Stalled, simulate
from bagflow_agent.units import parse_policy
from bagflow_proto.v1 import agent_pb2

_FILE = click.Path(dir_okay=False, path_type=Path)
_EXAMPLES = """\b
Examples:
  bagflow sim
  bagflow sim --policy vector --flow queue=-0.7,speed=0.3 --overlay random
  bagflow sim --rtt rtt.csv --agents agents.csv --bag bag.csv --trace trace.csv --json"""


@click.command(epilog=_EXAMPLES)
@click.option("--rtt", type=_FILE, help="Round trips in milliseconds, with site names in the first row and column.")
@click.option("--agents", type=_FILE, help="Columns name, site, slots and speed. The first agent gets the bag.")
@click.option("--bag", type=_FILE, help="Columns task and seconds. Further columns are the task's values.")
@click.option("--seed", type=int, default=1, show_default=True, help="The same seed gives the same trace.")
@click.option("--trace", type=_FILE, help="Write where and when each task ran to this CSV file.")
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
    with contextlib.ExitStack() as stack:
        if trace:
            for option, path in files.items():
                if path and trace.exists() and trace.samefile(path):
                    raise InputError(f"--trace would overwrite {path}, the file given to {option}")
            try:
                file = stack.enter_context(trace.open("w", encoding="utf-8", newline=""))
            except OSError as error:
                raise InputError(f"cannot write {trace}: {error.strerror}") from None
        try:
            outcome = simulate(scenario, seed, rule, getattr(agent_pb2, f"OVERLAY_KIND_{overlay.upper()}"))
        except Stalled as error:
            raise Error(str(error)) from None
        if trace:
            outcome.write_trace(file)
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
