"""`bagflow web`."""

import signal

import click

import bagflow
from bagflow.cli.common import examples, mesh_client, mesh_options, with_client
from bagflow.cli.display.console import say


@click.command(
    epilog=examples(
        "bagflow web --connect lab1:7420",
        "ssh -N -L PORT:127.0.0.1:PORT login     on your laptop, with the port that it printed on a login node",
    )
)
@mesh_options
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:0", help="The default is a free port on loopback.")
def web(connect: str | None, key_file: str | None, listen: str) -> None:
    """Serve a live page of the mesh, its bags and their tasks, until Ctrl-C.

    It prints the page's address. That holds a token, with which anyone who can reach the port may read, cancel and
    forget your bags.
    """

    async def serve(client: bagflow.AsyncClient) -> None:
        import asyncio

        stopped = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        async with bagflow.serving_page(client.address, key_file=key_file, listen=listen) as address:
            print(address, flush=True)
            say("open that address in a browser; Ctrl-C stops the page, and leaves the bags running")
            await stopped.wait()

    with_client(mesh_client(connect, key_file), serve)
