"""How a client's agent finds a bag's keeper, and waits through a change of keepers.

These rules send nothing and read no clock. A driver performs each `NextStep` and reports what came of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

from cachetools import LRUCache

from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.relay_pb2 import (
    BAG_ROLE_FORGOTTEN,
    BAG_ROLE_HOLDER,
    BAG_ROLE_KEEPER,
    BAG_ROLE_UNSPECIFIED,
    BagRole,
    Finding,
)

# A takeover is promised within 15 s.
TAKEOVER_PATIENCE_S = 20.0
# A bag that no agent knows may yet turn up, since the overlay may be mending.
UNKNOWN_PATIENCE_S = 3.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.5
_REMEMBERED_BAGS = 1024


class KnownBags(Protocol):
    """What the local node knows about bags."""

    @property
    def replicas(self) -> Mapping[str, object]: ...
    def is_forgotten(self, bag: str) -> bool: ...
    def rouse(self, bag: str) -> None: ...
    def path_to_keeper(self, bag: str) -> list[int] | None: ...


class BagLocation(NamedTuple):
    """What a survey of the mesh found out about a bag."""

    role: BagRole  # the most telling role that any agent has
    path: Sequence[int] = ()  # to the keeper
    is_sure: bool = True  # false if some agents did not answer


@dataclass(frozen=True, slots=True)
class AskKeeper:
    """Send the request along the path, which is empty for this agent. If it fails there, call `Lookup.unavailable`."""

    path: Sequence[int]


@dataclass(frozen=True, slots=True)
class SurveyMesh:
    """Wait, then collect every agent's `KeeperPaths.finding`, and call `Lookup.surveyed`."""

    after_s: float = 0.0


class GiveUp(Enum):
    """Why a request will reach no keeper."""

    FORGOTTEN = auto()
    UNKNOWN = auto()  # no agent of the mesh has the bag
    UNAVAILABLE = auto()


NextStep: TypeAlias = AskKeeper | SurveyMesh | GiveUp


class Creation(Enum):
    """What to do with a request to create a bag."""

    SURVEY = auto()  # and decide again with what was found
    ASK_KEEPER = auto()
    REFUSE = auto()
    CREATE = auto()


class KeeperPaths:
    """One agent's knowledge of where bags are kept."""

    def __init__(self, node: KnownBags) -> None:
        self._node = node
        # An idle bag sends no beacons, so the node has no route to it. None means that the bag exists somewhere.
        self._paths: LRUCache[str, Sequence[int] | None] = LRUCache(_REMEMBERED_BAGS)

    def finding(self, bag: str) -> Finding | None:
        """This agent's answer to a survey. A decisive answer ends the survey."""
        self._node.rouse(bag)
        role = self._role(bag)
        return Finding(bag_role=role, decisive=role != BAG_ROLE_HOLDER) if role else None

    def conclude(self, bag: str, findings: Iterable[Finding], is_partial: bool) -> BagLocation:
        paths = {finding.bag_role: list(finding.path) for finding in findings}
        for role in (BAG_ROLE_FORGOTTEN, BAG_ROLE_KEEPER):
            if role in paths:
                return BagLocation(role, paths[role])
        if paths:
            self.remember(bag, None)
            return BagLocation(BAG_ROLE_HOLDER)
        return BagLocation(BAG_ROLE_UNSPECIFIED, is_sure=not is_partial)

    def plan_creation(self, spec: BagSpec, is_first_try: bool, found: BagLocation | None = None) -> Creation:
        """An earlier try may have created the bag on another agent, although its answer was lost."""
        if found.role if found is not None else self.has_met(spec.id) or self._role(spec.id):
            return Creation.ASK_KEEPER
        if is_first_try:
            return Creation.CREATE
        if found is None:
            return Creation.SURVEY
        # A twin on an agent that is out of reach would have its own grantor, and both would start the tasks.
        return Creation.REFUSE if spec.at_most_once else Creation.CREATE

    def path(self, bag: str) -> Sequence[int] | None:
        path = self._node.path_to_keeper(bag)
        return self._paths.get(bag) if path is None else path

    def remember(self, bag: str, path: Sequence[int] | None) -> None:
        self._paths[bag] = path

    def has_met(self, bag: str) -> bool:
        return bag in self._paths

    def _role(self, bag: str) -> BagRole:
        if self._node.is_forgotten(bag):
            return BAG_ROLE_FORGOTTEN
        path = self._node.path_to_keeper(bag)
        if path == []:
            return BAG_ROLE_KEEPER
        return BAG_ROLE_HOLDER if path or bag in self._node.replicas else BAG_ROLE_UNSPECIFIED


class Lookup:
    """One request's way to a bag's keeper. A request that is not safe to repeat is sent only once."""

    def __init__(self, paths: KeeperPaths, bag: str, may_repeat: bool) -> None:
        self._paths = paths
        self._bag = bag
        self._may_repeat = may_repeat
        self._troubled_at: float | None = None
        self._pause_s = _FIRST_PAUSE_S

    def begin(self) -> NextStep:
        path = self._paths.path(self._bag)
        return SurveyMesh() if path is None else self._ask(path)

    def surveyed(self, found: BagLocation, now: float) -> NextStep:
        if found.role == BAG_ROLE_FORGOTTEN:
            return GiveUp.FORGOTTEN
        if found.role == BAG_ROLE_KEEPER:
            return self._ask(found.path)
        return self._wait(now, may_not_exist=found.is_sure and not self._paths.has_met(self._bag))

    def unavailable(self, now: float) -> NextStep:
        """The path was broken, or the agent at its end no longer keeps the bag."""
        self._paths.remember(self._bag, None)
        return self._wait(now, may_not_exist=False) if self._may_repeat else GiveUp.UNAVAILABLE

    def _ask(self, path: Sequence[int]) -> NextStep:
        self._paths.remember(self._bag, path)
        return AskKeeper(path)

    def _wait(self, now: float, may_not_exist: bool) -> NextStep:
        if self._troubled_at is None:
            self._troubled_at = now
        if may_not_exist and now - self._troubled_at > UNKNOWN_PATIENCE_S:
            return GiveUp.UNKNOWN
        if now - self._troubled_at > TAKEOVER_PATIENCE_S:
            return GiveUp.UNAVAILABLE
        pause_s, self._pause_s = self._pause_s, min(_LONGEST_PAUSE_S, 2 * self._pause_s)
        return SurveyMesh(pause_s)
