"""Bags of commands on real agents, each figure beside its peer in the same run.

    python benchmarks/commands.py [--rounds 5] [FIGURE ...]

Every system is timed from its command's start to its exit, and bagflow has its defaults: TLS on, output and
results stored. GNU parallel must be installed.
"""

import argparse
import subprocess
import time
from statistics import median

import psutil

from support import BAGFLOW, fresh_mesh, slots_busy, summary

SLOTS = 2
RATE_TASKS = 5_000


def seconds_for(mesh, argv, stdin=""):
    started = time.perf_counter()
    subprocess.run(argv, input=stdin, text=True, check=True, cwd=mesh.cwd, env=mesh.env, capture_output=True)
    return time.perf_counter() - started


def interleaved(rounds, commands, stdin=""):
    """Each command's times, after one round that only warms the caches."""
    times_s = {name: [] for name in commands}
    with fresh_mesh() as mesh:
        for argv in commands.values():
            seconds_for(mesh, argv, stdin[:20])
        for _ in range(rounds):
            for name, argv in commands.items():
                times_s[name].append(seconds_for(mesh, argv, stdin))
    return times_s


def rate(rounds):
    """`true` tasks a second on two slots."""
    commands = {
        "bagflow": [*BAGFLOW, "run", "-j", str(SLOTS), "true", "{}"],
        "GNU parallel": ["parallel", "--will-cite", "-j", str(SLOTS), "true"],
        "xargs": ["xargs", "-P", str(SLOTS), "-n", "1", "true"],
    }
    times_s = interleaved(rounds, commands, "".join(f"{task}\n" for task in range(RATE_TASKS)))
    for name, seconds in times_s.items():
        ratio = median(seconds) / median(times_s["bagflow"])
        print(f"{name}: {summary([RATE_TASKS / s for s in seconds], ',.0f')}; bagflow has {ratio:.2f} times that")


def busy(rounds):
    """Eight local agents of four slots, 1,600 tasks of `sleep 0.2`: the share of slot time in use."""
    shares = {"bagflow": [], "GNU parallel -j 32": []}
    with fresh_mesh() as mesh:
        for number in range(rounds):
            name = f"busy{number}"
            mesh.run("run", "--local", 8, "-j", 4, "--name", name, "sleep", ":::", *["0.2"] * 1600)
            shares["bagflow"].append(slots_busy(mesh.json("results", name), 32))
            seconds_for(mesh, ["parallel", "--will-cite", "-j", "32", "--joblog", "log", "sleep"], "0.2\n" * 1600)
            rows = [line.split("\t") for line in (mesh.cwd / "log").read_text().splitlines()[1:]]
            jobs = [{"started": float(row[2]), "seconds": float(row[3])} for row in rows]
            shares["GNU parallel -j 32"].append(slots_busy(jobs, 32))
    for name, values in shares.items():
        print(f"{name}: {summary(values, '.1%')}")


def peak_mb(pid):
    with open(f"/proc/{pid}/status") as status:
        return next((int(line.split()[1]) / 1000 for line in status if line.startswith("VmHWM")), 0.0)


def peaks_mb(tasks):
    with fresh_mesh() as mesh:
        keeper = mesh.start(slots=SLOTS)
        client, client_mb = mesh.spawn("run", "--range", f"1-{tasks}", "true", "{}"), 0.0
        while client.poll() is None:
            client_mb = max(client_mb, peak_mb(client.pid))
            time.sleep(0.05)
        if client.returncode or not psutil.pid_exists(keeper.pid):
            raise SystemExit(client.stderr.read())
        return {"client": client_mb, "keeper": peak_mb(keeper.pid)}


def memory(rounds):
    """Peak memory for 100,000 tasks against 10,000. One round, since it hardly varies."""
    small, large = peaks_mb(10_000), peaks_mb(100_000)
    for name in small:
        print(f"{name}: {small[name]:.0f} MB and {large[name]:.0f} MB, {large[name] / small[name]:.2f} times")


FIGURES = {figure.__name__: figure for figure in (rate, busy, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"some of: {', '.join(FIGURES)}")
    options = parser.parse_args()
    for name in options.figures or FIGURES:
        print(f"\n{FIGURES[name].__doc__}", flush=True)
        FIGURES[name](options.rounds)


if __name__ == "__main__":
    main()
