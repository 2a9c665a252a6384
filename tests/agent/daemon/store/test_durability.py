"""What agents keep on disk: through restarts, deaths, damage and full disks."""

import contextlib
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from bagflow.errors import NotFoundError, StorageError
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.bag_pb2 import Needs, Seal
from bagflow_proto.v1.client_pb2 import BAG_STATE_FINISHED, Append
from support.harness import wait_until
from support.isolation import isolated, mount_tmpfs
from support.requests import connect, eventually, lines, shell_bag


def state_bytes(agent):
    total = 0
    for path in agent.state_dir.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def zero(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(8 * KIB))


def fill_disk(path):
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        while file.write(bytes(4 * KIB)):
            pass


async def test_a_killed_agent_carries_on_from_its_ledger(mesh):
    agent = mesh.start()
    async with connect(mesh, agent) as caller:
        done = await caller.run("echo small", "seq 100000")
        forgotten = await caller.run("true")
        await caller.ask(forgotten, forget={})
        waiting = await caller.submit(f"until test -e {mesh.cwd}/go; do sleep 0.05; done; echo resumed")
        outputs = await caller.outputs(done)
    agent.restart()
    (mesh.cwd / "go").touch()
    async with connect(mesh, agent) as caller:
        assert [status.bag for status in await caller.bags()] == [done, waiting]
        assert await caller.outputs(done) == outputs
        await caller.finish(waiting)
        assert await caller.outputs(waiting) == [b"resumed\n"]
    assert "damaged" not in agent.log()


async def test_a_task_is_given_up_after_three_crashes_of_a_lone_agent_and_an_orderly_stop_is_none(mesh):
    agent, starts = mesh.start("--grace", "0"), mesh.cwd / "starts"
    starts.touch()
    async with connect(mesh, agent) as caller:
        bag = await caller.submit(f"echo >> {starts}; sleep 1000")
    for number, end in enumerate((agent.stop, agent.kill, agent.kill, agent.kill), 1):
        wait_until(lambda number=number: len(starts.read_text()) == number, f"start {number}")
        end()
        agent.restart()
    async with connect(mesh, agent) as caller:
        news, _ = await caller.finish(bag)
    assert (news.status.succeeded, len(starts.read_text())) == (0, 4)


async def test_a_state_directory_of_the_first_release_is_still_read(mesh):
    """Never regenerate the directory: add one for each later schema."""
    shutil.copytree(Path(__file__).with_name("state-schema-1"), mesh.root / "a1.state")
    async with connect(mesh, mesh.start()) as caller:
        [status] = await caller.bags("kept")
        assert (status.state, status.total, status.succeeded, status.failed) == (BAG_STATE_FINISHED, 3, 2, 1)
        assert [row.result.exit_code for row in await caller.rows(status.bag)] == [0, 3, 0]
        assert await caller.outputs(status.bag) == [b"small\n", b"", bytes(70_000)]
        with pytest.raises(NotFoundError, match="forgotten"):
            await caller.rows("f0f0f0f0f0f0")


async def test_a_newer_ledger_stops_the_agent_with_a_clear_message(mesh):
    agent = mesh.start()
    agent.stop()
    with contextlib.closing(sqlite3.connect(agent.state_dir / "ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    refusal = mesh.run("agent", "--listen", "127.0.0.1:0", "--state-dir", agent.state_dir, status=2).stderr
    assert "newer release" in refusal
    assert "Traceback" not in refusal


async def test_a_ledger_damaged_at_rest_is_set_aside_and_recovered_from_a_copy(mesh):
    victim, other = mesh.start_many(2)
    async with connect(mesh, victim) as caller:
        bag = await caller.run(*(f"seq {count}" for count in range(5000, 5010)))
        outputs = await caller.outputs(bag)
        await caller.copied(bag, 1)
    victim.stop()
    zero(victim.state_dir / "ledger.sqlite", 100 * KIB)
    victim.restart().wait_for_log("is damaged")
    assert list(victim.state_dir.glob("ledger.sqlite.damaged-*"))
    async with connect(mesh, victim) as caller:
        await caller.copied(bag, 1)
        other.kill()
        assert await caller.outputs(bag) == outputs


async def test_a_ledger_damaged_in_use_is_set_aside_and_recovered_from_a_copy(mesh):
    victim, other = mesh.start_many(2)
    async with connect(mesh, victim) as caller:
        bag = await caller.run(*["yes | head -c 60000"] * 100)  # more than SQLite keeps in memory
        await caller.copied(bag, 1)
        await caller.ask(await caller.run("true"), forget={})  # which empties the write-ahead log
    for offset in range(MIB // 2, 5 * MIB, MIB // 2):
        zero(victim.state_dir / "ledger.sqlite", offset)
    async with connect(mesh, other) as caller:
        assert await caller.outputs(bag) == [b"y\n" * 30000] * 100
        victim.wait_for_log("is damaged")
        assert (await caller.copied(bag, 1)).copies == [victim.name]


async def test_large_outputs_cross_a_relay_and_outlive_their_keeper_and_their_maker(mesh):
    hub = mesh.start(slots=0)
    keeper = mesh.start(slots=0)
    maker = mesh.start("--no-listen", "--label", "role=maker", join=hub)
    data = random.randbytes(5 * MIB)
    (mesh.cwd / "data").write_bytes(data)
    async with connect(mesh, keeper) as caller:
        commands = [f"tail -c {size_bytes} {mesh.cwd}/data" for size_bytes in (100 * KIB, 5 * MIB)]
        spec = shell_bag(needs=Needs(labels={"role": "maker"}))
        await caller.ask(create=spec)
        await caller.copied(spec.id)
        await caller.ask(spec.id, append=Append(tasks=lines(*commands), total=2, seal=Seal()))
        await caller.finish(spec.id)
    keeper.kill()
    maker.kill()
    async with connect(mesh, hub) as caller:
        assert [status.bag for status in await caller.bags()] == [spec.id]  # between keepers
        assert await caller.outputs(spec.id) == [data[-100 * KIB :], data]


async def test_state_stays_bounded_when_bags_with_much_output_are_forgotten(mesh):
    agents = mesh.start_many(4)
    async with connect(mesh, agents[0]) as caller:
        for round_number in range(20):
            sizes = [MIB] * 3 + [60_000] * 8
            bag = await caller.run(*(f"yes {round_number} {n} | head -c {size}" for n, size in enumerate(sizes)))
            assert state_bytes(agents[0]) > sum(sizes)
            await caller.ask(bag, forget={})
            assert state_bytes(agents[0]) < 4 * MIB  # the last outputs that it made itself may wait a second
    wait_until(lambda: all(state_bytes(agent) < MIB for agent in agents), "all four to free their space")


@isolated(network=True)
async def test_a_full_disk_is_reported_harms_nothing_and_heals(mesh):
    disk = mesh.root / "a1.state"
    mount_tmpfs(disk)
    agent = mesh.start()
    async with connect(mesh, agent) as caller:
        earlier = await caller.run("echo earlier")
        with pytest.raises(StorageError, match=r"no room in .*a1\.state"):
            await caller.put(bytes(20 * MIB))
        spec = shell_bag()
        await caller.ask(create=spec)
        fill_disk(disk / "filler")
        append = Append(tasks=lines("echo later"), total=1, seal=Seal())
        for _ in range(2):
            with pytest.raises(StorageError, match=r"a1.*ledger\.sqlite.*full"):
                await caller.ask(spec.id, append=append)
        assert "full" in (await caller.peers())["a1"].storage_trouble
        assert await caller.outputs(earlier) == [b"earlier\n"]
        (disk / "filler").unlink()

        async def healed():
            return not (await caller.peers())["a1"].storage_trouble

        await eventually(healed)
        await caller.ask(spec.id, append=append)
        await caller.finish(spec.id)
        assert await caller.outputs(spec.id) == [b"later\n"]
    agent.restart()
    assert "damaged" not in agent.log()


@isolated(network=True)
async def test_forgetting_a_bag_makes_room_on_a_full_disk(mesh):
    disk = mesh.root / "a1.state"
    mount_tmpfs(disk)
    async with connect(mesh, mesh.start()) as caller:
        bag = await caller.run(*["yes | head -c 60000"] * 40)
        kept = await caller.run(*["yes kept | head -c 60000"] * 40)  # so that pages must move for the file to shrink
        await caller.ask(await caller.run("true"), forget={})  # which takes the slack out of the write-ahead log
        fill_disk(disk / "filler")
        await caller.ask(bag, forget={})
        assert shutil.disk_usage(disk).free > 1.5 * MIB
        await caller.run("echo room again")
        assert await caller.outputs(kept) == [b"kept\n" * 12000] * 40


@isolated(network=True)
async def test_an_agent_with_a_full_disk_has_a_neighbour_keep_its_clients_bags(mesh):
    mount_tmpfs(mesh.root / "a1.state")
    full = mesh.start(slots=0)
    mesh.start()
    fill_disk(full.state_dir / "filler")
    async with connect(mesh, full) as caller:
        bag = await caller.run("echo kept elsewhere")
        assert await caller.outputs(bag) == [b"kept elsewhere\n"]
        assert (await caller.bags(bag))[0].keeper == "a2"


@isolated(network=True)
async def test_a_keeper_whose_disk_fills_leaves_its_bag_to_a_copy(mesh):
    mount_tmpfs(mesh.root / "a1.state")
    keeper = mesh.start(slots=0)
    mesh.start()
    async with connect(mesh, keeper) as caller:
        spec = shell_bag()
        await caller.ask(create=spec)
        await caller.copied(spec.id, 1)
        fill_disk(keeper.state_dir / "filler")
        await caller.ask(spec.id, append=Append(tasks=lines("seq 3"), total=1, seal=Seal()))
        assert (await caller.finish(spec.id))[0].status.keeper == "a2"
        assert await caller.outputs(spec.id) == [b"1\n2\n3\n"]
