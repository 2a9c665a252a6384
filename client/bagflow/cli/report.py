"""`bagflow report`."""

import click

from bagflow.cli.common import examples, mesh_options, with_bag
from bagflow.place import Place


@click.command(epilog=examples("bagflow report sweep -o sweep.html"))
@mesh_options
@click.option("-o", "--output", "path", required=True, metavar="FILE.html", help="Where to write the page.")
@click.argument("bag")
def report(connect: str | None, key_file: str | None, path: str, bag: str) -> None:
    """Write one page about a bag, which works offline.

    It shows the overlay, the flow of work between sites, a timeline, utilization, run times and failures.
    """
    with_bag(Place(connect, key_file=key_file), bag, lambda found: found.report(path))
