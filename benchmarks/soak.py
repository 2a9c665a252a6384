"""Runs a bag of tasks with files on six agents, while one after another is killed, frozen or sent SIGTERM.

    python benchmarks/soak.py [--tasks 50000] [--every 20] [--seed 1] [shared] [mirrored]

In `shared` the agents see the client's directory, and in `mirrored` none does. Each task reads a file, writes one
in several steps and appends a line to a log. One client follows the bag throughout, and every file is checked at
the end. Exits 1 if a target is missed.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from statistics import median

import psutil

from measuring import fresh_mesh

# isort: split
from support.isolation import with_hidden

AGENTS, SLOTS = 6, 2
INPUTS = 100
LONGEST_FREEZE_S = 25
MAX_RERUN_SHARE = 0.03
MAX_GROWTH = 1.25
# Each run signs both ends of its file, so that a mixture of two runs shows.
COMMAND = (
    f'run=$BAGFLOW_AGENT-$$; {{ echo "begun $run"; cat in/$(( $BAGFLOW_TASK % {INPUTS} )); sleep 0.05; '
    'echo "ended $run"; } > out/{}; echo {} >> log; echo {}'
)


def input_text(number):
    """A tenth are too large to travel in a message."""
    return f"input {number}\n" * (5000 if number % 10 == 0 else 5)


def footprint(agents):
    """Of the largest agent: its memory in MB, and its open files."""
    processes = [psutil.Process(agent.pid) for agent in agents]
    return max(p.memory_info().rss for p in processes) / 1e6, max(p.num_fds() for p in processes)


def is_whole(path, task):
    text = path.read_text() if path.exists() else ""
    match = re.fullmatch(r"begun (\S+)\n(.*)ended \1\n", text, re.DOTALL)
    return match is not None and match[2] == input_text(task % INPUTS)


class Soak:
    def __init__(self, mesh, is_mirrored, options):
        self._mesh, self._is_mirrored, self._options = mesh, is_mirrored, options
        self._rng = random.Random(options.seed)
        self._faults, self._samples = Counter(), []
        self._ended = 0

    def run(self):
        mesh, total = self._mesh, self._options.tasks
        for name in ("in", "out"):
            (mesh.cwd / name).mkdir()
        for number in range(INPUTS):
            (mesh.cwd / "in" / str(number)).write_text(input_text(number))
        for _ in range(AGENTS):
            self._start_agent()
        with (mesh.root / "printed").open("w") as printed:
            client = mesh.spawn("run", "--range", f"1-{total}", COMMAND, stdout=printed, stderr=None)
        started = struck_at = time.monotonic()
        while client.poll() is None:
            time.sleep(0.2)
            if time.monotonic() > struck_at + self._options.every:
                self._strike()
                struck_at = time.monotonic()
        faults = ", ".join(f"{count} {what}" for what, count in sorted(self._faults.items()))
        print(f"{total} tasks in {time.monotonic() - started:.0f} s, exit status {client.returncode}; {faults}")
        checks = [self._check_results(), self._check_files(), self._check_agents()]
        return all(checks) and client.returncode == 0

    def _start_agent(self):
        self._mesh.start(slots=SLOTS, prefix=with_hidden(self._mesh.cwd, []) if self._is_mirrored else ())

    def _strike(self):
        alive = [agent for agent in self._mesh.agents if agent.is_alive]
        self._samples.append(footprint(alive))
        keeper = self._mesh.agent(self._mesh.json("status")[0]["keeper"])
        victim = keeper if keeper.is_alive and self._rng.random() < 0.4 else self._rng.choice(alive)
        fault = self._rng.choice(["kills", "freezes", "SIGTERMs"])
        self._faults.update([fault] + ["of them of the keeper"] * (victim is keeper))
        if fault == "freezes":
            victim.freeze()
            time.sleep(self._rng.uniform(1, LONGEST_FREEZE_S))
            victim.thaw()
        else:
            victim.kill() if fault == "kills" else victim.stop()
            self._ended += 1
            self._start_agent()

    def _check_results(self):
        mesh = self._mesh
        expected = [str(task) for task in range(1, self._options.tasks + 1)]
        stored = mesh.run("output", mesh.json("status")[0]["bag"], status=None).stdout.split()
        is_right = stored == expected == sorted((mesh.root / "printed").read_text().split(), key=int)
        print(f"every result stored and printed once: {is_right}")
        return is_right

    def _check_files(self):
        cwd, tasks = self._mesh.cwd, range(1, self._options.tasks + 1)
        wrong = [task for task in tasks if not is_whole(cwd / "out" / str(task), task)]
        strays = {path.name for path in (*cwd.iterdir(), *(cwd / "out").iterdir())} - {"in", "out", "log"}
        strays -= set(map(str, tasks))
        logged = Counter(map(int, (cwd / "log").read_text().split()))
        rerun_share = sum(count > 1 for count in logged.values()) / len(tasks)
        # Only the changes of the run that counts come back from a mirror.
        most_share = 0.0 if self._is_mirrored else MAX_RERUN_SHARE
        print(f"files that are missing or wrong: {len(wrong)} {wrong[:10]}; stray files: {len(strays)}")
        print(f"tasks missing from the log: {len(set(tasks) - set(logged))}", end="; ")
        print(f"in it more than once: {rerun_share:.2%} (target: at most {most_share:.0%})")
        return not wrong and not strays and set(logged) == set(tasks) and rerun_share <= most_share

    def _check_agents(self):
        died_unasked = sum(not agent.is_alive for agent in self._mesh.agents) - self._ended
        print(f"agents that died unasked: {died_unasked}")
        if not (third := len(self._samples) // 3):
            return not died_unasked
        (early_mb, early_files), (late_mb, late_files) = (
            map(median, zip(*part, strict=True)) for part in (self._samples[:third], self._samples[-third:])
        )
        print(f"largest agent, first and last third: {early_mb:.0f} and {late_mb:.0f} MB", end=", ")
        print(f"{early_files:.0f} and {late_files:.0f} open files")
        return not died_unasked and late_mb <= MAX_GROWTH * early_mb and late_files <= MAX_GROWTH * early_files


def main():
    places = ["shared", "mirrored"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("places", nargs="*", metavar="PLACE", help="shared or mirrored (default: both)")
    parser.add_argument("--tasks", type=int, default=50_000)
    parser.add_argument("--every", type=float, default=20, metavar="SECONDS", help="the time between two faults")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.places) - set(places):
        parser.error(f"there is no place {unknown.pop()}")
    met = []
    for place in options.places or places:
        print(f"{place}:", flush=True)
        with fresh_mesh() as mesh:
            met.append(Soak(mesh, place == "mirrored", options).run())
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
