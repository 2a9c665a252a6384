#!/usr/bin/env python3
"""Play many seeds of the fault simulator, and tell the story of each that breaks a promise."""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from bagflow_agent.sim.faults.rank_trial import RankTrial
from bagflow_agent.sim.faults.trial import Trial


def play(kind: type[Trial], seed: int) -> tuple[int, str]:
    """Returns the number of faults, and what went wrong if anything did."""
    trial = kind(seed)
    try:
        trial.run()
    except Exception:
        return len(trial.story), "\n".join([f"seed {seed}:", *trial.story, traceback.format_exc(limit=-3)])
    return len(trial.story), ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, help="processes to use (default: one a core)")
    parser.add_argument("--ranks", action="store_true", help="play bags of tasks with ranks, among rivals")
    options = parser.parse_args()
    faults = violations = 0
    seeds = range(options.first, options.first + options.count)
    with ProcessPoolExecutor(options.jobs) as pool:
        for count, failure in pool.map(partial(play, RankTrial if options.ranks else Trial), seeds, chunksize=10):
            faults += count
            if failure:
                violations += 1
                print(failure, flush=True)
    print(f"{options.count} seeds, {faults} faults, {violations} violations")
    return int(violations > 0)


if __name__ == "__main__":
    sys.exit(main())
