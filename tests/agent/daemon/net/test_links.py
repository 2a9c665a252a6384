"""Links between real gRPC servers on loopback, with a recorder in place of the node."""

import asyncio
import contextlib
import logging
import random
import time

import pytest

from bagflow_agent.daemon.net import dialling, lanes
from bagflow_agent.daemon.net import links as links_module
from bagflow_agent.daemon.net.links import Linker
from bagflow_common.security import tls
from bagflow_common.security.keys import new_key
from bagflow_overlay.actions import Dial, RttProbe
from bagflow_proto import PROTOCOL_VERSION
from bagflow_proto.limits import MIB
from bagflow_proto.v1.agent_pb2 import (
    OVERLAY_KIND_CENTRALIZED,
    OVERLAY_KIND_DECENTRALIZED,
    OVERLAY_KIND_UNSPECIFIED,
    AgentInfo,
)
from bagflow_proto.v1.link_pb2 import Hello, Packet
from bagflow_proto.v1.peer_pb2 import Frame, Seek
from bagflow_proto.v1.relay_pb2 import Relayed
from support.harness import PATIENCE_S, free_port
from support.wire import Wire

KEY = new_key()


class End:
    def __init__(self, number, overlay, delay_s, key):
        self.me = AgentInfo(id=number, name=f"end{number}", speed=1)
        self.overlay_kind = overlay
        self.links = lanes.OpenLinks()
        self.linker = Linker(self.me, key, self.links, self, lambda peer: delay_s)
        self.server = tls.new_server()
        self.port = tls.bind(self.server, "127.0.0.1:0", key)
        self.address = f"127.0.0.1:{self.port}"
        self.linker.serve_on(self.server)
        self.history, self.answers, self.rtts_s, self.frames, self.relayed = [], [], [], [], []
        self.packets = 0

    def adopt(self, kind):
        self.overlay_kind = kind

    def is_seed(self, dial):
        return False

    def link_up(self, peer, dial, rtt_s):
        self.history.append(("up", peer.id))
        self.rtts_s.append(rtt_s)
        if dial:
            self.answers.append("linked")

    def link_down(self, peer_id):
        self.history.append(("down", peer_id))

    def dial_failed(self, dial, reached, error):
        self.answers.append(error or reached)

    def probed(self, probe, rtt_s):
        self.answers.append(rtt_s)

    def receive(self, peer_id, frames, relayed):
        self.packets += 1
        self.frames += frames
        self.relayed += relayed

    async def dial(self, *addresses, peer=0):
        self.answers.clear()
        self.linker.dial(Dial(addresses, peer))
        await until(lambda: self.answers)
        return self.answers[0]


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:

        async def start(number, overlay=OVERLAY_KIND_DECENTRALIZED, delay_s=0.0, key=KEY):
            end = End(number, overlay, delay_s, key)
            await end.server.start()
            stack.push_async_callback(end.server.stop, None)
            stack.push_async_callback(end.linker.stop, drain=False)
            return end

        yield start


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.005)


async def link(dialler, acceptor, address=None):
    assert await dialler.dial(address or acceptor.address) == "linked"
    await until(lambda: dialler.me.id in acceptor.links)


def frame_of(number, size=0):
    return Frame(seeks=[Seek(nonce=number, bag=random.Random(number).randbytes(size // 2).hex())])


async def assert_carries_both_ways(a, b):
    for sender, receiver in ((a, b), (b, a)):
        receiver.frames.clear()
        sender.links.send(receiver.me.id, frame_of(1))
        sender.links.send(receiver.me.id, frame_of(2), bulk=True)
    await until(lambda: len(a.frames) == len(b.frames) == 2)


@pytest.mark.parametrize("bulk", [False, True])
async def test_frames_of_any_size_arrive_whole_and_in_order(start, bulk):
    a, b = await start(1), await start(2)
    await link(a, b)
    sizes = [0, 10, lanes.CONTROL_PACKET_BYTES - 10, lanes.CONTROL_PACKET_BYTES, 5, 9 * MIB, 3, 2 * MIB, 2 * MIB]
    frames = [Frame(), *(frame_of(number, size) for number, size in enumerate(sizes))]
    for frame in frames:
        a.links.send(2, frame, bulk=bulk)
        b.links.send(1, frame, bulk=bulk)
    await until(lambda: len(a.frames) == len(b.frames) == len(frames))
    assert a.frames == b.frames == frames


@pytest.mark.parametrize("dialler_closes", [False, True])
async def test_closing_delivers_what_is_queued_and_tells_only_the_other_end(start, dialler_closes, monkeypatch):
    monkeypatch.setattr(lanes, "DRAIN_S", PATIENCE_S)
    a, b = await start(1), await start(2)
    await link(a, b)
    await assert_carries_both_ways(a, b)
    closer, other = (a, b) if dialler_closes else (b, a)
    other.frames.clear()
    for number in range(20):
        closer.links.send(other.me.id, frame_of(number, 200_000), bulk=bool(number % 2))
    closer.links.close(other.me.id)
    await until(lambda: not other.links)
    assert sorted(frame.seeks[0].nonce for frame in other.frames) == list(range(20))
    assert closer.history == [("up", other.me.id)]
    assert other.history == [("up", closer.me.id), ("down", closer.me.id)]


async def test_simultaneous_dials_end_in_one_link_that_never_went_down(start):
    rng = random.Random(1)
    for _ in range(25):
        a, b = [await start(number, delay_s=rng.choice([0, 0.002, 0.01])) for number in rng.sample([1, 2], 2)]
        a.linker.dial(Dial([b.address], b.me.id))
        await asyncio.sleep(rng.choice([0, 0, 0.002, 0.01]))
        b.linker.dial(Dial([a.address], a.me.id))
        await until(lambda a=a, b=b: a.answers and b.answers and a.history and b.history)
        await assert_carries_both_ways(a, b)
        assert (a.answers, b.answers) in ((["linked"], [a.me.id]), ([b.me.id], ["linked"]))
        assert (a.history, b.history) == ([("up", b.me.id)], [("up", a.me.id)])


@pytest.mark.parametrize("dialler_redials", [False, True])
async def test_a_redial_replaces_a_half_dead_link(start, dialler_redials):
    a, b = await start(1), await start(2)
    async with Wire(b.port) as wire:
        await link(a, b, wire.address)
        await assert_carries_both_ways(a, b)
        wire.freeze()
        redialler, other = (a, b) if dialler_redials else (b, a)
        redialler.links.close(other.me.id)
        assert await redialler.dial(other.address, peer=other.me.id) == "linked"
        await until(lambda: len(other.history) == 3)
        await assert_carries_both_ways(a, b)
        assert [event for event, _ in other.history] == ["up", "down", "up"]


async def test_a_dial_finds_its_agent_among_dead_and_wrong_addresses(start):
    a, b, stranger = await start(1), await start(2), await start(3)
    async with Wire(b.port) as silent:
        silent.freeze()
        addresses = [silent.address, f"127.0.0.1:{free_port()}", "nonsense", a.address, stranger.address, b.address]
        assert await a.dial(*addresses, peer=2) == "linked"
    assert a.history == [("up", 2)]
    assert stranger.history == []


async def test_a_dial_names_oneself_or_an_agent_already_linked(start):
    a, b = await start(1), await start(2)
    assert await a.dial(a.address) == 1
    assert await a.dial(a.address, b.address, peer=99) == "linked"
    assert await a.dial(b.address) == 2
    assert a.history == [("up", 2)]


async def test_emulated_delay_holds_back_hellos_probes_and_frames(start):
    a, b = await start(1, delay_s=0.1), await start(2, delay_s=0.05)
    a.linker.probe(RttProbe([b.address], 2))
    await until(lambda: a.answers)
    [probed_s] = a.answers
    assert b.history == []
    await link(a, b)
    assert min(probed_s, *a.rtts_s, *b.rtts_s) >= 0.148
    sent_at = time.monotonic()
    a.links.send(2, frame_of(1))
    await until(lambda: b.frames)
    assert time.monotonic() - sent_at >= 0.099


async def test_a_probe_of_another_agent_or_of_nobody_measures_nothing(start):
    a, b = await start(1), await start(2)
    for addresses in ([b.address], [f"127.0.0.1:{free_port()}"], []):
        a.linker.probe(RttProbe(addresses, 3))
    await until(lambda: len(a.answers) == 3)
    assert a.answers == [None] * 3


async def test_an_overlay_spreads_to_those_who_joined_before_it_was_known(start):
    a, b = [await start(number, OVERLAY_KIND_UNSPECIFIED) for number in (1, 2)]
    mesh = await start(3, OVERLAY_KIND_CENTRALIZED)
    await link(a, b)
    await link(b, mesh)
    assert b.overlay_kind == OVERLAY_KIND_CENTRALIZED
    await until(lambda: a.overlay_kind == OVERLAY_KIND_CENTRALIZED)


async def test_a_slow_reader_holds_back_relayed_messages_until_the_link_ends(start):
    a, b = await start(1), await start(2)
    message = Relayed.FromString(b"\xfa\x7f\x80\x80\x40" + bytes(MIB))  # a megabyte in a field that nobody knows
    sent = 0

    async def flood():
        nonlocal sent
        while sent < 200:
            await a.links.send_relayed(2, message)
            sent += 1

    async with Wire(b.port) as wire:
        await link(a, b, wire.address)
        await assert_carries_both_ways(a, b)
        wire.freeze()
        flooding = asyncio.create_task(flood())
        await asyncio.wait([flooding], timeout=0.5)
        assert sent < 40
    with pytest.raises(ConnectionError):
        await flooding


async def test_a_peer_that_stops_reading_is_dropped(start, monkeypatch, caplog):
    monkeypatch.setattr(lanes, "MAX_QUEUED_BYTES", MIB)
    a, b = await start(1), await start(2)
    await link(a, b)
    for number in range(5):
        a.links.send(2, frame_of(number, MIB))
    await until(lambda: a.history[-1] == ("down", 2))
    assert "dropped the link to end2: it has stopped reading" in caplog.text


async def test_small_frames_overtake_bulk_and_a_long_frame_is_heard_before_it_ends(start):
    a, b = await start(1), await start(2)
    async with Wire(b.port, bytes_per_s=300_000) as wire:
        await link(a, b, wire.address)
        await assert_carries_both_ways(a, b)
        b.frames.clear()
        for number in range(20):
            a.links.send(2, frame_of(number, MIB), bulk=True)
        a.links.send(2, frame_of(100))
        await until(lambda: b.frames)
        assert b.frames == [frame_of(100)]
        packets = b.packets
        a.links.send(2, frame_of(101, MIB))
        await until(lambda: b.packets >= packets + 2)
        assert frame_of(101, MIB) not in b.frames


async def test_links_are_limited(start, monkeypatch, caplog):
    monkeypatch.setattr(links_module, "MAX_LINKS", 1)
    a, b, c = await start(1), await start(2), await start(3)
    await link(a, b)
    assert isinstance(await c.dial(b.address), dialling.DialError)
    assert "refused a link from end3: this agent has reached its limit of 1 links" in caplog.text
    await assert_carries_both_ways(a, b)


GARBAGE = b"\xff\xff\xff"


@pytest.mark.parametrize(
    "data",
    [GARBAGE, Packet(frames=[GARBAGE]), Packet(relayed=[GARBAGE]), Packet(adopted=77)],
    ids=["packet", "frame", "relayed", "overlay"],
)
async def test_a_malformed_message_drops_only_its_link(start, caplog, data):
    a, b, faulty = await start(1), await start(2), await start(3)
    await link(a, b)
    await link(faulty, b)
    faulty.links[2].control.put("packet", data if isinstance(data, bytes) else data.SerializeToString())
    await until(lambda: ("down", 3) in b.history and not faulty.links)
    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert record.message.startswith("dropped the link to end3, which sent a malformed message")
    assert not record.exc_info
    await assert_carries_both_ways(a, b)


@pytest.mark.parametrize(
    ("hello", "complaint"),
    [
        (Hello(protocol=PROTOCOL_VERSION), "its hello does not describe an agent"),
        (Hello(protocol=PROTOCOL_VERSION, agent=AgentInfo(id=5, speed=float("nan"))), "does not describe an agent"),
        (Hello(protocol=PROTOCOL_VERSION, agent=AgentInfo(id=1, speed=1)), "it claims this agent's id"),
        (Hello(protocol=99, agent=AgentInfo(id=5, version="9.9")), "it speaks protocol 99 (bagflow 9.9)"),
    ],
)
async def test_a_bad_hello_makes_no_link(start, caplog, hello, complaint):
    a = await start(1)
    async with tls.open_channel(a.address, KEY) as channel:
        stream = dialling.open_stream(channel, "Control")
        await stream.write(Packet(hello=hello).SerializeToString())
        assert [message async for message in stream] == []
    assert complaint in caplog.text
    assert a.history == []
