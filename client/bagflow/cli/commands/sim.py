"""`bagflow sim`."""

from pathlib import Path
from typing import Any

import click

from bagflow.cli.common import examples
from bagflow.cli.display.tables import print_json
from bagflow_common.settings import OVERLAYS

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(
    epilog=examples(
        "bagflow sim --report example.html",
        "bagflow sim --policy vector --flow queue=-0.7,speed=0.3 --overlay random",
        "bagflow sim --rtt rtt.csv --agents agents.csv --bag bag.csv --trace trace.csv --json",
    )
)
@click.option("--rtt", type=_FILE, help="Round trips in milliseconds, with site names in the first row and column.")
@click.option(
    "--agents",
    type=_FILE,
    help="Columns name, site, slots and speed, and if need be start_ms, mbit_s, slows_at, slowdown, hangs_at, "
    "fails_at and recovers_at. The first agent gets the bag.",
)
@click.option(
    "--bag",
    type=_FILE,
    help="Columns task and seconds, and if need be after and output_bytes. Further columns are the task's values.",
)
@click.option("--start-ms", type=float, default=5, show_default=True, help="The time that starting a process takes.")
@click.option("--speculate", is_flag=True, help="Also start an overdue task on an idle agent.")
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
def sim(as_json: bool, **options: Any) -> None:
    """Run a bag on a simulated mesh, with the agents' real code in virtual time.

    With no files it runs a built-in example: twelve agents at three sites.
    """
    from bagflow.simulation import simulate

    summary = simulate(**options)
    if as_json:
        print_json([summary])
    else:
        print(f"tasks        {summary.tasks:,}")
        print(f"agents       {summary.agents:,}")
        print(f"makespan     {summary.makespan_s:,.3f} s")
        print(f"utilization  {summary.utilization:.1%}")
        print(f"messages     {summary.messages:,}")
        print(f"hand-overs   {summary.handovers:,}, of which {summary.far_handovers:,} between sites")
        if summary.wasted_s:
            print(f"wasted       {summary.wasted_s:,.3f} s of {summary.work_s:,.3f} s of work")
        if summary.unsuccessful:
            print(f"no success   {summary.unsuccessful:,} tasks")
