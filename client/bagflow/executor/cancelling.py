"""Cancels calls that have not started, wherever they are."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any

from bagflow.api.loop import BackgroundLoop
from bagflow.errors import Error
from bagflow.executor.backlog import Backlog
from bagflow.executor.bag import CallBag
from bagflow.executor.calls import Call
from bagflow.executor.gate import StartGate

_SILENT_AGENT_PAUSE_S = 0.5

Job = Callable[[], Coroutine[Any, Any, None]]


class Cancellations:
    """`cancel` and `has_started` are for the user's threads, and the rest is for the loop's."""

    def __init__(
        self,
        backlog: Backlog,
        bag: CallBag,
        background: BackgroundLoop,
        appends: Collection[asyncio.Task[None]],
        spawn: Callable[[Job], object],
        abandon: Callable[[Sequence[Call]], None],
    ) -> None:
        """`appends` are those that are under way, and `spawn` starts a job that the Executor's end waits for."""
        self.gate = StartGate(bag.gate, backlog.sent)
        self._backlog, self._bag, self._background = backlog, bag, background
        self._appends, self._spawn, self._abandon = appends, spawn, abandon
        self._unrecorded: list[int] = []  # the cancelled calls that the bag is yet to hear of
        self._cancelling = threading.RLock()
        self._closed: concurrent.futures.Future[bool] = concurrent.futures.Future()

    def cancel(self, call: Call) -> None:
        if self._background.is_current or call.number in self.gate.started:
            return
        with self._cancelling:
            if self._on_loop(self._take_unstarted(call)):
                call.abandon()

    def has_started(self, call: Call) -> bool:
        """While an agent is silent, a call that it might have started counts as started."""
        is_known = 0 < call.number <= self.gate.known_upto or call.number in self.gate.started
        if not (is_known or self._background.is_current or self._on_loop(self._find_out(call))):
            return True
        return call.number in self.gate.started

    def withdraw(self, is_unwanted: Callable[[Call], bool]) -> None:
        if self._closed.done():
            return
        self._abandon(self._backlog.take_unsent(is_unwanted))
        calls = [call for call in self._backlog.sent.values() if is_unwanted(call)]

        async def cancel() -> None:
            while not await self._find_out(calls[-1]) and any(call.number in self._backlog.sent for call in calls):
                await asyncio.sleep(_SILENT_AGENT_PAUSE_S)
            self._abandon(self._drop_unstarted(calls))

        if calls:
            self._spawn(cancel)

    def close(self) -> None:
        self._closed.set_result(True)

    def _on_loop(self, work: Coroutine[Any, Any, bool]) -> bool:
        """Returns False if the Executor ends first, or belongs to another process."""
        try:
            answer = self._background.submit(work)
        except (Error, RuntimeError):
            work.close()
            return False
        concurrent.futures.wait([answer, self._closed], return_when=concurrent.futures.FIRST_COMPLETED)
        return not answer.cancel() and answer.result()

    async def _find_out(self, call: Call) -> bool:
        # The calls that will take the places of cancelled ones are gated too, as they are likely to be asked about.
        return await self.gate.find_out(call.number, self._bag.total + self._backlog.window)

    async def _take_unstarted(self, call: Call) -> bool:
        return await self._find_out(call) and bool(self._drop_unstarted([call]))

    def _drop_unstarted(self, calls: Sequence[Call]) -> list[Call]:
        """The calls must be gated. Once they are out of the backlog, no agent gets consent to start them."""
        sent = self._backlog.sent
        dropped = [
            sent.pop(call.number) for call in calls if call.number in sent and call.number not in self.gate.started
        ]
        if dropped and not self._unrecorded:
            self._spawn(self._record)
        self._unrecorded += (call.number for call in dropped)
        self._backlog.announce()
        return dropped

    async def _record(self) -> None:
        """The cancellations that come during one request make up the next."""
        while numbers := self._unrecorded[:]:
            if self._appends:
                await asyncio.wait(self._appends)
            await self._bag.cancel(numbers)
            del self._unrecorded[: len(numbers)]
