"""The homes of the bags that have work on this agent."""

import itertools
from collections.abc import Callable

from bagflow_agent.daemon.files.client import HomeClient
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import Share

_WAITS_TOLD = 8


class MeshHomes:
    """The runner's `Homes`: a view for each bag, kept until the bag has no more work here."""

    def __init__(self, blobs: BlobStore, new_client: Callable[[BagSpec], HomeClient]) -> None:
        self._blobs, self._new_client = blobs, new_client
        self._views: dict[str, HomeView] = {}

    def of(self, spec: BagSpec) -> HomeView:
        if spec.id not in self._views:
            self._views[spec.id] = HomeView(spec, self._new_client(spec), self._blobs)
        return self._views[spec.id]

    def free(self, bag: str) -> None:
        self._views.pop(bag, None)

    def describe_waits(self, bag: str, share: Share) -> None:
        """Add some of the paths and of the software for which the bag's tasks wait here."""
        if view := self._views.get(bag):
            share.awaited_paths.extend(itertools.islice(view.client.awaited, _WAITS_TOLD))
            share.preparing.extend(itertools.islice(view.client.awaited_software, _WAITS_TOLD))
