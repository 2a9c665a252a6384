"""One bag, as the protocol shows it."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from bagflow.errors import NotFoundError, UnreachableError
from bagflow.transport.session import Session
from bagflow.transport.uploads import Upload
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import (
    BAG_STATE_RUNNING,
    BagStatus,
    Cancel,
    ListBags,
    News,
    Nothing,
    Peer,
    ReadRows,
    Reply,
    Request,
    Row,
    Watch,
)

_JOIN_PATIENCE_S = 30.0


async def list_bags(session: Session, id_or_name: str = "", *, with_running: bool = False) -> Sequence[BagStatus]:
    """Every bag, or those with that id or name, oldest first."""
    try:
        return (
            await session.ask(Request(list_bags=ListBags(id_or_name=id_or_name, with_running=with_running)))
        ).bags.bags
    except NotFoundError:
        return []


async def list_peers(session: Session) -> Sequence[Peer]:
    return (await session.ask(Request(list_peers=Nothing()))).peers.peers


async def await_agents(session: Session, count: int) -> None:
    """Return once the temporary agents have formed their mesh, so that even a short bag is spread over all."""
    deadline = time.monotonic() + _JOIN_PATIENCE_S
    while count > 1 and (joined := len(await list_peers(session))) < count:
        if time.monotonic() > deadline:
            raise UnreachableError(f"only {joined} of the {count} temporary agents joined the mesh")
        await asyncio.sleep(0.02)


def is_running(status: BagStatus) -> bool:
    return status.state == BAG_STATE_RUNNING


def finished_count(status: BagStatus) -> int:
    return status.succeeded + status.failed + status.cancelled + status.lost + status.skipped


class RemoteBag:
    """Asks the mesh about one bag, in the protocol's own messages."""

    def __init__(self, session: Session, spec: BagSpec) -> None:
        self.session = session
        self.spec = spec
        self.id = spec.id

    async def ask(self, uploads: Sequence[Upload] = (), **question: Any) -> Reply:
        return await self.session.ask(Request(bag=self.id, **question), uploads)

    async def status(self, *, with_running: bool = False) -> BagStatus:
        """The status with each agent's share of the tasks, for which every agent is asked."""
        for status in await list_bags(self.session, self.id, with_running=with_running):
            if status.bag == self.id:
                return status
        raise NotFoundError(f"bag {self.id} has been forgotten")

    async def cancel(self, tasks: bytes = b"") -> BagStatus:
        return (await self.ask(cancel=Cancel(tasks=tasks))).status

    async def pages(
        self, first: int = 1, last: int = 0, *, with_output: bool, only_failures: bool = False
    ) -> AsyncGenerator[Sequence[Row], None]:
        """The finished tasks, in task order."""
        while first:
            read = ReadRows(first=first, last=last, with_output=with_output, only_failures=only_failures)
            page = (await self.ask(read_rows=read)).rows
            yield page.rows
            first = page.next

    async def row(self, task: int) -> Row | None:
        rows = [row async for page in self.pages(task, task, with_output=True) for row in page]
        return rows[0] if rows else None

    async def news(self, *, with_results: bool, keeps_open: bool = False) -> AsyncGenerator[News, None]:
        """Every change, or a sign of life every few seconds, until the bag has ended and all has been told."""
        watch = Watch(with_results=with_results, keeps_open=keeps_open)
        while True:
            news = (await self.ask(watch=watch)).news
            yield news
            if not is_running(news.status) and not news.more:
                return
            watch.seen.CopyFrom(news.seen)
