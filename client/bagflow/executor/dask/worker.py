"""Runs a group of steps in a worker, under the settings that the script had when it asked for the result."""

import functools
import pickle
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, cast

import cloudpickle
import dask.config

from bagflow_common.calls import settings

# A task, the position of each of its inputs among the values, and the positions that nothing reads after it.
Instruction = tuple[Any, dict[Hashable, int], Sequence[int]]
Runner = Callable[[list[Instruction], list[object], Sequence[int]], tuple[object, ...]]

# These hold the client's own objects, or describe its machine.
_LOCAL_CONFIG = ("scheduler", "pool", "cache", "num_workers", "num-workers", "temporary-directory")


def run(program: list[Instruction], values: list[object], outputs: Sequence[int]) -> tuple[object, ...]:
    """`values` has the inputs, and gets the result of each task in turn."""
    for task, positions, unneeded in program:
        values.append(task({name: values[position] for name, position in positions.items()}))
        if _is_lazy_partition(task, values[-1]) and len(values) - 1 in outputs:
            values[-1] = iter([*cast(Iterator[object], values[-1])])
        for position in unneeded:
            values[position] = None
    return tuple([values[position] for position in outputs])


def _is_lazy_partition(task: Any, value: object) -> bool:
    """A generator, or a `filter` of one, cannot be pickled. That of a `delayed` may be endless, but a bag's is not."""
    return (
        isinstance(value, Iterator)
        and type(value).__module__ in ("builtins", "itertools")
        and isinstance(getattr(task, "key", None), tuple)
    )


def current_runner() -> Runner:
    """On the client: `run`, with Dask's config, the warnings filters and NumPy's error handling as they are now."""
    config = {name: value for name, value in dask.config.config.items() if name not in _LOCAL_CONFIG}
    changes = _changes(config, dask.config.merge(*dask.config.defaults))
    numpy_errors = numpy.geterr() if (numpy := sys.modules.get("numpy")) else None
    return _runner_for(cloudpickle.dumps((changes, settings.describe_warnings(), numpy_errors)))


def _changes(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for name, value in config.items():
        default = defaults.get(name, ...)
        if isinstance(value, dict):
            if inner := _changes(value, default if isinstance(default, dict) else {}):
                changes[name] = inner
        elif (type(value) is not type(default) or value != default) and _can_be_pickled(value):
            changes[name] = value
    return changes


def _can_be_pickled(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


@functools.lru_cache(16)
def _runner_for(described: bytes) -> Runner:
    """A closure travels to each agent once, where an argument would travel with each call."""
    return lambda program, values, outputs: _run_under(described, program, values, outputs)


def _run_under(
    described: bytes, program: list[Instruction], values: list[object], outputs: Sequence[int]
) -> tuple[object, ...]:
    config, warnings.filters, numpy_errors = _load(described)  # the worker puts its own filters back
    with dask.config.set(config):
        if numpy_errors is None:
            return run(program, values, outputs)
        import numpy

        with numpy.errstate(**numpy_errors):
            return run(program, values, outputs)


@functools.lru_cache(1)
def _load(described: bytes) -> tuple[dict[str, Any], list[Any], Any]:
    changes, filters, numpy_errors = pickle.loads(described)
    config = dask.config.merge({name: dask.config.config.get(name) for name in changes}, changes)
    config["scheduler"] = "sync"  # a task that computes something itself has only its own slot
    with warnings.catch_warnings():  # makes Python forget what it has decided under other filters
        pass
    return config, settings.warnings_filters({"warnings": filters}), numpy_errors
