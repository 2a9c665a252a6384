"""What Dask asks of a scheduler: the values of some keys of a graph, or collections with their chunks computed."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import dask
from dask._task_spec import convert_legacy_graph
from dask.callbacks import local_callbacks
from dask.core import flatten
from dask.local import nested_get
from dask.task_spec import Task

from bagflow.executor.calls import CallFuture
from bagflow.executor.dask.annotations import apply_annotations, keeping_annotations
from bagflow.executor.dask.callbacks import Callbacks
from bagflow.executor.dask.computation import Computation
from bagflow.executor.dask.groups import groups_of
from bagflow.executor.dask.remote import Remote, value_of
from bagflow.executor.dask.shuffles import replace_disk_shuffles
from bagflow.executor.dask.steps import Key, Step, expose, full_name, steps_of
from bagflow.executor.manager import CallManager

# These write into an object of the script's, or into one file under a lock that holds only within a process.
_STORES = ("dask.array.core.load_store_chunk", "dask.dataframe.io.hdf._pd_to_hdf")
# These join the chunks of a result. On an agent, all of it would be stored a second time on its way to the client.
_JOINS = ("dask.array.core.finalize", "dask.bag.core.finalize", "dask.dataframe.core._concat")


class Scheduler:
    """`view` is the Executor's `options`."""

    def __init__(self, manager: CallManager, view: Callable[..., Any], slots: int) -> None:
        self._manager, self._slots = manager, slots
        self._submitter = functools.cache(lambda options: view(**dict(options)).submit)

    def get(self, graph: Any, keys: Any, callbacks: Iterable[Sequence[Any]] | None = None, **_: object) -> Any:
        values = self._compute(graph, keys, callbacks)
        return nested_get(keys, {key: value_of(value) for key, value in values.items()})

    def persist(self, collections: Sequence[Any], **options: Any) -> tuple[Any, ...]:
        def get(graph: Any, keys: Any, callbacks: Iterable[Sequence[Any]] | None = None, **_: object) -> Any:
            values = self._compute(graph, keys, callbacks)
            return nested_get(keys, {key: _persisted(key, value) for key, value in values.items()})

        return tuple(dask.persist(*collections, scheduler=get, **options))

    def _compute(self, source: Any, keys: Any, callbacks: Iterable[Sequence[Any]] | None) -> dict[Key, object]:
        """`source` is a graph or an expression."""
        wanted_keys = list(flatten(keys)) if isinstance(keys, list) else [keys]
        source = keeping_annotations(source, wanted_keys)
        is_graph = isinstance(source, Mapping)
        graph = convert_legacy_graph(source if is_graph else source.__dask_graph__())
        with local_callbacks(callbacks) as active, (watchers := Callbacks(active, graph)).started():
            if active:
                graph.update(convert_legacy_graph(graph))
            steps = steps_of(graph, wanted_keys)
            if not is_graph:
                apply_annotations(source.__dask_annotations__(), steps, self._manager.first.bag.spec.priority)
            wanted = dict.fromkeys(steps[key] for key in wanted_keys)
            _place(list(steps.values()), wanted)
            groups = groups_of(wanted, self._slots, may_fuse=not watchers.want_values)
            watchers.note_plan(step for group in groups for step in group.steps)
            values = Computation(self._manager, self._submitter, self._slots, groups, wanted, watchers).run()
        return {step.key: value for step, value in values.items()}


def _place(steps: list[Step], wanted: Iterable[Step]) -> None:
    """Rearranges the steps that would go wrong on an agent, or waste time there."""
    replace_disk_shuffles(steps)
    for step in expose(steps, _STORES):
        step.runs_here = step.is_store = True
    read = {each for step in steps for each in step.inputs.values()}
    for step in wanted:
        step.runs_here |= step not in read and full_name(step.function) in _JOINS


class _PersistedChunk(Task):  # type: ignore[misc]
    __slots__ = ()

    def result(self) -> object:
        """Dask's checks of arrays read a chunk so, if it is on a cluster."""
        return self()


def _persisted(key: Key, value: object) -> object:
    """A small value has come to the client anyway."""
    if isinstance(value, Remote) and isinstance(value.future, CallFuture) and value.future.is_large:
        return _PersistedChunk(key, value_of, value)
    return value_of(value)
