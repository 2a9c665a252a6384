"""Decides which pool, if any, should add an agent. It has no I/O and no clock."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from bagflow.deploy.burst.pools import Pool
from bagflow_common.needs import cores_of, tasks_at_once, why_unfit
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec
from bagflow_proto.v1.client_pb2 import BagStatus

_Supply = TypeVar("_Supply", bound="Supply")


@dataclass(frozen=True, slots=True)
class BagBacklog:
    """The tasks of one bag for which no agent has room."""

    spec: BagSpec
    waiting: int
    seats: int  # how many of its tasks the mesh can run at once
    task_s: float  # infinite while no agent can run one and nothing is known


@dataclass(slots=True)
class Supply:
    """What one pool has given so far, and what it can give."""

    pool: Pool
    launched: int = 0
    coming: int = 0  # of those, not yet in the mesh
    late: int = 0  # of those, past the pool's start-up time
    is_resting: bool = False
    sample: AgentInfo | None = None  # an agent that the pool has given
    barred: set[str] = field(default_factory=set)  # bags that its agents tried and cannot run

    def seats(self, spec: BagSpec) -> int:
        """How many tasks one agent runs at once. What the pool leaves unsaid is assumed to suffice, until one joins."""
        wanted = self.pool.agent
        agent = self.sample or AgentInfo(
            slots=wanted.slots or cores_of(spec.needs),
            memory_bytes=wanted.memory_bytes or sys.maxsize,
            gpus=wanted.gpus,
            labels=wanted.labels,
            resources=wanted.resources,
            python=spec.calls.python,
            features=spec.features,
        )
        return 0 if spec.id in self.barred or why_unfit(spec, agent) else tasks_at_once(spec.needs, agent)

    def learn_from(self, agent: str, on_trial: set[str], bags: Sequence[BagStatus]) -> None:
        """Bar the bags that one of its agents refuses while they are `on_trial`: from its joining until it runs one.

        A later refusal says nothing of the next agent, since every job comes too near its end for another task.
        """
        for bag in bags:
            for share in bag.shares:
                if share.agent != agent or bag.bag not in on_trial:
                    continue
                if share.running:
                    on_trial.remove(bag.bag)
                elif share.unfit and not bag.spec.HasField("ranks"):  # ranks may lack only more agents
                    self.barred.add(bag.bag)


def next_to_grow(supplies: Sequence[_Supply], backlogs: Sequence[BagBacklog]) -> _Supply | None:
    """The first pool that may grow, and whose next agent would still find work when it arrives."""
    for supply in supplies:
        if supply.launched >= supply.pool.limit or supply.is_resting:
            continue
        pool, agents_worth = supply.pool, 0.0
        # An agent that costs money is paid for while it idles too, so it must save that much more.
        worth_s = pool.start_up_s + (pool.idle_s if pool.price else 0)
        for backlog in backlogs:
            if not supply.seats(backlog.spec):
                continue
            # Other pools stop counting on agents that are late.
            coming = sum(
                (each.coming - (0 if each is supply else each.late)) * each.seats(backlog.spec) for each in supplies
            )
            seats = backlog.seats + coming
            is_capped = 0 < backlog.spec.max_running <= seats
            # While nothing is known of the tasks, one agent is started to find out.
            lasts_s = backlog.waiting * backlog.task_s / seats if seats and backlog.task_s < math.inf else 0.0
            if not is_capped and (not seats or lasts_s > worth_s):
                agents_worth += backlog.waiting / coming if coming else math.inf
        if agents_worth > 1:
            return supply
    return None
