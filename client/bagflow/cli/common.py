"""What the commands share. It imports nothing heavy."""

import gc
import os
import signal
import stat
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import click

from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError
from bagflow.text import discard_output, say

if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag
    from bagflow.api.client import AsyncClient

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


def require_mesh(target: MeshTarget, advice: str) -> None:
    if not target.address:
        raise InputError(f"there is no mesh to ask; give --connect HOST:PORT or set BAGFLOW_CONNECT. {advice}")


def one_format(**chosen: bool) -> None:
    if len(given := [f"--{name}" for name, is_chosen in chosen.items() if is_chosen]) > 1:
        raise click.UsageError(f"{' and '.join(given)} cannot be combined.")


def with_client(target: MeshTarget, action: Callable[["AsyncClient"], Awaitable[T]]) -> T:
    """Ctrl-C cancels the action, and then comes out as KeyboardInterrupt."""
    import asyncio

    import uvloop

    from bagflow.api.client import AsyncClient
    from bagflow.connecting.finder import BagFinder

    async def act() -> T:
        _let_ctrl_c_unblock_output()
        client = AsyncClient._through(BagFinder(target, say))
        try:
            return await action(client)
        finally:
            await client.close()

    gc.freeze()  # what the imports made stays, so collections need not visit it
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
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


def with_bag(target: MeshTarget, id_or_name: str, action: Callable[["AsyncBag"], Awaitable[T]]) -> T:
    async def act(client: "AsyncClient") -> T:
        return await action(await client.bag(id_or_name))

    return with_client(target, act)
