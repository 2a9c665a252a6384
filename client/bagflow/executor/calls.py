"""A call on its way, as the manager sees it and as the user does."""

import _thread
import concurrent.futures
import contextvars
import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures._base import FINISHED, PENDING
from typing import Any, NamedTuple, NoReturn, Protocol

from bagflow.pickling.packer import SharedBlob


class Cancelled(concurrent.futures.CancelledError):
    """Stands for a call's cancellation, as distinct from a CancelledError that its function raised."""


class Deferred(NamedTuple):
    """The result of a future that is done, while its value is still on the mesh or may yet be computed again."""

    get: Callable[[float | None], object]  # with a time-out


class Call(Protocol):
    """What the manager needs of a call, whether `submit` or `map` made it."""

    number: int  # in the bag; 0 until it is sent
    payload: bytes
    blobs: Sequence[SharedBlob]
    generation: int  # of the client's modules
    has_callbacks: bool
    ticket: Any  # with which a named Executor saves the result
    digest: bytes  # of the value that it has saved
    # The submitter's, by which a notebook knows whose cell a print belongs to. Without one, nothing is shown.
    context: Any
    origin: Any
    node: Any  # in the Executor's graph, if it has joined that
    # For children that come later: its error, its value as agents have it, or a function that loads a saved value.
    outcome: Any

    def claim(self) -> bool:
        """Returns whether the call is still wanted. If so, it counts as sent from now on."""

    def settle(self, value: object, error: BaseException | None, size_bytes: int) -> None: ...

    def defer(self, value: Deferred) -> bool:
        """Settle without the value. Returns False if somebody is sure to want that."""

    def fail(self, error: BaseException) -> None:
        """For a claimed call that will have no result."""

    def abandon(self) -> None:
        """Mark a claimed call as cancelled."""


class Origin(Protocol):
    """The bag of a call. It finds out, on the mesh, about a call that has been sent."""

    graph: Any

    def note_end(self, call: Call) -> None:
        """The call has a node, and has failed without a result or been cancelled."""

    def cancel(self, call: Call) -> None:
        """Abandon the call, if it has not started and never will."""

    def has_started(self, call: Call) -> bool: ...


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as a future uses. Making and entering that class took a fifth of a tiny call."""

    __slots__ = ("sleepers",)
    sleepers: tuple[_thread.LockType, ...]

    def wait(self, timeout_s: float | None) -> None:
        sleeper = threading.Lock()
        sleeper.acquire()
        self.sleepers += (sleeper,)
        self.release()
        try:
            sleeper.acquire(timeout=-1 if timeout_s is None else min(max(timeout_s, 0), threading.TIMEOUT_MAX))
        finally:
            self.acquire()
            self.sleepers = tuple(other for other in self.sleepers if other is not sleeper)

    def notify_all(self) -> None:
        sleepers, self.sleepers = self.sleepers, ()
        for sleeper in sleepers:
            sleeper.release()


class _Announcer:
    """A waiter, like those through which `wait` and `as_completed` hear that a future is done."""

    __slots__ = ("add_cancelled", "add_exception", "add_result")

    def __init__(self, ended: "queue.SimpleQueue[CallFuture]") -> None:
        self.add_result = self.add_exception = self.add_cancelled = ended.put


_result_of = concurrent.futures.Future.result


class CallFuture(concurrent.futures.Future[Any]):
    """The future of one call. Its base class counts it as pending until it is done, so that it can be cancelled."""

    number = 0
    payload = b""
    blobs: Sequence[SharedBlob] = ()
    generation = 0
    has_callbacks = False
    was_refused = False  # by `submit`, which could not pickle it
    ticket: Any = None
    digest = b""
    node: Any = None
    outcome: Any = None
    _done_callbacks: Sequence[object] = ()
    _waiter_list: list[Any] | None = None

    def __init__(self, origin: Origin) -> None:
        # In place of the base class's constructor. Lists come only when needed, as the garbage collector visits each.
        self._condition = condition = _Condition()  # type: ignore[assignment]
        condition.sleepers = ()
        self._state, self._result, self._exception = PENDING, None, None
        self.origin = origin
        self.context = contextvars.copy_context()
        self._is_unclaimed = True  # deleted once, by the sender or by `cancel`

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        """The base class, `wait` and `as_completed` use it, and hold the condition meanwhile."""
        if self._waiter_list is None:
            self._waiter_list = []
        return self._waiter_list

    @property
    def is_large(self) -> bool:
        """Of one that is done: whether its value has stayed on the mesh."""
        return self.node is not None and self.node.is_large

    def announce_to(self, ended: "queue.SimpleQueue[CallFuture]") -> None:
        """Puts it there once it is done. Unlike a callback, that does not bring a large value to the client."""
        with self._condition:
            if self.done():
                ended.put(self)
            else:
                self._waiters.append(_Announcer(ended))

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            "a future stands for its result only among a call's arguments, and not in a global, a closure or `initargs`"
        )

    def result(self, timeout: float | None = None) -> Any:
        try:
            value = _result_of(self, timeout)
            return value.get(timeout) if type(value) is Deferred else value
        finally:
            del self  # or an exception's traceback would keep this future, which keeps the exception

    def cancel(self) -> bool:
        if self.claim():
            self.abandon()
        elif not self.done():
            self.origin.cancel(self)
        return self.cancelled()

    def running(self) -> bool:
        is_sent = not (hasattr(self, "_is_unclaimed") or self.done())
        return is_sent and self.origin.has_started(self) and not self.done()

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        with self._condition:
            if not self.has_callbacks:
                self.has_callbacks, self._done_callbacks = True, []
        super().add_done_callback(fn)

    def claim(self) -> bool:
        try:
            del self._is_unclaimed
        except AttributeError:
            return False
        return True

    def settle(self, value: object, error: BaseException | None, size_bytes: int) -> None:
        if error is not None:
            self.set_exception(error)
            return
        with (condition := self._condition):
            if self._state is PENDING and not (self.has_callbacks or self._waiter_list):
                self._result, self._state = value, FINISHED
                condition.notify_all()
                return
        self.set_result(value)

    def defer(self, value: Deferred) -> bool:
        with self._condition:  # a callback that is added meanwhile then runs on its own thread, where it may wait
            if not self.has_callbacks:
                self.set_result(value)
                return True
        return False

    def fail(self, error: BaseException) -> None:
        self._note_end(error)
        self.set_exception(error)

    def abandon(self) -> None:
        self._note_end(Cancelled())
        super().cancel()
        self.set_running_or_notify_cancel()  # which is what `wait` and `as_completed` hear

    def _note_end(self, error: BaseException) -> None:
        self.outcome, self.payload, self.blobs = error, b"", ()
        if self.node is not None:
            self.origin.note_end(self)
