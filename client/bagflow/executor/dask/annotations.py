"""Turns Dask's annotations into the options of calls."""

import bisect
import math
from collections.abc import Mapping
from typing import Any

from bagflow.executor.dask.steps import Key, Step

# Each set of options is a bag, and a function may give every task a priority of its own.
_MAX_PRIORITIES = 8


def apply_annotations(annotations: Mapping[str, Mapping[Key, Any]], steps: Mapping[Key, Step], priority: int) -> None:
    """`priority` is that of tasks without one."""
    resources, retries, priorities = (annotations.get(name, {}) for name in ("resources", "retries", "priority"))
    levels = sorted({0, *filter(None, priorities.values())})
    levels = sorted({0, *levels[:: math.ceil(len(levels) / _MAX_PRIORITIES)]})
    for key in steps.keys() & {*resources, *retries, *priorities}:
        options = _needs(resources.get(key) or {})
        if retries.get(key):
            options["attempts"] = retries[key] + 1
        if offset := bisect.bisect(levels, priorities.get(key) or 0) - bisect.bisect(levels, 0):
            options["priority"] = priority + offset
        steps[key].options = tuple(options.items())


def _needs(resources: Mapping[str, float]) -> dict[str, Any]:
    needs: dict[str, Any] = {}
    named = []
    for name, amount in sorted(resources.items()):
        if name.lower() in ("gpu", "gpus"):
            needs["gpus"] = amount
        elif name.lower() in ("cpu", "cpus", "cores"):
            needs["cores"] = math.ceil(amount)
        elif name.lower() == "memory":
            needs["memory"] = math.ceil(amount)
        elif amount:
            named.append(f"{name}={math.ceil(amount)}")
    return needs | {"resources": tuple(named)} if named else needs
