"""One established link: two lanes, each a gRPC stream with one reader, one writer and a bounded queue."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal, Protocol

import grpc.aio
from google.protobuf.message import DecodeError

from bagflow_common.errors import BadMessage
from bagflow_common.rates import EventRate
from bagflow_proto.limits import BATCH_BYTES, KIB, MAX_MESSAGE_BYTES, MIB
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.link_pb2 import Packet
from bagflow_proto.v1.peer_pb2 import Frame
from bagflow_proto.v1.relay_pb2 import Relayed

# A node cannot wait, so its frames queue up to here. Only a peer that has stopped reading gets this far behind.
MAX_QUEUED_BYTES = 256 * MIB
# Senders of relayed messages wait while a queue is longer than this.
BACKED_UP_BYTES = 2 * MIB
# At 50 kB/s a packet of this size arrives well within the silence that ends a link.
CONTROL_PACKET_BYTES = 64 * KIB
# How long a link that is ending may take to deliver what is queued.
DRAIN_S = 3.0
# The bulk lane's connection is made after the link is up.
BULK_ARRIVAL_S = 30.0

# What reading or writing raises once the other end has gone.
STREAM_ERRORS = (grpc.RpcError, grpc.aio.BaseError, grpc.aio.InternalError, asyncio.InvalidStateError, EOFError)

_LENGTH_DELIMITED = 2  # protobuf's wire type
_Part = Literal["frames", "relayed", "piece", "packet"]


class ByteStream(Protocol):
    """Either end of a gRPC stream of bytes."""

    async def read(self) -> Any: ...

    async def write(self, message: bytes, /) -> None: ...


async def read_packet(stream: ByteStream) -> Packet:
    """Raises EOFError at the end of the stream, and BadMessage."""
    data = await stream.read()
    if not isinstance(data, bytes):
        raise EOFError
    try:
        return Packet.FromString(data)
    except DecodeError:
        raise BadMessage("it is not a packet") from None


async def sleep_until(due: float) -> None:
    """Wake as near to `due` as uvloop can, whose timers and clock count whole milliseconds."""
    while (left_s := due - time.monotonic()) > 0.0005:
        await asyncio.sleep(left_s)


def _lone_relayed(message: bytes) -> bytes:
    """A serialized Packet with just this message. The library would copy it several times over."""
    head, size = bytearray([Packet.RELAYED_FIELD_NUMBER << 3 | _LENGTH_DELIMITED]), len(message)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + message


class Lane:
    """The queue of what one stream is to send, which is packed into as few packets as possible."""

    def __init__(self, packet_bytes: int, delay_s: float) -> None:
        self.queued_bytes = 0
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._packet_bytes = packet_bytes
        self._delay_s = delay_s
        self._queue: deque[tuple[float, _Part, bytes]] = deque()
        self._has_news = asyncio.Event()
        self._is_ending = False

    def put_frame(self, frame: bytes) -> None:
        start = 0
        while len(frame) - start > self._packet_bytes:
            self.put("piece", frame[start : start + self._packet_bytes])
            start += self._packet_bytes
        self.put("frames", frame[start:])

    def put(self, part: _Part, data: bytes) -> None:
        self._queue.append((time.monotonic() + self._delay_s if self._delay_s else 0.0, part, data))
        self.queued_bytes += len(data)
        if self.queued_bytes > BACKED_UP_BYTES:
            self.has_room.clear()
        self._has_news.set()

    def end(self) -> None:
        """Let the writer finish once the queue is empty, and wake the senders that wait for room."""
        self._is_ending = True
        self._has_news.set()
        self.has_room.set()

    async def write_all(self, stream: ByteStream) -> None:
        while self._queue or not self._is_ending:
            if not self._queue:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            if self._delay_s:
                await sleep_until(self._queue[0][0])
            await stream.write(self._take_packet())
            if self.queued_bytes <= BACKED_UP_BYTES:
                self.has_room.set()

    def _take_packet(self) -> bytes:
        """Everything that is due, up to the packet size: a gRPC message costs far more than its contents."""
        packet, size, is_first = Packet(), 0, True
        horizon = time.monotonic() + 0.0005 if self._delay_s else 0.0
        while self._queue:
            due, part, data = self._queue[0]
            if not is_first and (due > horizon or part == "packet" or size + len(data) > self._packet_bytes):
                break
            self._queue.popleft()
            self.queued_bytes -= len(data)
            if part == "packet":
                return data
            if part == "relayed" and len(data) >= self._packet_bytes:
                return _lone_relayed(data)
            is_first, size = False, size + len(data)
            if part == "piece":
                packet.piece = data
                break
            getattr(packet, part).append(data)
        return packet.SerializeToString()


class OpenLink:
    """The two lanes to one neighbour.

    `deliver` gets each packet, with its frames made whole. `lost` is called once, unless `close` came first.
    """

    def __init__(
        self,
        peer: AgentInfo,
        delay_s: float,
        deliver: Callable[["OpenLink", Packet], None],
        lost: Callable[["OpenLink", Exception | None], None],
    ) -> None:
        self.peer = peer
        self.control = Lane(CONTROL_PACKET_BYTES, delay_s)
        self.bulk = Lane(BATCH_BYTES, delay_s)
        self.is_open = True
        self.has_ended = asyncio.Event()
        self.tasks_sent, self.results_sent = EventRate(), EventRate()
        self._has_bulk = False
        self._deliver, self._lost = deliver, lost
        self._drain_s = DRAIN_S + 2 * delay_s
        self._readers = self._lanes_served = 0
        self._abandoned = asyncio.Event()

    def send_frame(self, frame: bytes, *, bulk: bool) -> None:
        lane = self.bulk if bulk else self.control
        if lane.queued_bytes <= MAX_QUEUED_BYTES:
            lane.put_frame(frame)
        else:
            # The link fails later, because the node must not be told in the middle of its step.
            asyncio.get_running_loop().call_soon(self.fail, ConnectionError("it has stopped reading"))

    async def send_relayed(self, message: bytes) -> None:
        while self.is_open and self.bulk.queued_bytes > BACKED_UP_BYTES:
            await self.bulk.has_room.wait()
        if not self.is_open:
            raise ConnectionError(f"the link to {self.peer.name} has closed")
        self.bulk.put("relayed", message)

    def close(self) -> None:
        """Send what is queued, if that is quick, and ignore what still comes."""
        if self.is_open:
            self.is_open = False
            self.control.end()
            self.bulk.end()
            asyncio.get_running_loop().call_later(self._drain_s, self._abandoned.set)

    def fail(self, cause: Exception | None = None) -> None:
        self._abandoned.set()
        if self.is_open:
            self.close()
            self._lost(self, cause)

    async def serve(self, lane: Lane, stream: ByteStream) -> None:
        """Carry one lane, until the link has ended."""
        if lane is self.bulk:
            self._has_bulk = True
        else:
            asyncio.get_running_loop().call_later(BULK_ARRIVAL_S, self._check_bulk)
        self._readers += 1
        self._lanes_served += 1
        reader = asyncio.create_task(self._read(stream))
        writer = asyncio.create_task(self._write(lane, stream, reader))
        abandoned = asyncio.create_task(self._abandoned.wait())
        try:
            await asyncio.wait([writer, abandoned], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self.fail()
            raise
        finally:
            for task in (reader, writer, abandoned):
                task.cancel()
            self._lanes_served -= 1
            if not self._lanes_served:
                self.has_ended.set()

    def _check_bulk(self) -> None:
        if self.is_open and not self._has_bulk:
            self.fail(ConnectionError("its second connection never came"))

    async def _write(self, lane: Lane, stream: ByteStream, reader: asyncio.Task[None]) -> None:
        try:
            await lane.write_all(stream)
            if isinstance(stream, grpc.aio.StreamStreamCall):
                # Closing the channel would discard what has not arrived yet. The acceptor ends the stream.
                await stream.done_writing()
                await asyncio.wait([reader])
        except STREAM_ERRORS:
            self._lane_ended()

    async def _read(self, stream: ByteStream) -> None:
        pieces = bytearray()
        try:
            while True:
                packet = await read_packet(stream)
                if pieces and packet.frames:
                    packet.frames[0] = bytes(pieces + packet.frames[0])
                    pieces.clear()
                pieces += packet.piece
                if len(pieces) > MAX_MESSAGE_BYTES:
                    raise BadMessage(f"a frame is longer than the limit of {MAX_MESSAGE_BYTES // MIB} MiB")
                if self.is_open:
                    self._deliver(self, packet)
        except STREAM_ERRORS:
            pass
        except Exception as error:
            self.fail(error)
        finally:
            self._readers -= 1
            self._lane_ended()

    def _lane_ended(self) -> None:
        """The other lane may still bring what the peer sent before it closed."""
        if self.is_open and not self._readers:
            self.fail()
        elif self.is_open:
            asyncio.get_running_loop().call_later(self._drain_s, self.fail)


class OpenLinks(dict[int, OpenLink]):
    """The established links, by the neighbour's id."""

    def send(self, peer_id: int, frame: Frame, *, bulk: bool = False) -> None:
        if link := self.get(peer_id):
            link.send_frame(frame.SerializeToString(), bulk=bulk)
            for handover in frame.handovers:
                link.tasks_sent.add(len(handover.tasks) + len(handover.followers), time.monotonic())
            for report in frame.reports:
                link.results_sent.add(len(report.results), time.monotonic())

    async def send_relayed(self, peer_id: int, message: Relayed) -> None:
        """Waits while the bulk lane is backed up. Raises ConnectionError if the link is gone."""
        if not (link := self.get(peer_id)):
            raise ConnectionError("there is no link to that agent")
        await link.send_relayed(message.SerializeToString())

    def close(self, peer_id: int) -> None:
        if link := self.pop(peer_id, None):
            link.close()
