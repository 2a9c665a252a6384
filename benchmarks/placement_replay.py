"""Replays jobs on pools of cores, asking a planner what to do after every arrival and end.

A job that spans sites runs at 1/L of its speed while the busiest uplink that it uses is asked for L > 1
times its bandwidth. The planner sees only the users' estimates, and a slowed job is not killed.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from backfill import Job
from bagflow_agent.core.gangs.placement import Candidate, Never, Placement, Request
from bagflow_agent.core.gangs.placement.shares import Space
from bagflow_agent.core.gangs.placement.sites import placement_of

UPLINK_BYTES_PER_S = 100 * 2**20
WINDOW = 16  # of the queue, as much as a coordinator plans at once


class Task(NamedTuple):
    job: Job
    request: Request


@dataclass(eq=False)
class Run:
    task: Task
    arrived_s: float
    held: tuple = ()
    started_s: float = 0.0
    ended_s: float = math.inf
    stretch: float = 1.0
    cores: Counter = field(default_factory=Counter)  # by pool
    sent: Counter = field(default_factory=Counter)  # by pool


class Replay:
    """A pool is a site, or one point of a torus. With `standing`, that many jobs always wait.

    To keep the replay quick, a site is shown to the planner as one agent for its free cores and one for each job on it.
    Given the planner's own `split`, the planner is asked only when a job might pass the first in the queue.
    """

    def __init__(self, tasks, labels, rooms, planner, standing=0, split=None):
        self.labels, self.sizes, self.planner, self.split, self.asked = labels, rooms, planner, split, Counter()
        self.rooms, self.pooled = list(rooms), max(rooms) > 1
        self.now_s, self.free, self.cores = 0.0, sum(rooms), sum(rooms)
        self.waiting, self.running, self.done = [], [], []
        self.busy_core_s = self.stranded_core_s = self.saturated_s = 0.0
        self.moves = 0
        arrivals = deque(tasks)
        while arrivals or (not standing and (self.waiting or self.running)):
            if standing and len(self.waiting) < standing:
                while arrivals and len(self.waiting) < standing:
                    self.waiting.append(Run(arrivals.popleft(), self.now_s))
            else:
                self._advance(arrivals if not standing else ())
            self._plan()

    def _advance(self, arrivals):
        ending = min(self.running, key=attrgetter("ended_s"), default=None)
        arrives = arrivals and (not ending or arrivals[0].job.submitted_s < ending.ended_s)
        then_s = arrivals[0].job.submitted_s if arrives else ending.ended_s
        passed_s, self.now_s = then_s - self.now_s, then_s
        self.busy_core_s += passed_s * (self.cores - self.free)
        if not self.pooled and any(run.task.job.cores <= self.free for run in self.waiting):
            self.stranded_core_s += passed_s * self.free
        self.saturated_s += passed_s * (max(self.asked.values(), default=0) > UPLINK_BYTES_PER_S)
        if arrives:
            self.waiting.append(Run(arrivals.popleft(), self.now_s))
            return
        self.running.remove(ending)
        self.done.append(ending)
        self.free += ending.task.job.cores
        for pool, cores in ending.cores.items():
            self.rooms[pool] += cores
        if ending.sent:
            self._share_links()

    def _plan(self):
        while window := [run for run in self.waiting[:WINDOW] if run.task.job.cores <= self.free]:
            if self.split:
                spaces = [
                    Space(room, size, UPLINK_BYTES_PER_S, self.asked[pool])
                    for pool, (room, size) in enumerate(zip(self.rooms, self.sizes, strict=True))
                ]
                splits = ((run, self.split(self._request(run), spaces)) for run in window)
                run, shares = next((pair for pair in splits if pair[1]), (None, None))
                if not run:
                    return
                if run is self.waiting[0]:
                    pools = [pool for pool, count in shares for _ in range(count)]
                    self._start(run, placement_of(run.task.request, pools, shares, 0.0))
                    continue
            before = len(self.waiting)
            self._ask_planner(self.waiting[:WINDOW])
            if before <= WINDOW or len(self.waiting) == before:
                return

    def _ask_planner(self, window):
        choices = self.planner([self._request(run) for run in window], self._agents())
        for run, choice in zip(window, choices, strict=True):
            agents = choice.agents if isinstance(choice, Placement) else ()
            self.moves += bool(run.held and agents and agents != run.held)
            run.held = () if self.pooled else agents
            if isinstance(choice, Never):
                self.waiting.remove(run)
            elif agents and not choice.in_s:
                self._start(run, choice)

    def _request(self, run):
        return Request(*run.task.request[:5], self.now_s - run.arrived_s, run.task.job.requested_s, run.held)

    def _left_s(self, run):
        age_s, guess_s = self.now_s - run.started_s, run.task.job.requested_s
        return guess_s - age_s if guess_s >= age_s else age_s

    def _agents(self):
        pools = zip(self.labels, self.rooms, strict=True)
        agents = [Candidate(pool, labels, room, room) for pool, (labels, room) in enumerate(pools)]
        for run in self.running:
            left_s = self._left_s(run)
            for pool, cores in run.cores.items():
                if self.pooled:
                    agents.append(Candidate(len(agents), self.labels[pool], 0, cores, left_s, 0.0, run.sent[pool]))
                else:
                    agents[pool] = Candidate(pool, self.labels[pool], 0, 1, left_s)
        return agents

    def _start(self, run, placement):
        self.waiting.remove(run)
        self.running.append(run)
        run.cores, run.started_s, run.ended_s = Counter(placement.agents), self.now_s, self.now_s + run.task.job.seconds
        for pool, sent in zip(placement.agents, placement.uplink_bytes_per_s, strict=True):
            self.rooms[pool] -= 1
            if sent:
                run.sent[pool] += sent
        self.free -= run.task.job.cores
        assert min(self.rooms) >= 0 and sum(self.rooms) == self.free
        if run.sent:
            self._share_links()

    def _share_links(self):
        spanning = [run for run in self.running if run.sent]
        self.asked = asked = sum((run.sent for run in spanning), Counter())
        for run in spanning:
            stretch = max(1.0, max(asked[site] for site in run.sent) / UPLINK_BYTES_PER_S)
            run.ended_s = self.now_s + (run.ended_s - self.now_s) * stretch / run.stretch
            run.stretch = stretch
