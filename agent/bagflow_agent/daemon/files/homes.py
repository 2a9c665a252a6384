"""The homes of the bags that have work on this agent, and its part in answering for others."""

import itertools
from typing import TYPE_CHECKING

from bagflow_agent.daemon.files.clients import Clients
from bagflow_agent.daemon.files.host import Host
from bagflow_agent.daemon.files.inquiry import Inquiry
from bagflow_agent.daemon.files.view import HomeView
from bagflow_agent.daemon.locator import Locator
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.storekeeper import Storekeeper
from bagflow_proto.v1.bag_pb2 import BagSpec

if TYPE_CHECKING:
    from bagflow_agent.daemon.driver import Driver

_AWAITED_PATHS_TOLD = 8


class MeshHomes:
    """A `Homes`."""

    def __init__(self, driver: "Driver", storekeeper: Storekeeper, relay: Relay, locator: Locator) -> None:
        self.clients = Clients()
        self._host = Host(driver, storekeeper, relay, self.clients)
        self._blobs = storekeeper.transfers.blobs
        self._parts = driver, storekeeper, relay, locator
        self._views: dict[str, HomeView] = {}

    def of(self, spec: BagSpec) -> HomeView:
        if spec.id not in self._views:
            self._views[spec.id] = HomeView(spec, Inquiry(spec, *self._parts), self._blobs)
        return self._views[spec.id]

    def release(self, bag: str) -> None:
        self._views.pop(bag, None)

    def awaited_paths(self, bag: str) -> list[bytes]:
        """Some of those for which the bag's tasks wait here, since no home answers."""
        view = self._views.get(bag)
        return list(itertools.islice(view.inquiry.awaited, _AWAITED_PATHS_TOLD)) if view else []
