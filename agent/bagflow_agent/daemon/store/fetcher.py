"""Brings the blobs that the node and its tasks need."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from bagflow_agent.core.effects import Fetch, Prefetch
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.health import StorageHealth
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_common.background import Background
from bagflow_proto.v1.bag_pb2 import Blob

log = logging.getLogger(__name__)

KEEPER_POLL_S = 0.5


class Fetcher:
    """Performs `Fetch` and `Prefetch`, fetches the runner's inputs, and says how long each blob must stay."""

    def __init__(
        self, node: Node, steps: Steps, transfers: Transfers, collector: BlobCollector, health: StorageHealth
    ) -> None:
        self._node, self._steps, self._health = node, steps, health
        self._transfers, self._collector = transfers, collector
        self._fetches = Background()

    def perform(self, effect: Fetch | Prefetch) -> None:
        self._fetches.start(self._fetch(effect) if isinstance(effect, Fetch) else self._prefetch(effect))

    async def fetch_inputs(self, bag: str, blobs: Sequence[Blob]) -> None:
        """Raises LookupError if no agent has one of the blobs, and OSError if it cannot be stored.

        The keeper has every input, so none counts as missing while the keeper is out of reach.
        """
        while True:
            try:
                return await self._bring_inputs(bag, blobs)
            except LookupError:
                if not self._misses_keeper(bag):
                    raise
            while self._misses_keeper(bag):
                await asyncio.sleep(KEEPER_POLL_S)

    async def close(self) -> None:
        await self._fetches.cancel()

    def _misses_keeper(self, bag: str) -> bool:
        return self._node.spec_of(bag) is not None and self._node.path_to_keeper(bag) is None

    async def _bring_inputs(self, bag: str, blobs: Sequence[Blob]) -> None:
        spec = self._node.spec_of(bag)
        for blob in blobs:
            self._collector.drop_with(bag, blob)
        await self._transfers.fetch(bag, blobs)
        if spec and spec.HasField("command"):
            self._collector.cache(blobs)

    async def _prefetch(self, effect: Prefetch) -> None:
        """Never takes room that a running task may need. A task that finds a blob missing asks again."""
        if sum(blob.size_bytes for blob in effect.blobs) < self._collector.room_bytes() / 4:
            with contextlib.suppress(LookupError, OSError):
                await self._bring_inputs(effect.bag, effect.blobs)

    async def _fetch(self, effect: Fetch) -> None:
        succeeded = False
        try:
            await self._transfers.fetch(effect.bag, effect.blobs)
            self._collector.hold(effect.bag, effect.blobs)
            succeeded = True
        except LookupError as error:
            log.info("%s", error)
        except OSError as error:
            self._health.report_blob(str(error))
        self._node.fetched(effect.bag, effect.ticket, succeeded)
        self._steps.request()
