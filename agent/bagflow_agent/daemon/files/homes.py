"""The homes of the bags that have work on this agent."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from bagflow_agent.daemon.files.client import HomeClient
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.execution.mirror.home import TaskView
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import BagSpec, Task
from bagflow_proto.v1.client_pb2 import Share

if TYPE_CHECKING:
    from bagflow_agent.daemon.files.inherited.ancestry import Ancestry

_WAITS_TOLD = 8
# The tasks of a later step come as their parents end, so an agent often runs out of them for a moment.
_STEP_KEPT_S = 60.0


class MeshHomes:
    """The runner's `Homes`: a view for each bag, kept until the bag has no more work here."""

    def __init__(self, blobs: BlobStore, new_client: Callable[[BagSpec], HomeClient]) -> None:
        self._blobs, self._new_client = blobs, new_client
        self._views: dict[str, HomeView] = {}
        self._ancestries: dict[str, Ancestry] = {}
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def of(self, spec: BagSpec) -> HomeView:
        if expiry := self._expiries.pop(spec.id, None):
            expiry.cancel()
        if spec.id not in self._views:
            self._views[spec.id] = HomeView(spec, self._new_client(spec), self._blobs)
        return self._views[spec.id]

    async def inherited_by(self, spec: BagSpec, task: Task) -> TaskView:
        home = self.of(spec)
        if spec.id not in self._ancestries:
            from bagflow_agent.daemon.files.inherited.ancestry import Ancestry

            self._ancestries[spec.id] = Ancestry(spec, home, self._blobs, self._ancestries)
        return await self._ancestries[spec.id].view_of(task)

    async def has_later_steps(self, spec: BagSpec) -> bool:
        return await self.of(spec).client.has_children()

    async def expects_later_steps(self, spec: BagSpec) -> bool:
        return await self.of(spec).client.expects_children()

    def free(self, bag: str) -> None:
        if bag not in self._ancestries:
            self._drop(bag)
        elif bag not in self._expiries:
            self._expiries[bag] = asyncio.get_running_loop().call_later(_STEP_KEPT_S, self._drop, bag)

    def _drop(self, bag: str) -> None:
        for held in (self._views, self._ancestries, self._expiries):
            held.pop(bag, None)

    def describe_waits(self, bag: str, share: Share) -> None:
        """Add some of the paths and of the software for which the bag's tasks wait here."""
        if view := self._views.get(bag):
            share.awaited_paths.extend(itertools.islice(view.client.awaited, _WAITS_TOLD))
            share.preparing.extend(itertools.islice(view.client.awaited_software, _WAITS_TOLD))
