"""`--metrics`: the agent's reading, served to Prometheus."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from bagflow_agent.daemon.monitoring.observer import AgentObserver, AgentReading
from bagflow_common.errors import BadInput
from bagflow_common.units import format_address, parse_address
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED

log = logging.getLogger(__name__)

MAX_LINKS_SHOWN = 16
MAX_LABEL_CHARACTERS = 200
# Anyone may connect, and must not use up the threads and files that tasks need.
MAX_CONNECTIONS = 8
_SILENCE_S = 5


@contextlib.asynccontextmanager
async def serving_metrics(address: str, observer: AgentObserver) -> AsyncIterator[None]:
    host, port = parse_address(address, listening=True)
    try:
        server = await asyncio.to_thread(_MetricsServer, host, port)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"--metrics: cannot listen on {address}: {getattr(error, 'strerror', error)}") from None
    registry = CollectorRegistry()
    registry.register(_AgentCollector(observer))
    ProcessCollector(registry=registry)
    server.set_app(make_wsgi_app(registry))
    loop = asyncio.get_running_loop()
    with server:
        loop.add_reader(server.fileno(), server.handle_request)  # which only accepts, and starts a thread
        log.info("serving metrics at http://%s/metrics", format_address(host, server.server_port))
        try:
            yield
        finally:
            loop.remove_reader(server.fileno())


class _Handler(WSGIRequestHandler):
    """Serves one scrape quietly, and drops a scraper that falls silent."""

    timeout = _SILENCE_S

    def log_message(self, format: str, *args: Any) -> None:
        """A line for every scrape would drown the agent's log."""


class _MetricsServer(ThreadingWSGIServer):
    """An HTTP server with a limit on its connections."""

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.socket.setblocking(False)
        self._places = threading.Semaphore(MAX_CONNECTIONS)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):  # the scraper fell silent or went
                super().finish_request(request, client_address)
        finally:
            self._places.release()


@dataclass(eq=False)
class _AgentCollector(Collector):
    """Turns a reading into metrics at each scrape."""

    observer: AgentObserver

    def collect(self) -> list[Metric]:
        reading = self.observer.read_from_thread()
        return [*_agent_metrics(reading), *_bag_metrics(reading)]


def _agent_metrics(reading: AgentReading) -> Iterator[Metric]:
    me = reading.me
    site = me.labels.get("site", "")[:MAX_LABEL_CHARACTERS]
    yield InfoMetricFamily(
        "bagflow_agent", "Who this agent is.", {"name": me.name, "site": site, "version": me.version}
    )
    for name, meaning, value in (
        ("slots", "Tasks that it can run at once.", me.slots),
        ("tasks_running", "Tasks that run here.", reading.running),
        ("tasks_queued", "Tasks that wait here.", reading.queued),
        ("speed", "Its benchmark; about 1 on a current core.", me.speed),
        ("outside_load_ratio", "The share of its cores that other programs use.", reading.load),
        ("links", "Its links to other agents.", len(reading.rtts_s)),
        ("bags_kept", "Bags whose keeper it is.", reading.bags_kept),
        ("leaving", "1 while it hands over its work.", reading.is_leaving),
        ("storage_trouble", "1 while it cannot write its ledger.", bool(reading.storage_trouble)),
    ):
        yield GaugeMetricFamily(f"bagflow_{name}", meaning, value)
    yield CounterMetricFamily("bagflow_fetched_bytes", "Files fetched from other agents.", reading.fetched_bytes)
    yield CounterMetricFamily("bagflow_task_seconds", "Run time of the attempts that ended here.", reading.task_seconds)
    attempts = CounterMetricFamily("bagflow_attempts", "Attempts at tasks that ended here.", labels=["state"])
    attempts.add_metric(["succeeded"], reading.attempts[TASK_STATE_SUCCEEDED])
    attempts.add_metric(["failed"], reading.attempts[TASK_STATE_FAILED])
    yield attempts
    rtts = GaugeMetricFamily("bagflow_link_rtt_seconds", "Round trips to its nearest neighbours.", labels=["peer"])
    # Two agents may have one name, but two series may not.
    for peer, rtt_s in {peer[:MAX_LABEL_CHARACTERS]: s for peer, s in reading.rtts_s[:MAX_LINKS_SHOWN]}.items():
        rtts.add_metric([peer], rtt_s)
    yield rtts


def _bag_metrics(reading: AgentReading) -> Iterator[Metric]:
    tasks = GaugeMetricFamily("bagflow_bag_tasks", "Tasks of the bags that it keeps.", labels=["bag", "name", "state"])
    etas = GaugeMetricFamily("bagflow_bag_eta_seconds", "Expected time until a bag ends.", labels=["bag", "name"])
    for bag in reading.bags:
        labels = [bag.bag, (bag.name or "")[:MAX_LABEL_CHARACTERS]]
        for state in ("pending", "blocked", "succeeded", "failed", "cancelled", "lost", "skipped"):
            tasks.add_metric([*labels, state], getattr(bag, state))
        if bag.eta_s is not None:
            etas.add_metric(labels, bag.eta_s)
    yield tasks
    yield etas
