"""What placement is told, and what it answers."""

import math
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple


class Pattern(Enum):
    """How a task's ranks talk to each other."""

    NONE = "none"
    MASTER_WORKER = "master-worker"
    ALL_TO_ALL = "all-to-all"
    MESH2D = "mesh2d"


class Candidate(NamedTuple):
    """An agent that can run the task's ranks. Amounts count ranks of that task."""

    id: int
    labels: Mapping[str, str]
    room: int  # free now
    capacity: int  # free when it is idle
    free_in_s: float = 0.0  # when it expects to be idle
    rtt_s: float = 0.0  # from the coordinator
    uplink_bytes_per_s: float = 0.0  # what the ranks on it already send to other sites


class Request(NamedTuple):
    """One task that is to be placed."""

    ranks: int
    pattern: Pattern = Pattern.NONE
    traffic_bytes_per_s: float = 0.0  # sent by each rank
    link_threshold: float | None = None  # None is `auto`
    split_threshold: float | None = None
    waited_s: float = 0.0
    run_s: float = math.inf  # a high guess; infinite if there is none
    held: tuple[int, ...] = ()  # the agents of its reservation, if it has one that has not started

    @property
    def communicates(self) -> bool:
        return self.pattern is not Pattern.NONE or self.traffic_bytes_per_s > 0


class Placement(NamedTuple):
    """The agents that were chosen for a task."""

    agents: tuple[int, ...]  # by rank; an agent appears once for each rank that it takes
    in_s: float = 0.0  # 0 if all have room now; otherwise reserve them, and expect to start then
    uplink_bytes_per_s: tuple[float, ...] = ()  # by rank, what it will send to other sites


class Wait(NamedTuple):
    """Hold nothing, and ask again when something has changed."""

    reason: str


class Never(NamedTuple):
    """The task would not fit even if these agents were idle."""

    reason: str


Choice = Placement | Wait | Never

BEHIND_RESERVATION = Wait("another task has reserved agents first")
SOON_S = 0.001  # the least `in_s` of a reservation, whatever a busy agent expects


def is_worth_moving(held_in_s: float, other_in_s: float) -> bool:
    """Moving a reservation costs messages, and guesses jitter. The margins are guesses too."""
    return other_in_s <= 0 < held_in_s or other_in_s < 0.9 * held_in_s - 1.0
