"""`--mqtt`: publishes the agent's reading, for as long as the agent runs and whenever the broker is there.

It publishes states, not events, and one at a time, so nothing queues up while the broker is away. It has a thread
and a loop of its own, since the client blocks in places and lends its sockets to the loop from other threads.
"""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from urllib.parse import quote

import aiomqtt

from bagflow_agent.daemon.monitoring.credentials import password_for, tls_for
from bagflow_agent.daemon.monitoring.observer import AgentObserver, AgentReading, BagProgress
from bagflow_common.config.broker import parse_broker
from bagflow_common.settings import AgentSettings

log = logging.getLogger(__name__)

PUBLISH_EVERY_S = 2.0
# A broker publishes the will after one and a half times this much silence.
_KEEPALIVE_S = 10
_ANSWER_WITHIN_S = 5.0
_RETRY_PAUSES_S = (1.0, 2.0, 4.0, 8.0)
_CLOSING_S = 2.0
_AT_LEAST_ONCE = 1


@contextlib.asynccontextmanager
async def publishing(url: str, settings: AgentSettings, observer: AgentObserver) -> AsyncIterator[None]:
    publisher = _Publisher(url, settings, observer)
    thread = threading.Thread(target=publisher.run, name="bagflow-mqtt", daemon=True)
    thread.start()
    try:
        yield
        publisher.ending.set_result(await observer.reading())
    finally:
        if not publisher.ending.done():
            publisher.ending.set_result(None)
        await asyncio.to_thread(thread.join, _CLOSING_S)


class _Publisher:
    """Keeps the broker's retained messages up to date, and reconnects when the broker is lost."""

    def __init__(self, url: str, settings: AgentSettings, observer: AgentObserver) -> None:
        self.ending: Future[AgentReading | None] = Future()  # the last reading, or None if the agent failed
        self._observer = observer
        self._broker = broker = parse_broker(url)
        self._topic = self._topic_of("agents", observer.me.name)
        self._bags: dict[str, BagProgress | None] = {}  # as the broker retains them; None if that is unknown
        self._failures = 0
        self._trouble = ""
        # The library's log repeats what `_report_trouble` says.
        logging.getLogger("mqtt").disabled = True
        self._new_client = functools.partial(
            aiomqtt.Client,
            broker.host,
            broker.port,
            username=broker.username,
            password=password_for(broker, settings),
            tls_context=tls_for(broker, settings),
            identifier=f"bagflow{observer.me.id:016x}",  # 23 letters and digits, which every broker must take
            will=aiomqtt.Will(self._topic, self._final_state("lost"), _AT_LEAST_ONCE, retain=True),
            keepalive=_KEEPALIVE_S,
            timeout=_ANSWER_WITHIN_S,
        )

    def run(self) -> None:
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            # A dropped client leaves behind errors that nobody retrieved, and that `_report_trouble` has already told.
            runner.get_loop().set_exception_handler(lambda _, context: log.debug("MQTT: %s", context["message"]))
            runner.run(self._keep_connecting())

    async def _keep_connecting(self) -> None:
        ending = asyncio.wrap_future(self.ending)
        while not ending.done():
            try:
                async with self._new_client() as client, self._lost_on_failure(client):
                    await self._keep_publishing(client, ending)
            except (aiomqtt.MqttError, OSError) as error:
                self._report_trouble(str(error) or "the agent is too busy")
                await asyncio.wait([ending], timeout=_RETRY_PAUSES_S[min(self._failures, len(_RETRY_PAUSES_S)) - 1])

    @contextlib.asynccontextmanager
    async def _lost_on_failure(self, client: aiomqtt.Client) -> AsyncIterator[None]:
        """The client always says goodbye, on which the broker discards the will and would retain "online" for good."""
        try:
            yield
        except (aiomqtt.MqttError, OSError):
            with contextlib.suppress(aiomqtt.MqttError):
                await client.publish(self._topic, self._final_state("lost"), retain=True)  # waits for no answer
            raise

    async def _keep_publishing(self, client: aiomqtt.Client, ending: asyncio.Future[AgentReading | None]) -> None:
        log.info("publishing to the MQTT broker at %s, under %s/", self._broker.address, self._broker.prefix)
        self._bags = dict.fromkeys(self._bags)  # a broker that restarts may lose what it retained
        while not ending.done():
            reading = self._observer.read_from_thread()
            await self._publish(client, self._topic, _stamped(_agent_state(reading)))
            await self._publish_bags(client, reading)
            self._failures, self._trouble = 0, ""
            await asyncio.wait([ending], timeout=PUBLISH_EVERY_S)
        if last := ending.result():
            await self._publish_bags(client, last)
        await self._publish(client, self._topic, self._final_state("left" if last else "lost"))

    async def _publish_bags(self, client: aiomqtt.Client, reading: AgentReading) -> None:
        shown = {progress.bag: progress for progress in reading.bags}
        for bag in self._bags.keys() - shown.keys():
            # Otherwise it has a new keeper, whose message must stay.
            if self._observer.has_forgotten(bag) or self._observer.keeps(bag):
                await self._publish(client, self._topic_of("bags", bag), "")
            del self._bags[bag]
        for bag, progress in shown.items():
            if progress != self._bags.setdefault(bag) or progress.state == "running":
                await self._publish(client, self._topic_of("bags", bag), _stamped(dataclasses.asdict(progress)))
                self._bags[bag] = progress

    async def _publish(self, client: aiomqtt.Client, topic: str, payload: str) -> None:
        await client.publish(topic, payload, _AT_LEAST_ONCE, retain=True)

    def _report_trouble(self, trouble: str) -> None:
        self._failures += 1
        if trouble != self._trouble:
            self._trouble = trouble
            log.warning(
                "cannot publish to the MQTT broker at %s, and will keep trying: %s", self._broker.address, trouble
            )

    def _topic_of(self, kind: str, name: str) -> str:
        return f"{self._broker.prefix}/{kind}/{quote(name, safe='')}"

    def _final_state(self, state: str) -> str:
        return json.dumps({"name": self._observer.me.name, "state": state})


def _agent_state(reading: AgentReading) -> dict[str, object]:
    me = reading.me
    return {
        "name": me.name,
        "state": "leaving" if reading.is_leaving else "online",
        "slots": me.slots,
        "running": reading.running,
        "queued": reading.queued,
        "speed": round(me.speed, 3),
        "load": round(reading.load, 3),
        "labels": dict(sorted(me.labels.items())),
        "fetched_bytes": reading.fetched_bytes,
        "links": [{"peer": peer, "rtt_ms": round(1000 * rtt_s, 3)} for peer, rtt_s in reading.rtts_s],
    }


def _stamped(fields: Mapping[str, object]) -> str:
    return json.dumps({**fields, "time": round(time.time(), 3)})
