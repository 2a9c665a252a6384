"""Asyncio tasks that run on behalf of others."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> list[Any]:
    """Cancel the tasks and wait for them. Returns the result or exception of each."""
    for task in (cancelled := list(tasks)):
        task.cancel()
    return await asyncio.gather(*cancelled, return_exceptions=True)


class Background(set[asyncio.Task[None]]):
    """Holds each task until it ends, since the event loop keeps only weak references to tasks."""

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def join(self) -> None:
        await asyncio.gather(*self, return_exceptions=True)

    async def cancel(self) -> None:
        await cancel_all(self)


class SingleFlight:
    """Lets concurrent callers that want the same thing share one piece of work."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, asyncio.Task[Any]] = {}
        self._waiters: Counter[asyncio.Task[Any]] = Counter()

    async def join(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, _Value]]) -> _Value:
        """The work is cancelled once nobody waits for it."""
        flight: asyncio.Task[_Value] | None = self._flights.get(key)
        if flight is None or flight.done():
            flight = self._flights[key] = asyncio.create_task(start())
        self._waiters[flight] += 1
        try:
            return await asyncio.shield(flight)
        finally:
            self._waiters[flight] -= 1
            if not self._waiters[flight]:
                del self._waiters[flight]
                flight.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]
