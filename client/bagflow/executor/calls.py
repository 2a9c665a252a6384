"""A call on its way, as the manager sees it and as the user does."""

import _thread
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from bagflow.pickling.packer import SharedBlob


class Call(Protocol):
    """What the manager needs of a call, whether `submit` or `map` made it."""

    number: int  # in the bag; 0 until it is sent
    payload: bytes
    blobs: Sequence[SharedBlob]
    generation: int  # of the client's modules
    has_callbacks: bool
    ticket: Any  # with which a named Executor saves the result
    context: contextvars.Context  # the submitter's, by which a notebook knows whose cell a print belongs to

    def claim(self) -> bool:
        """Returns whether the call is still wanted. If so, it counts as sent from now on."""

    def settle(self, value: object, error: BaseException | None, size_bytes: int) -> None: ...

    def abandon(self) -> None:
        """Mark a claimed call as cancelled."""


class Canceller(Protocol):
    """Finds out, on the mesh, about a call that has been sent."""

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


class CallFuture(concurrent.futures.Future[Any]):
    """The future of one call. Its base class counts it as pending until it is done, so that it can be cancelled."""

    number = 0
    payload = b""
    blobs: Sequence[SharedBlob] = ()
    generation = 0
    has_callbacks = False
    ticket: Any = None

    def __init__(self, canceller: Canceller) -> None:
        # In place of the base class's constructor.
        self._condition = condition = _Condition()  # type: ignore[assignment]
        condition.sleepers = ()
        self._state, self._result, self._exception, self._waiters = "PENDING", None, None, []
        self._done_callbacks: list[object] = []
        self._canceller = canceller
        self.context = contextvars.copy_context()
        self._unclaimed = threading.Lock()  # taken once, by the sender or by `cancel`

    def cancel(self) -> bool:
        if self.claim():
            self.abandon()
        elif not self.done():
            self._canceller.cancel(self)
        return self.cancelled()

    def running(self) -> bool:
        return self._unclaimed.locked() and not self.done() and self._canceller.has_started(self) and not self.done()

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        self.has_callbacks = True
        super().add_done_callback(fn)

    def claim(self) -> bool:
        return self._unclaimed.acquire(blocking=False)

    def settle(self, value: object, error: BaseException | None, size_bytes: int) -> None:
        if error is None:
            self.set_result(value)
        else:
            self.set_exception(error)

    def abandon(self) -> None:
        super().cancel()
        self.set_running_or_notify_cancel()  # which is what `wait` and `as_completed` hear
