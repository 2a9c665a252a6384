"""Many bags and many waits on real agents."""

import asyncio

import bagflow

# More than a session's places for requests, and than a link's for questions.
WAITS = 1100
BAGS = 12


async def test_pending_waits_hold_up_nothing_and_waiting_bags_outlive_a_restart(mesh, monkeypatch):
    monkeypatch.chdir(mesh.cwd)
    keeper, other = mesh.start_many(2)
    async with (
        bagflow.AsyncClient(keeper.address, key_file=mesh.key_file) as submitter,
        bagflow.AsyncClient(other.address, key_file=mesh.key_file) as watcher,
    ):
        parent = await submitter.submit(["true"], require={"site": "later"})
        children = [await submitter.submit(["echo"], [n], name=f"child{n}", after=[parent.id]) for n in range(BAGS)]
        watched = await watcher.bag("child0")
        waits = [asyncio.create_task(watched.wait()) for _ in range(WAITS)]
        for _ in range(3):
            assert (await (await watcher.submit(["true"])).wait(60)).succeeded == 1
        assert not any(wait.done() for wait in waits)
        for wait in waits:
            wait.cancel()
    for agent in (keeper, other):
        agent.kill()
    for agent in (keeper, other):
        agent.restart()
    mesh.start("--label", "site=later")
    async with bagflow.AsyncClient(other.address, key_file=mesh.key_file) as client:
        for number, child in enumerate(children):
            bag = await client.bag(child.name)
            assert (await bag.wait(90)).succeeded == 1
            assert await bag.output() == b"%d\n" % number
