"""`bagflow report`."""

from __future__ import annotations

import click

import bagflow
from bagflow.cli.common import examples, json_option, mesh_options, with_bag
from bagflow.cli.display.tables import print_json


@click.command(epilog=examples("bagflow report sweep -o sweep.html"))
@mesh_options
@click.option("-o", "--output", "path", required=True, metavar="FILE.html", help="Where to write the page.")
@json_option
@click.argument("bag")
def report(connect: str | None, key_file: str | None, path: str, as_json: bool, bag: str) -> None:
    """Write one page about a bag, which works offline.

    It shows the overlay, the flow of work between sites, a timeline, utilization, run times and failures.
    """

    async def write(bag: bagflow.AsyncBag) -> None:
        await bag.report(path)
        if as_json:
            print_json([{"bag": bag.id, "path": path}])

    with_bag(connect, key_file, bag, write)
