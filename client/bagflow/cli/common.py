"""What the commands share. It imports nothing heavy."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import stat
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any, TypeAlias, TypeVar

import click

import bagflow
from bagflow.cli.display.console import discard_output, say

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_UNREACHABLE = 3

T = TypeVar("T")
Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def examples(*lines: str) -> str:
    """An epilog that click does not wrap."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


mesh_options = together(
    click.option("--connect", metavar="HOST:PORT", help="Any agent of the mesh. The default is BAGFLOW_CONNECT."),
    click.option("--key-file", metavar="FILE", help="The mesh key. The default is BAGFLOW_KEY_FILE, or your own."),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object per line.")


def require_mesh(address: str | None, advice: str) -> None:
    if not address:
        raise bagflow.InputError(f"there is no mesh to ask; give --connect HOST:PORT or set BAGFLOW_CONNECT. {advice}")


def mesh_client(
    connect: str | None, key_file: str | None, advice: str = "`bagflow agent` starts one"
) -> bagflow.AsyncClient:
    client = bagflow.AsyncClient(connect, key_file=key_file)
    require_mesh(client.address, advice)
    return client


def one_format(**chosen: bool) -> None:
    if len(given := [f"--{name}" for name, is_chosen in chosen.items() if is_chosen]) > 1:
        raise click.UsageError(f"{' and '.join(given)} cannot be combined.")


class _NoteHandler(logging.Handler):
    """Shows the user what the library logs."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        super().__init__()
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        self._tell("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


@contextlib.contextmanager
def showing_notes(tell: Callable[[str], None] = say) -> Iterator[None]:
    log = logging.getLogger("bagflow")
    log.setLevel(logging.INFO)
    log.addHandler(handler := _NoteHandler(tell))
    try:
        yield
    finally:
        log.removeHandler(handler)


def with_client(
    client: bagflow.AsyncClient,
    action: Callable[[bagflow.AsyncClient], Awaitable[T]],
    tell: Callable[[str], None] = say,
) -> T:
    """Do the action and close the client. Ctrl-C cancels the action, and then comes out as KeyboardInterrupt."""
    import asyncio

    import uvloop

    async def act() -> T:
        _let_ctrl_c_unblock_output()
        try:
            return await action(client)
        finally:
            await client.close()

    with showing_notes(tell), asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(act())


def _let_ctrl_c_unblock_output() -> None:
    """Python repeats an interrupted write, so a pipe that nobody reads would keep asyncio from ever cancelling."""
    cancel = signal.getsignal(signal.SIGINT)

    def interrupt(number: int, frame: FrameType | None) -> None:
        discard_output()
        assert callable(cancel)
        cancel(number, frame)

    if callable(cancel) and stat.S_ISFIFO(os.fstat(1).st_mode):
        signal.signal(signal.SIGINT, interrupt)


def on_bag(action: Callable[..., Awaitable[None]]) -> Callable[..., Any]:
    """Make a command of a coroutine that looks at one bag. It gets the bag, `as_json` and the options below this."""

    @functools.wraps(action)
    def command(connect: str | None, key_file: str | None, bag: str, **options: Any) -> None:
        async def act(client: bagflow.AsyncClient) -> None:
            await action(await client.bag(bag, only_looks=True), **options)

        with_client(bagflow.AsyncClient(connect, key_file=key_file), act)

    return together(mesh_options, json_option, click.argument("bag"))(command)
