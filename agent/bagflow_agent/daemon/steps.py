"""How the daemon's parts ask for a step of the node, and wait for one."""

import asyncio


class Steps:
    """Stands between the driver and the parts whose effects it performs, so that no part needs the driver."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._requested: asyncio.Future[None] = self._loop.create_future()
        self._taken = asyncio.Event()

    def request(self) -> None:
        """The node steps once this turn of the loop has brought in all its events."""
        if not self._requested.done():
            self._requested.set_result(None)

    async def wait(self) -> None:
        """Returns after the next step."""
        await self._taken.wait()

    async def next_request(self) -> None:
        """For the driver. It yields to the loop even if the last step requested another."""
        await (asyncio.sleep(0) if self._requested.done() else self._requested)
        self._requested = self._loop.create_future()

    def taken(self) -> None:
        self._taken.set()
        self._taken.clear()
