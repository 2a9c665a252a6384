"""How the daemon's parts ask for a step of the node, and wait for one."""

import asyncio
from collections.abc import Callable, Iterable


class Steps:
    """Stands between the driver and the parts whose effects it performs, so that no part needs the driver."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._requested: asyncio.Future[None] = self._loop.create_future()
        self._taken = asyncio.Event()
        self._waiters: dict[str, dict[asyncio.Future[bool], Callable[[], bool]]] = {}  # by bag

    def request(self) -> None:
        """The node steps once this turn of the loop has brought in all its events."""
        if not self._requested.done():
            self._requested.set_result(None)

    async def wait(self) -> None:
        """Returns after the next step."""
        await self._taken.wait()

    async def wait_for(self, bag: str, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Waits for a step of the bag's keeper after which the condition holds. False if the time runs out first."""
        future: asyncio.Future[bool] = self._loop.create_future()
        self._waiters.setdefault(bag, {})[future] = condition
        timer = self._loop.call_later(max(0.0, timeout_s), _resolve, future, False)
        try:
            return await future
        finally:
            timer.cancel()
            del self._waiters[bag][future]
            if not self._waiters[bag]:
                del self._waiters[bag]

    async def next_request(self) -> None:
        """For the driver. It yields to the loop even if the last step requested another."""
        await (asyncio.sleep(0) if self._requested.done() else self._requested)
        self._requested = self._loop.create_future()

    def taken(self, changed_bags: Iterable[str] = ()) -> None:
        self._taken.set()
        self._taken.clear()
        for bag in changed_bags:
            for future, condition in self._waiters[bag].items() if bag in self._waiters else ():
                if condition():
                    _resolve(future, True)


def _resolve(future: asyncio.Future[bool], value: bool) -> None:
    if not future.done():
        future.set_result(value)
