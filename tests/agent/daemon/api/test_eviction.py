"""Agents that hold as many bags as they may."""

import contextlib
import sqlite3

import pytest

import bagflow
from bagflow.errors import InputError
from support.requests import connect, eventually, shell_bag

LIMIT = 4


def start_small(mesh, *options):
    (site := mesh.root / "site").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"import bagflow_proto.limits as limits\nlimits.MAX_BAGS = {LIMIT}")
    return mesh.start(*options, env={"PYTHONPATH": str(site)})


async def delivered(caller, **fields):
    bag = await caller.submit(**fields)
    await caller.ask(bag, delivered={})
    return bag


async def listed(caller):
    return [status.bag for status in await caller.bags()]


def test_more_executors_than_the_limit_come_and_go(mesh):
    start_small(mesh)
    for number in range(LIMIT + 2):
        with bagflow.Executor(connect=mesh.address, key_file=mesh.key_file) as pool:
            assert pool.submit(abs, -number).result() == number


async def test_only_delivered_unnamed_bags_make_room_and_tombstones_stay_bounded(mesh):
    agent = start_small(mesh)
    async with connect(mesh, agent) as caller:
        retried = await caller.submit("exit 1")
        await caller.finish(retried)
        await caller.ask(retried, delivered={})
        await caller.ask(retried, retry={"round": 1})
        await caller.finish(retried)
        spared = [retried, await delivered(caller, name="named"), await caller.run("echo unread")]
        for _ in range(3 * LIMIT):
            newest = await delivered(caller)
        assert await listed(caller) == [*spared, newest]
        assert await caller.outputs(spared[2]) == [b"unread\n"]

        spared.append(await caller.submit())
        with pytest.raises(InputError, match=f"at most {LIMIT} bags"):
            await caller.ask(create=shell_bag(), first_try=True)
        assert await listed(caller) == spared
    agent.process.terminate()
    agent.process.wait()
    with contextlib.closing(sqlite3.connect(agent.state_dir / "ledger.sqlite")) as ledger:
        assert {bag for (bag,) in ledger.execute("SELECT bag FROM entries")} == set(spared)
        assert ledger.execute("SELECT count(*) FROM tombstones").fetchone() == (LIMIT,)


async def test_an_agent_that_is_full_of_copies_has_their_keeper_make_room(mesh):
    keeper, other = start_small(mesh), start_small(mesh)
    async with connect(mesh, keeper) as here, connect(mesh, other) as there:
        bags = [await delivered(here, name="named"), *[await delivered(here) for _ in range(LIMIT - 1)]]
        for bag in bags:
            await here.copied(bag, 1)
        bags.append(await delivered(there))
        assert await listed(there) == [bags[0], *bags[2:]]

        # The named bag outlasts its keeper, although later tombstones have pushed its beacon out of the catalogue.
        for _ in range(3 * LIMIT):
            await delivered(there)
        keeper.process.kill()

        async def is_taken_over():
            return [status.keeper for status in await there.bags("named")] == [other.name]

        await eventually(is_taken_over)
