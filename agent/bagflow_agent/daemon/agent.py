"""An agent's life: it describes itself, runs a node until that ends, and remembers its mesh."""

import asyncio
import contextlib
import enum
import logging
import os
import random
import socket
import sys
import time
from typing import Any

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net import addresses
from bagflow_agent.daemon.net.dialling import overlay_name
from bagflow_agent.daemon.process.leaving import Leaving, handover_margin_s
from bagflow_agent.daemon.process.sensors import LoadSensor, measure_speed
from bagflow_agent.daemon.wiring import AgentProcess, Parts, running_parts
from bagflow_agent.execution.allowance import usable_slots
from bagflow_agent.storage.ledger import Ledger
from bagflow_common.known_mesh import KnownMesh
from bagflow_common.security import tls
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind

log = logging.getLogger(__name__)

_SENSE_EVERY_S = 2.0
_SENSING_SHARE = 0.002  # of a core; on a machine with many processes, samples become rarer
_RAREST_SENSING_S = 30.0
_REMEMBER_EVERY_S = 1.0


class StopReason(enum.Enum):
    """Why `Agent.serve` returned."""

    LEFT = enum.auto()
    REFUSED = enum.auto()
    LEDGER_DAMAGED = enum.auto()


class Agent:
    """Runs one node at a time. Its address, lifetime and known peers last from one node to the next."""

    def __init__(self, process: AgentProcess, leaving: Leaving, started_at: float, is_temporary: bool) -> None:
        self._process, self._leaving, self._is_temporary = process, leaving, is_temporary
        self._settings = settings = process.settings
        self._known = KnownMesh() if is_temporary else KnownMesh.load(process.state_dir, settings.join)
        self._listening: str | None = None
        self._has_served = False
        self._running_mark = process.state_dir / "running"  # outlasts only an agent that did not stop in order
        self._tasks_end_at: float | None = None
        self._margin_s = 0.0
        if limits_s := [each for each in (settings.lifetime_s, process.allowance.lifetime_s) if each is not None]:
            self._margin_s = handover_margin_s(min(limits_s))
            self._tasks_end_at = started_at + min(limits_s) - self._margin_s

    async def serve(self) -> StopReason:
        """Raises BadInput if the agent cannot start."""
        server = None if self._settings.no_listen else tls.new_server()
        if server:
            self._listening = addresses.listen(server, self._listening or self._settings.listen, self._process.key)
        ledger = Ledger(self._process.state_dir, disposable=self._settings.disposable)
        async with running_parts(self._process, self._new_node(ledger), ledger, server) as parts:
            with contextlib.suppress(OSError):  # an agent must start on a full disk too
                self._running_mark.touch(0o600)
            with self._leaving.directing(parts.node, parts.steps, parts.runner):
                if not self._has_served:
                    self._has_served = True
                    self._announce(parts.node.me)
                reason = await self._watch(parts)
        with contextlib.suppress(OSError):
            self._running_mark.unlink()
        return reason

    def _new_node(self, ledger: Ledger) -> Node:
        settings, known = self._settings, self._known
        stored, forgotten = ledger.load()
        # An agent that joins leaves the overlay unspecified, and adopts its first neighbour's.
        overlay = settings.overlay or ("unspecified" if settings.join else known.overlay or "decentralized")
        return Node(
            self._describe(ledger.ledger_id),
            seeds=list(dict.fromkeys(settings.join + known.addresses)),
            overlay=getattr(OverlayKind, f"OVERLAY_KIND_{overlay.upper()}"),
            rng=random.Random(),
            now=time.monotonic(),
            unix_offset_s=time.time() - time.monotonic(),
            stored=stored,
            forgotten=forgotten,
            alone=settings.alone or known.is_solitary,
            crashed=self._running_mark.exists(),
            ends_at=self._tasks_end_at,
        )

    def _describe(self, ledger_id: int) -> AgentInfo:
        settings, allowance = self._settings, self._process.allowance
        wanted = allowance.cores if settings.slots is None else settings.slots
        if (slots := usable_slots(wanted)) < wanted:
            log.warning(
                "running %d tasks at once, not %d, because of the limit on open files (ulimit -n)", slots, wanted
            )
        host = socket.gethostname()
        return AgentInfo(
            id=random.SystemRandom().randrange(1, 2**64),
            # Cloned machines share a host name. The ledger's id tells them apart, and lasts through a restart.
            name=settings.name or f"{host.partition('.')[0]}-{ledger_id % 16**6:06x}",
            addresses=addresses.advertised(settings, self._listening),
            host=host,
            ledger=ledger_id,
            slots=slots,
            memory_bytes=allowance.memory_bytes,
            gpus=len(allowance.gpu_ids),
            resources=settings.resources,
            labels=settings.labels,
            speed=measure_speed(),
            short_lived=self._tasks_end_at is not None or settings.idle_exit_s is not None,
            python=f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}",
            # A temporary agent has its client's version, and looking that up would add a tenth to the start-up.
            version="" if self._is_temporary else _installed_version(),
        )

    def _announce(self, me: AgentInfo) -> None:
        if self._listening:
            with contextlib.suppress(OSError):  # standard output may be closed
                os.write(1, f"listening on {self._listening}\n".encode())
        log.info("agent %s has %d slots, and keeps its state in %s", me.name, me.slots, self._process.state_dir)
        if me.addresses:
            log.info("others can join it at %s", ", ".join(me.addresses))

    async def _watch(self, parts: Parts) -> StopReason:
        leaving = self._leaving
        jobs = [_sense(parts, self._process.allowance.cores), self._keep_remembering(parts)]
        if self._tasks_end_at is not None:
            jobs.append(leaving.watch_lifetime(self._tasks_end_at, self._margin_s))
        if self._settings.idle_exit_s is not None:
            jobs.append(leaving.watch_idleness(lambda: _last_busy_at(parts), self._settings.idle_exit_s))
        background = [asyncio.create_task(job) for job in jobs]
        for task in background:
            task.add_done_callback(_log_failure)
        events = (leaving.is_overdue, parts.joining.refused, parts.ledger_damaged)
        endings: list[asyncio.Future[Any]] = [asyncio.create_task(event.wait()) for event in events]
        await asyncio.wait([parts.driving, *endings], return_when=asyncio.FIRST_COMPLETED)
        for waiting in background + endings:
            waiting.cancel()
        await self._remember(parts)
        if parts.driving.done():
            parts.driving.result()
        elif parts.joining.refused.is_set():
            return StopReason.REFUSED
        elif not leaving.has_begun:
            return StopReason.LEDGER_DAMAGED
        return StopReason.LEFT

    async def _keep_remembering(self, parts: Parts) -> None:
        while True:
            await self._remember(parts)
            await asyncio.sleep(_REMEMBER_EVERY_S)

    async def _remember(self, parts: Parts) -> None:
        """Keeps the last addresses when all other agents have gone, since they may come back."""
        overlay, old = parts.node.overlay, self._known
        self._known = KnownMesh(
            old.seeds,
            sorted(overlay.known_addresses()) or old.addresses,
            overlay_name(overlay.kind) if overlay.kind else old.overlay,
            is_solitary=not parts.joining.has_joined and (old.is_solitary or not parts.node.replicas),
        )
        if self._known != old and not self._is_temporary:
            await asyncio.to_thread(self._known.save, self._process.state_dir)


def _installed_version() -> str:
    from importlib.metadata import version

    return version("bagflow")


def _log_failure(job: asyncio.Task[None]) -> None:
    if not job.cancelled() and (error := job.exception()):
        log.error("a background job failed, and the agent carries on without it", exc_info=error)


def _last_busy_at(parts: Parts) -> float:
    return time.monotonic() if parts.node.busy else parts.run_events.last_at


async def _sense(parts: Parts, cores: int) -> None:
    await asyncio.sleep(_SENSE_EVERY_S / 4)  # starting up is no fair sample, and a short run needs none
    sensor = await asyncio.to_thread(LoadSensor, cores)
    while True:
        since = time.monotonic()
        await asyncio.sleep(min(max(_SENSE_EVERY_S, sensor.cost_s / _SENSING_SHARE), _RAREST_SENSING_S))
        parts.node.sensed(await asyncio.to_thread(sensor.sample, has_tasks=_last_busy_at(parts) > since))
        parts.steps.request()
