"""Decides which steps share a call.

A value that leaves its call is written to a disk, which can cost more than computing it. So a chain of steps becomes
one call. A few branches do too, but only while so many others of their kind are left that no slot goes idle for it.
"""

import dataclasses
import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from dask.utils import key_split

from bagflow.executor.dask.steps import Step
from bagflow.executor.dask.worker import Instruction

_MAX_STEPS = 100  # which are all run again if their agent dies
_MAX_BRANCHES = 4
_MAX_PARENTS = 2  # of joined branches; with more, whole values would travel where their slices would do
_PEERS_PER_SLOT = 4


@dataclasses.dataclass(slots=True, eq=False)
class Group:
    """The steps of one call."""

    steps: list[Step]
    position: int  # of its first step in the order of submission
    peers: int  # how many steps of the same kind are at the same depth, at least
    is_wanted: bool
    runs_here: bool
    parents: dict["Group", None] = dataclasses.field(default_factory=dict)
    children: dict["Group", None] = dataclasses.field(default_factory=dict)
    branches: int = 1  # that could have run at the same time
    inputs: list[Step] = dataclasses.field(default_factory=list)
    outputs: list[Step] = dataclasses.field(default_factory=list)

    def program(self) -> tuple[list[Instruction], list[int]]:
        """For `worker.run`: the instructions, and the positions of the outputs."""
        positions = {step: position for position, step in enumerate((*self.inputs, *self.steps))}
        outputs = [positions[step] for step in self.outputs]
        read_later = set(outputs)
        program: list[Instruction] = []
        for step in reversed(self.steps):
            read = {name: positions[each] for name, each in step.inputs.items()}
            program.append((step.task, read, tuple(set(read.values()) - read_later)))
            read_later.update(read.values())
        return program[::-1], outputs


def groups_of(wanted: Collection[Step], slots: int, may_fuse: bool) -> list[Group]:
    """Of the tasks that the wanted steps need."""
    tasks = _in_order(wanted)
    peers = _count_peers(tasks)
    positions = {step: position for position, step in enumerate(tasks)}
    groups = {step: Group([step], positions[step], peers[step], step in wanted, step.runs_here) for step in tasks}
    for step, group in groups.items():
        for each in step.inputs.values():
            if parent := groups.get(each):
                group.parents[parent] = parent.children[group] = None
    if may_fuse:
        ample = _PEERS_PER_SLOT * max(slots, 2)
        for group in groups.values():
            if group.steps and not group.runs_here:
                _take_parents(group, ample)
                while _take_children(group, ample):
                    pass
    fused = [group for group in groups.values() if group.steps]
    for group in fused:
        group.steps.sort(key=positions.__getitem__)
        members = set(group.steps)
        group.inputs = list(
            {each: None for step in group.steps for each in step.inputs.values() if each not in members}
        )
    exported = {each for group in fused for each in group.inputs}.union(wanted)
    for group in fused:
        group.outputs = [step for step in group.steps if step in exported]
    return fused


def _in_order(wanted: Iterable[Step]) -> list[Step]:
    """By rank, as far as each comes after its inputs."""
    found = [step for step in wanted if step.task is not None]
    readers: dict[Step, list[int]] = {step: [] for step in found}
    unmet = []
    for number, step in enumerate(found):  # it grows meanwhile
        inputs = [each for each in step.inputs.values() if each.task is not None]
        unmet.append(len(inputs))
        for each in inputs:
            if each not in readers:
                readers[each] = []
                found.append(each)
            readers[each].append(number)
    ready = sorted((step.rank, number) for number, step in enumerate(found) if not unmet[number])
    ordered = []
    while ready:
        ordered.append(step := found[heapq.heappop(ready)[1]])
        for number in readers[step]:
            unmet[number] -= 1
            if not unmet[number]:
                heapq.heappush(ready, (found[number].rank, number))
    return ordered


def _count_peers(tasks: list[Step]) -> dict[Step, int]:
    """Steps at one depth do not wait for each other, and those with one name take about as long."""
    depths: defaultdict[Step, int] = defaultdict(int)
    kinds = {}
    for step in tasks:
        depths[step] = depth = 1 + max(map(depths.__getitem__, step.inputs.values()), default=0)
        kinds[step] = depth, step.key[0] if isinstance(step.key, tuple) and step.key else key_split(step.key)
    counts = Counter(kinds.values())
    return {step: counts[kind] for step, kind in kinds.items()}


def _take_parents(group: Group, ample: int) -> None:
    """Those that have no other child, so no cycle can arise."""
    if not 1 < len(group.parents) <= _MAX_BRANCHES or group.peers < ample:
        return
    own = [parent for parent in group.parents if len(parent.children) == 1 and not parent.is_wanted]
    parents_left = {each for member in (group, *own) for each in member.parents}.difference(own)
    if own and len(parents_left) <= _MAX_PARENTS and _may_join(group, own, ample):
        _join(group, own)


def _take_children(group: Group, ample: int) -> bool:
    """All of them, if they have no other parent. Then none of its present values leaves the call."""
    if group.is_wanted or not 0 < len(group.children) <= _MAX_BRANCHES:
        return False
    children = list(group.children)
    if any(len(child.parents) > 1 for child in children):
        return False
    if not _may_join(group, children, ample if len(children) > 1 else 0):
        return False
    _join(group, children)
    return True


def _may_join(group: Group, others: list[Group], ample: int) -> bool:
    options = group.steps[0].options
    return (
        all(each.peers >= ample and each.steps[0].options == options and not each.runs_here for each in others)
        and sum(each.branches for each in others) <= _MAX_BRANCHES
        and sum(len(each.steps) for each in (group, *others)) <= _MAX_STEPS
    )


def _join(group: Group, others: list[Group]) -> None:
    group.branches = max(group.branches, sum(each.branches for each in others))
    for other in others:
        group.steps += other.steps
        group.position, group.peers = min(group.position, other.position), min(group.peers, other.peers)
        group.is_wanted |= other.is_wanted
        for parent in other.parents:
            del parent.children[other]
            if parent is not group:
                group.parents[parent] = parent.children[group] = None
        for child in other.children:
            del child.parents[other]
            if child is not group:
                group.children[child] = child.parents[group] = None
        other.steps, other.parents, other.children = [], {}, {}
