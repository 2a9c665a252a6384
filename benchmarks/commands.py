"""Bags of commands on one machine, each figure beside its peers in the same run.

bagflow, GNU parallel and xargs are timed from their command's start to its exit.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measuring import BAGFLOW, fresh_mesh, slots_busy, summary
from peers import cut_off, install_gnu_parallel, python_with_peers

SLOTS = 2
RATE_TASKS = 5_000


def seconds_for(mesh, argv, stdin=""):
    started = time.perf_counter()
    subprocess.run(argv, input=stdin, text=True, check=True, cwd=mesh.cwd, env=mesh.env, capture_output=True)
    return time.perf_counter() - started


def hyperqueue_seconds():
    argv = [python_with_peers(), Path(__file__).with_name("hyperqueue_rate.py").absolute(), str(RATE_TASKS), str(SLOTS)]
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.run(cut_off(argv), cwd=folder, check=True, capture_output=True).stdout
    return float(printed.split()[-1])


def rate(rounds):
    """`true` tasks a second on two slots."""
    install_gnu_parallel()
    commands = {
        "bagflow": [*BAGFLOW, "run", "-j", str(SLOTS), "true", "{}"],
        "GNU parallel": ["parallel", "--will-cite", "-j", str(SLOTS), "true"],
        "xargs": ["xargs", "-P", str(SLOTS), "-n", "1", "true"],
    }
    times_s = {name: [] for name in [*commands, "HyperQueue"]}
    with fresh_mesh() as mesh:
        for argv in commands.values():
            seconds_for(mesh, argv, "warm-up\n")
        for _ in range(rounds):
            for name, argv in commands.items():
                times_s[name].append(seconds_for(mesh, argv, "".join(f"{task}\n" for task in range(RATE_TASKS))))
            times_s["HyperQueue"].append(hyperqueue_seconds())
    for name, seconds in times_s.items():
        ratio = median(seconds) / median(times_s["bagflow"])
        print(f"{name}: {summary([RATE_TASKS / s for s in seconds], ',.0f')}; bagflow has {ratio:.2f} times that")


def lines(rounds):
    """Tasks a second on two slots of a one-word line, beside the same program given as several words."""
    forms = {"/bin/true {}": ["/bin/true", "{}"], "/bin/true": ["/bin/true"]}
    values = "".join(f"{task}\n" for task in range(RATE_TASKS))
    times_s = {name: [] for name in forms}
    with fresh_mesh() as mesh:
        for _ in range(1 + rounds):
            for name, words in forms.items():
                times_s[name].append(seconds_for(mesh, [*BAGFLOW, "run", "-j", str(SLOTS), *words], values))
    several_words_s, line_s = (median(seconds[1:]) for seconds in times_s.values())
    for name, seconds in times_s.items():
        print(f"run {name}: {summary([RATE_TASKS / s for s in seconds[1:]], ',.0f')}")
    print(f"the line has {several_words_s / line_s:.0%} of the rate of the several words")


def start(rounds):
    """Milliseconds from a cold start to the exit. Five times the rounds, since these are short."""
    arguments, code = ("run", "true", ":::", "1"), "import grpc.aio, cryptography.x509"
    commands = [Path(sys.executable).with_name("bagflow"), *arguments], [sys.executable, "-c", code]
    with fresh_mesh() as mesh:
        times_ms = [[1000 * seconds_for(mesh, argv) for argv in commands] for _ in range(1 + 5 * rounds)]
    ours, pythons = zip(*times_ms[1:], strict=True)
    print(f"bagflow {' '.join(arguments)}: {summary(ours, '.0f')}", end="; ")
    print(f"python -c '{code}': {summary(pythons, '.0f')}; {median(ours) / median(pythons):.2f} times")


def busy(rounds):
    """Eight local agents of four slots, 1,600 tasks of `sleep 0.2`: the share of slot time in use."""
    install_gnu_parallel()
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
