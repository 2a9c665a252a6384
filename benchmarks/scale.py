"""What agents cost when they idle, when bags grow, and when the mesh does."""

import contextlib
import itertools
import subprocess
import sys
import time
from statistics import median

import psutil

import bagflow
from measuring import fresh_mesh, slots_busy, summary, wait_until

MB = 10**6
IDLE_S = 20
STATUS_CALLS = 25
KEEPER_COMMANDS = 20_000
KEEPER_CALLS = 100_000
SITE_RTT_MS = {"lab": 0, "campus": 10, "cloud": 60, "overseas": 150}  # from the lab; other pairs go by way of it


def cpu_s(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next((int(line.split()[1]) * 1024 / MB for line in status if line.startswith("VmHWM")), 0.0)


def idle(rounds):
    """An idle agent with eight neighbours, with its launcher, after a bag."""
    with fresh_mesh() as mesh:
        hub = mesh.start(slots=2)
        mesh.run("run", "true", ":::", *"abcd")
        mesh.start_many(8, "--no-listen")  # so each can link only to the hub
        wait_until(lambda: len(mesh.json("overlay")) == 8, "eight links")
        time.sleep(IDLE_S)
        family = [psutil.Process(hub.pid), *psutil.Process(hub.pid).children(recursive=True)]
        shares = []
        for _ in range(rounds):
            before_s = cpu_s(*family)
            time.sleep(IDLE_S)
            shares.append((cpu_s(*family) - before_s) / IDLE_S)
        resident_mb = sum(process.memory_info().rss for process in family) / MB
        print(f"{resident_mb:.0f} MB resident in {len(family)} processes; {summary(shares, '.2%')} of a core")


def run_commands(mesh, tasks):
    return mesh.spawn("run", "--range", f"1-{tasks}", "true", "{}")


def map_calls(mesh, tasks):
    code = f"import bagflow\nwith bagflow.Executor({mesh.address!r}) as pool: sum(pool.map(abs, range({tasks})))"
    return subprocess.Popen([sys.executable, "-c", code], cwd=mesh.cwd, env=mesh.env, stderr=subprocess.PIPE)


def one_bag(mesh, start_client, tasks):
    keeper = mesh.start(slots=2)
    began = time.perf_counter()
    client, client_mb = start_client(mesh, tasks), 0.0
    while client.poll() is None:
        client_mb = max(client_mb, peak_mb(client.pid))
        time.sleep(0.05)
    if client.returncode:
        raise SystemExit(client.stderr.read())
    rate = tasks / (time.perf_counter() - began)
    return {"tasks a second": rate, "client MB": client_mb, "keeper MB": peak_mb(keeper.pid)}


def status_ms(mesh):
    began = time.perf_counter()
    mesh.run("status")
    return 1000 * (time.perf_counter() - began)


def compare_sizes(start_client, *sizes):
    with contextlib.ExitStack() as stack:
        meshes = {tasks: stack.enter_context(fresh_mesh()) for tasks in sizes}
        bags = {tasks: one_bag(mesh, start_client, tasks) for tasks, mesh in meshes.items()}
        # In turn, since the machine's speed drifts while a large bag runs.
        rounds_ms = [{tasks: status_ms(mesh) for tasks, mesh in meshes.items()} for _ in range(STATUS_CALLS)]
    for tasks, figures in bags.items():
        figures["status ms"] = median(times_ms[tasks] for times_ms in rounds_ms)
    for fewer, more in itertools.pairwise(sizes):
        print(f"{more:,} tasks against {fewer:,}:")
        for name, small in bags[fewer].items():
            print(f"  {name}: {bags[more][name]:,.0f} and {small:,.0f}, {bags[more][name] / small:.2f} times")


def memory(rounds):
    """Bags of `true` of growing size. One round, since memory hardly varies."""
    compare_sizes(run_commands, 10_000, 100_000)


def million(rounds):
    """The same up to a million tasks, which takes a quarter of an hour."""
    compare_sizes(run_commands, 10_000, 100_000, 1_000_000)


def million_calls(rounds):
    """A million no-op calls against 100,000."""
    compare_sizes(map_calls, 100_000, 1_000_000)


def keeper(rounds):
    """The keeper's own CPU for each task, in microseconds, while two other agents run them and hold copies."""
    with fresh_mesh() as mesh:
        process = psutil.Process(mesh.start(slots=0).pid)
        mesh.start_many(2)

        def commands(count):
            mesh.run("run", "--range", f"1-{count}", "true", "{}")

        def calls(count):
            with bagflow.Executor(mesh.address, key_file=mesh.key_file) as pool:
                list(pool.map(abs, range(count)))

        for work, count in ((commands, KEEPER_COMMANDS), (calls, KEEPER_CALLS)):
            costs_us = []
            for _ in range(rounds):
                before_s = cpu_s(process)
                work(count)
                costs_us.append(1e6 * (cpu_s(process) - before_s) / count)
            print(f"{count:,} {work.__name__}: {summary(costs_us, '.0f')}")


def wide(rounds):
    """32 agents of two slots at four emulated sites, 4,000 tasks of `sleep 0.5`: the share of slot time in use."""
    with fresh_mesh() as mesh:
        rows = [["", *SITE_RTT_MS]]
        for site, rtt_ms in SITE_RTT_MS.items():
            rows.append([site, *(0.5 if other == site else rtt_ms + ms for other, ms in SITE_RTT_MS.items())])
        (mesh.root / "rtt.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        for site in SITE_RTT_MS:
            mesh.start_many(8, "--label", f"site={site}", "--emulate-rtt", mesh.root / "rtt.csv", slots=2)
        time.sleep(30)  # for the overlay to settle
        shares = []
        for number in range(rounds):
            mesh.run("run", "--name", f"wide{number}", "sleep", input="0.5\n" * 4000)
            shares.append(slots_busy(mesh.json("results", f"wide{number}"), 64))
        print(summary(shares, ".1%"))
