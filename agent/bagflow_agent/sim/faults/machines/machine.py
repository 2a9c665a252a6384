"""Simulated agents that can crash, freeze, leave and run out of disk, and the mesh that they form."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bagflow_agent.core.effects import Effect, Fetch, MarkerNews, Prefetch, Ran, Start, Store, SwapMarker
from bagflow_agent.core.locality.bandwidth import BEYOND
from bagflow_agent.core.routing.locating import KeeperPaths
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.faults.machines.frames import spoiled
from bagflow_agent.sim.faults.machines.network import FaultyNetwork
from bagflow_agent.sim.faults.machines.runner import Barrier, FaultyRunner
from bagflow_agent.sim.faults.plans import SimulatedBag
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.machine import DiskEffect, Machine, World
from bagflow_agent.sim.scenario import AgentPlan
from bagflow_common.errors import BadMessage
from bagflow_common.tables import RttMatrix
from bagflow_proto.v1.agent_pb2 import OverlayKind
from bagflow_proto.v1.bag_pb2 import Blob, Data
from bagflow_proto.v1.peer_pb2 import Frame

FETCH_S = 0.2
# As in the daemon, a blob that arrived is kept this long although nothing names it yet.
BLOB_HOLD_S = 60.0
# In a Slurm job, results come this long after their slot is free.
RESULT_HOLD_S = 2.0
DISK_FULL = "the disk is full"


@dataclass(slots=True)
class SimulatedDisk:
    """What outlives a crash."""

    ledger: MemoryLedger
    blobs: dict[bytes, float] = field(default_factory=dict)  # each digest, and until when it is kept in any case
    values: set[bytes] = field(default_factory=set)  # the digests of calls' large values, which no ledger names
    is_lost: bool = False


class MeshObserver:
    """Is told what the machines do. This one ignores it all."""

    def stepped(self, machine: "FaultyMachine") -> None: ...
    def used_disk(self, machine: "FaultyMachine", effect: DiskEffect) -> None: ...
    def started(self, machine: "FaultyMachine", start: Start) -> None: ...
    def killed_by_task(self, machine: "FaultyMachine") -> None: ...
    def refused(self, error: BadMessage) -> None: ...


class FaultyMesh:
    """The machines, disks and bags of one story."""

    def __init__(
        self, matrix: RttMatrix, overlay: OverlayKind, bags: Sequence[SimulatedBag], seed: int, observer: MeshObserver
    ) -> None:
        self.rng, self.clock = random.Random(seed), Clock()
        self.network = FaultyNetwork(matrix, self.clock, self.rng)
        self.bags = {bag.spec.id: bag for bag in bags}
        self.world = World(self.clock, self.network, overlay, {bag.spec.id: bag.tasks for bag in bags})
        self.observer = observer
        self.machines: dict[str, FaultyMachine] = {}  # the latest of each name, dead or alive
        self.disks: list[SimulatedDisk] = []
        self.barriers: dict[int, Barrier] = {}
        self.is_directory_full = False  # the shared one
        self.holds_results = self.spoils_frames = False

    def set_directory_full(self, is_full: bool) -> None:
        self.is_directory_full = is_full

    def spoil_frames(self) -> None:
        self.spoils_frames = True

    def living(self) -> list["FaultyMachine"]:
        return [machine for machine in self.machines.values() if machine.is_alive]

    def in_reach_of(self, machine: "FaultyMachine") -> list["FaultyMachine"]:
        """The machine itself comes first."""
        others = (other for other in self.living() if other is not machine and self.network.connects(machine, other))
        return [machine, *others]

    def start(self, plan: AgentPlan, disk: SimulatedDisk | None = None) -> "FaultyMachine":
        """Start an agent, in place of any that has its name. It joins through the first two agents."""
        if (earlier := self.machines.get(plan.name)) is not None and earlier.is_alive:
            earlier.crash(resets_links=True)
        if disk is None or disk.is_lost:
            disk = SimulatedDisk(MemoryLedger(self.rng.randrange(1, 2**64), plan.tuning.batch_bytes))
            self.disks.append(disk)
        seeds = [other.address for other in itertools.islice(self.machines.values(), 2) if other is not earlier]
        self.machines[plan.name] = FaultyMachine(
            plan, self, disk, seeds, crashed=earlier is not None and not earlier.node.has_left
        )
        return self.machines[plan.name]


class FaultyMachine(Machine):
    """A machine that can be made to fail, with a content store and tasks that misbehave."""

    def __init__(
        self, plan: AgentPlan, mesh: FaultyMesh, disk: SimulatedDisk, seeds: Sequence[str], crashed: bool
    ) -> None:
        self.disk = disk
        self.is_alive = True
        self.is_frozen = self.is_disk_full = self._is_losing_outputs = False
        self.declined_at = -math.inf  # when it last had a reason not to be a copy
        self._mesh = mesh
        self._directory_free_at = -math.inf
        self._waiting_for_room: list[DiskEffect] = []
        super().__init__(plan, mesh.world, disk.ledger, seeds, mesh.rng.getrandbits(64), crashed)
        self.runner: FaultyRunner = FaultyRunner(plan, mesh.world, mesh.bags, mesh.barriers, self, mesh.rng, self._ran)
        self.keeper_paths = KeeperPaths(self.node)

    @property
    def gets_spoiled_frames(self) -> bool:
        return self._mesh.spoils_frames

    def crash(self, resets_links: bool) -> None:
        """A killed process resets its connections; a machine that loses power says nothing."""
        self.is_alive = False
        self._mesh.network.silent.add(self.id)
        self.runner.kill_all()
        for end in list(self.links.values()):
            end.open = False
            if resets_links:
                self._mesh.network.close(end, self._clock.now)

    def die_of(self, bag: SimulatedBag, task: int) -> None:
        if self.is_alive:
            # An agent can forget an unacknowledged task with each death, and the client then submits it anew.
            bag.record.deaths[task] += task <= bag.record.acknowledged
            self.crash(resets_links=True)
            self._mesh.observer.killed_by_task(self)

    def leave(self, grace_s: float) -> None:
        self.declined_at = self._clock.now
        self.post(0.0, self.node.leave, grace_s)

    def freeze(self) -> None:
        self.is_frozen = True
        self._mesh.network.silent.add(self.id)

    def thaw(self) -> None:
        if self.is_alive and self.is_frozen:
            self.is_frozen = False
            self._mesh.network.silent.discard(self.id)
            self._turn()

    def fill_disk(self) -> None:
        self.is_disk_full = True

    def stall_disk(self, seconds: float) -> None:
        self._disk_free_at = max(self._disk_free_at, self._clock.now + seconds)

    def stall_directory(self, seconds: float) -> None:
        self._directory_free_at = self._clock.now + seconds

    def free_disk(self) -> None:
        waiting, self._waiting_for_room, self.is_disk_full = self._waiting_for_room, [], False
        for effect in waiting:
            self._use_disk(effect)
        self._set_trouble("")

    def has_blobs(self, blobs: Sequence[Blob]) -> bool:
        return all(blob.digest in self.disk.blobs for blob in blobs)

    def put_blobs(self, blobs: Sequence[Blob], hold_s: float = BLOB_HOLD_S) -> None:
        if new := [(blob.digest, blob.size_bytes) for blob in blobs if blob.digest not in self.disk.blobs]:
            self.tell(self.node.stocked, new)
        self.disk.blobs.update((blob.digest, self._clock.now + hold_s) for blob in blobs)

    def set_losing_outputs(self, is_losing: bool) -> None:
        self._is_losing_outputs = is_losing

    def tidy_store(self) -> None:
        """As the daemon does, delete the blobs that nothing needs, and tell the node of outputs that are gone."""
        blobs, node = self.disk.blobs, self.node
        if gone := node.overdue_outputs() - blobs.keys():
            node.outputs_gone(gone)
        if due := {digest for digest, until in blobs.items() if until <= self._clock.now}:
            stored = {blob.digest for heads in self.disk.ledger.heads().values() for h in heads for blob in h.blobs}
            writes = [effect for effect in self._waiting_for_room if isinstance(effect, Store)]
            stored |= {blob.digest for write in writes for entry in write.entries for blob in entry.head.blobs}
            unneeded = sorted(due - stored - node.needed_blobs())
            for digest in unneeded:
                del blobs[digest]
            node.stocked([(digest, None) for digest in unneeded])

    def new_output(self, size_bytes: int) -> Blob:
        blob = Blob(digest=self._mesh.rng.randbytes(8), size_bytes=size_bytes)
        if not self._is_losing_outputs:
            self.put_blobs([blob], hold_s=2 * RESULT_HOLD_S)
        return blob

    def keep_value(self, value: Data) -> None:
        value.remote.holders.append(self.id)
        self._add_value(value.remote.blob)

    def fetch_value(self, blob: Blob) -> bool:
        """Returns whether some agent in reach had it."""
        if is_found := any(blob.digest in source.disk.values for source in self._mesh.in_reach_of(self)):
            self._add_value(blob)
        return is_found

    def drop_values(self, digests: Iterable[bytes]) -> None:
        if dropped := sorted(self.disk.values.intersection(digests)):
            self.disk.values.difference_update(dropped)
            self.tell(self.node.stocked, [(digest, None) for digest in dropped])

    def fetch(self, blobs: Sequence[Blob], then: Callable[[bool], None]) -> None:
        self._clock.call_at(self._clock.now + FETCH_S, self.tell, self._end_fetch, blobs, then)

    def post(self, cost_s: float, handler: Callable[..., None], *arguments: Any) -> None:
        if self.is_alive:
            super().post(cost_s, handler, *arguments)

    def receive(self, peer: int, frame: Frame, now: float) -> None:
        if not self._mesh.spoils_frames:
            return super().receive(peer, frame, now)
        # A lie can make routes circular, and reports that were doubled on every round would fill the memory.
        is_doubled = self._mesh.rng.random() < 0.3 and frame.ByteSize() < 2000
        for candidate in [spoiled(frame, self._mesh.rng), frame] if is_doubled else [frame]:
            try:
                super().receive(peer, candidate, now)
            except BadMessage as error:
                self._mesh.observer.refused(error)
        return None

    def _add_value(self, blob: Blob) -> None:
        if blob.digest not in self.disk.values:
            self.disk.values.add(blob.digest)
            self.tell(self.node.stocked, [(blob.digest, blob.size_bytes)])

    def _turn(self) -> None:
        if self.is_alive and not self.is_frozen:
            super()._turn()
            self._mesh.observer.stepped(self)
            if self.node.has_left:
                self.crash(resets_links=True)

    def _ran(self, news: Ran) -> None:
        if self._mesh.holds_results and news.ended and news.results and not news.lacked_room:
            self._clock.call_at(self._clock.now + RESULT_HOLD_S, super()._ran, Ran(news.run, news.results))
            news = replace(news, results=[], ended=False, vacated=True)
        super()._ran(news)

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Fetch():
                self.fetch(effect.blobs, partial(self.node.fetched, effect.bag, effect.ticket))
            case Prefetch():
                self.fetch(effect.blobs, lambda ok: None)
            case SwapMarker() if self._clock.now < self._directory_free_at:
                self._clock.call_at(self._directory_free_at, self.tell, self._perform, effect)
            case SwapMarker() if self._mesh.is_directory_full and self.plan.name not in self._world.outsiders:
                self.post(0.0, self.node.marker_swapped, effect, MarkerNews(trouble=DISK_FULL))
            case _:
                if isinstance(effect, Start):
                    self._mesh.observer.started(self, effect)
                super()._perform(effect)

    def _end_fetch(self, blobs: Sequence[Blob], then: Callable[[bool], None]) -> None:
        sources = self._mesh.in_reach_of(self)
        for blob in blobs:
            with contextlib.suppress(StopIteration):
                source = next(source for source in sources if blob.digest in source.disk.blobs)
                self.put_blobs([blob])
                if source is not self:
                    self.node.transferred(source.id if source.id in self.links else BEYOND, blob.size_bytes, FETCH_S)
        then(self.has_blobs(blobs))

    def _use_disk(self, effect: DiskEffect) -> None:
        if not self.is_alive:
            return
        if self.is_disk_full and (self._waiting_for_room or isinstance(effect, Store)):
            self._waiting_for_room.append(effect)
            self._set_trouble(DISK_FULL)
        else:
            super()._use_disk(effect)
            self._mesh.observer.used_disk(self, effect)

    def _set_trouble(self, trouble: str) -> None:
        self.declined_at = self._clock.now
        self.tell(self.node.set_storage_trouble, trouble)
