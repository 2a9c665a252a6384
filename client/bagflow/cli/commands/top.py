"""`bagflow top`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

import bagflow
from bagflow.cli.common import examples, json_option, mesh_client, mesh_options, with_client
from bagflow.cli.display.tables import print_json

_OUT_OF_DATE_S = 5.0


@click.command(epilog=examples("bagflow top --connect lab1:7420", "bagflow top > snapshot.txt"))
@mesh_options
@json_option
def top(connect: str | None, key_file: str | None, as_json: bool) -> None:
    """Watch a mesh's bags, sites, links and agents, until q is pressed.

    With --json, or if the output is no terminal, it prints one snapshot and ends.
    """
    is_live = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    with_client(mesh_client(connect, key_file), _print_json if as_json else _watch if is_live else _print_once)


async def _print_json(client: bagflow.AsyncClient) -> None:
    overview = await client.overview()
    parts: dict[str, list[Any]] = {"bags": overview.bags, "peers": overview.peers, "links": overview.links}
    print_json([{name: [dataclasses.asdict(record) for record in records] for name, records in parts.items()}])


async def _print_once(client: bagflow.AsyncClient) -> None:
    from rich.console import Console

    from bagflow.cli.display.dashboard import Dashboard

    dashboard = Dashboard(await client.overview(), time.monotonic())
    console = Console()
    console.print(dashboard.render(console.width, None, console.encoding))


async def _watch(client: bagflow.AsyncClient) -> None:
    import asyncio

    from rich.console import Console
    from rich.live import Live

    from bagflow.cli.display.dashboard import Dashboard

    dashboard = Dashboard(await client.overview(), time.monotonic())  # an error belongs on the ordinary screen
    console, loop = Console(), asyncio.get_running_loop()

    def draw() -> None:
        live.update(dashboard.render(console.width, console.height, console.encoding), refresh=True)

    def mark_late() -> None:
        dashboard.mark_out_of_date()
        draw()

    async def keep_fresh() -> None:
        while True:
            draw()
            await asyncio.sleep(dashboard.refresh_s)
            late = loop.call_later(_OUT_OF_DATE_S, mark_late)
            try:
                dashboard.update(await client.overview(), time.monotonic())
            except bagflow.UnreachableError as error:
                dashboard.mark_out_of_date(str(error))
            finally:
                late.cancel()

    watching = asyncio.create_task(keep_fresh())
    with _on_quit_key(watching.cancel), Live(console=console, screen=True, auto_refresh=False) as live:
        loop.add_signal_handler(signal.SIGWINCH, draw)
        loop.add_signal_handler(signal.SIGTERM, watching.cancel)  # the terminal must be put back
        try:
            await asyncio.wait([watching])
        finally:
            loop.remove_signal_handler(signal.SIGWINCH)
            watching.cancel()
            await asyncio.wait([watching])
    if not watching.cancelled():
        watching.result()


@contextlib.contextmanager
def _on_quit_key(action: Callable[[], object]) -> Iterator[None]:
    import asyncio
    import termios
    import tty

    if not sys.stdin.isatty():
        yield
        return

    def read_keys() -> None:
        with contextlib.suppress(OSError):  # the terminal has gone
            if (keys := os.read(keyboard, 1024)) and b"q" not in keys.lower():
                return
        action()

    keyboard, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    modes = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    loop.add_reader(keyboard, read_keys)
    # uvloop has made the keyboard non-blocking, and with it the output, which shares the open terminal.
    os.set_blocking(keyboard, True)
    try:
        yield
    finally:
        loop.remove_reader(keyboard)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(keyboard, termios.TCSADRAIN, modes)
