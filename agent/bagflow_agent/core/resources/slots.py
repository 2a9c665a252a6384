"""What of an agent is free, and how much of it each bag has."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bagflow_agent.core.lifecycle.invariants import ensure
from bagflow_agent.core.resources.room import Demand, Room, room_of
from bagflow_proto.v1.agent_pb2 import AgentInfo


@dataclass(slots=True)
class Seat:
    """What one running task occupies."""

    slot: int
    room: Room
    gpus: list[int]
    guessed_bytes: int = 0


class Slots:
    """Which of this agent's cores, memory, GPUs, named resources and slot numbers are free."""

    def __init__(self, agent: AgentInfo) -> None:
        self.vacant = self._whole = room_of(agent)
        self.lent_cores = 0
        self._guessed_bytes = 0
        self._free_numbers = list(range(1, agent.slots + 1))
        self._highest_number = agent.slots

    @property
    def free_cores(self) -> int:
        return self.vacant.cores

    def admits(self, demand: Demand) -> bool:
        """While all running tasks only wait, perhaps for this one, guesses at memory do not keep it out."""
        if self.vacant.holds(demand):
            return True
        if not self.lent_cores or self.vacant.cores < self._whole.cores:
            return False
        return self.vacant.plus(Room(0, self._guessed_bytes + demand.guessed_bytes)).holds(demand)

    def lend(self, cores: int) -> None:
        """This many occupied cores are idle, and may be taken again. Lending fewer can make `free_cores` negative."""
        self.vacant = self.vacant.plus(Room(cores - self.lent_cores))
        self.lent_cores = cores

    def take(self, demand: Demand) -> Seat:
        if not self._free_numbers:  # cores are lent
            self._highest_number += 1
            self._free_numbers.append(self._highest_number)
        room = self.vacant.place(demand)
        self.vacant = self.vacant.minus(room)
        gpus = [device for device, share in enumerate(room.gpus) if share] if room.gpus else []
        self._guessed_bytes += demand.guessed_bytes
        return Seat(heapq.heappop(self._free_numbers), room, gpus, demand.guessed_bytes)

    def free(self, seat: Seat) -> None:
        self.vacant = self.vacant.plus(seat.room)
        self._guessed_bytes -= seat.guessed_bytes
        heapq.heappush(self._free_numbers, seat.slot)

    def check_invariants(self, seats: Sequence[Seat]) -> None:
        """`seats` are all that runs and ranks occupy."""
        room, numbers = self.vacant, self._free_numbers[:]
        for seat in seats:
            room = room.plus(seat.room)
            numbers.append(seat.slot)
        ensure(room == self._whole.plus(Room(self.lent_cores)), "the free room is miscounted")
        ensure(sorted(numbers) == list(range(1, self._highest_number + 1)), "a slot is lost or taken twice")
        ensure(min(self.vacant.gpus, default=0) >= 0, "more than all of a GPU is taken")
        ensure(min(self.vacant.resources.values(), default=0) >= 0, "more than all of a resource is taken")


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
