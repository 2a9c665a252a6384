"""Gets the answer to a question about a bag's home, from a live home or else its snapshot, however long it takes."""

import asyncio
import contextlib
import errno
import functools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bagflow_agent.daemon.failures import Failed
from bagflow_agent.daemon.files.finder import Finder
from bagflow_agent.daemon.files.loans import Loans
from bagflow_agent.daemon.files.snapshots import Snapshot
from bagflow_agent.daemon.locator import Locator
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.daemon.store.storekeeper import Storekeeper
from bagflow_common.background import Background
from bagflow_common.files.directories import shown
from bagflow_common.files.disk import blob_of, refusal
from bagflow_proto.v1.bag_pb2 import BagSpec, Blob, File
from bagflow_proto.v1.home_pb2 import HomeAnswer, HomeQuestion
from bagflow_proto.v1.relay_pb2 import Question

if TYPE_CHECKING:
    from bagflow_agent.daemon.driver import Driver

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 2.0
# After a search in vain, what the snapshot has is taken from it for this long without another.
_ABSENCE_S = 10.0
# A shorter wait is only a client that reconnects.
_WORTH_TELLING_S = 0.5
# Time for a mirror to open a blob that it was given.
_COPYING_S = 20.0


class Inquiry:
    def __init__(
        self, spec: BagSpec, driver: "Driver", storekeeper: Storekeeper, relay: Relay, locator: Locator
    ) -> None:
        self.awaited: Counter[bytes] = Counter()  # the paths for which nobody answers
        self._bag = spec.id
        self._has_snapshots = spec.HasField("command")
        self._driver = driver
        self._now = driver.now
        self._storekeeper = storekeeper
        self._finder = Finder(driver, relay, spec.id)
        self._new_snapshot = functools.partial(Snapshot, spec.id, relay, locator, self._bring_private)
        self._snapshot = self._new_snapshot(0)
        self._absent_until = -math.inf
        self._loans = Loans(storekeeper.collector, _COPYING_S)
        self._relay = relay
        self._path_to_keeper = driver.node.path_to_keeper
        self._counting = asyncio.Lock()
        self._total = 0
        self._farewells = Background()

    def begin_round(self, number: int) -> None:
        self._snapshot, self._absent_until = self._new_snapshot(number), -math.inf

    async def bring(self, blob: Blob, hint: Sequence[int] = ()) -> Path:
        """The blob stays for a while. Raises LookupError if nobody has it, and OSError if it does not fit."""
        transfers = self._storekeeper.transfers
        while True:
            try:
                await transfers.fetch(self._bag, [blob], hint)
                break
            except OSError as error:
                if error.errno != errno.ENOSPC or not self._loans:
                    raise
            await asyncio.sleep(_LONGEST_PAUSE_S)
        self._loans.lend(blob)
        return transfers.blobs.path(blob.digest)

    async def ask(self, question: HomeQuestion) -> HomeAnswer:
        """A blob that the answer names is here. Raises OSError if it does not fit."""
        question.bag = self._bag
        path = question.file or question.directory or b"its environment and modules"
        pause_s, began_at, is_told = _FIRST_PAUSE_S, self._now(), False
        try:
            while (answer := await self._try(question)) is None:
                if not is_told and self._now() > began_at + _WORTH_TELLING_S:
                    self.awaited[path] += 1
                    self._tell_node()
                    is_told = True
                await asyncio.sleep(pause_s)
                pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s)
        finally:
            if is_told:
                self.awaited -= Counter([path])
                self._tell_node()
        return answer if answer.WhichOneof("content") else refusal(f"the home gave no answer about {shown(path)}")

    async def submitted(self, at_least: int) -> int:
        """A number of tasks that had been submitted before now."""
        async with self._counting:
            if self._total < at_least and (path := self._path_to_keeper(self._bag)) is not None:
                with contextlib.suppress(Failed):
                    self._total = (await self._relay.ask(path, Question(count_tasks=self._bag))).total
        return max(self._total, at_least)

    async def repaired(self) -> dict[bytes, File]:
        pause_s = _FIRST_PAUSE_S
        while (repaired := await self._snapshot.repaired()) is None:
            await asyncio.sleep(pause_s)
            pause_s = min(_LONGEST_PAUSE_S, 2 * pause_s)
        return repaired

    def _tell_node(self) -> None:
        self._driver.node.awaits_home(self._bag, bool(self.awaited))
        self._driver.poke()

    async def _bring_private(self, blob: Blob) -> Path:
        """A pack holds files that no task asked for, so it goes when the bag is forgotten."""
        self._storekeeper.collector.drop_with(self._bag, blob)
        return await self.bring(blob)

    async def _try(self, question: HomeQuestion) -> HomeAnswer | None:
        if self._now() < self._absent_until and (answer := await self._from_snapshot(question)):
            return answer
        if found := await self._finder.ask(question):
            self._absent_until = -math.inf
            return await self._with_blob(*found)
        self._absent_until = self._now() + _ABSENCE_S
        return await self._from_snapshot(question)

    async def _from_snapshot(self, question: HomeQuestion) -> HomeAnswer | None:
        answer = await self._snapshot.answer(question) if self._has_snapshots else None
        return answer and await self._with_blob(answer)

    async def _with_blob(self, answer: HomeAnswer, lender: Sequence[int] | None = None) -> HomeAnswer | None:
        """`lender` leads to the agent that gave the answer, and keeps its blob until it is told."""
        if (blob := blob_of(answer)) is None:
            return answer
        try:
            await self.bring(blob, lender or ())
        except LookupError:
            return None
        finally:
            if lender is not None:
                self._farewells.start(self._finder.give_back(lender, blob))
        if answer.HasField("file"):
            self._storekeeper.collector.cache([blob])
        return answer
