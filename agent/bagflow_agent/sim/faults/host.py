"""A simulated agent that can crash, freeze, leave and run out of disk, and whose tasks can misbehave."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from bagflow_agent.core.effects import Effect, Erase, Fetch, Ran, ReadEntries, ReadTasks, Start, Store
from bagflow_agent.sim.faults.network import FaultyNetwork
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import Machine, World
from bagflow_agent.sim.runner import Runner
from bagflow_agent.sim.scenario import AgentPlan
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, Blob

FETCH_S = 0.2
DISK_FULL = "the disk is full"

DiskEffect = Store | Erase | ReadTasks | ReadEntries


@dataclass(slots=True)
class Disk:
    """What outlives a crash."""

    ledger: MemoryLedger
    blobs: set[bytes] = field(default_factory=set)
    is_lost: bool = False


@dataclass(slots=True)
class Quirks:
    """The tasks that do more than succeed."""

    failing: set[int] = field(default_factory=set)
    with_blobs: set[int] = field(default_factory=set)
    deadly: set[int] = field(default_factory=set)


class Observer(Protocol):
    def hosts(self) -> Sequence["Host"]: ...
    def used_disk(self, host: "Host", effect: DiskEffect) -> None: ...
    def stepped(self, host: "Host") -> None: ...
    def killed_by_task(self, host: "Host") -> None: ...


class Host(Machine):
    def __init__(
        self,
        plan: AgentPlan,
        world: World,
        network: FaultyNetwork,
        disk: Disk,
        quirks: Quirks,
        observer: Observer,
        seeds: Sequence[str],
        seed: int,
    ) -> None:
        self.disk = disk
        self.is_alive = True
        self.is_frozen = False
        self.declined_at = -math.inf  # when it last had a reason not to be a copy
        self._network = network
        self._quirks = quirks
        self._observer = observer
        self._waiting_for_room: list[DiskEffect] | None = None
        super().__init__(plan, world, disk.ledger, seeds, seed)
        self.runner: _QuirkyRunner = _QuirkyRunner(self, world, quirks, self._ran)
        # A restarted agent listens where it did before.
        if network.listeners.pop(self.address, None):
            self.address = self.node.me.addresses[0] = f"{plan.name}:7420"
            network.listeners[self.address] = self

    def crash(self, resets_links: bool) -> None:
        """A killed process resets its connections; a machine that loses power says nothing."""
        self.is_alive = False
        self._network.silent.add(self.id)
        self.runner.kill_all()
        for end in list(self.links.values()):
            end.open = False
            if resets_links:
                self._network.close(end, self._clock.now)

    def freeze(self) -> None:
        self.is_frozen = True
        self._network.silent.add(self.id)

    def thaw(self) -> None:
        if self.is_alive and self.is_frozen:
            self.is_frozen = False
            self._network.silent.discard(self.id)
            self._turn()

    def fill_disk(self) -> None:
        if self._waiting_for_room is None:
            self._waiting_for_room = []

    def free_disk(self) -> None:
        waiting, self._waiting_for_room = self._waiting_for_room or [], None
        for effect in waiting:
            self._use_disk(effect)
        self._set_trouble("")

    def post(self, cost_s: float, handler: Callable[..., None], *arguments: Any) -> None:
        if self.is_alive:
            super().post(cost_s, handler, *arguments)

    def _turn(self) -> None:
        if self.is_alive and not self.is_frozen:
            super()._turn()
            self._observer.stepped(self)
            if self.node.has_left:
                self.crash(resets_links=True)

    def _perform(self, effect: Effect) -> None:
        if isinstance(effect, Fetch):
            self._clock.call_at(self._clock.now + FETCH_S, self._end_fetch, effect)
            return
        super()._perform(effect)
        if isinstance(effect, Start) and effect.tasks[0].number in self._quirks.deadly:
            self._clock.call_at(self._free_at, self._observer.killed_by_task, self)

    def _end_fetch(self, effect: Fetch) -> None:
        sources = [host for host in self._observer.hosts() if host is self or self._network.connects(self, host)]
        digests = {blob.digest for blob in effect.blobs}
        found = all(any(digest in host.disk.blobs for host in sources) for digest in digests)
        if found and self.is_alive:
            self.disk.blobs |= digests
        self.tell(self.node.fetched, effect.bag, effect.ticket, found)

    def _use_disk(self, effect: DiskEffect) -> None:
        if not self.is_alive:
            return
        if self._waiting_for_room is not None and (self._waiting_for_room or isinstance(effect, Store)):
            self._waiting_for_room.append(effect)
            self._set_trouble(DISK_FULL)
        else:
            super()._use_disk(effect)
            self._observer.used_disk(self, effect)

    def _set_trouble(self, trouble: str) -> None:
        self.declined_at = self._clock.now
        self.tell(setattr, self.node, "storage_trouble", trouble)


class _QuirkyRunner(Runner):
    def __init__(self, host: Host, world: World, quirks: Quirks, report: Callable[[Ran], None]) -> None:
        super().__init__(host.plan, world.tasks, world.clock, world.executions, self._twist)
        self._host = host
        self._quirks = quirks
        self._pass_on = report
        self._blob_count = 0

    @property
    def run_count(self) -> int:
        return len(self._runs)

    def kill_all(self) -> None:
        for run in self._runs.values():
            run.execution.killed_at = self._clock.now
        self._runs.clear()

    def _twist(self, news: Ran) -> None:
        for result in news.results:
            if result.task in self._quirks.failing:
                result.state, result.exit_code = TASK_STATE_FAILED, 1
            if result.task in self._quirks.with_blobs:
                self._blob_count += 1
                digest = f"{self._host.id}/{self._blob_count}".encode()
                result.stdout.blob.CopyFrom(Blob(digest=digest, size_bytes=1))
                self._host.disk.blobs.add(digest)
        self._pass_on(news)
