"""Reads the results of a bag's ancestors from their keepers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Sequence

from cachetools import TTLCache

from bagflow_agent.daemon.files.client import HomeClient, growing_pauses_s
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.locator import Forgotten
from bagflow_agent.execution.mirror.home import Withheld
from bagflow_common.background import SingleFlight, cancel_all
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED
from bagflow_proto.v1.client_pb2 import Failure, ReadRows, Reply, Request, Row, Rows, Watch

_ROWS_AT_ONCE = 32
_BAGS_AT_ONCE = 32
_CACHE_BYTES = 32 * MIB
_ENTRY_BYTES = 256
_CACHED_S = 10.0  # when a partition heals, another run's success may replace one
# A bag that no agent has may be beyond a partition, and it may be gone with all of its copies.
_ABSENCE_S = 600.0


class RowCache(TTLCache[tuple[str, int], bytes]):
    """Encoded rows by bag and task, for all the steps on an agent. Task 0 stands for all `Rows` of a small bag."""

    def __init__(self) -> None:
        super().__init__(
            _CACHE_BYTES, _CACHED_S, getsizeof=lambda packed: min(len(packed) + _ENTRY_BYTES, _CACHE_BYTES)
        )


class AncestorRows:
    """Gives successes only, and waits for any that a keeper lacks after a partition. Raises Withheld."""

    def __init__(self, client: HomeClient, labels: dict[str, str], cache: RowCache) -> None:
        self._client = client
        self._labels = labels
        self._rows = cache
        self._flights = SingleFlight()

    async def one(self, bag: str, task: int) -> Row:
        """The next few tasks are likely to run here too, so their rows come along."""
        if (packed := self._rows.get((bag, task))) is None:
            return await self._flights.join((bag, task), lambda: self._read_from(bag, task))
        return Row.FromString(packed)

    async def pages(self, bags: Sequence[str]) -> AsyncGenerator[tuple[str, Sequence[Row]], None]:
        """All tasks of bags that have succeeded, in order. Several are asked at once, since a keeper may be far."""
        for start in range(0, len(bags), _BAGS_AT_ONCE):
            beginnings = {bag: asyncio.create_task(self._begin(bag)) for bag in bags[start : start + _BAGS_AT_ONCE]}
            try:
                for bag, beginning in beginnings.items():
                    total, rows = await beginning
                    yield bag, rows
                    while rows and rows[-1].result.task < total:
                        rows = await self._successes_from(bag, rows[-1].result.task + 1, 0)
                        yield bag, rows
            finally:
                await cancel_all(beginnings.values())

    async def _begin(self, bag: str) -> tuple[int, Sequence[Row]]:
        """The bag's size, and its first rows."""
        if (packed := self._rows.get((bag, 0))) is not None:
            return len(known := Rows.FromString(packed).rows), known
        pauses_s = growing_pauses_s()
        while not (status := (await self._ask(Request(bag=bag, watch=Watch()))).news.status).HasField("seal"):
            await asyncio.sleep(next(pauses_s))
        rows = await self._successes_from(bag, 1, 0) if status.total else []
        if len(rows) == status.total:
            self._rows[bag, 0] = Rows(rows=rows).SerializeToString()
        return status.total, rows

    async def anew(self, bag: str, task: int) -> Row:
        return (await self._successes_from(bag, task, task))[0]

    async def _read_from(self, bag: str, task: int) -> Row:
        rows = await self._successes_from(bag, task, task + _ROWS_AT_ONCE - 1)
        for row in rows:
            self._rows[bag, row.result.task] = row.SerializeToString()
        return rows[0]

    async def _successes_from(self, bag: str, first: int, last: int) -> list[Row]:
        """At least one, and no more than follow each other without a gap."""
        pauses_s = growing_pauses_s()
        with contextlib.ExitStack() as stack:
            while True:
                rows: list[Row] = []
                for row in (await self._ask(Request(bag=bag, read_rows=ReadRows(first=first, last=last)))).rows.rows:
                    if row.result.task != first + len(rows) or row.result.state != TASK_STATE_SUCCEEDED:
                        break
                    rows.append(row)
                if rows:
                    return rows
                stack.enter_context(self._awaiting(bag))
                await asyncio.sleep(next(pauses_s))

    async def _ask(self, request: Request) -> Reply:
        label, pauses_s, began_at = self._labels[request.bag], growing_pauses_s(), time.monotonic()
        with self._awaiting(request.bag):
            while True:
                try:
                    return await self._client.ask_keeper(request)
                except Forgotten:
                    raise Withheld(f"it needs the files of {label}, which was forgotten; submit both again") from None
                except Failed as error:
                    if error.kind != Failure.KIND_UNAVAILABLE and time.monotonic() > began_at + _ABSENCE_S:
                        raise Withheld(f"it needs the files of {label}, but {error}") from None
                await asyncio.sleep(next(pauses_s))

    def _awaiting(self, bag: str) -> contextlib.AbstractContextManager[None]:
        return self._client.preparing(f"the results of {self._labels[bag]}")
