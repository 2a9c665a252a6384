"""Replays a job log in the Standard Workload Format through the code that places tasks of several ranks.

    python benchmarks/placement.py PATH/TO/KTH-SP2-1996-2.1-cln.swf [--only sites changing torus star]

Everything is simulated, and docs/design/placement.md states the model. Exits 1 if a target is missed.

The settings are these:

sites     Four sites of 25 cores, and the jobs that fit one. The baselines share our queue and backfilling.
changing  The same, but the load alternates every 1,000 jobs, and the traffic every 2,000.
torus     16 jobs always wait. Fragmentation is the share of core time that is idle while some waiting job
          needs no more cores than are free.
star      Each user is a tenant with one pattern. Jobs without room wait, as in an agent, or are turned away.
"""

import argparse
import math
import sys
from functools import partial
from itertools import groupby, product
from pathlib import Path
from statistics import mean

from backfill import BOUND_S, CORES, read_jobs
from bagflow_agent.core.gangs.placement import Pattern, Placement, Request, Wait, atcs, plan, sites, star
from bagflow_agent.core.gangs.placement.grid import grid_of, members, set_of, shapes
from bagflow_agent.core.gangs.placement.regions import prism
from bagflow_agent.core.gangs.placement.shares import Space, after, fill, loads, uplinks
from bagflow_agent.core.gangs.placement.traffic import share_leaving
from placement_replay import UPLINK_BYTES_PER_S, WINDOW, Replay, Task

PATTERNS = (Pattern.MASTER_WORKER, Pattern.ALL_TO_ALL, Pattern.MESH2D)
SITE_CORES = 25
LOAD = 0.6  # offered; these jobs alone are about half of the work in the log
# What a job of 16 ranks, cut in half, asks of an uplink.
LIGHT, HEAVY = 0.5, 2.0
TUNED = (1.0, 0.6)  # the link and split thresholds, from the first half
GRID = tuple(product((0.5, 1.0), (0.0, 0.6, 0.8)))
PHASE_JOBS = 1000
TORUS = (5, 5, 4)
STARS = {"equal": (25, 25, 25, 25), "unequal": (40, 30, 20, 10)}
ROUND_S = 600


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def traffic_for(pattern, level):
    return level * UPLINK_BYTES_PER_S / share_leaving(Request(16, pattern), 0, 8)


def at_load(jobs, offered):
    """Scales the gaps between arrivals. The loads take turns, each for PHASE_JOBS jobs."""
    own = sum(job.cores * job.seconds for job in jobs) / CORES / (jobs[-1].submitted_s - jobs[0].submitted_s)
    now_s, scaled = 0.0, []
    for number, job in enumerate(jobs):
        gap_s = job.submitted_s - jobs[max(0, number - 1)].submitted_s
        now_s += gap_s * own / offered[number // PHASE_JOBS % len(offered)]
        scaled.append(job._replace(submitted_s=now_s))
    return scaled


def site_labels(sizes, **more):
    return [{"site": f"s{site}", "uplink": str(UPLINK_BYTES_PER_S), **more} for site in range(len(sizes))]


def first_fit(request, spaces):
    return fill(request.ranks, range(len(spaces)), spaces)


def planner_of(split):
    """The same queue and backfilling as ours, with another way of splitting a task."""
    return partial(sites.plan, split=split)


def slowdown_on_sites(jobs, pattern, levels, thresholds=(None, None), split=None):
    """The mean bounded slowdown against the run time in the log, and the share of time with a saturated link."""
    traffics = [traffic_for(pattern, level) for level in levels]
    tasks = [
        Task(job, Request(job.cores, pattern, traffics[number // PHASE_JOBS % len(levels)], *thresholds))
        for number, job in enumerate(jobs)
    ]
    planner = planner_of(split) if split else plan
    replay = Replay(tasks, site_labels(STARS["equal"]), STARS["equal"], planner, split=split or atcs.split)
    assert len(replay.done) == len(jobs)
    slowdowns = ((run.ended_s - run.arrived_s) / max(run.task.job.seconds, BOUND_S) for run in replay.done)
    return mean(max(1.0, each) for each in slowdowns), replay.saturated_s / replay.now_s


def fitting_one_site(jobs, offered):
    return at_load([job for job in jobs if job.cores <= SITE_CORES], offered)


def on_sites(jobs):
    jobs, met = fitting_one_site(jobs, [LOAD]), True
    alone, _ = slowdown_on_sites(jobs, Pattern.NONE, [0], (0.0, 1.0))
    heading("Pattern", "Traffic", "One site", "First fit", "Its time saturated", "MBAS", "Against one site", "ATCS")
    for pattern, (name, level) in product(PATTERNS, {"light": LIGHT, "heavy": HEAVY}.items()):
        first, saturated = slowdown_on_sites(jobs, pattern, [level], split=first_fit)
        fixed, _ = slowdown_on_sites(jobs, pattern, [level], TUNED)
        auto, _ = slowdown_on_sites(jobs, pattern, [level])
        figures = f"{alone:.1f}", f"{first:.1f}", f"{saturated:.0%}", f"{fixed:.1f}", f"{fixed / alone - 1:+.0%}"
        row(pattern.value, name, *figures, f"{auto:.1f}")
        met &= fixed <= 0.8 * alone and (level == LIGHT or fixed < first)
    return met


def with_changing_load(jobs):
    jobs, levels, met = fitting_one_site(jobs, [LOAD - 0.15, LOAD + 0.15]), [LIGHT, LIGHT, HEAVY, HEAVY], True
    heading("Pattern", "Best link, split in hindsight", "Its slowdown", "Worst fixed", "ATCS", "Against the best")
    for pattern in PATTERNS:
        fixed = {pair: slowdown_on_sites(jobs, pattern, levels, pair)[0] for pair in dict.fromkeys((*GRID, TUNED))}
        best, (auto, _) = min(fixed, key=fixed.get), slowdown_on_sites(jobs, pattern, levels)
        figures = (f"{figure:.1f}" for figure in (fixed[best], max(fixed.values()), auto))
        row(pattern.value, f"{best[0]}, {best[1]}", *figures, f"{auto / fixed[best] - 1:+.1%}")
        met &= auto <= 1.05 * fixed[best]
    return met


def easy_with_prisms(queue, agents, runs=False):
    """First come, first served, with EASY backfilling and the first prism that is free.

    With `runs`, a job without a pattern takes any free points instead.
    """
    grid, choices = grid_of(TORUS), []

    def first_place(request, free):
        if free.bit_count() < request.ranks:
            return None
        if runs and request.pattern is Pattern.NONE:
            return tuple(members(free))[: request.ranks]
        for shape in shapes(TORUS, request.ranks):
            for origin in members(grid.origins(free, shape)):
                return prism(grid, origin, shape, request.ranks).walk
        return None

    free = set_of(agent.id for agent in agents if agent.room)
    ends = [(agent.free_in_s, agent.id) for agent in agents if not agent.room]
    kept, reserved_in_s = 0, math.inf
    for request in queue:
        if place := first_place(request, free if request.run_s < reserved_in_s else free & ~kept):
            free &= ~set_of(place)
            ends += [(request.run_s, point) for point in place]
        elif not kept:
            then = free
            for in_s, ending in groupby(sorted(ends), key=lambda end: end[0]):
                then |= set_of(point for _, point in ending)
                if reserved := first_place(request, then):
                    kept, reserved_in_s = set_of(reserved), in_s
                    break
        choices.append(Placement(place, 0.0, (0.0,) * request.ranks) if place else Wait("no prism is free"))
    return choices


def replay_on_torus(jobs, every, planner):
    """The jobs of one user in `every` have a pattern."""
    size = ",".join(map(str, TORUS))
    labels = [{"torus": f"{x},{y},{z}", "torus-size": size} for z, y, x in product(*map(range, TORUS[::-1]))]
    tasks = [Task(job, Request(job.cores, Pattern.NONE if int(job.user) % every else Pattern.MESH2D)) for job in jobs]
    replay = Replay(tasks, labels, [1] * len(labels), planner, standing=WINDOW)
    longest_s = max(run.started_s - run.arrived_s for run in replay.done)
    core_s = CORES * replay.now_s
    return replay.busy_core_s / core_s, replay.stranded_core_s / core_s, longest_s / 3600, replay.moves


def on_torus(jobs):
    heading("Users with a pattern", "Rule", "Utilization", "Fragmentation", "Longest wait, h", "Migrations")
    results = {
        ("-", "EASY, first-fit prisms"): replay_on_torus(jobs, 1, easy_with_prisms),
        ("all", "ours"): replay_on_torus(jobs, 1, plan),
        ("half", "EASY, any points for the others"): replay_on_torus(jobs, 2, partial(easy_with_prisms, runs=True)),
        ("half", "ours"): replay_on_torus(jobs, 2, plan),
    }
    for names, (used, stranded, longest_h, moves) in results.items():
        row(*names, f"{used:.1%}", f"{stranded:.1%}", f"{longest_h:.0f}", moves)
    return results["half", "ours"][0] >= results["-", "EASY, first-fit prisms"][0] + 0.05


def first_fit_within_uplinks(request, spaces):
    """Starts from the first site that keeps every uplink within its bandwidth."""
    for start in range(len(spaces)):
        shares = fill(request.ranks, [*range(start, len(spaces)), *range(start)], spaces)
        if shares and (len(shares) == 1 or max(loads(request, shares, spaces))[0] <= 1):
            return shares
    return None


def pack_first_fit(queue, spaces):
    accepted = {}
    for position, request in enumerate(queue):
        if shares := first_fit_within_uplinks(request, spaces):
            accepted[position], spaces = shares, after(request, shares, spaces)
    return accepted


def tenant_task(job):
    """Each user is a tenant, with one of the patterns."""
    pattern = PATTERNS[int(job.user) % len(PATTERNS)]
    return Task(job, Request(job.cores, pattern, traffic_for(pattern, LIGHT / 2)))


def queue_on_star(tasks, sizes, planner):
    """A task waits its turn, as in an agent. Returns those that ran, each with its bytes a second between sites."""
    replay = Replay(tasks, site_labels(sizes, topology="star"), sizes, planner)
    return [(run.task.job, run.sent.total()) for run in replay.done]


def admit_to_star(tasks, sizes, pack):
    """The same, but each round's tasks start at its end or are turned away."""
    running, accepted = [], []
    for number, arrivals in groupby(tasks, key=lambda task: task.job.submitted_s // ROUND_S):
        batch, now_s = list(arrivals), (number + 1) * ROUND_S
        running = [each for each in running if each[0] > now_s]
        spaces = [Space(size, size, UPLINK_BYTES_PER_S) for size in sizes]
        for _, request, shares in running:
            spaces = after(request, shares, spaces)
        for position, shares in pack([task.request for task in batch], spaces).items():
            job, request = batch[position]
            running.append((now_s + job.seconds, request, shares))
            accepted.append((job, sum(sent for _, _, sent in uplinks(request, shares))))
    return accepted


def on_star(jobs):
    heading("Sites", "Without room", "Rule", f"Tasks accepted of {len(jobs)}", "Ranks", "TiB between sites", "Change")
    tasks, met = [tenant_task(job) for job in jobs], True
    ways = {
        "wait": (queue_on_star, planner_of(first_fit_within_uplinks), plan),
        "turned away": (admit_to_star, pack_first_fit, star.pack),
    }
    for (name, sizes), (way, (replay, *rules)) in product(STARS.items(), ways.items()):
        results = [replay(tasks, sizes, rule) for rule in rules]
        tib = [sum(job.seconds * sent for job, sent in accepted) / 2**40 for accepted in results]
        for rule, accepted, sent in zip(("first fit", "ours"), results, tib, strict=True):
            ranks = sum(job.cores for job, _ in accepted)
            row(name, way, rule, len(accepted), ranks, f"{sent:.0f}", f"{sent / tib[0] - 1:+.0%}")
        met &= len(results[1]) >= len(results[0]) and tib[1] <= 0.75 * tib[0]
    return met


SETTINGS = {"sites": on_sites, "changing": with_changing_load, "torus": on_torus, "star": on_star}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path)
    parser.add_argument("--part", choices=["first", "second"], default="second")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    everything = [job for job in read_jobs(arguments.log) if 0 < job.cores <= CORES]
    half = len(everything) // 2
    jobs = everything[:half] if arguments.part == "first" else everything[half:]
    missed = [name for name in arguments.only if not SETTINGS[name](jobs)]
    print("\nMissed:", ", ".join(missed) or "nothing")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
