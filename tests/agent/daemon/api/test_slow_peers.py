"""The service and its transfers when links are slow or long, and when agents or clients stop reading."""

import asyncio
import hashlib
import random

import psutil

from bagflow_common.security import tls
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.bag_pb2 import Command, Directory, File, Needs
from bagflow_proto.v1.client_pb2 import GetBlob, Request
from bagflow_proto.v1.client_pb2_grpc import MeshStub
from support.harness import PATIENCE_S
from support.requests import connect, eventually
from support.wire import Wire


async def test_outputs_cross_a_slow_link_once_while_other_requests_still_pass(mesh):
    count, size_bytes = 4, 200 * KIB
    keeper = mesh.start(slots=0)
    async with Wire(int(keeper.address.rpartition(":")[2]), 100_000) as slow, connect(mesh, keeper) as caller:
        maker = mesh.launch("--no-listen", "--join", slow.address, join=False, slots=2)
        bag = await caller.submit(*(f"yes {number} | head -c {size_bytes}" for number in range(count)))

        async def has_begun():
            return (await caller.peers())[keeper.name].fetched_bytes

        await eventually(has_begun)
        finishing = asyncio.create_task(caller.finish(bag))
        while not finishing.done():
            assert maker.name in await caller.peers()
            await asyncio.wait([finishing], timeout=1)
        assert finishing.result()[0].status.succeeded == count
        assert (await caller.peers())[keeper.name].fetched_bytes == count * size_bytes


async def test_a_task_runs_again_if_its_output_is_deleted_before_the_keeper_has_it(mesh):
    size_bytes = 20 * MIB
    keeper = mesh.start(slots=0)
    async with Wire(int(keeper.address.rpartition(":")[2]), 100_000) as slow, connect(mesh, keeper) as caller:
        maker = mesh.launch("--no-listen", "--join", slow.address, join=False)
        bag = await caller.submit(f"mkdir {mesh.root}/ran && head -c {size_bytes} /dev/zero || echo again")
        output = maker.state_dir / "blobs" / hashlib.sha256(bytes(size_bytes)).hexdigest()
        await eventually(lambda: asyncio.to_thread(output.exists))
        output.unlink()
        await caller.finish(bag)
        assert await caller.outputs(bag) == [b"again\n"]
    assert "gave up 1 of its results, whose output is damaged or gone" in maker.log()


async def test_a_site_that_wants_one_input_fetches_it_from_afar_once(mesh):
    """The keeper is alone at its site, so what it reads from its disk is what crosses."""
    size_bytes = 8 * MIB
    (mesh.root / "rtt.csv").write_text(",lab,cloud\nlab,0.2,400\ncloud,400,0.2\n")
    keeper = mesh.start("--emulate-rtt", "rtt.csv", "--label", "site=lab", slots=0)
    mesh.start_many(4, "--emulate-rtt", "rtt.csv", "--label", "site=cloud")
    async with connect(mesh, keeper) as caller:

        async def has_formed():
            peers = (await caller.peers()).values()
            return sum(sum(link.rtt_s < 0.1 for link in peer.links) >= 2 for peer in peers) == 4

        await eventually(has_formed)
        inputs = [File(path=b"in", mode=0o644, blob=await caller.put(random.randbytes(size_bytes)))]
        command = Command(columns=["1"], inputs=inputs, directory=Directory(kind=Directory.KIND_PRIVATE))
        read_before = psutil.Process(keeper.pid).io_counters().read_chars
        await caller.run(*["sleep 0.5; test -s in"] * 12, command=command, needs=Needs(labels={"site": "cloud"}))
        assert sum(peer.fetched_bytes for peer in (await caller.peers()).values()) >= 2 * size_bytes
        assert size_bytes <= psutil.Process(keeper.pid).io_counters().read_chars - read_before < 1.2 * size_bytes


async def test_a_frozen_agent_does_not_stop_the_others_being_listed(mesh):
    first, frozen, last = mesh.start_many(3)
    async with connect(mesh, first) as caller:
        bag = await caller.run("true")
        frozen.freeze()
        peers, bags = await asyncio.gather(caller.peers(), caller.bags())
    assert (list(peers), [status.bag for status in bags]) == ([first.name, last.name], [bag])


async def test_a_client_that_does_not_read_is_held_back_and_others_are_served(standing_mesh):
    agent = standing_mesh.agents[0]
    async with connect(standing_mesh, agent) as caller, tls.open_channel(agent.address, standing_mesh.key) as channel:
        get = GetBlob(blob=await caller.put(random.randbytes(MIB)))
        process, stream = psutil.Process(agent.pid), MeshStub(channel).Session()
        read_before = process.io_counters().read_chars
        for number in range(1000):
            await stream.write(Request(id=number, get_blob=get))
        await caller.run("true")
        assert process.io_counters().read_chars - read_before < 200 * MIB
        async with asyncio.timeout(PATIENCE_S):
            assert len({(await stream.read()).id for _ in range(250)}) == 250
        stream.cancel()
