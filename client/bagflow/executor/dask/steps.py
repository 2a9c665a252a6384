"""A Dask graph as steps that point at each other, which can be rearranged without rewriting their tasks."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from dask._task_spec import _execute_subgraph
from dask.order import order
from dask.task_spec import Alias, DataNode, Task

from bagflow.executor.dask.remote import value_of

Key = Hashable

# Dask wraps each task of a collection in this if the collection is an argument of `delayed`.
_IDENTITY = "dask._expr.ProhibitReuse._identity"


@dataclasses.dataclass(slots=True, eq=False)
class Step:
    """One task, or one value that the graph holds."""

    task: Any  # is called with the value of each name in `inputs`; None for a value
    key: Key
    rank: int  # in Dask's order, which keeps few values alive at once
    inputs: dict[Key, "Step"] = dataclasses.field(default_factory=dict)
    value: object = None
    is_reported: bool = False  # to callbacks, as it gives what its key stands for
    runs_here: bool = False  # on the client
    is_store: bool = False
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def function(self) -> Any:
        return getattr(self.task, "func", None)


def steps_of(graph: Mapping[Key, Any], wanted: Iterable[Key]) -> dict[Key, Step]:
    """Those that the wanted keys need. Raises what Dask's own schedulers do for a missing key or a cycle."""
    needed = {key: graph[key] for key in wanted}
    unseen = list(needed)
    while unseen:
        key = unseen.pop()
        for name in graph[key].dependencies:
            if name not in graph:
                raise ValueError(f"Missing dependency {name} for dependents {{{key!r}}}")
            if name not in needed:
                needed[name] = graph[name]
                unseen.append(name)
    ranks = order(needed)
    steps = {key: _step(task, key, ranks[key]) for key, task in needed.items()}
    for step in steps.values():
        if step.task is not None:
            step.is_reported = True
            step.inputs = {name: steps[name] for name in step.task.dependencies}
    return steps


def _step(task: Any, key: Key, rank: int) -> Step:
    while full_name(getattr(task, "func", None)) == _IDENTITY and isinstance(task.args[0], Task | DataNode):
        task = task.args[0]
    if type(task) is DataNode:
        return Step(None, key, rank, value=task.value)
    if getattr(task, "func", None) is value_of:
        return Step(None, key, rank, value=task.args[0])
    return Step(task, key, rank)


def full_name(function: object) -> str:
    """Dask's functions are known by name, as importing its arrays or data frames would slow a script without them."""
    return f"{function.__module__}.{function.__qualname__}" if isinstance(function, FunctionType | type) else ""


def expose(steps: list[Step], functions: Collection[str]) -> list[Step]:
    """The steps that call such a function, be it for an argument of their own function.

    One that Dask has fused with other tasks first gets a step of its own.
    """
    found = []
    for step in steps:  # it grows meanwhile
        if any(full_name(function) in functions for function in functions_in(step.task)):
            if step.function is _execute_subgraph:
                steps += _unfuse(step)
            else:
                found.append(step)
    return found


def functions_in(task: Any) -> Iterator[Any]:
    """Its own, and those of the tasks that are nested in it."""
    unseen = [task]
    while unseen:
        if isinstance(task := unseen.pop(), Task):
            yield task.func
            unseen += (*task.args, *task.kwargs.values())
            if task.func is _execute_subgraph:
                unseen += task.args[0].values()


def _unfuse(step: Step) -> list[Step]:
    """Returns the new steps. This one then only passes on the value of the last."""
    tasks, last, names, *arguments = step.task.args
    inner = {key: _step(task, step.key, step.rank) for key, task in tasks.items()}
    given = {}
    for name, argument in zip(names, arguments, strict=True):
        if hasattr(argument, "dependencies"):
            given[name] = _step(argument, step.key, step.rank)
            given[name].inputs = {each: step.inputs[each] for each in argument.dependencies}
        else:
            given[name] = step.inputs[argument.key]
    for each in inner.values():
        each.options = step.options
        if each.task is not None:
            each.inputs = {name: given.get(name) or inner[name] for name in each.task.dependencies}
    added = [*inner.values(), *(each for each in given.values() if each not in step.inputs.values())]
    step.task, step.inputs = Alias(step.key, last), {last: inner[last]}
    return added
