"""What a task needs of an agent, and what of the agent is free."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_common.needs import cores_of
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import Needs


class Room(NamedTuple):
    """An amount of each thing that tasks occupy."""

    cores: int
    memory_bytes: int = 0
    gpus: int = 0

    def holds(self, other: "Room") -> bool:
        return other.cores <= self.cores and other.memory_bytes <= self.memory_bytes and other.gpus <= self.gpus

    def plus(self, other: "Room") -> "Room":
        return Room(self.cores + other.cores, self.memory_bytes + other.memory_bytes, self.gpus + other.gpus)

    def minus(self, other: "Room") -> "Room":
        return Room(self.cores - other.cores, self.memory_bytes - other.memory_bytes, self.gpus - other.gpus)


def room_of(needs: Needs) -> Room:
    return Room(cores_of(needs), needs.memory_bytes, needs.gpus)


@dataclass(slots=True)
class Seat:
    """What one running task occupies."""

    slot: int
    room: Room
    gpus: list[int]


class Slots:
    """Which of this agent's cores, memory, GPUs and slot numbers are free."""

    def __init__(self, agent: AgentInfo) -> None:
        self._agent = agent
        self.free_cores = agent.slots
        self.lent_cores = 0
        self._free_memory_bytes = agent.memory_bytes
        self._free_gpus = list(range(agent.gpus))
        self._free_numbers = list(range(1, agent.slots + 1))
        self._highest_number = agent.slots

    @property
    def vacant(self) -> Room:
        return Room(self.free_cores, self._free_memory_bytes, len(self._free_gpus))

    def lend(self, cores: int) -> None:
        """This many occupied cores are idle, and may be taken again. Lending fewer can make `free_cores` negative."""
        self.free_cores += cores - self.lent_cores
        self.lent_cores = cores

    def take(self, room: Room) -> Seat:
        if not self._free_numbers:  # cores are lent
            self._highest_number += 1
            self._free_numbers.append(self._highest_number)
        gpus = [heapq.heappop(self._free_gpus) for _ in range(room.gpus)] if room.gpus else []
        seat = Seat(heapq.heappop(self._free_numbers), room, gpus)
        self.free_cores -= room.cores
        self._free_memory_bytes -= room.memory_bytes
        return seat

    def free(self, seat: Seat) -> None:
        self.free_cores += seat.room.cores
        self._free_memory_bytes += seat.room.memory_bytes
        heapq.heappush(self._free_numbers, seat.slot)
        for gpu in seat.gpus:
            heapq.heappush(self._free_gpus, gpu)

    def check_invariants(self, seats: Sequence[Seat]) -> None:
        """`seats` are all that runs and ranks occupy."""
        agent, room, numbers, gpus = self._agent, self.vacant, self._free_numbers[:], self._free_gpus[:]
        for seat in seats:
            room = room.plus(seat.room)
            numbers.append(seat.slot)
            gpus += seat.gpus
        ensure(room == (agent.slots + self.lent_cores, agent.memory_bytes, agent.gpus), "the free room is miscounted")
        ensure(sorted(numbers) == list(range(1, self._highest_number + 1)), "a slot is lost or taken twice")
        ensure(sorted(gpus) == list(range(agent.gpus)), "a GPU is lost or taken twice")


class SlotUsage:
    """How much of this agent one bag has, and has had."""

    def __init__(self, now: float) -> None:
        self.running = 0
        self.started_at = -math.inf
        self.unserved_since = now
        self.lead_core_s = 0.0  # over the least served bag of its priority
        self.awaits_home = False  # its tasks wait for files that nobody in reach has, so their cores are idle

    def began(self, now: float) -> None:
        self.running += 1
        self.started_at = self.unserved_since = now

    def ended(self, core_s: float = 0.0) -> None:
        self.running -= 1
        self.lead_core_s += core_s

    def shorten_lead(self, core_s: float | None) -> None:
        """None ends the lead."""
        self.lead_core_s = 0.0 if core_s is None else max(0.0, self.lead_core_s - core_s)

    def set_awaits_home(self, is_waiting: bool) -> None:
        self.awaits_home = is_waiting
