"""One simulated agent: a real node, driven as the daemon drives it."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bagflow_agent.core.effects import (
    CheckDirectory,
    Effect,
    Erase,
    Fetch,
    FindPort,
    FreeResources,
    MarkerNews,
    Notice,
    Prefetch,
    Ran,
    ReadEntries,
    ReadTasks,
    ReadValues,
    Renew,
    Send,
    Start,
    Stop,
    Store,
    SwapMarker,
)
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.locality.values import stored_values
from bagflow_agent.core.node import Node
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.sim.clock import Clock
from bagflow_agent.sim.files import FileTransfers
from bagflow_agent.sim.ledger import MemoryLedger
from bagflow_agent.sim.network import MESSAGE_S, LinkEnd, Network
from bagflow_agent.sim.runner import Execution, SimulatedRunner
from bagflow_agent.sim.scenario import AgentPlan, TaskPlan
from bagflow_overlay.actions import Close, Dial, RttProbe
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Blob
from bagflow_proto.v1.peer_pb2 import Frame

# The standard deviation of the speed benchmark's logarithm. A guess.
BENCHMARK_NOISE = 0.1
# One synced SQLite commit, as measured on a local SSD.
COMMIT_S = 0.0005
# The daemon's timers are no finer than this.
TIMER_S = 0.001

DiskEffect = Store | Erase | ReadTasks | ReadValues | ReadEntries


@dataclass(slots=True)
class World:
    """What all simulated agents share."""

    clock: Clock
    network: Network
    overlay: OverlayKind
    tasks: Mapping[str, Sequence[TaskPlan]]  # by bag
    on_store: Callable[["Machine", Store, float], None] = lambda machine, store, now: None
    is_solitary: bool = False  # the mesh has only ever had one agent
    steps_per_check: int = 1  # of each node's invariants
    stories: Stories = field(default_factory=Stories)
    executions: list[Execution] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    markers: dict[str, str] = field(default_factory=dict)  # each bag's token, in the shared directory
    outsiders: set[str] = field(default_factory=set)  # the agents that do not share that directory
    files: FileTransfers | None = None  # None if no task has inputs or outputs


class Machine:
    """Drives one node. Events queue up while it is busy with messages, and are then handled before one step."""

    def __init__(
        self,
        plan: AgentPlan,
        world: World,
        ledger: MemoryLedger,
        seeds: Sequence[str],
        seed: int,
        crashed: bool = False,
    ) -> None:
        rng = random.Random(seed)
        self.plan = plan
        self.id = rng.randrange(1, 2**64)
        self.address = f"{plan.name}:7420"
        self.links: dict[int, LinkEnd] = {}
        me = AgentInfo(
            id=self.id,
            name=plan.name,
            addresses=[self.address] if plan.listens else [],
            host=plan.name,
            ledger=ledger.id,
            slots=plan.slots,
            memory_bytes=plan.memory_bytes,
            gpus=plan.gpus,
            resources=plan.resources,
            labels=plan.labels,
            python=plan.python,
            short_lived=plan.lifetime_s is not None,
            speed=(plan.benchmark or plan.speed) * rng.lognormvariate(0, BENCHMARK_NOISE),
        )
        self.node = Node(
            me,
            seeds=seeds,
            overlay=world.overlay,
            rng=rng,
            now=world.clock.now,
            stored=ledger.heads(),
            forgotten=ledger.forgotten,
            alone=world.is_solitary,
            crashed=crashed,
            ends_at=None if plan.lifetime_s is None else world.clock.now + plan.lifetime_s,
            tuning=plan.tuning,
            stories=world.stories,
        )
        self.runner = SimulatedRunner(plan, world.tasks, world.clock, world.executions, self._ran)
        self._world = world
        self._clock = world.clock
        self._ledger = ledger
        self._events: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._steps = 0
        self._owed_s = 0.0
        self._free_at = self._disk_free_at = world.clock.now
        self._alarm_at = math.inf
        if plan.listens:
            world.network.listeners[self.address] = self
        self.tell(self.node.sensed, plan.load)

    def post(self, cost_s: float, handler: Callable[..., None], *arguments: Any) -> None:
        """Have `handler(*arguments, now)` called in this agent's next turn."""
        if not self._events:
            self._clock.call_at(max(self._clock.now, self._free_at), self._turn)
        self._events.append((handler, arguments))
        self._owed_s += cost_s

    def tell(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Like `post`, for a handler that takes no time."""
        self.post(0.0, lambda now: handler(*arguments))

    def receive(self, peer: int, frame: Frame, now: float) -> None:
        self.node.receive(peer, frame, now)

    def _ran(self, news: Ran) -> None:
        if files := self._world.files:
            for result in news.results:
                if result.state == TASK_STATE_SUCCEEDED:
                    files.add_value(self, result)
        self.post(0.0, self.node.ran, news)

    def _ring(self, at: float) -> None:
        if at == self._alarm_at:
            self._alarm_at = math.inf
            if self.node.wake_at <= at:
                self.post(0.0, lambda now: None)
            else:
                self._set_alarm()

    def _set_alarm(self) -> None:
        at = max(self.node.wake_at, self._free_at + TIMER_S)
        if at < self._alarm_at:
            self._alarm_at = at
            self._clock.call_at(at, self._ring, at)

    def _turn(self) -> None:
        events, self._events = self._events, []
        self._free_at = now = max(self._clock.now, self._free_at) + self._owed_s
        self._owed_s = 0.0
        for handler, arguments in events:
            handler(*arguments, now)
        for effect in self.node.step(now):
            self._perform(effect)
        self._steps += 1
        if self._steps % self._world.steps_per_check == 0:
            self.node.check_invariants()
        self._set_alarm()

    def _perform(self, effect: Effect) -> None:
        network, files = self._world.network, self._world.files
        match effect:
            case Send():
                if end := self.links.get(effect.peer):
                    network.send(end, effect.frame, effect.bulk, self._spend_message())
            case Start():
                self.runner.start(effect, self._fetch(_needed_by(effect) if files else ()))
            case Prefetch():
                self._fetch(effect.blobs)
            case Renew():
                self.runner.renew(effect)
            case Stop():
                self.runner.stop(effect.run)
            case Dial():
                network.dial(self, effect, self._spend_message())
            case RttProbe():
                network.probe(self, effect, self._spend_message())
            case Close():
                if end := self.links.get(effect.peer):
                    network.close(end, self._spend_message())
            case Fetch():
                fetched_at = self._fetch(effect.blobs)
                self._clock.call_at(fetched_at, self.tell, self.node.fetched, effect.bag, effect.ticket, True)
            case CheckDirectory():
                self.tell(self.node.directory_checked, effect.bag, self.plan.name not in self._world.outsiders)
            case SwapMarker() if self.plan.name in self._world.outsiders:
                self.post(0.0, self.node.marker_swapped, effect, MarkerNews(trouble="not shared", is_unusable=True))
            case SwapMarker():
                markers = self._world.markers
                if markers.setdefault(effect.bag, "") == effect.old:
                    markers[effect.bag] = effect.new
                self.post(0.0, self.node.marker_swapped, effect, MarkerNews(markers[effect.bag]))
            case FindPort():
                self.tell(self.node.port_found, effect.gang, 1)
            case FreeResources():
                pass  # simulated tasks have no warm workers
            case Notice():
                self._world.notices.append(f"{self.plan.name}: {effect.text}")
            case _:
                self._queue_for_disk(effect)

    def _fetch(self, blobs: Sequence[Blob]) -> float:
        files = self._world.files
        return max(self._free_at, files.fetch(self, blobs)) if files else self._free_at

    def _spend_message(self) -> float:
        self._free_at += MESSAGE_S
        return self._free_at

    def _queue_for_disk(self, effect: DiskEffect) -> None:
        now = self._free_at
        self._disk_free_at = max(self._disk_free_at, now)
        if isinstance(effect, Store):
            self._world.on_store(self, effect, now)
            # Writes that wait for the disk share the next commit.
            if self._disk_free_at <= now + COMMIT_S:
                self._disk_free_at += COMMIT_S
        self._clock.call_at(self._disk_free_at, self._use_disk, effect)

    def _use_disk(self, effect: DiskEffect) -> None:
        ledger, node = self._ledger, self.node
        match effect:
            case Store():
                ledger.store(effect.bag, effect.entries)
                self.tell(node.stored, effect.bag, effect.version)
            case Erase():
                ledger.erase(effect.bag, effect.forgotten)
            case ReadTasks():
                self.tell(node.tasks_read, effect.bag, ledger.read_tasks(effect.bag, effect.numbers))
            case ReadValues():
                self.tell(node.values_read, effect.bag, ledger.read_values(effect.bag, effect.numbers))
            case ReadEntries():
                self.tell(node.entries_read, effect.bag, effect.peer, ledger.read_entries(effect.bag, effect.after))


def _needed_by(start: Start) -> list[Blob]:
    return [*blobs_of(start.tasks, spec=start.spec), *(blob for task in start.tasks for blob in stored_values(task))]
