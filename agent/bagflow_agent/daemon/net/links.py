"""Opens links from either end, so that each pair of agents agrees on one link."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc.aio
from google.protobuf.message import DecodeError

from bagflow_agent.daemon.net.dialling import (
    HANDSHAKE_S,
    DialError,
    ReachedAgent,
    check_hello,
    check_overlay,
    find,
    open_stream,
    time_round_trip,
)
from bagflow_agent.daemon.net.lanes import (
    DRAIN_S,
    STREAM_ERRORS,
    ByteStream,
    OpenLink,
    OpenLinks,
    read_packet,
    sleep_until,
)
from bagflow_agent.daemon.net.link_events import LinkEvents
from bagflow_common.background import Background
from bagflow_common.errors import BadMessage
from bagflow_common.security import tls
from bagflow_common.security.keys import Secret
from bagflow_overlay.actions import Dial, RttProbe
from bagflow_proto import PROTOCOL_VERSION
from bagflow_proto.v1.agent_pb2 import AgentInfo, OverlayKind
from bagflow_proto.v1.link_pb2 import Hello, Packet
from bagflow_proto.v1.peer_pb2 import Frame
from bagflow_proto.v1.relay_pb2 import Relayed

log = logging.getLogger(__name__)

# The overlay keeps about five. The rest is room for a crowd that joins through one agent at once.
MAX_LINKS = 1024


class Linker:
    """Dials and accepts links. `delay_s` says how long to hold back what is sent to an agent, for --emulate-rtt."""

    def __init__(
        self, me: AgentInfo, key: Secret, links: OpenLinks, events: LinkEvents, delay_s: Callable[[AgentInfo], float]
    ) -> None:
        self._me, self._key, self._links, self._events, self._delay_s = me, key, links, events, delay_s
        # Links that this agent has offered to diallers, and those that then await their bulk lane, by name.
        self._offers: dict[int, tuple[int, asyncio.Event]] = {}
        self._awaiting_bulk: dict[int, OpenLink] = {}
        self._tasks = Background()
        self._is_stopping = False
        self._last_complaint = ""

    def dial(self, dial: Dial) -> None:
        self._tasks.start(self._dial(dial))

    def probe(self, probe: RttProbe) -> None:
        self._tasks.start(self._probe(probe))

    def _adopt(self, kind: OverlayKind) -> None:
        """Settle the overlay, if it is still open, here and at neighbours that joined through this agent."""
        if kind and not self._events.overlay_kind:
            self._events.adopt(kind)
            for link in self._links.values():
                link.control.put("packet", Packet(adopted=kind).SerializeToString())

    def serve_on(self, server: grpc.aio.Server) -> None:
        methods: dict[str, Any] = {
            "Ping": grpc.unary_unary_rpc_method_handler(self._answer_ping),
            "Control": grpc.stream_stream_rpc_method_handler(self._accept_control),
            "Bulk": grpc.stream_stream_rpc_method_handler(self._accept_bulk),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(tls.LINKS_SERVICE, methods)])

    async def stop(self, *, drain: bool) -> None:
        self._is_stopping = True
        closing = list(self._links.values())
        for link in closing:
            self._links.close(link.peer.id)
        if drain:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DRAIN_S):
                    for link in closing:
                        await link.has_ended.wait()
        await self._tasks.cancel()

    def _hello(self, link_name: int = 0) -> Hello:
        return Hello(protocol=PROTOCOL_VERSION, agent=self._me, overlay=self._events.overlay_kind, link=link_name)

    async def _write_late(self, stream: ByteStream, packet: Packet, peer: AgentInfo) -> None:
        await sleep_until(time.monotonic() + self._delay_s(peer))
        await stream.write(packet.SerializeToString())

    # The dialler's end

    async def _probe(self, probe: RttProbe) -> None:
        rtt_s = None
        with contextlib.suppress(DialError):
            async with find(probe.addresses, probe.peer, self._hello(), self._key) as found:
                if found.hello.agent.id == probe.peer:
                    rtt_s = await time_round_trip(found, self._hello(), self._delay_s(found.hello.agent))
        self._events.probed(probe, rtt_s)

    async def _dial(self, dial: Dial) -> None:
        try:
            async with find(dial.addresses, dial.peer, self._hello(), self._key) as found:
                reached = found.hello.agent.id
                if reached != self._me.id and reached not in self._links and await self._open(dial, found):
                    return
        except DialError as error:
            self._events.dial_failed(dial, 0, error)
        else:
            if reached == self._me.id and self._events.is_seed(dial):
                # Every machine was given the same command line, and this is the agent that the others join.
                self._adopt(OverlayKind.OVERLAY_KIND_DECENTRALIZED)
            self._events.dial_failed(dial, reached if reached == self._me.id or reached in self._links else 0, None)

    async def _open(self, dial: Dial, found: ReachedAgent) -> bool:
        """Carries the link until it ends. False if it gave way to the peer's own dial."""
        peer = found.hello.agent
        control = open_stream(found.channel, "Control")
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                check_hello(found.hello, self._events.overlay_kind)
                started = time.monotonic()
                await self._write_late(control, Packet(hello=self._hello()), peer)
                theirs = (await read_packet(control)).hello
                rtt_s = time.monotonic() - started
                await self._settle_crossing(peer.id, control)
                check_hello(theirs, self._events.overlay_kind)
        except BadMessage as error:
            raise DialError(f"it sent a malformed message: {error}") from None
        except (*STREAM_ERRORS, TimeoutError):
            raise DialError("it did not complete the handshake") from None
        if peer.id in self._links or theirs.agent.id != peer.id or control.done() or self._is_stopping:
            return False
        link = self._new_link(theirs.agent)
        naming = Packet(link=theirs.link).SerializeToString()
        link.control.put("packet", naming)
        link.bulk.put("packet", naming)
        self._establish(link, theirs, dial, rtt_s)
        async with tls.open_channel(found.address, self._key) as channel:
            bulk = open_stream(channel, "Bulk")
            await asyncio.gather(link.serve(link.control, control), link.serve(link.bulk, bulk))
        return True

    async def _settle_crossing(self, peer_id: int, control: grpc.aio.Call) -> None:
        """Wait until no offer to the peer is open, since it may be about to commit to its own dial.

        Each end makes its offer before the other can commit, so they cannot both commit. If both are
        waiting here, the greater id breaks the tie by withdrawing its dial.
        """
        while offers := [settled for dialler, settled in self._offers.values() if dialler == peer_id]:
            if self._me.id > peer_id:
                control.cancel()
            await offers[0].wait()

    # The acceptor's end

    async def _answer_ping(self, request: bytes, context: object) -> bytes:
        with contextlib.suppress(DecodeError):
            theirs = Hello.FromString(request)
            if theirs.HasField("agent"):
                with self._refusing(theirs.agent):
                    check_hello(theirs, self._events.overlay_kind)
                await sleep_until(time.monotonic() + self._delay_s(theirs.agent))
        return self._hello().SerializeToString()

    async def _accept_control(self, requests: object, stream: ByteStream) -> None:
        await asyncio.wait([self._tasks.start(self._accept(stream))])

    async def _accept(self, stream: ByteStream) -> None:
        link, peer = None, AgentInfo()
        name, settled = random.getrandbits(64) or 1, asyncio.Event()
        with self._refusing(peer):
            try:
                async with asyncio.timeout(HANDSHAKE_S):
                    theirs = (await read_packet(stream)).hello
                    peer.CopyFrom(theirs.agent)
                    check_hello(theirs, self._events.overlay_kind)
                    if peer.id == self._me.id:
                        raise BadMessage("it claims this agent's id")
                    if len(self._links) + len(self._offers) >= MAX_LINKS:
                        raise DialError(f"this agent has reached its limit of {MAX_LINKS} links")
                    self._offers[name] = peer.id, settled
                    started = time.monotonic()
                    await self._write_late(stream, Packet(hello=self._hello(name)), peer)
                    commitment = await read_packet(stream)
                if commitment.link != name:
                    raise BadMessage("its handshake is out of order")
                check_overlay(theirs.overlay, self._events.overlay_kind)
                if not self._is_stopping:
                    link = self._awaiting_bulk[name] = self._new_link(peer)
                    self._establish(link, theirs, None, time.monotonic() - started)
            finally:
                self._offers.pop(name, None)
                settled.set()
        if link:
            try:
                await link.serve(link.control, stream)
            finally:
                self._awaiting_bulk.pop(name, None)

    async def _accept_bulk(self, requests: object, stream: ByteStream) -> None:
        await asyncio.wait([self._tasks.start(self._attach(stream))])

    async def _attach(self, stream: ByteStream) -> None:
        link = None
        with self._refusing(AgentInfo()):
            async with asyncio.timeout(HANDSHAKE_S):
                name = (await read_packet(stream)).link
            if offer := self._offers.get(name):
                await offer[1].wait()  # the bulk lane has overtaken the commitment on the control lane
            link = self._awaiting_bulk.pop(name, None)
        if link:
            await link.serve(link.bulk, stream)

    @contextlib.contextmanager
    def _refusing(self, peer: AgentInfo) -> Iterator[None]:
        """Ends a handshake that fails, and logs why if that is news."""
        try:
            yield
        except (*STREAM_ERRORS, TimeoutError):
            pass
        except (BadMessage, DialError) as error:
            cause = f"it sent a malformed message: {error}" if isinstance(error, BadMessage) else error
            complaint = f"refused a link from {peer.name[:200] or 'an unknown agent'}: {cause}"
            if complaint != self._last_complaint:
                self._last_complaint = complaint
                log.warning("%s", complaint)

    # Both ends

    def _new_link(self, peer: AgentInfo) -> OpenLink:
        return OpenLink(peer, self._delay_s(peer), self._deliver, self._lost)

    def _establish(self, link: OpenLink, theirs: Hello, dial: Dial | None, rtt_s: float) -> None:
        if stale := self._links.get(link.peer.id):
            stale.fail()  # the peer has just said that it has no such link
        self._adopt(theirs.overlay)
        self._links[link.peer.id] = link
        if self._events.overlay_kind and not theirs.overlay:
            link.control.put("packet", Packet(adopted=self._events.overlay_kind).SerializeToString())
        self._events.link_up(link.peer, dial, rtt_s)

    def _deliver(self, link: OpenLink, packet: Packet) -> None:
        if packet.adopted:
            check_overlay(packet.adopted, self._events.overlay_kind)
            self._adopt(packet.adopted)
        try:
            frames = [Frame.FromString(data) for data in packet.frames]
            relayed = [Relayed.FromString(data) for data in packet.relayed]
        except DecodeError:
            raise BadMessage("a frame cannot be decoded") from None
        self._events.receive(link.peer.id, frames, relayed)

    def _lost(self, link: OpenLink, cause: Exception | None) -> None:
        if isinstance(cause, BadMessage):
            log.warning("dropped the link to %s, which sent a malformed message: %s", link.peer.name, cause)
        elif isinstance(cause, ConnectionError | DialError):
            log.warning("dropped the link to %s: %s", link.peer.name, cause)
        elif cause:
            log.error("dropped the link to %s after an internal error", link.peer.name, exc_info=cause)
        del self._links[link.peer.id]
        self._events.link_down(link.peer.id)
