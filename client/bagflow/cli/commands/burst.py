"""`bagflow burst`."""

import contextlib
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bagflow.cli.common import examples, mesh_options, require_mesh
from bagflow.connecting.target import MeshTarget
from bagflow.text import say

if TYPE_CHECKING:
    from bagflow.deploy.provider import Providers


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
    import asyncio

    from bagflow.deploy import meshes
    from bagflow.deploy.bursting import Burst, sole_use_of
    from bagflow.deploy.pools import read_pools

    pools = read_pools(file)
    require_mesh(target := MeshTarget(connect), "`bagflow up local` starts one")
    path = meshes.key_path(key_file)

    async def work(providers: "Providers") -> None:
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with meshes.session_with([str(target.address)], meshes.key_at(path)) as session:
            await Burst(pools, providers, session, path, say).run()

    with sole_use_of(pools), contextlib.suppress(asyncio.CancelledError):
        meshes.run(work)
