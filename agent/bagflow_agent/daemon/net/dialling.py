"""Finding an agent among its addresses, and timing the way there."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import dataclass

import grpc.aio
from google.protobuf.message import DecodeError

from bagflow_agent.daemon.net.lanes import sleep_until
from bagflow_common.errors import BadInput, BadMessage
from bagflow_common.security import tls
from bagflow_common.security.keys import Secret
from bagflow_common.settings import MAX_ADDRESSES
from bagflow_common.units import format_address, parse_address
from bagflow_proto import PROTOCOL_VERSION
from bagflow_proto.limits import KIB
from bagflow_proto.v1.agent_pb2 import OverlayKind
from bagflow_proto.v1.link_pb2 import Hello

MAX_HELLO_BYTES = 64 * KIB
# Long enough for TLS over a satellite link to a machine that is swapping.
HANDSHAKE_S = 15.0
_STAGGER_S = 0.25  # between attempts at one agent's addresses, as in RFC 8305


class DialError(Exception):
    """A dial failed, and the message says why. If `is_refusal`, trying again will not help."""

    def __init__(self, message: str, *, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


def overlay_name(kind: OverlayKind) -> str:
    return OverlayKind.Name(kind).removeprefix("OVERLAY_KIND_").lower()


def check_hello(theirs: Hello, my_overlay: OverlayKind) -> None:
    """Raises DialError if the two agents cannot be in one mesh, and BadMessage."""
    agent = theirs.agent
    if theirs.protocol != PROTOCOL_VERSION:
        raise DialError(
            f"it speaks protocol {theirs.protocol} (bagflow {agent.version[:40] or 'of unknown version'}) "
            f"and this agent speaks {PROTOCOL_VERSION}; install the same release on both",
            is_refusal=True,
        )
    if not agent.id or not 0 < agent.speed < math.inf or theirs.ByteSize() > MAX_HELLO_BYTES:
        raise BadMessage("its hello does not describe an agent")
    check_overlay(theirs.overlay, my_overlay)


def check_overlay(theirs: OverlayKind, mine: OverlayKind) -> None:
    if theirs not in OverlayKind.values():
        raise BadMessage(f"there is no overlay number {theirs}")
    if theirs and mine and theirs != mine:
        raise DialError(
            f"it uses the {overlay_name(theirs)} overlay and this agent the {overlay_name(mine)} one; "
            "leave out --overlay when joining, to adopt the mesh's",
            is_refusal=True,
        )


@dataclass(slots=True)
class ReachedAgent:
    """An agent that answered a ping, and the open channel to it."""

    address: str
    channel: grpc.aio.Channel
    hello: Hello


async def ping(channel: grpc.aio.Channel, mine: Hello) -> Hello:
    try:
        return Hello.FromString(await tls.ping(channel, mine.SerializeToString(), HANDSHAKE_S))
    except DecodeError:
        raise DialError(tls.Trouble.NOT_BAGFLOW.value) from None
    except grpc.aio.AioRpcError as error:
        trouble = tls.trouble_of(error)
        raise DialError(trouble.value, is_refusal=trouble is tls.Trouble.WRONG_KEY) from None


@contextlib.asynccontextmanager
async def find(addresses: Sequence[str], expected: int, mine: Hello, key: Secret) -> AsyncIterator[ReachedAgent]:
    """A connection to the expected agent if any address leads to it, otherwise to whoever else answers.

    Private addresses repeat from site to site, so one may well lead to a stranger, or back here.
    """
    channels: dict[str, grpc.aio.Channel] = {}

    async def attempt(address: str) -> ReachedAgent:
        try:
            channels[address] = tls.open_channel(format_address(*parse_address(address)), key)
        except BadInput as error:
            raise DialError(str(error)) from None
        return ReachedAgent(address, channels[address], await ping(channels[address], mine))

    try:
        found = await _race(attempt, list(dict.fromkeys(addresses))[:MAX_ADDRESSES], expected, mine.agent.id)
        for address in list(channels):
            if address != found.address:
                await channels.pop(address).close()
        yield found
    finally:
        for channel in channels.values():
            await channel.close()


async def _race(
    attempt: Callable[[str], Coroutine[None, None, ReachedAgent]], untried: list[str], expected: int, me: int
) -> ReachedAgent:
    pending: set[asyncio.Task[ReachedAgent]] = set()
    answers: list[ReachedAgent] = []
    errors: list[DialError] = []
    try:
        while untried or pending:
            if untried:
                pending.add(asyncio.create_task(attempt(untried.pop(0))))
            patience_s = _STAGGER_S if untried else None
            done, pending = await asyncio.wait(pending, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                try:
                    answers.append(task.result())
                except DialError as error:
                    errors.append(error)
            for found in answers:
                if found.hello.agent.id == expected or (not expected and found.hello.agent.id != me):
                    return found
    finally:
        for task in pending:
            task.cancel()
    if answers:
        return min(answers, key=lambda found: found.hello.agent.id == me)
    raise max(errors, key=lambda error: error.is_refusal, default=DialError("it accepts no connections"))


def open_stream(channel: grpc.aio.Channel, method: str) -> "grpc.aio.StreamStreamCall[bytes, bytes]":
    """The stream carries plain bytes, so that this agent and not gRPC reports a message that cannot be decoded."""
    call: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{tls.LINKS_SERVICE}/{method}")
    return call()


async def time_round_trip(found: ReachedAgent, mine: Hello, delay_s: float) -> float:
    started = time.monotonic()
    await sleep_until(started + delay_s)
    await ping(found.channel, mine)
    return time.monotonic() - started
