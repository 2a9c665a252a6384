"""Finds a bag's keeper, and waits through a change of keepers."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from bagflow_agent.daemon.failures import Failed, unavailable
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.storekeeper import Storekeeper
from bagflow_proto.v1 import relay_pb2
from bagflow_proto.v1.client_pb2 import Failure
from bagflow_proto.v1.relay_pb2 import BagRole, Finding, Question

if TYPE_CHECKING:
    from bagflow_agent.daemon.driver import Driver

_Value = TypeVar("_Value")

# A takeover is promised within 15 s.
_TAKEOVER_PATIENCE_S = 20.0
# The overlay may be mending, with a bag's holders on the other side.
_UNKNOWN_PATIENCE_S = 3.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.5
_REMEMBERED_BAGS = 1024


class Forgotten(Failed):
    def __init__(self, bag: str) -> None:
        super().__init__(Failure.KIND_NOT_FOUND, f"bag {bag} was forgotten")


class Whereabouts(NamedTuple):
    role: BagRole  # the most telling of any agent's
    path: Sequence[int] = ()
    is_sure: bool = True


class Locator:
    def __init__(self, driver: "Driver", storekeeper: Storekeeper, relay: Relay) -> None:
        self._driver = driver
        self._storekeeper = storekeeper
        self._relay = relay
        # An idle bag sends no beacons, so the node knows no way to it. None: it was there, but the path failed.
        self._paths: OrderedDict[str, Sequence[int] | None] = OrderedDict()
        self._searches: dict[str, asyncio.Task[Whereabouts]] = {}
        relay.handlers["find_bag"] = self._answer

    async def at_keeper(self, bag: str, ask: Callable[[Sequence[int]], Awaitable[_Value]], repeat: bool) -> _Value:
        """Call `ask` with the path to the keeper; if `repeat`, again whenever it finds the keeper unavailable."""
        path: Sequence[int] | None = self._driver.node.path_to_keeper(bag)
        if path is None:
            path = self._paths.get(bag)
        found = Whereabouts(relay_pb2.BAG_ROLE_HOLDER)
        troubled_at = None
        pause_s = _FIRST_PAUSE_S
        trouble = unavailable(f"bag {bag} has no keeper in reach")
        while True:
            if path is None:
                found = await self.search(bag)
                if found.role == relay_pb2.BAG_ROLE_FORGOTTEN:
                    raise Forgotten(bag)
                path = found.path if found.role == relay_pb2.BAG_ROLE_KEEPER else None
            if path is not None:
                self._remember(bag, path)
                try:
                    return await ask(path)
                except Failed as failure:
                    if failure.kind != Failure.KIND_UNAVAILABLE:
                        raise
                    self._remember(bag, None)
                    if not repeat:
                        raise
                    path, trouble = None, failure
            troubled_at = troubled_at or self._driver.now()
            waited_s = self._driver.now() - troubled_at
            if waited_s > _UNKNOWN_PATIENCE_S and bag not in self._paths and found.is_sure:
                raise Failed(Failure.KIND_NOT_FOUND, f"no agent of this mesh has a bag {bag}")
            if waited_s > _TAKEOVER_PATIENCE_S:
                raise trouble
            await asyncio.sleep(pause_s)
            pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s)

    def knows(self, bag: str) -> bool:
        return bag in self._paths or bool(self._role(bag))

    async def search(self, bag: str) -> Whereabouts:
        """One survey at a time serves all who wait for the same bag."""
        if bag not in self._searches:
            self._searches[bag] = asyncio.create_task(self._survey(bag))
        return await asyncio.shield(self._searches[bag])

    async def _survey(self, bag: str) -> Whereabouts:
        try:
            answer = await self._relay.survey(Question(find_bag=bag))
        finally:
            del self._searches[bag]
        paths = {finding.bag_role: list(finding.path) for finding in answer.findings}
        for role in (relay_pb2.BAG_ROLE_FORGOTTEN, relay_pb2.BAG_ROLE_KEEPER):
            if role in paths:
                return Whereabouts(role, paths[role])
        if paths:
            self._remember(bag, None)
            return Whereabouts(relay_pb2.BAG_ROLE_HOLDER)
        return Whereabouts(relay_pb2.BAG_ROLE_UNSPECIFIED, is_sure=not answer.partial)

    def _remember(self, bag: str, path: Sequence[int] | None) -> None:
        self._paths[bag] = path
        self._paths.move_to_end(bag)
        if len(self._paths) > _REMEMBERED_BAGS:
            self._paths.popitem(last=False)

    async def _answer(self, question: Question) -> Finding | None:
        role = self._role(question.find_bag)
        return Finding(bag_role=role, decisive=role != relay_pb2.BAG_ROLE_HOLDER) if role else None

    def _role(self, bag: str) -> BagRole:
        node = self._driver.node
        if bag in self._storekeeper.forgotten:
            return relay_pb2.BAG_ROLE_FORGOTTEN
        if node.keeper(bag):
            return relay_pb2.BAG_ROLE_KEEPER
        if bag in node.replicas or node.path_to_keeper(bag):
            return relay_pb2.BAG_ROLE_HOLDER
        return relay_pb2.BAG_ROLE_UNSPECIFIED
