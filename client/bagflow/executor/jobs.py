"""The work that one Executor does on the background loop, and the thread for its futures' callbacks."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from bagflow.api.loop import BackgroundLoop
from bagflow.errors import Error
from bagflow.executor.calls import Call
from bagflow_common.background import Background, cancel_all

T = TypeVar("T")

Job = Callable[[], Coroutine[Any, Any, None]]
Settlement = tuple[Call, Callable[[], None]]


class BrokenExecutor(Error, BrokenProcessPool):
    """The mesh is out of reach or has ended the bag, or the initializer has failed."""


class Jobs:
    """Runs jobs, of which any that raises breaks the Executor. `advance` looks at what can be done next."""

    def __init__(self, advance: Callable[[], None]) -> None:
        self.advance = advance
        self.background = BackgroundLoop()
        self.failure: BrokenExecutor | None = None
        self.done = asyncio.Event()  # the Executor is to end
        self._awaited: set[asyncio.Task[None]] = set()
        self._watchers = Background()
        self._ended: concurrent.futures.Future[None] = concurrent.futures.Future()
        # Callbacks may block or run a loop of their own, so they get a thread.
        self._callbacks = concurrent.futures.ThreadPoolExecutor(1, "bagflow-callbacks", self._note_callback_thread)
        self._callback_thread: threading.Thread | None = None

    # On any thread

    @property
    def may_block(self) -> bool:
        """Whether this thread can wait for the Executor's end."""
        return not self.background.is_current and threading.current_thread() is not self._callback_thread

    def soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended, and so has the Executor
            self.background.loop.call_soon_threadsafe(callback)

    def wake(self) -> None:
        self.soon(self.advance)

    def run(self, work: Coroutine[Any, Any, T], ended: "concurrent.futures.Future[Any] | None" = None) -> T | None:
        """Wait for work on the loop. Returns None if the Executor ends first, or belongs to another process."""
        try:
            answer = self.background.submit(work)
        except (Error, RuntimeError):
            work.close()
            return None
        either: list[concurrent.futures.Future[Any]] = [answer, ended or self._ended]
        try:
            concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)
        finally:
            with contextlib.suppress(RuntimeError):
                answer.cancel()
        return answer.result() if answer.done() and not answer.cancelled() else None

    def join_callbacks(self) -> None:
        self._callbacks.shutdown()

    # On the loop's thread

    @property
    def is_idle(self) -> bool:
        return not self._awaited

    def spawn(self, job: Job) -> asyncio.Task[None]:
        """The Executor ends only once the job has."""
        task = asyncio.create_task(self._guard(job))
        self._awaited.add(task)
        task.add_done_callback(self._end_job)
        return task

    def watch(self, job: Job) -> None:
        """The Executor's end cancels the job."""
        if not self.done.is_set():
            self._watchers.start(self._guard(job))

    def fail(self, reason: str, cause: BaseException | None) -> None:
        if not self.done.is_set():
            self.failure = BrokenExecutor(reason)
            self.failure.__cause__ = cause
            self.done.set()

    def settle(self, settlements: Iterable[Settlement]) -> None:
        for call, settle in settlements:
            if call.has_callbacks:
                self._callbacks.submit(settle)
            else:
                settle()

    async def stop(self) -> None:
        self._ended.set_result(None)
        await cancel_all([*self._watchers, *self._awaited])

    def close(self) -> None:
        self._callbacks.shutdown(wait=False)
        self.background.close()

    async def _guard(self, job: Job) -> None:
        try:
            await job()
        except Error as error:
            self.fail(str(error), None)
        except Exception as error:
            self.fail(f"internal error: {error!r}", error)

    def _end_job(self, task: asyncio.Task[None]) -> None:
        self._awaited.discard(task)
        self.advance()

    def _note_callback_thread(self) -> None:
        self._callback_thread = threading.current_thread()
