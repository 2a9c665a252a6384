"""One incarnation of an agent: its parts wired together, served, and shut down in order."""

import asyncio
import contextlib
import enum
import logging
import os
import random
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bagflow_agent.core.effects import Ran
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.api.service import MeshService
from bagflow_agent.daemon.driver import Driver
from bagflow_agent.daemon.files.homes import MeshHomes
from bagflow_agent.daemon.leaving import Leaving, handover_margin_s
from bagflow_agent.daemon.locator import Locator
from bagflow_agent.daemon.net import addresses
from bagflow_agent.daemon.net.dialling import overlay_name
from bagflow_agent.daemon.net.joining import Joining
from bagflow_agent.daemon.net.links import Links
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.sensors import LoadSensor, measure_speed
from bagflow_agent.daemon.state import Memory
from bagflow_agent.daemon.store.storekeeper import Storekeeper
from bagflow_agent.execution.allowance import Allowance, usable_slots
from bagflow_agent.execution.runner import Runner
from bagflow_agent.storage.blobs import BlobStore
from bagflow_agent.storage.ledger import Ledger
from bagflow_common.security import tls
from bagflow_common.security.keys import Secret
from bagflow_common.settings import AgentSettings
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind
from bagflow_proto.v1.client_pb2_grpc import add_MeshServicer_to_server

log = logging.getLogger(__name__)

_SENSE_EVERY_S = 2.0
_SENSING_SHARE = 0.002  # of a core; on a machine with many processes, samples become rarer
_RAREST_SENSING_S = 30.0
_REMEMBER_EVERY_S = 1.0


class Outcome(enum.Enum):
    LEFT = enum.auto()
    REFUSED = enum.auto()
    LEDGER_DAMAGED = enum.auto()


@dataclass(slots=True)
class Premises:
    """What stays the same from one incarnation to the next."""

    settings: AgentSettings
    key: Secret
    state_dir: Path
    allowance: Allowance
    delay_s: Callable[[AgentInfo], float]
    leaving: Leaving
    started_at: float
    is_temporary: bool
    memory: Memory
    listening: str | None = None
    has_served: bool = False

    @property
    def lifetime_s(self) -> float | None:
        limits_s = (self.settings.lifetime_s, self.allowance.lifetime_s)
        return min((limit_s for limit_s in limits_s if limit_s is not None), default=None)


async def serve(premises: Premises) -> Outcome:
    """Raises BadInput if the agent cannot start."""
    settings, leaving = premises.settings, premises.leaving
    # Leaves in reverse order: sessions, links and the server, tasks, and last the ledger.
    async with contextlib.AsyncExitStack() as stack:
        server = None if settings.no_listen else tls.new_server()
        if server:
            premises.listening = addresses.listen(server, premises.listening or settings.listen, premises.key)
        ledger = Ledger(premises.state_dir, disposable=settings.disposable)
        node = _new_node(premises, ledger)
        driver = Driver(node)
        driver.joining = Joining(settings.join)
        driver.links = Links(node.me, premises.key, driver, premises.delay_s)
        driver.relay = Relay(driver, driver.links)
        blobs = BlobStore(premises.state_dir / "blobs", disposable=settings.disposable)
        driver.storekeeper = Storekeeper(driver, ledger, blobs, driver.relay)
        stack.push_async_callback(driver.storekeeper.close)
        stack.push_async_callback(driver.relay.close)
        locator = Locator(driver.node, driver.now, driver.relay)
        homes = MeshHomes(driver, driver.storekeeper, driver.relay, locator)
        ran = await _watch(settings, driver, stack)
        driver.runner = Runner(
            node.me.name,
            premises.state_dir / "work",
            blobs,
            premises.allowance,
            driver.storekeeper.fetch,
            ran,
            is_in_slurm_job="SLURM_JOB_ID" in os.environ,
            homes=homes,
        )
        driver.storekeeper.collector.held_results = driver.runner.held_results
        await driver.runner.open()
        stack.push_async_callback(driver.runner.close)
        service = MeshService(driver, driver.storekeeper, driver.relay, locator, homes)
        if server:
            add_MeshServicer_to_server(service, server)
            driver.links.serve_on(server)
            await server.start()
            stack.push_async_callback(server.stop, None)
        stack.push_async_callback(lambda: driver.links.stop(drain=node.has_left))
        stack.push_async_callback(service.close)
        stack.callback(driver.stop)
        stack.callback(leaving.attach, None)
        leaving.attach(driver)
        driver.start()
        if not premises.has_served:
            premises.has_served = True
            _announce(premises, node.me)
        return await _run(premises, driver)


async def _watch(settings: AgentSettings, driver: Driver, stack: contextlib.AsyncExitStack) -> Callable[[Ran], None]:
    """Starts what --metrics and --mqtt ask for, and returns where the runner should report."""
    if not (settings.metrics or settings.mqtt):
        return driver.ran
    from bagflow_agent.daemon.monitoring.snapshot import Observer

    observer = Observer(driver)
    if settings.metrics:
        from bagflow_agent.daemon.monitoring.metrics import serving_metrics

        await stack.enter_async_context(serving_metrics(settings.metrics, observer))
    if settings.mqtt:
        from bagflow_agent.daemon.monitoring.mqtt import publishing

        await stack.enter_async_context(publishing(settings.mqtt, settings, observer))
    return observer.ran


def _new_node(premises: Premises, ledger: Ledger) -> Node:
    settings, lifetime_s = premises.settings, premises.lifetime_s
    stored, forgotten = ledger.load()
    me = _describe(premises, ledger.ledger_id)
    # A joiner leaves it open, and adopts what its first neighbour has.
    overlay = settings.overlay or ("unspecified" if settings.join else premises.memory.overlay or "decentralized")
    return Node(
        me,
        seeds=list(dict.fromkeys(settings.join + premises.memory.addresses)),
        overlay=getattr(OverlayKind, f"OVERLAY_KIND_{overlay.upper()}"),
        rng=random.Random(),
        now=Driver.now(),
        unix_offset_s=time.time() - Driver.now(),
        stored=stored,
        forgotten=forgotten,
        alone=settings.alone or premises.memory.is_solitary,
        ends_at=None if lifetime_s is None else premises.started_at + lifetime_s - handover_margin_s(lifetime_s),
    )


def _describe(premises: Premises, ledger_id: int) -> AgentInfo:
    settings, allowance = premises.settings, premises.allowance
    wanted = allowance.cores if settings.slots is None else settings.slots
    if (slots := usable_slots(wanted)) < wanted:
        log.warning("running %d tasks at once, not %d, because of the limit on open files (ulimit -n)", slots, wanted)
    host = socket.gethostname()
    return AgentInfo(
        id=random.SystemRandom().randrange(1, 2**64),
        # Cloned machines share a host name. The ledger's id tells them apart, and lasts through a restart.
        name=settings.name or f"{host.partition('.')[0]}-{ledger_id % 16**6:06x}",
        addresses=addresses.advertised(settings, premises.listening),
        host=host,
        ledger=ledger_id,
        slots=slots,
        memory_bytes=allowance.memory_bytes,
        gpus=len(allowance.gpu_ids),
        labels=settings.labels,
        speed=measure_speed(),
        short_lived=premises.lifetime_s is not None or settings.idle_exit_s is not None,
        python=f"{sys.implementation.name}-{sys.version_info.major}.{sys.version_info.minor}",
        version=_version(premises),
    )


def _version(premises: Premises) -> str:
    if premises.is_temporary:
        return ""  # it is its client's, and looking it up would add a tenth to the start-up
    from importlib.metadata import version

    return version("bagflow")


def _announce(premises: Premises, me: AgentInfo) -> None:
    if premises.listening:
        with contextlib.suppress(OSError):  # nobody has to be reading
            os.write(1, f"listening on {premises.listening}\n".encode())
    log.info("agent %s has %d slots, and keeps its state in %s", me.name, me.slots, premises.state_dir)
    if me.addresses:
        log.info("others can join it at %s", ", ".join(me.addresses))


async def _run(premises: Premises, driver: Driver) -> Outcome:
    leaving, settings = premises.leaving, premises.settings
    chores = [_sense(driver, premises.allowance.cores), _keep_remembering(premises, driver)]
    if (lifetime_s := premises.lifetime_s) is not None:
        margin_s = handover_margin_s(lifetime_s)
        chores.append(leaving.watch_lifetime(premises.started_at + lifetime_s - margin_s, margin_s))
    if settings.idle_exit_s is not None:
        chores.append(leaving.watch_idleness(driver, settings.idle_exit_s))
    background = [asyncio.create_task(chore) for chore in chores]
    for job in background:
        job.add_done_callback(_log_failure)
    events = (leaving.is_overdue, driver.joining.refused, driver.storekeeper.damaged)
    endings: list[asyncio.Future[Any]] = [asyncio.create_task(event.wait()) for event in events]
    await asyncio.wait([driver.ended, *endings], return_when=asyncio.FIRST_COMPLETED)
    for task in background + endings:
        task.cancel()
    await _remember(premises, driver)
    if driver.ended.done():
        driver.ended.result()
    elif driver.joining.refused.is_set():
        return Outcome.REFUSED
    elif not leaving.has_begun:
        return Outcome.LEDGER_DAMAGED
    return Outcome.LEFT


def _log_failure(job: asyncio.Task[None]) -> None:
    if not job.cancelled() and (error := job.exception()):
        log.error("a background job failed, and the agent carries on without it", exc_info=error)


async def _sense(driver: Driver, cores: int) -> None:
    await asyncio.sleep(_SENSE_EVERY_S / 4)  # starting up is no fair sample, and a short run needs none
    sensor = await asyncio.to_thread(LoadSensor, cores)
    while True:
        since = driver.now()
        await asyncio.sleep(min(max(_SENSE_EVERY_S, sensor.cost_s / _SENSING_SHARE), _RAREST_SENSING_S))
        has_tasks = driver.node.busy or driver.last_ran_at > since
        driver.node.sensed(await asyncio.to_thread(sensor.sample, has_tasks=has_tasks))
        driver.poke()


async def _keep_remembering(premises: Premises, driver: Driver) -> None:
    while True:
        await _remember(premises, driver)
        await asyncio.sleep(_REMEMBER_EVERY_S)


async def _remember(premises: Premises, driver: Driver) -> None:
    """Keeps the last addresses when the others have gone, since they may come back."""
    overlay, old = driver.node.overlay, premises.memory
    premises.memory = Memory(
        old.seeds,
        sorted(overlay.known_addresses()) or old.addresses,
        overlay_name(overlay.kind) if overlay.kind else old.overlay,
        is_solitary=not driver.joining.has_joined and (old.is_solitary or not driver.node.replicas),
    )
    if premises.memory != old and not premises.is_temporary:
        await asyncio.to_thread(premises.memory.save, premises.state_dir)
