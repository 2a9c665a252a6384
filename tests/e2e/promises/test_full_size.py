"""Faults that show only at size. Each takes minutes or gigabytes at its full size, which FULL_SIZE=1 asks for."""

import asyncio
import os
import shutil
import subprocess

import pytest

import bagflow
from support.harness import PATIENCE_S, wait_until
from support.wire import Wire

IS_FULL_SIZE = bool(os.environ.get("FULL_SIZE"))
MB = 1_000_000
pytestmark = pytest.mark.timeout(1200 if IS_FULL_SIZE else 240)


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def state_bytes(agent):
    listing = subprocess.run(["du", "--bytes", "--summarize", agent.state_dir], capture_output=True, text=True)
    return int(listing.stdout.split()[0])


def test_a_call_that_holds_the_gil_gets_no_agent_taken_for_dead(mesh):
    seconds = 60 if IS_FULL_SIZE else 12  # longer than a lease, and than the silence that ends a link

    def hold_the_gil(starts):
        import ctypes

        with starts.open("a") as file:
            file.write("x")
        return ctypes.PyDLL(None).sleep(seconds)  # PyDLL keeps the lock during a call

    agents = mesh.start_many(2)
    with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
        assert list(pool.map(hold_the_gil, [mesh.cwd / "starts"] * 2)) == [0, 0]
    assert (mesh.cwd / "starts").read_text() == "xx"
    assert not any(sign in agent.log() for agent in agents for sign in ("lost the link", "now keeping", "nobody holds"))


@pytest.mark.skipif(not IS_FULL_SIZE, reason="set FULL_SIZE=1; tests/agent/execution has it with 400 MB")
def test_two_gigabytes_of_output_cross_a_link_whole_and_in_flat_memory(mesh):
    size = 2200 * MB  # past 2**31
    agents = [mesh.start(slots=0), mesh.start()]
    run = mesh.spawn("run", "head", "-c", "{}", "/dev/zero", ":::", size, text=False)
    for _ in range(size // MB - 1):
        assert run.stdout.read(MB) == bytes(MB)
    assert max(peak_bytes(process.pid) for process in (run, *agents)) < 200 * MB
    assert (run.stdout.read(), run.wait(PATIENCE_S)) == (bytes(MB), 0)
    mesh.close()
    shutil.rmtree(mesh.root)


@pytest.mark.skipif(not IS_FULL_SIZE, reason="set FULL_SIZE=1; tests/agent/daemon has it with 3.5 MB")
def test_twenty_bags_of_fifty_megabytes_leave_nothing_once_forgotten(mesh):
    agents = mesh.start_many(3)
    with bagflow.Client(connect=mesh.address, key_file=mesh.key_file) as client:
        for _ in range(20):
            bag = client.submit("head -c {} /dev/urandom", values=[22 * MB] * 2 + [60_000] * 100)
            assert bag.wait().succeeded == 102
            assert all(50 * MB <= state_bytes(agent) < 150 * MB for agent in agents)
            bag.forget()
    wait_until(lambda: all(state_bytes(agent) < 2 * MB for agent in agents), "every holder to free its space")


@pytest.mark.skipif(not IS_FULL_SIZE, reason="set FULL_SIZE=1; tests/agent/daemon has it with 1 MB in all")
async def test_twenty_megabytes_of_results_cross_a_link_of_100_kilobytes_a_second(mesh):
    keeper = mesh.start(slots=0)
    async with Wire(int(keeper.address.rpartition(":")[2]), bytes_per_s=100_000) as wire:
        bag = mesh.submit("--range", "1-20", f"echo {{}} >> starts; head -c {MB} /dev/urandom")
        worker = mesh.launch("--no-listen", "--join", wire.address, "--idle-exit", "10s", join=False)
        assert await asyncio.to_thread(mesh.spawn("wait", bag).wait) == 0
        assert await asyncio.to_thread(worker.wait) == 0
    assert "lost the link" not in worker.log()
    assert sorted(map(int, (mesh.cwd / "starts").read_text().split())) == list(range(1, 21))
    assert len(mesh.run("output", bag, text=False).stdout) == 20 * MB
