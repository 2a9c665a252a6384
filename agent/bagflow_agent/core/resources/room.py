"""What tasks ask of an agent, and amounts of it that are free or taken."""

import itertools
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from bagflow_common.needs import WHOLE_GPU, cores_of, gpu_share_of, resources_taken
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import Needs

_NO_RESOURCES: Mapping[str, int] = MappingProxyType({})


class Demand(NamedTuple):
    """What a task, or several ranks together, would take of an agent. It does not say which GPUs."""

    cores: int
    memory_bytes: int = 0
    gpus: int = 0  # how many shares, each of which must lie on one device
    gpu_share: int = WHOLE_GPU  # in millionths
    resources: Mapping[str, int] = _NO_RESOURCES
    guessed_bytes: int = 0  # the part of its memory that the user has not declared

    def with_guess(self, memory_bytes: int) -> "Demand":
        extra_bytes = max(0, memory_bytes - self.memory_bytes)
        return self._replace(memory_bytes=self.memory_bytes + extra_bytes, guessed_bytes=extra_bytes)

    def times(self, count: int) -> "Demand":
        resources = {name: amount * count for name, amount in self.resources.items()}
        return Demand(self.cores * count, self.memory_bytes * count, self.gpus * count, self.gpu_share, resources)

    def cores_denied(self, other: "Demand", agent: AgentInfo) -> float:
        """How much of the agent one such task keeps from tasks like `other`, counted in cores."""
        parts = [amount / (agent.resources.get(name) or amount) for name, amount in self._contested(other)]
        if self.gpus and other.gpus and agent.gpus:
            parts.append(self.gpus * self.gpu_share / (agent.gpus * WHOLE_GPU))
        if other.memory_bytes and agent.memory_bytes:
            parts.append(self.memory_bytes / agent.memory_bytes)
        return max(self.cores, max(parts, default=0.0) * agent.slots)

    def _contested(self, other: "Demand") -> list[tuple[str, int]]:
        return [(name, amount) for name, amount in self.resources.items() if name in other.resources]


def demand_of(needs: Needs, agent: AgentInfo) -> Demand:
    return Demand(cores_of(needs), needs.memory_bytes, needs.gpus, gpu_share_of(needs), resources_taken(needs, agent))


class Room(NamedTuple):
    """An amount of each thing that tasks occupy. Where more is promised than is free, an amount is negative."""

    cores: int
    memory_bytes: int = 0
    gpus: tuple[int, ...] = ()  # millionths of each device
    resources: Mapping[str, int] = _NO_RESOURCES

    def holds(self, demand: Demand) -> bool:
        if demand.cores > self.cores or (demand.memory_bytes and demand.memory_bytes > self.memory_bytes):
            return False
        return not (demand.gpus or demand.resources) or self.count(demand) > 0

    def count(self, demand: Demand) -> int:
        """How many times the demand fits."""
        shares = sum(max(0, free) // demand.gpu_share for free in self.gpus)
        wants = [(self.cores, demand.cores), (self.memory_bytes, demand.memory_bytes), (shares, demand.gpus)]
        wants += ((self.resources.get(name, 0), amount) for name, amount in demand.resources.items())
        return max(0, min(has // need for has, need in wants if need))

    def covers(self, other: "Room") -> bool:
        amounts = [(self.cores, other.cores), (self.memory_bytes, other.memory_bytes)]
        amounts += itertools.zip_longest(self.gpus, other.gpus, fillvalue=0)
        amounts += ((self.resources.get(name, 0), amount) for name, amount in other.resources.items())
        return all(has >= need for has, need in amounts if need)

    def place(self, demand: Demand) -> "Room":
        """What the demand would take of this room.

        A share goes to the fullest device that holds it, which keeps others whole, or else claims the emptiest.
        """
        if not (demand.gpus and self.gpus):
            return Room(demand.cores, demand.memory_bytes, (), demand.resources)
        left, share = list(self.gpus), demand.gpu_share
        for _ in range(demand.gpus):
            left[left.index(min((free for free in left if free >= share), default=max(left)))] -= share
        taken = tuple(before - after for before, after in zip(self.gpus, left, strict=True))
        return Room(demand.cores, demand.memory_bytes, taken, demand.resources)

    def plus(self, other: "Room") -> "Room":
        return self._add(other, 1)

    def minus(self, other: "Room") -> "Room":
        return self._add(other, -1)

    def _add(self, other: "Room", sign: int) -> "Room":
        gpus, resources = self.gpus, self.resources
        if other.gpus:
            gpus = tuple(ours + sign * theirs for ours, theirs in itertools.zip_longest(gpus, other.gpus, fillvalue=0))
        if other.resources:
            changed = {name: resources.get(name, 0) + sign * amount for name, amount in other.resources.items()}
            resources = {**resources, **changed}
        return Room(self.cores + sign * other.cores, self.memory_bytes + sign * other.memory_bytes, gpus, resources)


def room_of(agent: AgentInfo) -> Room:
    return Room(agent.slots, agent.memory_bytes, (WHOLE_GPU,) * agent.gpus, dict(agent.resources))
