"""An event loop on a thread, for callers that are not asynchronous."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from bagflow.errors import Error

T = TypeVar("T")


class _LoopThread(threading.Thread):
    """The thread that runs the background loop, and counts the handles on it."""

    def __init__(self) -> None:
        import uvloop

        super().__init__(name="bagflow", daemon=True)
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(_report)
        self.pid = os.getpid()
        self.users = 0
        self.stop = asyncio.Event()

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while not self.stop.is_set():
                # asyncio lets these out of the loop when a callback raises them. They reach the caller too.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    runner.run(self.stop.wait())

    def refuse_fork(self) -> None:
        if self.pid != os.getpid():
            raise Error(
                "this process was forked while an Executor or Client was open, so it cannot use bagflow; "
                "start it with multiprocessing's 'spawn' method, or fork before opening one"
            )


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # gRPC wakes every loop that uses it through one socket, and all but the first find it empty.
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)


async def _await_end_of(coroutine: object) -> None:
    await asyncio.gather(
        *(task for task in asyncio.all_tasks() if task.get_coro() is coroutine), return_exceptions=True
    )


class BackgroundLoop:
    """A handle on the process's one background loop, which ends when its last handle is closed."""

    _lock = threading.Lock()
    _shared: _LoopThread | None = None

    def __init__(self) -> None:
        with self._lock:
            thread = BackgroundLoop._shared
            if thread is not None and thread.users:
                thread.refuse_fork()
            else:
                thread = BackgroundLoop._shared = _LoopThread()
                thread.start()
            thread.users += 1
        self._thread = thread
        self.loop: asyncio.AbstractEventLoop = thread.loop
        self.closed = False

    @property
    def is_current(self) -> bool:
        """Whether the caller runs on the loop's own thread, where it must not block."""
        return threading.current_thread() is self._thread

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._thread.pid != os.getpid():
            coroutine.close()
            self._thread.refuse_fork()
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Wait for the coroutine's result. Interrupting the wait cancels the coroutine, and lets it clean up."""
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            if future.cancel():
                self.submit(_await_end_of(coroutine)).result()

    def close(self) -> None:
        with self._lock:
            if self.closed or self._thread.pid != os.getpid():
                return
            self.closed = True
            self._thread.users -= 1
            if self._thread.users:
                return
        self.loop.call_soon_threadsafe(self._thread.stop.set)
        if not self.is_current:
            self._thread.join()
