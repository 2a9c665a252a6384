"""What every part of a node shares: who and when it is, and what it is about to say."""

import math
import random
from dataclasses import dataclass, field

from bagflow_agent.core.lifecycle.invariants import InvariantError
from bagflow_agent.core.lifecycle.stories import Stories
from bagflow_agent.core.shared.outbox import Outbox
from bagflow_agent.core.shared.reach import Reach
from bagflow_agent.core.shared.tuning import DEFAULT_TUNING, Tuning
from bagflow_overlay.overlay import Overlay
from bagflow_proto.v1.agent_pb2 import AgentInfo


@dataclass(slots=True)
class Context:
    """The node keeps this record up to date, and hands it to its parts."""

    me: AgentInfo
    overlay: Overlay
    outbox: Outbox
    rng: random.Random
    now: float
    ends_at: float = math.inf  # of this agent's lifetime
    tuning: Tuning = DEFAULT_TUNING
    stories: Stories | None = None
    unix_offset_s: float = 0.0
    load: float = 0.0  # the share of this agent's cores that other programs use
    leaving: bool = False
    storage_trouble: str = ""
    # The stored bags that the next step must look at, in order. Finished ones cost nothing.
    awake: dict[str, None] = field(default_factory=dict)
    # The kept bags that have parents or children, and that have been stepped since their mail was last seen to.
    related: dict[str, None] = field(default_factory=dict)
    reach: Reach = field(default_factory=Reach)
    illegal_transitions: list[InvariantError] = field(default_factory=list)

    def catch_up(self, now: float) -> None:
        self.now = max(self.now, now)

    def wake(self, bag: str) -> None:
        self.awake[bag] = None

    def rest(self, bag: str) -> None:
        self.awake.pop(bag, None)

    @property
    def life_s(self) -> float:
        return self.ends_at - self.now

    def new_ticket(self) -> int:
        return self.rng.getrandbits(64)
