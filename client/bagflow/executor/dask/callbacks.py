"""Tells Dask's callbacks, such as `ProgressBar`, how a computation goes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask.callbacks import unpack_callbacks

from bagflow.executor.dask.steps import Key, Step

# These only count tasks. Any other callback may look at a task's value or time it.
_COUNTERS = ("dask.diagnostics.progress", "tqdm.dask")


class Callbacks:
    """Keeps the `state` that Dask's own schedulers pass, except that its cache holds no values."""

    def __init__(self, callbacks: Iterable[Sequence[Any]], graph: dict[Key, Any]) -> None:
        self._callbacks, self._graph = list(callbacks), graph
        _, self._on_state, self._before, self._after, _ = unpack_callbacks(self._callbacks)
        self.want_values = any(getattr(each, "__module__", "") not in _COUNTERS for each in self._after)
        self._state: dict[str, Any] = {}

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """As they start, callbacks may change the graph."""
        finishers, has_failed = [], True
        try:
            for start, _, _, _, finish in self._callbacks:
                if start:
                    start(self._graph)
                finishers.append(finish)
            yield
            has_failed = False
        finally:
            for finish in filter(None, finishers):
                finish(self._graph, self._state, has_failed)

    def note_plan(self, steps: Iterable[Step]) -> None:
        if not self._callbacks:
            return
        dependencies = {step.key: set(self._graph[step.key].dependencies) for step in steps if step.is_reported}
        dependents: dict[Key, set[Key]] = {key: set() for key in dependencies}
        for key, names in dependencies.items():
            for name in names:
                dependents.setdefault(name, set()).add(key)
        self._state.update(dependencies=dependencies, dependents=dependents, waiting=dict(dependencies), ready=[])
        self._state.update(waiting_data={key: set(keys) for key, keys in dependents.items()}, cache={})
        self._state.update(running=set(), finished=set(), released=set())
        for callback in self._on_state:
            callback(self._graph, self._state)

    def note_start(self, steps: Iterable[Step]) -> None:
        for step in steps if self._callbacks else ():
            if step.is_reported:
                del self._state["waiting"][step.key]
                self._state["running"].add(step.key)
                for callback in self._before:
                    callback(step.key, self._graph, self._state)

    def note_end(self, steps: Iterable[Step], values: Mapping[Step, object]) -> None:
        state = self._state
        for step in steps if self._callbacks else ():
            if step.is_reported:
                state["running"].remove(step.key)
                state["finished"].add(step.key)
                for name in state["dependencies"][step.key]:
                    state["waiting_data"][name].discard(step.key)
                    if not state["waiting_data"][name]:
                        state["released"].add(name)
                for callback in self._after:
                    callback(step.key, values.get(step), self._graph, state, None)
