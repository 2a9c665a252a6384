"""Lets an agent's bags start a few at a time, so that those further back need no beacons and no holdings."""

import itertools
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from bagflow_agent.core.log.issues import directory_of
from bagflow_agent.core.log.state import BagState
from bagflow_agent.core.shared.context import Context
from bagflow_agent.core.shared.timing import BEACON_S, NEVER
from bagflow_common.needs import tasks_at_once, why_unfit
from bagflow_proto.v1.agent_pb2 import AgentInfo
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory

# A bag keeps its place in front for this long, unless a holder says again that it only lacks a slot.
# So a bag that is stuck for a reason of its own holds up no other.
PLACE_S = 2.5 * BEACON_S
# One more bag may be in front for each so many slots in sight.
SLOTS_PER_PLACE = 4
# This many times as many bags may share the slots, once each has started a task.
SHARING_FACTOR = 8
# Bags that look alike may yet differ in where they can run. So a line that stands still
# for this long lets one more bag pass, and then waits twice as long.
FIRST_PATIENCE_S = 30.0

# What bags that compete for the same slots have in common. Bags of one task do not wait behind larger ones.
_Kind = tuple[bytes, bool]


@dataclass(slots=True)
class _Admitted:
    """An unfinished bag that has been let in."""

    state: BagState
    demand: bytes
    in_front_until: float
    has_started: bool = False


@dataclass(slots=True)
class _Line:
    """The bags of one kind that wait, oldest first."""

    moved_at: float
    patience_s: float = FIRST_PATIENCE_S
    bags: OrderedDict[str, BagState] = field(default_factory=OrderedDict)
    slots_in_sight: int = 0
    counted_at_revision: int = -1


class Admission:
    """Admits a bag once few enough bags of its kind are ahead of it, waiting for slots."""

    def __init__(self, context: Context) -> None:
        self.admitted: dict[str, _Admitted] = {}
        self.lines: dict[_Kind, _Line] = {}
        self._context = context
        self._kinds: dict[str, _Kind] = {}  # of the bags that wait
        self._sizes_bytes: set[int] = set()  # the memory of the agents in sight
        self._sorted_at_revision = -1

    @property
    def wake_at(self) -> float:
        return self._context.now + BEACON_S if self.lines else NEVER

    @property
    def has_room(self) -> bool:
        """Whether so few bags are under way that a new one need not wait even for its tasks."""
        return not self.lines and len(self.admitted) < self._context.tuning.few_bags

    def has_started(self, bag: str) -> bool:
        admitted = self.admitted[bag]
        return admitted.has_started or bool(admitted.state.finished)

    def in_order(self) -> list[str]:
        """The bags that wait: the first of each line, then the second, and so on."""
        rows = itertools.zip_longest(*(line.bags for line in self.lines.values()))
        return [bag for row in rows for bag in row if bag is not None]

    def enqueue(self, bag: str, state: BagState) -> None:
        """A bag that waits already changes lines if a retry has changed its needs."""
        if bag not in self.admitted and (bag not in self._kinds or state.round):
            self._line_up(bag, state)

    def admit(self, bag: str, state: BagState, has_started: bool = False) -> None:
        if bag not in self.admitted:
            self.remove(bag)
            self.admitted[bag] = _Admitted(state, self._demand_of(state.spec), self._context.now + PLACE_S)
        self.admitted[bag].has_started |= has_started

    def remove(self, bag: str) -> None:
        self.admitted.pop(bag, None)
        if (kind := self._kinds.pop(bag, None)) is not None:
            del self.lines[kind].bags[bag]
            if not self.lines[kind].bags:
                del self.lines[kind]

    def lacks_slot(self, bag: str) -> None:
        if (admitted := self.admitted.get(bag)) is not None:
            admitted.in_front_until = self._context.now + PLACE_S

    def step(self) -> list[str]:
        """Returns the bags that it has admitted."""
        if self._sorted_at_revision != self._context.overlay.revision:
            self._sort_by_memory()
        now, (unstarted, in_front, sharing), chosen = self._context.now, self._count(), []
        for kind, line in list(self.lines.items()):
            slots = self._slots_in_sight(line)
            places = max(1, self._context.tuning.few_bags // 2) + slots // SLOTS_PER_PLACE
            # Where no agent in sight fits, nobody may be there to say that the bags in front still wait.
            room = min(places - (in_front if slots else unstarted)[kind], SHARING_FACTOR * places - sharing[kind])
            if room > 0:
                line.moved_at, line.patience_s = now, FIRST_PATIENCE_S
            elif line.moved_at + line.patience_s <= now:
                room, line.moved_at, line.patience_s = 1, now, 2 * line.patience_s
            for _ in range(min(room, len(line.bags))):
                bag, state = next(iter(line.bags.items()))
                self.admit(bag, state)
                chosen.append(bag)
        return chosen

    def _line_up(self, bag: str, state: BagState) -> None:
        if (kind := (self._demand_of(state.spec), _is_single(state))) != self._kinds.get(bag):
            self.remove(bag)
            self._kinds[bag] = kind
            self.lines.setdefault(kind, _Line(self._context.now)).bags[bag] = state

    def _sort_by_memory(self) -> None:
        """An agent of a new size may fit only some bags of a line, and those must not wait behind the others."""
        self._sorted_at_revision = self._context.overlay.revision
        if (sizes_bytes := {agent.memory_bytes for agent in self._agents_in_sight()}) != self._sizes_bytes:
            self._sizes_bytes = sizes_bytes
            for admitted in self.admitted.values():
                admitted.demand = self._demand_of(admitted.state.spec)
            for bag, state in [each for line in self.lines.values() for each in line.bags.items()]:
                if state.spec.needs.memory_bytes:
                    self._line_up(bag, state)

    def _agents_in_sight(self) -> list[AgentInfo]:
        return [self._context.me, *(neighbour.info for neighbour in self._context.overlay.neighbours.values())]

    def _count(self) -> tuple[Counter[_Kind], Counter[_Kind], Counter[_Kind]]:
        """By kind: the bags that have started nothing, those of them in front, and the others in front."""
        unstarted, in_front, sharing = Counter[_Kind](), Counter[_Kind](), Counter[_Kind]()
        for bag, it in self.admitted.items():
            state, is_in_front = it.state, self._context.now < it.in_front_until
            kind = it.demand, _is_single(state)
            if self.has_started(bag):
                sharing[kind] += is_in_front and not kind[1]
            elif state.total:
                unstarted[kind] += 1
                in_front[kind] += is_in_front
        return unstarted, in_front, sharing

    def _slots_in_sight(self, line: _Line) -> int:
        overlay = self._context.overlay
        if line.counted_at_revision != overlay.revision:
            spec, agents = next(iter(line.bags.values())).spec, self._agents_in_sight()
            line.slots_in_sight = sum(tasks_at_once(spec.needs, it) for it in agents if not why_unfit(spec, it))
            line.counted_at_revision = overlay.revision
        return line.slots_in_sight

    def _demand_of(self, spec: BagSpec) -> bytes:
        """Memory counts by its order of magnitude, and by which of the agents in sight have enough."""
        alike = BagSpec(needs=spec.needs, priority=spec.priority, features=spec.features)
        if memory_bytes := spec.needs.memory_bytes:
            enough = [agent.memory_bytes for agent in self._agents_in_sight() if agent.memory_bytes >= memory_bytes]
            alike.needs.memory_bytes = min([1 << memory_bytes.bit_length(), 2**63, *enough])
        if spec.HasField("ranks"):
            alike.ranks.count = spec.ranks.count
        if spec.HasField("calls"):
            alike.calls.python = spec.calls.python
        elif (directory := directory_of(spec)).kind == Directory.KIND_FIXED:
            alike.command.directory.path = directory.path
        return alike.SerializeToString(deterministic=True)


def _is_single(state: BagState) -> bool:
    return state.total == 1
