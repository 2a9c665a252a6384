"""Cancels calls that have not started, wherever they are."""

import asyncio
import threading
from collections.abc import Callable, Collection, Sequence

from bagflow.executor.bags.backlog import Backlog
from bagflow.executor.bags.bag import CallBag
from bagflow.executor.bags.gate import StartGate
from bagflow.executor.calls import Call
from bagflow.executor.jobs import Jobs

_SILENT_AGENT_PAUSE_S = 0.5


class Cancellations:
    """`cancel` and `has_started` are for the user's threads, and the rest is for the loop's."""

    def __init__(
        self,
        backlog: Backlog,
        bag: CallBag,
        jobs: Jobs,
        appends: Collection[asyncio.Task[None]],
        abandon: Callable[[Sequence[Call]], None],
    ) -> None:
        """`appends` are those that are under way."""
        self.gate = StartGate(bag.gate, backlog.sent)
        self._backlog, self._bag, self._jobs = backlog, bag, jobs
        self._appends, self._abandon = appends, abandon
        self._unrecorded: list[int] = []  # the cancelled calls that the bag is yet to hear of
        self._cancelling = threading.RLock()

    def cancel(self, call: Call) -> None:
        if self._jobs.background.is_current or call.number in self.gate.started:
            return
        with self._cancelling:
            if self._jobs.run(self._take_unstarted(call)):
                call.abandon()

    def has_started(self, call: Call) -> bool:
        """While an agent is silent, a call that it might have started counts as started."""
        is_known = 0 < call.number <= self.gate.known_upto or call.number in self.gate.started
        if not (is_known or self._jobs.background.is_current or self._jobs.run(self._find_out(call))):
            return True
        return call.number in self.gate.started

    def withdraw(self, is_unwanted: Callable[[Call], bool]) -> None:
        self._abandon(self._backlog.take_unsent(is_unwanted))
        calls = [call for call in self._backlog.sent.values() if is_unwanted(call)]

        async def cancel() -> None:
            while not await self._find_out(max(calls, key=lambda call: call.number)) and any(
                call.number in self._backlog.sent for call in calls
            ):
                await asyncio.sleep(_SILENT_AGENT_PAUSE_S)
            self._abandon(self._drop_unstarted(calls))

        if calls:
            self._jobs.spawn(cancel)

    def interrupt(self, is_unwanted: Callable[[Call], bool]) -> None:
        """As `withdraw`, but also those that have started."""
        self._abandon(self._backlog.take_unsent(is_unwanted))
        self._abandon([call for call in list(self._backlog.sent.values()) if is_unwanted(call) and self.drop(call)])
        self._backlog.announce()

    def drop(self, call: Call) -> bool:
        """Cancel the call's task, started or not. Returns False if the call is already out of the backlog."""
        if self._backlog.sent.get(call.number) is not call:
            return False
        del self._backlog.sent[call.number]
        self._record_soon([call])
        return True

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
        self._record_soon(dropped)
        self._backlog.announce()
        return dropped

    def _record_soon(self, calls: Sequence[Call]) -> None:
        if calls and not self._unrecorded:
            self._jobs.spawn(self._record)
        self._unrecorded += (call.number for call in calls)

    async def _record(self) -> None:
        """The cancellations that come during one request make up the next."""
        while numbers := self._unrecorded[:]:
            if self._appends:
                await asyncio.wait(self._appends)
            await self._bag.cancel(numbers)
            del self._unrecorded[: len(numbers)]
