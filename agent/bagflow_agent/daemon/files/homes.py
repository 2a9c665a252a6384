"""The homes of the bags that have work on this agent."""

import itertools
from collections.abc import Callable

from bagflow_agent.daemon.files.client import HomeClient
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import BagSpec

_AWAITED_PATHS_TOLD = 8


class MeshHomes:
    """The runner's `Homes`: a view for each bag, kept until the bag has no more work here."""

    def __init__(self, blobs: BlobStore, new_client: Callable[[BagSpec], HomeClient]) -> None:
        self._blobs, self._new_client = blobs, new_client
        self._views: dict[str, HomeView] = {}

    def of(self, spec: BagSpec) -> HomeView:
        if spec.id not in self._views:
            self._views[spec.id] = HomeView(spec, self._new_client(spec), self._blobs)
        return self._views[spec.id]

    def release(self, bag: str) -> None:
        self._views.pop(bag, None)

    def awaited_paths(self, bag: str) -> list[bytes]:
        """Some of the paths for which the bag's tasks wait here, since no home answers."""
        view = self._views.get(bag)
        return list(itertools.islice(view.client.awaited, _AWAITED_PATHS_TOLD)) if view else []
