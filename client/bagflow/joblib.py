"""Importing this module registers the joblib backend "bagflow".

with joblib.parallel_config(backend="bagflow", connect="lab1:7420"):
    search.fit(X, y)
"""

import multiprocessing
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import joblib
from joblib.parallel import AutoBatchingMixin, BatchedCalls, FallbackToBackend, ParallelBackendBase, SequentialBackend

from bagflow.executor.pool import Executor

# A call's function, arguments and keyword arguments, as positions in a list of values.
_Shape = tuple[int, list[int], dict[str, int]]


_INITIAL = ("initializer", "initargs")
_OF_OTHER_BACKENDS = ("idle_worker_timeout",)  # accepted, with no effect
_MAX_SPARE_EXECUTORS = 4
_SPARE_S = 120.0  # by then its idle workers have ended


class _Pool(NamedTuple):
    """An Executor, and a digest of the initializer that its workers have run."""

    executor: Executor
    initializer: bytes


class _Spares:
    """Executors between one `Parallel` and the next, so that a loop finds its workers warm."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[Hashable, tuple[_Pool, threading.Timer]] = {}  # the oldest comes first

    def take(self, key: Hashable) -> _Pool | None:
        with self._lock:
            pool, timer = self._kept.pop(key, (None, None))
        if timer:
            timer.cancel()
        return pool

    def keep(self, key: Hashable, pool: _Pool) -> None:
        """An Executor that is dropped shuts itself down."""
        timer = threading.Timer(_SPARE_S, self.take, [key])
        timer.daemon = True
        self.take(key)
        with self._lock:
            self._kept[key] = pool, timer
            surplus = list(self._kept)[:-_MAX_SPARE_EXECUTORS]
        timer.start()
        for old in surplus:
            self.take(old)


_spares = _Spares()
os.register_at_fork(after_in_child=_spares.__init__)  # type: ignore[misc]


class MeshBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches in an Executor, whose options it takes."""

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    default_n_jobs = -1

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._options = options = {name: value for name, value in options.items() if name not in _OF_OTHER_BACKENDS}
        self._given = options
        self._pool: _Pool | None = None
        self._key: Hashable = None

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **keywords: Any) -> int:
        self.parallel = parallel
        self._put_aside()
        self._options = self._given | {name: keywords[name] for name in _INITIAL if name in keywords}
        if n_jobs is not None and n_jobs > 0:
            self._options.setdefault("max_workers", n_jobs)
        if (n_jobs := self.effective_n_jobs(n_jobs)) == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        return n_jobs

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if multiprocessing.current_process().daemon:  # a worker of another pool, where loky does the same
            return 1
        n_jobs = n_jobs or self.default_n_jobs
        if n_jobs > 0:
            return n_jobs
        # Told of one job, joblib would run everything in this process.
        return max(2, self._open()._manager.count_slots() + 1 + n_jobs)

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
        self._put_aside()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if pool := self._pool:
            self._pool = None
            pool.executor._manager.abort()

    def _open(self) -> Executor:
        if self._pool is None:
            plain = {name: value for name, value in self._options.items() if name not in _INITIAL}
            mesh = os.environ.get("BAGFLOW_CONNECT"), os.environ.get("BAGFLOW_KEY_FILE")
            self._key = repr(plain), self.inner_max_num_threads, mesh
            spare = _spares.take(self._key)
            if (
                spare
                and spare.initializer == self._initializer_in(spare.executor)
                and spare.executor._manager.catch_up()
            ):
                self._pool = spare
            else:
                executor = Executor(**self._options)
                if threads := self.inner_max_num_threads:
                    generations = executor._manager.surroundings.generations
                    generations.override(dict.fromkeys(self.MAX_NUM_THREADS_VARS, str(threads)))
                self._pool = _Pool(executor, self._initializer_in(executor))
        return self._pool.executor

    def _initializer_in(self, executor: Executor) -> bytes:
        """Changes with the initializer, its arguments, and the globals that it can reach."""
        if not (initializer := self._options.get("initializer")):
            return b""
        return executor._manager.packer.define((initializer, self._options.get("initargs"))).reference[0]

    def _put_aside(self) -> None:
        if pool := self._pool:
            self._pool = None
            _spares.keep(self._key, pool)


def _run_batch(shapes: Sequence[_Shape], nested_backend: object, *values: Any) -> Any:
    calls = [
        (values[function], [values[at] for at in args], {name: values[at] for name, at in kwargs.items()})
        for function, args, kwargs in shapes
    ]
    return BatchedCalls(calls, nested_backend)()


joblib.register_parallel_backend("bagflow", MeshBackend)
