"""A Snakefile of short jobs on two slots: bagflow beside Snakemake's cluster-generic plug-in with a local shell.

    python benchmarks/snakemake_jobs.py [--rounds 3] [--jobs 200]

Each time is that of the whole `snakemake` command. Snakemake's own local executor is there for scale.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from measuring import fresh_mesh, summary, with_hidden

SLOTS = 2
PEER = "cluster-generic"
PEER_PACKAGES = Path(__file__).resolve().parents[1] / ".cache" / PEER
SNAKEFILE = """
rule all:
    input: expand("out/{number}.txt", number=range(config["jobs"]))

rule short:
    input: "input.txt"
    output: "out/{number}.txt"
    shell: "(cat {input}; echo {wildcards.number}) > {output}"
"""


@contextlib.contextmanager
def bagflow_with_no_mesh(mesh):
    yield ["--executor", "bagflow", "--jobs", "unlimited", "--cores", str(SLOTS)]


@contextlib.contextmanager
def bagflow_in_a_mirror(mesh):
    """The agent is already running, and cannot see the workflow's directory."""
    agent = mesh.start(slots=SLOTS, prefix=with_hidden(mesh.cwd, []))
    yield ["--executor", "bagflow", "--jobs", "unlimited", "--bagflow-connect", agent.address]


@contextlib.contextmanager
def cluster_generic(mesh):
    """The cluster is a queue from which `xargs` starts shells, so no slot idles between two checks of the status."""
    queue = mesh.root / "queue"
    os.mkfifo(queue)
    xargs = ["xargs", f"--arg-file={queue}", f"--max-procs={SLOTS}", "--max-args=1", "--no-run-if-empty", "sh"]
    with subprocess.Popen(xargs, env=mesh.env, stderr=subprocess.DEVNULL), queue.open("w"):
        yield [
            *["--executor", PEER, "--jobs", "unlimited", "--cluster-generic-submit-cmd", f"echo >> {queue}"],
            # By default it looks every 10 s, at 10 jobs a second.
            *["--seconds-between-status-checks", "1", "--max-status-checks-per-second", "1000"],
        ]


@contextlib.contextmanager
def local(mesh):
    yield ["--cores", str(SLOTS)]


SYSTEMS = {
    "bagflow, no mesh": bagflow_with_no_mesh,
    "bagflow, in a mirror": bagflow_in_a_mirror,
    PEER: cluster_generic,
    "local executor": local,
}


def install_peer():
    """Apart from the environment, whose Snakemake all systems share."""
    if not PEER_PACKAGES.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", PEER_PACKAGES]
        subprocess.run([*pip, f"snakemake-executor-plugin-{PEER}"], check=True)


def seconds_for(name, jobs):
    with fresh_mesh() as mesh:
        (mesh.cwd / "Snakefile").write_text(SNAKEFILE)
        (mesh.cwd / "input.txt").write_text("job\n")
        if name == PEER:
            mesh.env["PYTHONPATH"] = str(PEER_PACKAGES)
        with SYSTEMS[name](mesh) as options:
            command = [sys.executable, "-m", "snakemake", *options, "--config", f"jobs={jobs}"]
            started = time.perf_counter()
            done = subprocess.run(command, cwd=mesh.cwd, env=mesh.env, capture_output=True, text=True)
            seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr}")
        for number in range(jobs):
            assert (mesh.cwd / "out" / f"{number}.txt").read_text() == f"job\n{number}\n"
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=200)
    arguments = parser.parse_args()
    install_peer()
    rounds = [{name: seconds_for(name, arguments.jobs) for name in SYSTEMS} for _ in range(arguments.rounds)]
    print(f"{arguments.jobs} jobs on {SLOTS} slots. The target for bagflow is at most 1 of {PEER}'s time.")
    for name in SYSTEMS:
        seconds = [each[name] for each in rounds]
        ratio = statistics.median(each[name] / each[PEER] for each in rounds)
        print(f"{name:22} {summary(seconds, '.1f')} s, {ratio:.2f} of {PEER}'s time")


if __name__ == "__main__":
    main()
