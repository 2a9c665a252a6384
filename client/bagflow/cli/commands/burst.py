"""`bagflow burst`."""

from pathlib import Path

import click

from bagflow.cli.common import examples, mesh_options
from bagflow.text import say


@click.command(epilog=examples("bagflow burst pools.toml --connect login:7420"))
@click.argument("file", type=click.Path(path_type=Path))
@mesh_options
def burst(file: Path, connect: str | None, key_file: str | None) -> None:
    """Add agents from the pools in FILE while the backlog would outlast their start-up, until interrupted.

    \b
    FILE lists pools in order of preference:
      [[pool]]
      provider = "slurm"
      limit = 8
      slots = 16
    """
    from bagflow.deploy import commands

    commands.burst(file, connect, key_file, say)
