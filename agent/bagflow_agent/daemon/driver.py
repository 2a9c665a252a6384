"""Feeds events to a node, performs its effects and keeps its one timer. It decides nothing."""

import asyncio
import functools
import logging
import math
import time
from typing import TYPE_CHECKING

from bagflow_agent.core.effects import (
    CheckDirectory,
    Effect,
    FindPort,
    FreeResources,
    MarkerNews,
    Notice,
    Ran,
    Renew,
    Send,
    Start,
    Stop,
    SwapMarker,
)
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.dialling import DialError
from bagflow_agent.daemon.room import RoomWatch
from bagflow_agent.execution.leases.marker import swap_marker
from bagflow_agent.execution.mpi.ranks import free_port
from bagflow_common.files.directories import shared_directory
from bagflow_overlay.actions import Close, Dial, Probe
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind
from bagflow_proto.v1.peer_pb2 import Frame
from bagflow_proto.v1.relay_pb2 import Relayed

if TYPE_CHECKING:
    from bagflow_agent.daemon.net.joining import Joining
    from bagflow_agent.daemon.net.links import Links
    from bagflow_agent.daemon.net.relay import Relay
    from bagflow_agent.daemon.store.storekeeper import Storekeeper
    from bagflow_agent.execution.runner import Runner

log = logging.getLogger(__name__)

_LONGEST_SLEEP_S = 60.0  # a node with nothing due asks to wake at infinity


class Driver:
    # These need the driver to be built, so they are set afterwards, and before `start`.
    links: "Links"
    relay: "Relay"
    storekeeper: "Storekeeper"
    runner: "Runner"
    joining: "Joining"

    now = staticmethod(time.monotonic)

    def __init__(self, node: Node) -> None:
        self.node = node
        self.last_ran_at = -math.inf
        self._loop = asyncio.get_running_loop()
        # Done when the node has left, or with the exception of a step that failed.
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._is_running = self._is_poked = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._bag_of_run: dict[int, str] = {}
        self._stepped = asyncio.Event()

    def start(self) -> None:
        self.room = RoomWatch(self.storekeeper.ledger.path.parent)
        self._is_running = True
        self.poke()

    def stop(self) -> None:
        self._is_running = False
        if self._timer:
            self._timer.cancel()

    def poke(self) -> None:
        """Step once this turn of the loop has brought in all its events."""
        if not self._is_poked:
            self._is_poked = True
            self._loop.call_soon(self._step)

    async def stepped(self) -> None:
        await self._stepped.wait()

    def _step(self) -> None:
        self._is_poked = False
        if not self._is_running:
            return
        try:
            now = self.now()
            self.node.unix_offset_s = time.time() - now
            if changes := self.storekeeper.transfers.blobs.changes:
                self.node.stocked([changes.popleft() for _ in range(len(changes))])
            for effect in self.node.step(now):
                self._perform(effect)
        except Exception as error:
            # Its state can no longer be trusted, and the mesh is built to survive an agent's death.
            self.stop()
            self.ended.set_exception(error)
            return
        self._stepped.set()
        self._stepped.clear()
        if self.node.has_left:
            self.stop()
            self.ended.set_result(None)
        elif self.node.wake_at < self._timer_at:
            self._set_timer(min(self.node.wake_at, now + _LONGEST_SLEEP_S))

    def _set_timer(self, wake_at: float) -> None:
        """The timer only moves forward by firing, which is cheaper than resetting it at every step."""
        if self._timer:
            self._timer.cancel()
        # uvloop rounds to milliseconds, and would spin through a wait that it rounded to none.
        wait_ms = math.ceil(max(0.0, wake_at - self.now()) * 1000)
        self._timer, self._timer_at = self._loop.call_later(wait_ms / 1000, self._wake), wake_at

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.poke()

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Send():
                self.links.send(effect.peer, effect.frame, bulk=effect.bulk)
            case Start() if why := self.room.refusal():
                tasks = [task.number for task in effect.tasks]
                refusal = Ran(effect.run, unstarted=tasks, unfit=why, may_wait=True, is_disk_full=True)
                self._loop.call_soon(self.ran, refusal)
            case Start():
                if effect.spec.HasField("command"):
                    self._bag_of_run[effect.run] = effect.spec.id
                self.runner.start(effect)
            case Renew():
                self.runner.renew(effect)
            case Stop():
                self.runner.stop(effect)
            case FreeResources():
                self.runner.release(effect.bag)
            case Dial():
                self.links.dial(effect)
            case Probe():
                self.links.probe(effect)
            case Close():
                self.links.close(effect.peer)
                self.relay.link_down(effect.peer)
            case CheckDirectory():
                looking = self._loop.run_in_executor(None, shared_directory, effect.directory)
                looking.add_done_callback(functools.partial(self._directory_checked, effect.bag))
            case SwapMarker():
                swapping = self._loop.run_in_executor(None, swap_marker, effect)
                swapping.add_done_callback(functools.partial(self._marker_swapped, effect))
            case FindPort():
                self.node.port_found(effect.gang, free_port())
                self.poke()
            case Notice():
                log.info("%s", effect.text)
            case _:
                self.storekeeper.perform(effect)

    def _directory_checked(self, bag: str, looking: asyncio.Future[bytes | None]) -> None:
        if not looking.cancelled():
            self.node.directory_checked(bag, looking.result() is not None)
            self.poke()

    def _marker_swapped(self, swap: SwapMarker, swapping: asyncio.Future[MarkerNews]) -> None:
        if not swapping.cancelled():
            self.node.marker_swapped(swap, swapping.result(), self.now())
            self.poke()

    def ran(self, news: Ran) -> None:
        self.last_ran_at = self.now()
        if bag := self._bag_of_run.pop(news.run, "") if news.ended else self._bag_of_run.get(news.run):
            self.storekeeper.collector.cache_files(bag, news.results)
        self.room.review(news)
        self.node.ran(news, self.last_ran_at)
        self.poke()

    # What the links report

    @property
    def overlay_kind(self) -> OverlayKind:
        return self.node.overlay.kind

    @overlay_kind.setter
    def overlay_kind(self, kind: OverlayKind) -> None:
        self.node.overlay.adopt(kind)

    def link_up(self, peer: AgentInfo, dial: Dial | None, rtt_s: float) -> None:
        self.node.link_up(peer, dial, rtt_s, self.now())
        self.joining.linked(peer, dial)
        self.poke()

    def link_down(self, peer_id: int) -> None:
        if neighbour := self.node.overlay.neighbours.get(peer_id):
            log.info("lost the link to %s", neighbour.info.name)
        self.node.link_down(peer_id, self.now())
        self.relay.link_down(peer_id)
        self.poke()

    def dial_failed(self, dial: Dial, reached: int, error: DialError | None) -> None:
        if reached == self.node.me.id and self.joining.is_seed(dial):
            # One command line for every machine: this is the agent that the others join.
            self.links.adopt(OverlayKind.OVERLAY_KIND_DECENTRALIZED)
        elif error:
            self.joining.failed(dial, error)
        self.node.dial_failed(dial, reached, self.now())
        self.poke()

    def probed(self, probe: Probe, rtt_s: float | None) -> None:
        self.node.probed(probe, rtt_s, self.now())
        self.poke()

    def receive(self, peer_id: int, frames: list[Frame], relayed: list[Relayed]) -> None:
        now = self.now()
        if frames:
            self.poke()
        else:
            self.node.overlay.heard(peer_id, now)
        for frame in frames:
            self.node.receive(peer_id, frame, now)
        for message in relayed:
            self.relay.receive(peer_id, message)
