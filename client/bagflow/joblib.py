"""Importing this module registers the joblib backend "bagflow".

with joblib.parallel_config(backend="bagflow", connect="lab1:7420"):
    search.fit(X, y)
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, BatchedCalls, ParallelBackendBase

from bagflow.executor import Executor

# A call's function, arguments and keyword arguments, as positions in a list of values.
_Shape = tuple[int, list[int], dict[str, int]]


class MeshBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Takes the options of `bagflow.Executor`. Its workers stay warm for as long as the backend lives."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._options = options
        self._executor: Executor | None = None

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **ignored: object) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Told of one job, joblib would run everything in this process.
        return max(2, self._open()._dispatcher.count_slots() + 1 + (n_jobs or -1))

    def submit(self, func: BatchedCalls, callback: Callable[[Future[Any]], None] | None = None) -> Future[Any]:
        # Each value is an argument of its own, so that a large one which all batches share travels once.
        values: dict[int, tuple[int, object]] = {}

        def place(value: object) -> int:
            return values.setdefault(id(value), (len(values), value))[0]

        shapes = [
            (place(function), [*map(place, args)], {name: place(value) for name, value in kwargs.items()})
            for function, args, kwargs in func.items
        ]
        arguments = (value for _, value in values.values())
        future = self._open().submit(_run_batch, shapes, self.get_nested_backend(), *arguments)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def terminate(self) -> None:
        self.parallel = None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if executor := self._executor:
            self._executor = None
            executor._dispatcher.abort()

    def _open(self) -> Executor:
        if self._executor is None:
            self._executor = Executor(**self._options)
        return self._executor


def _run_batch(shapes: Sequence[_Shape], nested_backend: object, *values: Any) -> Any:
    calls = [
        (values[function], [values[at] for at in args], {name: values[at] for name, at in kwargs.items()})
        for function, args, kwargs in shapes
    ]
    return BatchedCalls(calls, nested_backend)()


joblib.register_parallel_backend("bagflow", MeshBackend)
