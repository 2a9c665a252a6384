"""Takes a request to a bag's keeper, and waits through a change of keepers."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from bagflow_agent.core.routing.locating import (
    AskKeeper,
    BagLocation,
    Creation,
    GiveUp,
    KeeperPaths,
    KnownBags,
    Lookup,
    SurveyMesh,
)
from bagflow_agent.daemon.net.failures import Failed, unavailable
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.steps import Steps
from bagflow_common.background import SingleFlight
from bagflow_common.errors import Refused
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import Failure
from bagflow_proto.v1.relay_pb2 import Finding, Question

_Value = TypeVar("_Value")


class Forgotten(Failed):
    """The request names a bag that was forgotten."""

    def __init__(self, bag: str) -> None:
        super().__init__(Failure.KIND_NOT_FOUND, f"bag {bag} was forgotten")


class Locator:
    """Drives the core's rules for finding keepers: it sends their surveys, and sleeps through their pauses."""

    def __init__(self, node: KnownBags, relay: Relay, steps: Steps) -> None:
        self._paths = KeeperPaths(node)
        self._relay, self._steps = relay, steps
        self._surveys = SingleFlight()

    async def at_keeper(self, bag: str, ask: Callable[[Sequence[int]], Awaitable[_Value]], repeat: bool) -> _Value:
        """Call `ask` with the path to the keeper; if `repeat`, again whenever it finds the keeper unavailable."""
        lookup = Lookup(self._paths, bag, repeat)
        move = lookup.begin()
        trouble = unavailable(f"bag {bag} has no keeper in reach")
        while True:
            match move:
                case AskKeeper(path):
                    try:
                        return await ask(path)
                    except Failed as failure:
                        if failure.kind != Failure.KIND_UNAVAILABLE:
                            raise
                        move, trouble = lookup.unavailable(time.monotonic()), failure
                case SurveyMesh(after_s):
                    await asyncio.sleep(after_s)
                    move = lookup.surveyed(await self._search(bag), time.monotonic())
                case GiveUp.FORGOTTEN:
                    raise Forgotten(bag)
                case GiveUp.UNKNOWN:
                    raise Failed(Failure.KIND_NOT_FOUND, f"no agent of this mesh has a bag {bag}")
                case GiveUp.UNAVAILABLE:
                    raise trouble

    async def exists(self, spec: BagSpec, is_first_try: bool) -> bool:
        """Whether a request to create the bag belongs to a keeper. Raises `Refused` if creating it is not safe."""
        plan = self._paths.plan_creation(spec, is_first_try)
        if plan is Creation.SURVEY:
            plan = self._paths.plan_creation(spec, is_first_try, await self._search(spec.id))
        if plan is Creation.REFUSE:
            raise Refused("the mesh did not confirm this --at-most-once bag; none of it has run, so submit it again")
        return plan is Creation.ASK_KEEPER

    async def _search(self, bag: str) -> BagLocation:
        """One survey at a time serves all the requests that wait for the same bag."""
        answer = await self._surveys.join(bag, lambda: self._relay.survey(Question(find_bag=bag)))
        return self._paths.conclude(bag, answer.findings, answer.partial)

    async def answer(self, question: Question) -> Finding | None:
        self._steps.request()  # the question rouses a resting bag
        return self._paths.finding(question.find_bag)
