"""Warnings about what holds a bag up."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator, Sequence

from bagflow.cli.console import Console
from bagflow.cli.text import binary_size, listing
from bagflow.errors import Error
from bagflow.remote import RemoteBag, finished_count, is_running, list_peers
from bagflow.session import cancel_all
from bagflow_proto.v1.bag_pb2 import Needs
from bagflow_proto.v1.client_pb2 import BagStatus, Peer, Share

# Each look asks every agent, so they become rare.
_LOOK_AT_S = (1, 2, 4, 8, 16)
_LOOK_EVERY_S = 30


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
                for kind, warning in await _look(bag):
                    console.say_once(kind, f"warning: {warning}")


async def _look(bag: RemoteBag) -> list[tuple[str, str]]:
    status = await bag.status()
    if not is_running(status) or finished_count(status) == status.total:
        return []
    is_stuck = not any(share.running for share in status.shares)
    return list(_obstacles(status, await list_peers(bag.session) if is_stuck else []))


def _obstacles(status: BagStatus, peers: Sequence[Peer]) -> Iterator[tuple[str, str]]:
    """`peers` is empty while some task runs."""
    if grantor := status.awaited_grantor:
        advice = f"If it is gone for good, use `bagflow retry {status.bag}`"
        yield "grantor", f"this bag waits for agent {grantor}, which alone knows what has started. {advice}"
    unfit = {share.agent: share for share in status.shares if share.unfit}
    workers = [peer for peer in peers if peer.agent.slots]
    cause = _shortfall(status.spec.needs, peers) if peers else ""
    if not cause and workers and all(peer.agent.name in unfit for peer in workers):
        cause = _reasons([unfit[peer.agent.name] for peer in workers])
    if cause:
        yield "unfit", f"no agent can run this bag, so it waits for one to join: {cause}"
    elif paused := [share for share in status.shares if share.paused]:
        yield "paused", f"paused for this bag: {_reasons(paused)}"


def _shortfall(needs: Needs, peers: Sequence[Peer]) -> str:
    workers = [peer.agent for peer in peers if peer.agent.slots]
    if not workers:
        return "every agent has 0 slots"
    if needs.cores > (most := max(agent.slots for agent in workers)):
        return f"a task needs {needs.cores} cores; the largest agent has {most}"
    if needs.gpus > (most := max(agent.gpus for agent in workers)):
        return f"a task needs {needs.gpus} GPU{'s' * (needs.gpus > 1)}; the largest agent has {most}"
    if needs.memory_bytes > (most := max(agent.memory_bytes for agent in workers)):
        return f"a task needs {binary_size(needs.memory_bytes)} of memory; the largest agent has {binary_size(most)}"
    return ""


def _reasons(shares: Sequence[Share]) -> str:
    agents: dict[str, list[str]] = {}
    for share in shares:
        agents.setdefault(share.unfit, []).append(share.agent)
    return listing([f"{listing(sorted(names))} ({reason})" for reason, names in agents.items()], limit=3)
