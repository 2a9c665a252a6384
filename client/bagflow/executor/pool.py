"""`concurrent.futures` on a mesh."""

import concurrent.futures
import concurrent.futures.thread  # its exit handler must run after ours, as reconnecting takes a thread
import contextlib
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack, cast

from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError

if TYPE_CHECKING:
    from bagflow.executor.bags.sender import BagSender
    from bagflow.executor.dask.scheduler import Scheduler
    from bagflow.executor.manager import CallManager
    from bagflow.inspecting.records import Peer
    from bagflow.planning.options import Duration, Options, Pairs, Size

T = TypeVar("T")

_open_managers: "set[CallManager]" = set()


class CallOptions(TypedDict, total=False):
    """The keywords of an Executor that may differ from call to call."""

    cores: int
    gpus: float
    memory: "Size | None"
    resources: "Pairs | None"
    require: "Pairs | None"
    attempts: int
    timeout: "Duration | None"
    estimate: "Duration | None"
    priority: int
    speculate: bool


class Executor(concurrent.futures.Executor):
    """Runs Python calls on the mesh at `connect`, or on `local` temporary agents of `slots` slots each.

    `cores`, `gpus`, `memory`, `resources` and `require` say what each call needs, `attempts` how often a failing
    call is tried in all, and `timeout` how long one attempt may take. `estimate` is a first guess at a call's
    run time. `options` gives some calls others.
    The arguments of ProcessPoolExecutor mean what they do there, so a first argument that is a number is `max_workers`.

    With a `name`, each success is saved on this machine, and a later Executor of that name reuses it
    if the call's code, arguments and files are the same.
    """

    def __init__(
        self,
        connect: str | int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        max_workers: int | None = None,
        max_tasks_per_child: int | None = None,
        name: str | None = None,
        local: int | None = None,
        slots: int | None = None,
        key_file: str | os.PathLike[str] | None = None,
        cores: int = 1,
        gpus: float = 0,
        memory: "Size | None" = None,
        resources: "Pairs | None" = None,
        require: "Pairs | None" = None,
        attempts: int = 1,
        timeout: "Duration | None" = None,
        estimate: "Duration | None" = None,
        priority: int = 0,
        speculate: bool = False,
        workdir: Literal["private"] | None = None,
        setup: str | None = None,
    ) -> None:
        if workdir not in (None, "private"):
            raise InputError(f'workdir is "private" or None, not {workdir!r}')
        if not isinstance(connect, str | None):
            if max_workers is not None:
                raise TypeError("max_workers was given twice")
            connect, max_workers = None, connect
        self._worker_limit = _count("max_workers", max_workers)
        calls_per_worker = _count("max_tasks_per_child", max_tasks_per_child)
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        is_on_a_mesh = connect or (local is None and os.environ.get("BAGFLOW_CONNECT"))
        max_running = self._worker_limit or None
        self._pool_slots = 0  # if `max_workers` has sized the temporary agent
        if max_running and not is_on_a_mesh and slots is None and local in (None, 1):
            slots, max_running = max_running * (max(cores, 1) if isinstance(cores, int) else 1), None
            self._pool_slots = slots
        with _naming_keywords():
            target = MeshTarget(connect, local=local, slots=slots, key_file=key_file)
        target.start()
        try:
            # The agents load gRPC meanwhile.
            from bagflow.executor.bags.surroundings import WorkerOptions
            from bagflow.executor.manager import CallManager
            from bagflow.pickling.packer import Inherited
            from bagflow.planning.options import Options, new_spec

            self._options = Options(cores=cores, gpus=gpus, memory=memory, resources=resources, require=require)
            self._options |= {"attempts": attempts, "timeout": timeout, "priority": priority, "speculate": speculate}
            self._options = _copied(self._options | {"estimate": estimate})
            with _naming_keywords():
                spec = new_spec(self._options | {"name": name, "setup": setup, "max_running": max_running})
            if workdir:
                spec.calls.directory.kind = spec.calls.directory.KIND_PRIVATE
            workers = WorkerOptions(initializer, Inherited(initargs), calls_per_worker)
            self._manager = CallManager(target, spec, workers, self._worker_limit)
        except BaseException:
            target.stop()
            raise
        manager = self._manager
        self._senders: dict[str, BagSender] = {}  # by the text of their options, as a loop may ask for each call
        _open_managers.add(manager)
        manager.finished.add_done_callback(lambda _: _open_managers.discard(manager))
        weakref.finalize(self, manager.close).atexit = False

    @property
    def _max_workers(self) -> int:
        """Dask reads it, to know how many calls to keep under way."""
        return self._worker_limit or max(1, self._manager.count_slots())

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        """Schedule `fn(*args, **kwargs)`. The call sees its arguments as they are now.

        A future among them stands for its result, also inside a list, tuple or dict.
        """
        return self._manager.submit(self._manager.first, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in `map`. Calls are batched automatically, so `chunksize` has no effect.

        With `buffersize`, a thread reads the input lazily, and at most that many calls are ahead of the results
        that have been read. An iterator's items after the first 10,000 are read lazily too.
        """
        view = ExecutorView(self, self._manager.first, self._options)
        return view.map(fn, *iterables, timeout=timeout, chunksize=chunksize, buffersize=buffersize)

    def options(self, **options: "Unpack[CallOptions]") -> "ExecutorView":
        """A view whose calls have these options in place of the Executor's."""
        return self._view(self._options, options)

    def peers(self) -> "list[Peer]":
        """Every agent, by name, temporary ones included."""
        return self._manager.peers()

    def get(self, graph: Any, keys: Any, **options: Any) -> Any:
        """A scheduler for Dask, as in `compute(scheduler=pool.get)` or `dask.config.set(scheduler=pool.get)`."""
        return self._dask_scheduler().get(graph, keys, **options)

    def persist(self, collections: Any, **options: Any) -> Any:
        """Computes a Dask collection, or a list of them, and leaves the large chunks on the mesh.

        Dask's own `persist` calls this when its scheduler is `get`.
        """
        if isinstance(collections, list | tuple):
            return list(self._dask_scheduler().persist(collections, **options))
        return self._dask_scheduler().persist([collections], **options)[0]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels every call that has not started, sent or not."""
        self._manager.shutdown(wait, cancel_futures)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # The terminal interrupts a standard pool's workers too, but it does not reach ours.
        if isinstance(error, KeyboardInterrupt):
            self._manager.abort()
        self.shutdown()

    def _dask_scheduler(self) -> "Scheduler":
        from bagflow.executor.dask.scheduler import Scheduler

        self._manager.first.backlog.check_open()
        return Scheduler(self._manager, self.options, self._max_workers)

    def _view(self, base: "Options", changes: CallOptions) -> "ExecutorView":
        from bagflow.planning.options import new_spec

        if unknown := changes.keys() - CallOptions.__annotations__.keys():
            raise TypeError(f"options() takes {', '.join(CallOptions.__annotations__)}, and not {min(unknown)!r}")
        options = _copied({**base, **changes})
        if (sender := self._senders.get(key := repr(options))) is None:
            with _naming_keywords():
                spec = new_spec(options)
            if self._pool_slots:  # a call that wants more cores than the pool has takes the whole pool
                spec.needs.cores = min(spec.needs.cores, self._pool_slots)
            if not self._pool_slots or self._pool_slots // (spec.needs.cores or 1) > self._worker_limit:
                spec.max_running = self._worker_limit
            sender = self._senders[key] = self._manager.sender_for(spec)
        return ExecutorView(self, sender, options)


class ExecutorView:
    """What `Executor.options` returns. Its calls are the Executor's, and its futures mix with the others."""

    def __init__(self, executor: Executor, sender: "BagSender", options: "Options") -> None:
        self._executor, self._sender, self._options = executor, sender, options

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        """As `Executor.submit`."""
        return self._executor._manager.submit(self._sender, fn, args, kwargs)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As `Executor.map`."""
        from bagflow.executor.map import Mapper

        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        return Mapper(self._executor._manager, self._sender, fn, iterables, buffersize).start(timeout)

    def options(self, **options: "Unpack[CallOptions]") -> "ExecutorView":
        """A view whose calls have these options in place of this view's."""
        return self._executor._view(self._options, options)


def _copied(options: Mapping[str, Any]) -> "Options":
    """Views read them again, by when an iterator would be used up and a dict may have changed."""
    copied = dict(options)
    for name in ("resources", "require"):
        if isinstance(pairs := copied[name], Iterable) and not isinstance(pairs, str):
            copied[name] = dict(pairs) if isinstance(pairs, Mapping) else list(pairs)
    return cast("Options", copied)


def _count(keyword: str, number: Any) -> int:
    """0 for None. The errors are the standard pool's."""
    if number is None:
        return 0
    if not hasattr(number, "__index__"):
        raise TypeError(f"{keyword} must be an integer, not {number!r}")
    if number <= 0:
        raise ValueError(f"{keyword} must be greater than 0")
    return int(number)


@contextlib.contextmanager
def _naming_keywords() -> Iterator[None]:
    """The checks are shared with the command line, and name its options."""
    try:
        yield
    except InputError as error:
        text = str(error).replace("--max-running N", "max_workers=N").replace("--local 1", "local=1")
        raise InputError(re.sub(r"(?<![\w'-])(?:-j/)?--(?=[a-z])", "", text)) from None


def _finish_at_exit() -> None:
    managers = list(_open_managers)
    was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    is_alone = all(thread.daemon or thread.name.startswith(("bagflow", "asyncio")) for thread in others)
    for manager in managers:
        if is_alone:
            manager.graph.values.note_exit()
        if was_interrupted:
            manager.abort()
        manager.shutdown(wait=True, cancel_futures=False)


# As in the standard pools. `atexit` would be too late to start a thread, and multiprocessing's children skip it.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_open_managers.clear)
