"""An agent's mirrors. A bag's tasks use them in turn, so each file is made once and not for each task."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from bagflow_agent.execution.footprints.compaction import Compactor
from bagflow_agent.execution.launcher import IDLE_S
from bagflow_agent.execution.mirror.home import Homes, MirroredSoftware
from bagflow_agent.execution.mirror.mirror import Mirror
from bagflow_agent.execution.mirror.sharing import SharedDirectories
from bagflow_agent.execution.mirror.surroundings import configure
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.files.directories import Unfit
from bagflow_proto.v1.bag_pb2 import BagSpec


@dataclass(slots=True)
class BagMirrors:
    """One bag's idle mirrors, and what all of its mirrors share."""

    compactor: Compactor
    sharing: SharedDirectories = field(default_factory=SharedDirectories)
    round: int = 0
    idle: dict[Mirror, asyncio.TimerHandle] = field(default_factory=dict)


class Mirrors:
    """Lends mirrors to runs, and closes those that are idle, damaged or from before a retry."""

    def __init__(self, work_dir: Path, blobs: BlobStore, homes: Homes) -> None:
        self._work_dir = work_dir
        self._blobs = blobs
        self._homes = homes
        self._bags: dict[str, BagMirrors] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def of(self, spec: BagSpec) -> BagMirrors:
        if spec.id not in self._bags:
            self._bags[spec.id] = BagMirrors(Compactor(self._blobs))
        return self._bags[spec.id]

    async def take(self, spec: BagSpec, is_shared: bool, software: MirroredSoftware) -> Mirror:
        """A new mirror, which the caller closes. Raises Unfit."""
        config = await asyncio.to_thread(configure, spec, is_shared, [self._work_dir, self._blobs.root], software)
        mirror = Mirror(spec, config, self._homes.of(spec), software, self.of(spec).sharing, self._blobs)
        try:
            await mirror.open(self._work_dir)
        except BaseException as error:
            self._close_soon(mirror)
            if isinstance(error, OSError):
                raise Unfit(f"cannot make a mirror in {self._work_dir}: {error.strerror}") from error
            raise
        return mirror

    @contextlib.asynccontextmanager
    async def borrow(
        self, spec: BagSpec, round: int, is_shared: bool, software: MirroredSoftware
    ) -> AsyncIterator[Mirror]:
        """The mirror's tasks must have ended by the end of the block. Raises Unfit."""
        bag = self.of(spec)
        bag.round = max(bag.round, round)
        for stale in [each for each in bag.idle if each.round < bag.round or each.link.is_closed]:
            self._dismiss(bag, stale)
        if mirror := next((each for each in reversed(bag.idle) if each.is_shared == is_shared), None):
            bag.idle.pop(mirror).cancel()
        else:
            round = bag.round
            mirror = await self.take(spec, is_shared, software)
            mirror.round = round
        try:
            yield mirror
        except BaseException:
            self._close_soon(mirror)
            raise
        if mirror.is_damaged or self._bags.get(spec.id) is not bag:
            self._close_soon(mirror)
        else:
            bag.idle[mirror] = asyncio.get_running_loop().call_later(IDLE_S, self._dismiss, bag, mirror)

    def free(self, bag_id: str) -> None:
        if bag := self._bags.pop(bag_id, None):
            for mirror in list(bag.idle):
                self._dismiss(bag, mirror)

    async def close(self) -> None:
        """Every borrowed mirror must be back by now."""
        for bag_id in list(self._bags):
            self.free(bag_id)
        await asyncio.gather(*self._closing, return_exceptions=True)

    def _dismiss(self, bag: BagMirrors, mirror: Mirror) -> None:
        bag.idle.pop(mirror).cancel()
        self._close_soon(mirror)

    def _close_soon(self, mirror: Mirror) -> None:
        closing = asyncio.create_task(mirror.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
