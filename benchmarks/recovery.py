"""What one fault costs on three real agents of two slots.

    python benchmarks/recovery.py [rate] [gap] [work] [--tasks 10000]

rate  The keeper is killed with half the bag queued: tasks a second and slot, before and after.
gap   The longest time in which no task starts, for each kind of fault, with and without files.
work  An agent is frozen for 30 s under a ten-minute task, which the benchmark ends soon after: the work lost.

Tasks record their own starts. Exits 1 if a target is missed.
"""

import argparse
import itertools
import sys
import time

from measuring import fresh_mesh, wait_until

AGENTS, SLOTS = 3, 2
MIN_RATE_SHARE = 0.8
MAX_GAP_S = 15.0
FREEZE_S, SILENCE_S = 15.0, 30.0
# The keeper's tasks are reissued within this time. The rate that counts is the one at which those then run.
REISSUED_S = 11.0
FILES = {
    "no files": ([], ":"),
    "a small --output": (["--output", "out/{}"], "echo {} > out/{}"),
    "an --output of 40 kB": (["--output", "out/{}"], "printf '%40000s' {} > out/{}"),
}


class Sweep:
    """A bag of short tasks, which its client follows."""

    def __init__(self, mesh, tasks, task_s, options=(), command=":"):
        mesh.start_many(AGENTS, slots=SLOTS)
        self._mesh, self._log = mesh, mesh.root / "starts"
        self._log.touch()
        line = f"echo $EPOCHREALTIME >> {self._log}; sleep {task_s}; {command} # {{}}"
        self.client = mesh.spawn("run", *options, "--range", f"1-{tasks}", line, env={"LC_ALL": "C"})

    def starts(self):
        return sorted(map(float, self._log.read_text().split("\n")[:-1]))

    def victim(self, is_keeper, after_starts):
        wait_until(lambda: len(self.starts()) >= after_starts, timeout_s=600)
        keeper = self._mesh.json("status")[0]["keeper"]
        return next(agent for agent in self._mesh.agents if (agent.name == keeper) == is_keeper)

    def finish(self):
        said = self.client.communicate()[1]
        assert self.client.returncode == 0, said
        return self.starts()


def rate(starts, slots):
    return (len(starts) - 1) / (starts[-1] - starts[0]) / slots


def measure_rate(tasks):
    with fresh_mesh() as mesh:
        sweep = Sweep(mesh, tasks, 0.02)
        sweep.victim(True, tasks // 2).kill()
        died_at, starts = time.time(), sweep.finish()
    before = rate([at for at in starts if at < died_at], AGENTS * SLOTS)
    after = rate([at for at in starts if at > died_at + REISSUED_S], (AGENTS - 1) * SLOTS)
    overall = rate([at for at in starts if at > died_at], (AGENTS - 1) * SLOTS)
    print(f"tasks a second and slot: {before:.1f} before the keeper's death, {after:.1f} from {REISSUED_S:g} s after")
    print(f"that is {after / before:.0%} (target: {MIN_RATE_SHARE:.0%}); with the takeover, {overall / before:.0%}")
    return after >= MIN_RATE_SHARE * before


def freeze(agent):
    agent.freeze()
    time.sleep(FREEZE_S)
    agent.thaw()


FAULTS = {
    "the keeper is frozen for 15 s": (True, freeze),
    "the keeper is frozen for good": (True, lambda agent: agent.freeze()),
    "the keeper is killed": (True, lambda agent: agent.kill()),
    "the keeper gets SIGTERM": (True, lambda agent: agent.stop()),
    "a copy is frozen for 15 s": (False, freeze),
}


def measure_gap(tasks, fault, files):
    is_keeper, strike = FAULTS[fault]
    with fresh_mesh() as mesh:
        sweep = Sweep(mesh, tasks, 0, *FILES[files])
        strike(sweep.victim(is_keeper, tasks // 4))
        gap_s = max(later - earlier for earlier, later in itertools.pairwise(sweep.finish()))
    print(f"{fault}, {files}: at most {gap_s:.1f} s with no start (target: {MAX_GAP_S:g} s)", flush=True)
    return gap_s <= MAX_GAP_S


def measure_gaps(tasks):
    met = [measure_gap(tasks, fault, files) for fault in FAULTS for files in FILES]
    return all(met)


def measure_work(_):
    """One slot is free, so a second run would start at once."""
    command = "echo {} >> starts; for second in $(seq 600); do [ -e enough ] || sleep 1; echo $second; done > out{}"
    lost = []
    for is_keeper in (True, False):
        with fresh_mesh() as mesh:
            mesh.start_many(AGENTS, slots=SLOTS)
            tasks, log = AGENTS * SLOTS - 1, mesh.cwd / "starts"
            log.touch()
            client = mesh.spawn("run", "--range", f"1-{tasks}", command)
            wait_until(lambda log=log, tasks=tasks: len(log.read_text().split()) == tasks)
            keeper = mesh.json("status")[0]["keeper"]
            victim = next(agent for agent in mesh.agents if (agent.name == keeper) == is_keeper)
            victim.freeze()
            time.sleep(SILENCE_S)
            victim.thaw()
            time.sleep(MAX_GAP_S)
            (mesh.cwd / "enough").touch()
            client.communicate()
            whole = "".join(f"{second}\n" for second in range(1, 601))
            is_whole = [path.read_text() for path in mesh.cwd.glob("out*")] == tasks * [whole] and not client.returncode
            restarts = len(log.read_text().split()) - tasks
        who = "the keeper" if is_keeper else "a copy"
        print(f"{who} is silent for {SILENCE_S:g} s: {restarts} tasks restarted (target: 0); files whole: {is_whole}")
        lost.append(restarts or not is_whole)
    return not any(lost)


def main():
    parts = {"rate": measure_rate, "gap": measure_gaps, "work": measure_work}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="rate, gap or work (default: all)")
    parser.add_argument("--tasks", type=int, default=10_000)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    met = [parts[part](options.tasks) for part in options.parts or parts]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
