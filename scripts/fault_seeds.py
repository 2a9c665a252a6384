#!/usr/bin/env python3
"""Play many seeds of the fault simulator, and tell the story of each that breaks a promise or an invariant.

A seed plays the same way each time on one version of the code. --coverage counts the two ways out of each `if`, loop
and `case` in the core, with none excluded. Conditional expressions, `and` and `or` are not counted. It is several times
slower before Python 3.14, so a run can be continued with a later --first.
"""

import argparse
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import coverage

PROGRESS_EVERY = 100


def interrupt(*_: object) -> None:
    raise TimeoutError("the seed has used up its CPU time")


def play(limit_s: float, seed: int) -> tuple[int, float, str]:
    """Returns the number of faults, the CPU seconds, and what went wrong if anything did."""
    # A measurement of coverage must have begun before the core is imported.
    from bagflow_agent.sim.faults.trial import Trial

    began_s, trial, failure = time.process_time(), Trial(seed), ""
    signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, limit_s)
    try:
        trial.run()
    except Exception as error:
        failure = f"seed {seed}:\n{trial.report(error)}\n{traceback.format_exc(limit=-3)}"
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return len(trial.storm.story), time.process_time() - began_s, failure


def report_coverage(measurement: coverage.Coverage, core: Path) -> None:
    measurement.report(show_missing=True, skip_covered=True)
    counts = [count for file in core.rglob("*.py") for count in measurement.branch_stats(str(file)).values()]
    total, taken = map(sum, zip(*counts, strict=True))
    print(f"{taken} of the core's {total} branches were taken: {taken / total:.1%}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, help="processes to use (default: one a core)")
    parser.add_argument("--coverage", metavar="FILE", help="measure the core's branches in one process; add to FILE")
    parser.add_argument("--limit", type=float, default=120, help="CPU seconds after which a seed counts as a loop")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    faults, violations, cpu_s = 0, 0, 0.0
    with ExitStack() as stack:
        if options.coverage:
            core = Path(find_spec("bagflow_agent").origin).parent / "core"
            measurement = coverage.Coverage(options.coverage, branch=True, source=[str(core)], config_file=False)
            measurement.clear_exclude()
            measurement.load()
            stack.callback(report_coverage, measurement, core)
            stack.callback(measurement.save)
            stack.enter_context(measurement.collect())
        is_serial = options.coverage or options.jobs == 1
        play_all = map if is_serial else stack.enter_context(ProcessPoolExecutor(options.jobs)).map
        for seed, (count, seed_s, failure) in zip(seeds, play_all(partial(play, options.limit), seeds), strict=True):
            faults, violations, cpu_s = faults + count, violations + bool(failure), cpu_s + seed_s
            if failure:
                print(failure, flush=True)
            if seed % PROGRESS_EVERY == 0 or seed == seeds[-1]:
                summary = f"{faults} faults, {violations} violations, {cpu_s:.0f} s of CPU"
                if options.coverage:
                    measurement.save()
                print(f"seeds {seeds[0]} to {seed}: {summary}", flush=True)
    return int(violations > 0)


if __name__ == "__main__":
    sys.exit(main())
