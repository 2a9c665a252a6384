"""Steps a node, performs its effects and keeps its one timer. It decides nothing."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from bagflow_agent.core.effects import (
    CheckDirectory,
    Effect,
    Fetch,
    FindPort,
    FreeResources,
    MarkerNews,
    Notice,
    Prefetch,
    Renew,
    Send,
    Start,
    Stop,
    SwapMarker,
)
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.driving.run_events import RunEvents
from bagflow_agent.daemon.net.lanes import OpenLinks
from bagflow_agent.daemon.net.links import Linker
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.fetcher import Fetcher
from bagflow_agent.daemon.store.ledger_worker import LedgerWorker
from bagflow_agent.execution.leases.marker import swap_marker
from bagflow_agent.execution.mpi.ranks import free_port
from bagflow_agent.execution.runner import Runner
from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.files.directories import shared_directory
from bagflow_overlay.actions import Close, Dial, RttProbe

log = logging.getLogger(__name__)

_LONGEST_SLEEP_S = 60.0  # a node with nothing due asks to wake at infinity


@dataclass(slots=True)
class Driver:
    """The only part that steps the node. It hands each effect to the part that performs it."""

    node: Node
    steps: Steps
    links: OpenLinks
    linker: Linker
    relay: Relay
    blobs: BlobStore
    ledger_worker: LedgerWorker
    fetcher: Fetcher
    runner: Runner
    run_events: RunEvents
    _timer: asyncio.TimerHandle | None = None
    _timer_at: float = math.inf

    async def run(self, must_stay: Callable[[], bool]) -> None:
        """Until the node has left. A step that raises ends the agent, since its state can no longer be trusted."""
        node, changes = self.node, self.blobs.changes
        self.steps.request()
        while not node.has_left or must_stay():
            await self.steps.next_request()
            now = time.monotonic()
            node.set_unix_offset(time.time() - now)
            if changes:
                node.stocked([changes.popleft() for _ in range(len(changes))])
            for effect in node.step(now):
                self._perform(effect)
            self.steps.taken(node.changed_bags)
            if node.wake_at < self._timer_at:
                self._set_timer(min(node.wake_at, now + _LONGEST_SLEEP_S))

    def _set_timer(self, wake_at: float) -> None:
        """The timer is never put off. Letting it fire early is cheaper than resetting it at every step."""
        if self._timer:
            self._timer.cancel()
        # uvloop rounds to milliseconds, and would spin through a wait that it rounded to none.
        wait_ms = math.ceil(max(0.0, wake_at - time.monotonic()) * 1000)
        self._timer, self._timer_at = asyncio.get_running_loop().call_later(wait_ms / 1000, self._wake), wake_at

    def _wake(self) -> None:
        self._timer, self._timer_at = None, math.inf
        self.steps.request()

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Send():
                self.links.send(effect.peer, effect.frame, bulk=effect.bulk)
            case Start():
                if self.run_events.admit(effect):
                    self.runner.start(effect)
            case Renew():
                self.runner.renew(effect)
            case Stop():
                self.runner.stop(effect)
            case FreeResources():
                self.runner.free(effect.bag)
            case Dial():
                self.linker.dial(effect)
            case RttProbe():
                self.linker.probe(effect)
            case Close():
                self.links.close(effect.peer)
                self.relay.link_down(effect.peer)
            case CheckDirectory():
                looking = asyncio.get_running_loop().run_in_executor(None, shared_directory, effect.directory)
                looking.add_done_callback(functools.partial(self._directory_checked, effect.bag))
            case SwapMarker():
                swapping = asyncio.get_running_loop().run_in_executor(None, swap_marker, effect)
                swapping.add_done_callback(functools.partial(self._marker_swapped, effect))
            case FindPort():
                self.node.port_found(effect.gang, free_port())
                self.steps.request()
            case Notice():
                log.info("%s", effect.text)
            case Fetch() | Prefetch():
                self.fetcher.perform(effect)
            case _:
                self.ledger_worker.perform(effect)

    def _directory_checked(self, bag: str, looking: asyncio.Future[bytes | None]) -> None:
        if not looking.cancelled():
            self.node.directory_checked(bag, looking.result() is not None)
            self.steps.request()

    def _marker_swapped(self, swap: SwapMarker, swapping: asyncio.Future[MarkerNews]) -> None:
        if not swapping.cancelled():
            self.node.marker_swapped(swap, swapping.result(), time.monotonic())
            self.steps.request()
