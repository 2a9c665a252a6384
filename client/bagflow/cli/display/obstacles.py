"""Warnings about what holds a bag up."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

from bagflow.cli.display.console import Console
from bagflow.errors import Error
from bagflow.explaining.obstacles import obstacles_of
from bagflow.records import Obstacle
from bagflow.transport.remote import RemoteBag, finished_count, is_running, list_peers
from bagflow.transport.session import cancel_all

# Each look asks every agent, so they become rare.
_LOOK_AT_S = (1, 2, 4, 8, 16)
_LOOK_EVERY_S = 30
_WORTH_A_WARNING = ("grantor", "unfit", "paused", "home")


@contextlib.asynccontextmanager
async def showing_progress(bag: RemoteBag, console: Console) -> AsyncIterator[None]:
    """Meanwhile, the bar's clock keeps running, and each obstacle is reported once."""
    watcher = asyncio.create_task(_watch(bag, console))
    try:
        yield
    finally:
        await cancel_all([watcher])
        console.end_progress()


async def _watch(bag: RemoteBag, console: Console) -> None:
    for second in itertools.count(1):
        await asyncio.sleep(1)
        console.redraw()
        if second in _LOOK_AT_S or second % _LOOK_EVERY_S == 0:
            with contextlib.suppress(Error):
                for obstacle in await _look(bag):
                    advice = f"; {obstacle.advice}" * (obstacle.kind in ("grantor", "home"))
                    console.say_once(obstacle.kind, f"warning: {obstacle.message}{advice}")


async def _look(bag: RemoteBag) -> list[Obstacle]:
    status = await bag.status()
    if not is_running(status) or finished_count(status) == status.total:
        return []
    is_stuck = not any(share.running for share in status.shares)
    obstacles = obstacles_of(status, await list_peers(bag.session) if is_stuck else [])
    return [obstacle for obstacle in obstacles if obstacle.kind in _WORTH_A_WARNING]
