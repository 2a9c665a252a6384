"""Finds, copies and frees the large values of calls, which no ledger holds."""

import asyncio
import contextlib
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_common.background import Background
from bagflow_common.calls.values import bag_of, is_value
from bagflow_overlay.latency import SAME_SITE_S
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Blob
from bagflow_proto.v1.client_pb2 import BAG_STATE_RUNNING, ListBags
from bagflow_proto.v1.home_pb2 import HomeQuestion
from bagflow_proto.v1.relay_pb2 import Finding, Question
from bagflow_proto.v1.values_pb2 import ValueOrder, ValueReport

_LOOK_FOR_CLIENTS_S = 15.0
# A bag's values go once its client has been gone for this long.
_ABANDONED_S = 60.0
_NEIGHBOURS_TRIED = 4
# A bag's log outlives two agents that die at once. So does a value, where that costs little.
_THIRD_COPY_UPTO_BYTES = 16 * MIB


class MeshValues:
    """Both ends of a client's orders. A value stays until its client frees it, or has gone."""

    def __init__(self, node: Node, relay: Relay, transfers: Transfers) -> None:
        self._node, self._relay, self._transfers = node, relay, transfers
        self._blobs = transfers.blobs
        self._jobs = Background()
        self._jobs.start(self._drop_abandoned())
        self._handing_over: asyncio.Task[None] | None = None

    async def serve(self, order: ValueOrder) -> ValueReport:
        """For a client of this agent."""
        if order.kind == ValueOrder.KIND_FETCH:
            return await self._fetch(order.values)
        if order.kind == ValueOrder.KIND_COPY:
            return await self._copy(order.values)
        answer = await self._relay.survey(Question(values=order))
        return ValueReport(found={digest for finding in answer.findings for digest in finding.values.found})

    async def answer(self, question: Question) -> Finding | None:
        order = question.values
        match order.kind:
            case ValueOrder.KIND_FIND:
                found = [blob.digest for blob in order.values if self._blobs.has(blob.digest)]
                return Finding(values=ValueReport(found=found)) if found else None
            case ValueOrder.KIND_FETCH:
                return None if self._node.leaving else Finding(values=await self._fetch(order.values, question.back))
            case ValueOrder.KIND_COPY:
                await self._give_to_neighbours(order.values)
                return Finding(values=ValueReport(found=[b.digest for b in order.values if self._blobs.has(b.digest)]))
            case ValueOrder.KIND_FREE:
                await self._delete([blob.digest for blob in order.values if blob.digest in self._blobs.values])
            case ValueOrder.KIND_FREE_ALL:
                await self._delete([name for name in self._blobs.values.copy() if bag_of(name) in order.bags])
        return None

    def is_handing_over(self) -> bool:
        """Call it when the agent is otherwise ready to leave. The first call begins the hand-over."""
        if self._handing_over is None:
            if not self._blobs.values:
                return False
            held = [Blob(digest=name, size_bytes=size_bytes) for name, size_bytes in self._blobs.values.copy().items()]
            self._handing_over = self._jobs.start(self._give_to_neighbours(held))
        return not self._handing_over.done()

    async def close(self) -> None:
        await self._jobs.cancel()

    async def _fetch(self, values: Sequence[Blob], hint: Sequence[int] = ()) -> ValueReport:
        """Raises OSError if there is no room."""
        with contextlib.suppress(LookupError):
            await self._transfers.fetch("", [blob for blob in values if is_value(blob.digest)], hint)
        found = [blob.digest for blob in values if self._blobs.has(blob.digest)]
        return ValueReport(found=found, directory=os.fsencode(self._blobs.root.absolute()))

    async def _copy(self, values: Sequence[Blob]) -> ValueReport:
        """A value counts as found only if it is still there once its copy has been made."""
        holders: defaultdict[bytes, list[tuple[int, ...]]] = defaultdict(list)
        for finding in (await self._relay.survey(Question(values=ValueOrder(values=values)))).findings:
            for digest in finding.values.found:
                holders[digest].append(tuple(finding.path))
        wanting: defaultdict[tuple[int, ...], list[Blob]] = defaultdict(list)
        enough = _holders_wanted if self._node.overlay.neighbours else lambda _: 1
        for blob in values:
            if 0 < len(paths := holders[blob.digest]) < enough(blob):
                wanting[paths[0]].append(blob)
        asking = (self._ask(path, ValueOrder.KIND_COPY, blobs) for path, blobs in wanting.items())
        found = {blob.digest for blob in values if len(holders[blob.digest]) >= min(2, enough(blob))}
        return ValueReport(found=found.union(*await asyncio.gather(*asking)))

    async def _give_to_neighbours(self, values: Sequence[Blob]) -> None:
        """The best neighbours will stay, do not share this agent's machine, and are near."""
        me, neighbours = self._node.me, self._node.overlay.neighbours

        def drawbacks(peer: int) -> tuple[bool, bool, float, bool]:
            info, rtt_s = neighbours[peer].info, neighbours[peer].rtt.floor_s
            return info.short_lived, info.host == me.host, max(rtt_s, SAME_SITE_S), not info.slots

        untried = deque(sorted(neighbours, key=drawbacks)[:_NEIGHBOURS_TRIED])

        async def give(blobs: Sequence[Blob]) -> None:
            while blobs and untried:
                taken = await self._ask([untried.popleft()], ValueOrder.KIND_FETCH, blobs)
                blobs = [blob for blob in blobs if blob.digest not in taken and self._blobs.has(blob.digest)]

        small = [blob for blob in values if _holders_wanted(blob) > 2 and not self._node.leaving]
        await asyncio.gather(give(values), give(small))

    async def _ask(self, path: Sequence[int], kind: ValueOrder.Kind, values: Iterable[Blob]) -> set[bytes]:
        try:
            finding = await self._relay.ask(path, Question(values=ValueOrder(kind=kind, values=values)))
        except Failed:
            return set()
        return set(finding.values.found)

    async def _delete(self, names: Sequence[bytes]) -> None:
        if names:
            await asyncio.to_thread(self._blobs.delete, names, math.inf)

    async def _has_client(self, bag: str) -> bool:
        """A client that is suspended answers nothing, yet keeps its bag open."""
        if (await self._relay.survey(Question(find_home=HomeQuestion(bag=bag)))).findings:
            return True
        answer = await self._relay.survey(Question(list_bags=ListBags(id_or_name=bag)))
        return any(each.state == BAG_STATE_RUNNING for finding in answer.findings for each in finding.holdings.bags)

    async def _drop_abandoned(self) -> None:
        seen_at: dict[str, float] = {}
        while True:
            await asyncio.sleep(_LOOK_FOR_CLIENTS_S)
            now = time.monotonic()
            seen_at = {bag: seen_at.get(bag, now) for bag in set(map(bag_of, self._blobs.values.copy()))}
            for bag in seen_at:
                if await self._has_client(bag):
                    seen_at[bag] = now
                elif now - seen_at[bag] >= _ABANDONED_S:
                    with contextlib.suppress(OSError):
                        await self._delete([name for name in self._blobs.values.copy() if bag_of(name) == bag])


def _holders_wanted(value: Blob) -> int:
    return 3 if value.size_bytes <= _THIRD_COPY_UPTO_BYTES else 2
