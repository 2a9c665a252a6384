"""What many bags cost real agents, in CPU time.

    python benchmarks/bags.py [at-once] [finished] [blocked] [waiting] [--agents 3] [--bags 2000] [--stored 5000]

at-once   All agents' CPU for each one-task bag: at once, one by one, with names, and with a task that sleeps.
finished  With that many bags stored: an idle agent's share of a core, the time of one status, and a restart.
blocked   The same with bags that come after a running one.
waiting   The same with a mix of bags that are blocked, wait behind busy slots, or have needs that no agent meets.

Exits 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import math
import os
import sys
import time
from functools import partial

import psutil

import bagflow
from measuring import fresh_mesh

SLOTS = 2
MAX_MS_PER_BAG, MAX_IDLE_PERCENT, MAX_RESTART_S = 15.0, 2.0, 5.0
IDLE_S = 6.0
# After a restart the agents have long made their first inventories by then.
SETTLING_S = 8.0


@contextlib.contextmanager
def standing_mesh(agents):
    with fresh_mesh() as mesh, contextlib.chdir(mesh.cwd):
        os.environ["XDG_STATE_HOME"] = mesh.env["XDG_STATE_HOME"]
        mesh.start_many(agents, slots=SLOTS)
        yield mesh


def cpu_s(mesh):
    return [sum(psutil.Process(agent.pid).cpu_times()[:2]) for agent in mesh.agents]


def report(what, value, most, unit):
    print(f"{what:<44}{value:7.2f} {unit}{'' if value < most else f'   MISSED: the target is {most:g}'}", flush=True)
    return value < most


def one_by_one(mesh, count):
    with bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
        return [bag.wait() for bag in [client.submit(["true"], [n]) for n in range(count)]]


def for_each(mesh, count, act):
    async def run():
        async with bagflow.AsyncClient(mesh.address, key_file=mesh.key_file) as client:
            return await asyncio.gather(*(act(client, n) for n in range(count)))

    return asyncio.run(run())


def at_once(mesh, count, command=("true",), is_named=False):
    async def submit_and_wait(client, n):
        return await (await client.submit(list(command), [0.1], name=f"bag{n}" if is_named else None)).wait()

    return for_each(mesh, count, submit_and_wait)


def measure_at_once(mesh, count):
    """Only the first way has a target, so the others take fewer bags. Returns how many ran, and the verdict."""
    few = max(1, count // 10)
    ways = {
        "at once": (count, at_once),
        "one by one": (few, one_by_one),
        "with names": (few, partial(at_once, is_named=True)),
        "of sleep 0.1": (few, partial(at_once, command=["sleep"])),
    }
    met = []
    for what, (bags, way) in ways.items():
        before_s = sum(cpu_s(mesh))
        assert all(status.succeeded == 1 for status in way(mesh, bags))
        each_ms = (sum(cpu_s(mesh)) - before_s) / bags * 1000
        met.append(report(f"{bags:,} bags {what}", each_ms, MAX_MS_PER_BAG if way is at_once else math.inf, "ms each"))
    return sum(bags for bags, _ in ways.values()), met


def idle_percent(mesh):
    before = cpu_s(mesh)
    time.sleep(IDLE_S)
    return max(now - then for now, then in zip(cpu_s(mesh), before, strict=True)) / IDLE_S * 100


def measure_stored(mesh, what):
    time.sleep(3)
    met = [report(f"{what}: an idle agent", idle_percent(mesh), MAX_IDLE_PERCENT, "% of a core")]
    for agent in mesh.agents:
        agent.kill()
    for agent in mesh.agents:
        agent.restart()
    time.sleep(SETTLING_S)
    met.append(report(f"{what}: an agent's restart", max(cpu_s(mesh)), MAX_RESTART_S, "s"))
    with bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
        statuses = client.status()
        bag, began = client.bag(statuses[len(statuses) // 2].bag), time.perf_counter()
        for _ in range(20):
            bag.status()
        print(f"{f'{what}: the status of one':<44}{(time.perf_counter() - began) * 50:7.2f} ms")
    return met


def submit_waiting(mesh, count, are_all_blocked):
    with bagflow.Client(mesh.address, key_file=mesh.key_file) as client:
        busy = client.submit(["sleep"], [3600] * SLOTS * len(mesh.agents), priority=1)
    kinds = [{"after": [busy.id]}] + ([] if are_all_blocked else [{}, {"gpus": 1}])
    for_each(mesh, count, lambda client, n: client.submit(["true"], [n], **kinds[n % len(kinds)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["at-once", "finished", "blocked", "waiting"])
    parser.add_argument("--agents", type=int, default=3)
    parser.add_argument("--bags", type=int, default=2000)
    parser.add_argument("--stored", type=int, default=5000)
    arguments, met = parser.parse_args(), []
    if {"at-once", "finished"} & set(arguments.parts):
        with standing_mesh(arguments.agents) as mesh:
            stored, met = measure_at_once(mesh, arguments.bags) if "at-once" in arguments.parts else (0, [])
            if "finished" in arguments.parts:
                at_once(mesh, max(0, arguments.stored - stored))
                met += measure_stored(mesh, f"{max(stored, arguments.stored):,} finished bags")
    for part in sorted({"blocked", "waiting"} & set(arguments.parts)):
        with standing_mesh(arguments.agents) as mesh:
            submit_waiting(mesh, arguments.stored, are_all_blocked=part == "blocked")
            met += measure_stored(mesh, f"{arguments.stored:,} {part} bags")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
