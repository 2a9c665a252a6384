"""Runs one-second tasks on six agents of two slots while one after another is killed and replaced.

    python benchmarks/soak.py [--minutes 10] [--seed 1]

Tasks record their own starts. One client feeds and follows the bag throughout. Exits 1 if a target is missed.
"""

import argparse
import random
import sys
import time
from collections import Counter
from statistics import median

import psutil

from support import fresh_mesh

AGENTS, SLOTS = 6, 2
KILL_EVERY_S = 20
MAX_RERUN_SHARE = 0.03
MAX_GROWTH = 1.25


def footprint(agents):
    """Of the largest agent: its memory in MB, and its open files."""
    processes = [psutil.Process(agent.pid) for agent in agents]
    return max(p.memory_info().rss for p in processes) / 1e6, max(p.num_fds() for p in processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    total = round(options.minutes * 60 * AGENTS * SLOTS)
    with fresh_mesh() as mesh, (mesh.root / "printed").open("w+") as printed:
        mesh.start_many(AGENTS, slots=SLOTS)
        command = "echo {} >> starts; sleep 1; echo {}"
        client = mesh.spawn("run", "--name", "soak", "--range", f"1-{total}", command, stdout=printed, stderr=None)
        started, samples, kills, keepers_killed = time.monotonic(), [], 0, 0
        while client.poll() is None:
            if time.monotonic() < started + (kills + 1) * KILL_EVERY_S:
                time.sleep(0.2)
                continue
            alive = [agent for agent in mesh.agents if agent.is_alive]
            samples.append(footprint(alive))
            victim = rng.choice(alive)
            keepers_killed += mesh.json("status", "soak")[0]["keeper"] == victim.name
            victim.kill()
            kills += 1
            mesh.start(slots=SLOTS)
        seconds = time.monotonic() - started
        starts = Counter((mesh.cwd / "starts").read_text().split())
        stored = mesh.run("output", "soak").stdout.split()
        printed.seek(0)
        expected = [str(task) for task in range(1, total + 1)]
        is_whole = client.returncode == 0 and stored == expected and sorted(printed.read().split(), key=int) == expected
        died_unasked = len(mesh.agents) - kills - sum(agent.is_alive for agent in mesh.agents)

    rerun_share = sum(count > 1 for count in starts.values()) / total
    third = max(1, len(samples) // 3)
    (early_mb, early_files), (late_mb, late_files) = (
        map(median, zip(*part, strict=True)) for part in (samples[:third], samples[-third:])
    )
    print(f"{total} tasks in {seconds:.0f} s; {kills} agents killed, {keepers_killed} of them the keeper")
    print(f"every result stored and printed once: {is_whole}; agents that died unasked: {died_unasked}")
    print(f"tasks that ran more than once: {rerun_share:.2%} (target: under {MAX_RERUN_SHARE:.0%})")
    print(f"largest agent, first and last third: {early_mb:.0f} and {late_mb:.0f} MB", end=", ")
    print(f"{early_files:.0f} and {late_files:.0f} open files")
    is_flat = late_mb <= MAX_GROWTH * early_mb and late_files <= MAX_GROWTH * early_files
    return int(not (is_whole and is_flat and not died_unasked and rerun_share < MAX_RERUN_SHARE))


if __name__ == "__main__":
    sys.exit(main())
