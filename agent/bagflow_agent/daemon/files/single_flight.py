"""Lets concurrent callers that want the same thing share one piece of work."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class SingleFlight:
    """The work that is under way, by key."""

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
