"""Which tasks share a call."""

import random

import dask
import dask.array as da
import pytest
from dask._task_spec import convert_legacy_graph
from dask.core import flatten

from bagflow.executor.dask import worker
from bagflow.executor.dask.annotations import apply_annotations
from bagflow.executor.dask.groups import groups_of
from bagflow.executor.dask.steps import steps_of


def plan(graph, keys, slots=2):
    steps = steps_of(convert_legacy_graph(dict(graph)), keys)
    return steps, groups_of(dict.fromkeys(steps[key] for key in keys), slots, may_fuse=True)


def leaves_its_call(chunks, result, slots=2):
    _, groups = plan(result.dask, list(flatten(result.__dask_keys__())), slots)
    return any(step.key[0] == chunks.name for group in groups for step in group.outputs)


def test_chunks_stay_in_their_call_unless_slots_would_go_idle():
    x, y = da.ones(160, chunks=10), da.zeros(160, chunks=10)
    assert not leaves_its_call(x, x.sum(), slots=100)
    for result in ((x + y).sum(), x.sum() + x.max(), (da.sin(x) * da.cos(x)).sum()):
        assert not leaves_its_call(x, result)
        assert leaves_its_call(x, result, slots=100)


def test_a_few_tasks_among_many_of_another_kind_stay_apart():
    graph = {("read", n): (abs, n) for n in range(100)} | {("fit", n): (abs, n) for n in range(3)}
    graph |= {("clean", n): (max, ("read", n), ("read", n + 50)) for n in range(50)}
    graph["best"] = (max, [("fit", n) for n in range(3)])
    _, groups = plan(graph, ["best", *(("clean", n) for n in range(50))])
    assert sorted(len(group.steps) for group in groups) == [1] * 4 + [3] * 50


@pytest.mark.parametrize("seed", range(30))
def test_the_groups_of_any_graph_compute_what_it_does(seed):
    generator, graph, keys = random.Random(seed), {}, []
    for number in range(300):
        near = keys[-generator.choice([2, 5, 40]) :]
        inputs = generator.sample(near, min(len(near), generator.choice([0, 0, 0, 1, 1, 2, 3])))
        graph["task", number] = (lambda *values: hash(values), number, *inputs) if number % 11 else number
        keys.append(("task", number))
    wanted = generator.sample(keys, 60)
    steps, groups = plan(graph, wanted)
    values, done = {step: step.value for step in steps.values() if step.task is None}, set()
    while ready := [group for group in groups if group not in done and group.parents.keys() <= done]:
        for group in ready:
            program, outputs = group.program()
            results = worker.run(program, [values[step] for step in group.inputs], outputs)
            values.update(zip(group.outputs, results, strict=True))
        done.update(ready)
    assert tuple(values[steps[key]] for key in wanted) == dask.get(graph, wanted)


def test_annotations_give_needs_and_a_few_priorities_in_order():
    steps, _ = plan(dict.fromkeys(range(2000), (str,)), list(range(2000)))
    annotations = {"priority": {n: (n - 1000) / 3 for n in steps}, "resources": {1000: {"GPU": 0.5, "licence": 1}}}
    apply_annotations(annotations, steps, 5)
    priorities = [dict(steps[n].options).get("priority", 5) for n in range(2000)]
    assert priorities == sorted(priorities)
    assert priorities[0] < 5 < priorities[-1] < 15
    assert dict(steps[1000].options) == {"gpus": 0.5, "resources": ("licence=1",)}
