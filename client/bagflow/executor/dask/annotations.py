"""Turns Dask's annotations into the options of calls."""

import bisect
import math
import numbers
from collections.abc import Mapping
from typing import Any

from dask._expr import HLGExpr, _HLGExprSequence
from dask.highlevelgraph import HighLevelGraph

from bagflow.errors import InputError
from bagflow.executor.dask.steps import Key, Step

# Each set of options is a bag, and a function may give every task a priority of its own.
_MAX_PRIORITIES = 8
_NAMES = ("resources", "retries", "priority")


def keeping_annotations(expression: Any, keys: list[Key]) -> Any:
    """Dask drops the annotations of arrays and bags when it fuses their tasks, so such a graph is taken unfused."""
    if not isinstance(expression, _HLGExprSequence):
        return expression
    graphs = [each.hlg for each in expression.operands]
    annotations = (layer.annotations for graph in graphs for layer in graph.layers.values())
    if not any(name in each for each in annotations if each for name in _NAMES):
        return expression
    return _HLGExprSequence(HLGExpr(dsk=HighLevelGraph.merge(*graphs).cull(set(keys)), output_keys=keys))


def apply_annotations(annotations: Mapping[str, Mapping[Key, Any]], steps: Mapping[Key, Step], priority: int) -> None:
    """`priority` is that of tasks without one."""
    resources, retries, priorities = (annotations.get(name, {}) for name in _NAMES)
    levels = sorted({0, *filter(None, priorities.values())})
    levels = sorted({0, *levels[:: math.ceil(len(levels) / _MAX_PRIORITIES)]})
    for key in steps.keys() & {*resources, *retries, *priorities}:
        options = _needs(resources.get(key) or {})
        if retries.get(key):
            options["attempts"] = retries[key] + 1
        if offset := bisect.bisect(levels, priorities.get(key) or 0) - bisect.bisect(levels, 0):
            options["priority"] = priority + offset
        steps[key].options = tuple(options.items())


def _needs(resources: Mapping[str, object]) -> dict[str, Any]:
    needs: dict[str, Any] = {}
    named = []
    for name, amount in sorted(resources.items()):
        if not isinstance(amount, numbers.Real):
            raise InputError(f"the annotation's resource {name!r} must be a number, not {amount!r}")
        if not amount:
            continue
        if name.lower() in ("gpu", "gpus"):
            needs["gpus"] = amount
        elif name.lower() in ("cpu", "cpus", "cores"):
            needs["cores"] = math.ceil(amount)
        elif name.lower() == "memory":
            needs["memory"] = math.ceil(amount)
        else:
            named.append(f"{name}={math.ceil(amount)}")
    return needs | {"resources": tuple(named)} if named else needs
