"""Replays a job log in the Standard Workload Format through the agents' predictor and backfill code.

    python benchmarks/backfill.py PATH/TO/KTH-SP2-1996-2.1-cln.swf [--part first|second|whole ...]

Each user's jobs count as one command. A job's values are its cores and its requested time, which is
also its estimate and its time limit. Exits 1 if the target is missed.
"""

import argparse
import heapq
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from bagflow_agent.core.prediction.predictor import Guess, Model, Predictor, traits_of
from bagflow_agent.core.resources.backfill import Running, Waiting, next_start
from bagflow_agent.core.resources.room import Demand, Room

CORES = 100
# The customary bound, which keeps very short jobs from dominating the slowdown.
BOUND_S = 10
TARGET = 0.2


class Job(NamedTuple):
    submitted_s: float
    seconds: float
    cores: int
    requested_s: float
    user: str

    @property
    def traits(self):
        return traits_of([b"%d" % self.cores, b"%d" % self.requested_s], 0)


def read_jobs(path):
    rows = (line.split() for line in path.read_text().splitlines() if line.strip() and not line.startswith(";"))
    jobs = (Job(float(row[1]), float(row[3]), int(row[7]), float(row[8]), row[11]) for row in rows)
    return [job._replace(seconds=min(job.seconds, job.requested_s)) for job in jobs if job.seconds > 0]


class Estimates:
    """Prediction switched off."""

    def guess(self, job):
        return Guess(job.requested_s, job.requested_s)

    def finished(self, job):
        pass


class Predictions:
    def __init__(self):
        self._predictors = defaultdict(Predictor)

    def guess(self, job):
        predictor = self._predictors[job.user]
        if predictor.is_due:
            predictor.fit()
        return Model(predictor.forecast).guess(job.traits, estimate_s=job.requested_s, limit_s=job.requested_s)

    def finished(self, job):
        self._predictors[job.user].learn(job.traits, job.seconds)


def replay(jobs, guesser, textbook=False):
    """Returns each job's wait. `textbook` backfills in order of arrival and without the guard against starvation."""
    arrivals, free, waits_s = list(enumerate(jobs))[::-1], Room(CORES), [0.0] * len(jobs)
    numbers, waiting, running = [], [], []
    first, first_since = None, 0.0
    while arrivals or running:
        if running and (not arrivals or running[0][0] <= arrivals[-1][1].submitted_s):
            now, number, _, task = heapq.heappop(running)
            free = free.plus(Room(task.demand.cores))
            guesser.finished(jobs[number])
        else:
            number, job = arrivals.pop()
            now = job.submitted_s
            numbers.append(number)
            waiting.append(Waiting(Demand(job.cores), guesser.guess(job), priority=-number if textbook else 0))
        while waiting:
            if numbers[0] != first:
                first, first_since = numbers[0], now
            view = [Running(Room(jobs[n].cores), now - at, it.guess, jobs[n].requested_s) for _, n, at, it in running]
            position = next_start(waiting, free, view, 0.0 if textbook else now - first_since)
            if position is None:
                break
            number, task = numbers.pop(position), waiting.pop(position)
            free, waits_s[number] = free.minus(Room(task.demand.cores)), now - jobs[number].submitted_s
            heapq.heappush(running, (now + jobs[number].seconds, number, now, task))
    return waits_s


def slowdown(jobs, waits_s):
    pairs = zip(jobs, waits_s, strict=True)
    return mean(max(1.0, (wait_s + job.seconds) / max(job.seconds, BOUND_S)) for job, wait_s in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--part", nargs="+", choices=["first", "second", "whole"], default=["second", "whole"])
    arguments = parser.parse_args()
    everything = read_jobs(arguments.log)
    half = len(everything) // 2
    missed = False
    print("| Part | Rule | Mean bounded slowdown | Against EASY | Mean wait, h | Longest wait, h |")
    print("| --- " * 6 + "|")
    for part in arguments.part:
        jobs = {"first": everything[:half], "second": everything[half:], "whole": everything}[part]
        rules = {
            "EASY on the users' estimates": replay(jobs, Estimates(), textbook=True),
            "our backfill on the users' estimates": replay(jobs, Estimates()),
            "our backfill on our predictions": replay(jobs, Predictions()),
        }
        slowdowns = [slowdown(jobs, waits_s) for waits_s in rules.values()]
        for (rule, waits_s), figure in zip(rules.items(), slowdowns, strict=True):
            hours = f"{mean(waits_s) / 3600:.2f} | {max(waits_s) / 3600:.1f}"
            print(f"| {part} | {rule} | {figure:.1f} | {figure / slowdowns[0] - 1:+.1%} | {hours} |")
        missed |= slowdowns[-1] > (1 - TARGET) * slowdowns[0]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
