"""An answer of the mesh that is renewed on demand, and that no view has to wait long for."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from bagflow.errors import Error, NotFoundError
from bagflow_common.background import Background

T = TypeVar("T")

PAUSE_S = 1.5  # a little under the time between a page's updates
# After a request that took some of the keeper's CPU, the next one waits so many times as long.
_PAUSE_PER_CPU = 100
_RECENT_S = 6.0


class Patience(NamedTuple):
    """How long a view waits for readings."""

    deadline: float
    takes_recent: bool  # a value from a moment ago will do, as when somebody has followed a link


def pause_after(cpu_s: float) -> float:
    return max(PAUSE_S, _PAUSE_PER_CPU * cpu_s)


class Reading(Generic[T]):
    """`fetch` returns the value, and for how many seconds it should not be called again."""

    def __init__(self, background: Background, fetch: Callable[[], Awaitable[tuple[T, float]]]) -> None:
        self.value: T | None = None
        self.error: Error | None = None  # of the latest fetch
        self._background, self._fetch = background, fetch
        self._fetching: asyncio.Task[None] | None = None
        self._asked_at = self._due_at = self._expired_at = 0.0
        self._read_at = -_RECENT_S

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._asked_at if self._fetching else 0.0

    @property
    def is_stale(self) -> bool:
        """The value is old or outdated, and a view has had to go on without the next one."""
        is_awaited = self._fetching is not None or not self._due_at
        return is_awaited and time.monotonic() > self._read_at + _RECENT_S

    async def read_first(self) -> None:
        """Waits for the value however long it takes, and raises what `fetch` does."""
        self.value, pause_s = await self._fetch()
        self._rest(pause_s)

    def expire(self) -> None:
        """Something has changed, so the next `get` asks again and waits."""
        self._due_at, self._read_at, self._expired_at = 0.0, -_RECENT_S, time.monotonic()

    async def get(self, patience: Patience) -> T | None:
        """The latest value, or None if the first is still on its way. Raises NotFoundError."""
        await self._await_renewal(patience)
        if not self._due_at:  # that answer was on its way before something changed
            await self._await_renewal(patience)
        if isinstance(self.error, NotFoundError):
            raise NotFoundError(str(self.error))
        return self.value

    async def _await_renewal(self, patience: Patience) -> None:
        now = time.monotonic()
        if not self._fetching and now >= self._due_at:
            self._asked_at, self._fetching = now, self._background.start(self._renew())
        if self._fetching and not (patience.takes_recent and now < self._read_at + _RECENT_S):
            await asyncio.wait([self._fetching], timeout=max(0.0, patience.deadline - now))

    async def _renew(self) -> None:
        pause_s = PAUSE_S
        try:
            (self.value, pause_s), self.error = await self._fetch(), None
        except Error as error:
            self.error = error
        except Exception as error:
            logging.getLogger("bagflow").exception("the page could not read the mesh: %r", error)
            self.error = Error(repr(error))
        self._fetching = None
        if self._expired_at < self._asked_at:
            self._rest(pause_s)

    def _rest(self, pause_s: float) -> None:
        self._read_at = time.monotonic()
        self._due_at = self._read_at + pause_s
