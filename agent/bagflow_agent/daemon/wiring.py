"""Builds the parts around a node, each from those before it, and closes them in order."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from bagflow_agent.core.node import Node
from bagflow_agent.core.shared.entries import blobs_of
from bagflow_agent.daemon.api.browsing import TaskSearch
from bagflow_agent.daemon.api.dispatch import Dispatcher
from bagflow_agent.daemon.api.keeper_requests import KeeperRequests
from bagflow_agent.daemon.api.listings import MeshListings
from bagflow_agent.daemon.api.probes import answer_probe
from bagflow_agent.daemon.api.service import MeshService
from bagflow_agent.daemon.api.task_finder import TaskFinder
from bagflow_agent.daemon.driving.disk_watch import DiskWatch
from bagflow_agent.daemon.driving.driver import Driver
from bagflow_agent.daemon.driving.run_events import RunEvents
from bagflow_agent.daemon.files.client import HomeClient
from bagflow_agent.daemon.files.homes import MeshHomes
from bagflow_agent.daemon.files.server import HomeServer
from bagflow_agent.daemon.files.sessions import HomeSessions
from bagflow_agent.daemon.net.joining import Joining
from bagflow_agent.daemon.net.lanes import OpenLinks
from bagflow_agent.daemon.net.link_events import LinkEvents
from bagflow_agent.daemon.net.links import Linker
from bagflow_agent.daemon.net.locator import Locator
from bagflow_agent.daemon.net.relay import Handler, Relay
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.collector import BlobCollector
from bagflow_agent.daemon.store.fetcher import Fetcher
from bagflow_agent.daemon.store.health import StorageHealth
from bagflow_agent.daemon.store.ledger_thread import LedgerThread
from bagflow_agent.daemon.store.ledger_worker import LedgerWorker
from bagflow_agent.daemon.store.sources import Sources
from bagflow_agent.daemon.store.transfers import Transfers
from bagflow_agent.daemon.store.values import MeshValues
from bagflow_agent.execution.allowance import Allowance
from bagflow_agent.execution.runner import Runner
from bagflow_agent.storage.blobs import BlobStore
from bagflow_agent.storage.ledger import Ledger
from bagflow_common.security import tls
from bagflow_common.security.keys import Secret
from bagflow_common.settings import AgentSettings
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import Blob
from bagflow_proto.v1.client_pb2_grpc import add_MeshServicer_to_server


@dataclass(frozen=True, slots=True)
class AgentProcess:
    """What lasts as long as the agent's process, also when it starts again with an empty ledger."""

    settings: AgentSettings
    key: Secret
    state_dir: Path
    allowance: Allowance
    delay_s: Callable[[AgentInfo], float]  # for --emulate-rtt


@dataclass(frozen=True, slots=True)
class Parts:
    """The running parts that the agent watches, or tells to leave."""

    node: Node
    steps: Steps
    runner: Runner
    run_events: RunEvents
    joining: Joining
    ledger_damaged: asyncio.Event
    driving: asyncio.Task[None]  # ends when the node has left, or with the exception of a step that failed


@contextlib.asynccontextmanager
async def running_parts(
    process: AgentProcess, node: Node, ledger: Ledger, server: tls.Server | None
) -> AsyncIterator[Parts]:
    """Only the relay's handlers and `blobs_in_transit` refer to parts that are built later."""

    def blobs_in_transit() -> list[Blob]:
        return blobs_of(results=runner.held_results()) + ledger_worker.unwritten_blobs()

    settings, steps = process.settings, Steps()

    links = OpenLinks()
    relay = Relay(node, links.send_relayed, lambda topic: handlers.get(topic))
    joining = Joining(settings.join)
    linker = Linker(node.me, process.key, links, LinkEvents(node, steps, relay, joining), process.delay_s)
    locator = Locator(node, relay, steps)

    blobs = BlobStore(process.state_dir / "blobs", disposable=settings.disposable)
    ledger_thread = LedgerThread(ledger, node.me.name)
    health = StorageHealth(node, steps)
    collector = BlobCollector(node, steps, blobs, ledger_thread.unreferenced, blobs_in_transit)
    ledger_worker = LedgerWorker(node, steps, ledger_thread, collector, health, ledger.tombstones())
    sources = Sources(node, blobs, relay)
    transfers = Transfers(node, blobs, relay, sources, collector)
    values = MeshValues(node, relay, transfers)
    fetcher = Fetcher(node, steps, transfers, collector, health)

    home_sessions = HomeSessions()
    home_server = HomeServer(node, transfers, collector, home_sessions)
    homes = MeshHomes(blobs, lambda spec: HomeClient(spec, node, steps, relay, locator, transfers, collector))

    run_events = RunEvents(node, steps, collector, DiskWatch(process.state_dir))
    observer = None
    if settings.metrics or settings.mqtt:  # an agent that is not monitored imports none of monitoring/
        from bagflow_agent.daemon.monitoring.observer import AgentObserver

        observer = AgentObserver(node, transfers, ledger_worker.forgotten, run_events.ran)
    runner = Runner(
        node.me.name,
        process.state_dir / "work",
        blobs,
        process.allowance,
        fetcher.fetch_inputs,
        observer.ran if observer else run_events.ran,
        is_in_slurm_job="SLURM_JOB_ID" in os.environ,
        homes=homes,
        agent_id=node.me.id,
    )
    driver = Driver(node, steps, links, linker, relay, blobs, ledger_worker, fetcher, runner, run_events)

    keeper_requests = KeeperRequests(
        node, steps, ledger_thread, ledger_worker.is_erasing, transfers, collector, TaskSearch(ledger_thread)
    )
    listings = MeshListings(
        node, relay, links, transfers, collector, ledger_worker.forgotten, homes.describe_waits, runner.lacking_packages
    )
    task_finder = TaskFinder(node, relay, runner)
    dispatcher = Dispatcher(node, relay, locator, transfers, collector, keeper_requests, listings, task_finder, values)
    service = MeshService(node.me.name, dispatcher, collector, home_sessions)

    # By the topic of a `Question` in relay.proto.
    handlers: dict[str, Handler] = {
        "request": keeper_requests.answer_request,
        "touch": keeper_requests.answer_touch,
        "find_snapshot": keeper_requests.answer_find_snapshot,
        "count_tasks": keeper_requests.answer_count_tasks,
        "find_bag": locator.answer,
        "list_bags": listings.answer_list_bags,
        "describe": listings.answer_describe,
        "find_sharers": listings.answer_find_sharers,
        "find_lacked": listings.answer_find_lacked,
        "find_task": task_finder.answer,
        "gate_calls": task_finder.answer_gate_calls,
        "probe": answer_probe,
        "find_blob": sources.answer,
        "get_blob": transfers.answer,
        "values": values.answer,
        "find_home": home_server.answer_find_home,
        "ask_home": home_server.answer_ask_home,
        "fetched_from_home": home_server.unpin,
    }

    # The parts close in reverse order: the driver, sessions, links and the server, tasks, and last the ledger.
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(ledger_thread.close)
        for part in (collector, ledger_worker, transfers, values, fetcher, relay):
            stack.push_async_callback(part.close)
        if observer and settings.metrics:
            from bagflow_agent.daemon.monitoring.metrics import serving_metrics

            await stack.enter_async_context(serving_metrics(settings.metrics, observer))
        if observer and settings.mqtt:
            from bagflow_agent.daemon.monitoring.mqtt import publishing

            await stack.enter_async_context(publishing(settings.mqtt, settings, observer))
        await runner.open()
        stack.push_async_callback(runner.close)
        if server:
            add_MeshServicer_to_server(service, server)
            linker.serve_on(server)
            await server.start()
            stack.push_async_callback(server.stop, None)
        stack.push_async_callback(lambda: linker.stop(drain=node.has_left))
        stack.push_async_callback(service.close)
        driving = asyncio.create_task(driver.run(values.is_handing_over))
        stack.callback(driving.cancel)
        yield Parts(node, steps, runner, run_events, joining, ledger_thread.damaged, driving)
