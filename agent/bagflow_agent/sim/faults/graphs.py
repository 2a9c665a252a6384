"""Gives a trial's tasks parents, and checks the promises about them.

Every run returns a value of its own, so a task that saw the wrong run of a parent always shows.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence

from pyroaring import BitMap

from bagflow_agent.core.log.state import BagState
from bagflow_agent.sim.faults.plans import SimulatedBag, expect
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Body, Data, Entry, Task

# A chain runs one task at a time, and must not outlast the time that a trial allows for healing.
LONGEST_PATH_S = 25.0
MAX_DEPTH = 40


def draw_parents(rng: random.Random, bag: SimulatedBag) -> dict[int, list[int]]:
    """Chains, stencils, trees, fans and tangles, as the reach and the number of parents vary."""
    count, parents = len(bag.tasks), dict[int, list[int]]()
    reach, most, share = rng.choice([1, 3, 8, count]), rng.choice([1, 1, 2, 3, 20]), rng.choice([0.3, 0.9, 1.0])
    roots = rng.choice([1, 1, 4, count // 2])
    step_s = [max(task.seconds, LONGEST_PATH_S / MAX_DEPTH) for task in bag.tasks]
    path_s = dict(enumerate(step_s, 1))
    for number in range(roots + 1, count + 1):
        room_s = LONGEST_PATH_S - path_s[number]
        near = [it for it in range(max(1, number - reach), number) if path_s[it] <= room_s]
        if near and rng.random() < share:
            parents[number] = sorted(rng.sample(near, rng.randint(1, min(most, len(near)))))
            path_s[number] += max(path_s[parent] for parent in parents[number])
    return parents


def content_of(value: Data) -> bytes:
    return value.inline or value.remote.blob.digest


def values_seen(task: Task, made_in_run: Mapping[int, Data]) -> list[Data] | None:
    """Its parents' and then the others. None if it waits for an earlier task of its run, which has not succeeded."""
    pairs = list(zip(task.after, task.parent_values, strict=False))
    if any(value.pending and parent not in made_in_run for parent, value in pairs):
        return None
    return [made_in_run[parent] if value.pending else value for parent, value in pairs] + task.input_values[:]


def check_parents_succeeded(bag: SimulatedBag, task: int, seen: Sequence[Data]) -> None:
    parents = bag.parents.get(task, [])
    expect(len(seen) >= len(parents), "a task started without its parents' values", bag.spec.id, task)
    for parent, value in zip(parents, map(content_of, seen), strict=False):
        is_made = bag.record.made_by.get(value) == parent or (parent in bag.reused and not value)
        expect(is_made, f"a task started before its parent {parent} had succeeded", bag.spec.id, task)


def check_graph(bag: SimulatedBag, state: BagState, entries: Sequence[Entry], faults: int) -> None:
    """Two keepers may each have recorded a success of one task, and then their children may each have seen one."""
    recorded, unsuccessful = defaultdict[int, set[bytes]](set), BitMap()
    for entry in entries:
        head = entry.head
        unsuccessful.update(*map(unpack, (head.failed, head.lost, head.cancelled, head.skipped)))
        for result in Body.FromString(entry.body).results:
            if result.state == TASK_STATE_SUCCEEDED:
                recorded[result.task].add(content_of(result.value))
    for task, parents in bag.parents.items():
        for value in recorded[task] if task not in bag.reused else ():
            for parent, seen in zip(parents, bag.record.seen[value], strict=False):
                expect(
                    seen in recorded[parent],
                    f"a success saw a value of {parent} that is not recorded",
                    state.spec.id,
                    task,
                )
    for task in () if bag.spec.after else state.skipped:
        causes = BitMap(bag.parents.get(task, ())) & unsuccessful
        expect(causes if faults else causes - state.succeeded, "a task was skipped for no reason", state.spec.id, task)
