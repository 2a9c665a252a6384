"""Takes a bag of commands to a mesh, with what agents that lack its directory or software need."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from bagflow.planning.plan import BagPlan
from bagflow.submit.ahead import AheadUploader
from bagflow.submit.serving import serve_home
from bagflow.transport.remote import RemoteBag, finished_count
from bagflow.transport.session import Session
from bagflow.transport.uploads import Upload
from bagflow_common.background import cancel_all
from bagflow_proto.v1.bag_pb2 import Task
from bagflow_proto.v1.client_pb2 import Append, BagStatus

_log = logging.getLogger("bagflow")


class BagSender:
    """Creates a bag and appends its tasks, each with the files that go ahead.

    Call `prepare` first. `tell` gets what the user should know.
    """

    def __init__(self, session: Session, plan: BagPlan, tell: Callable[[str], None] = _log.warning) -> None:
        self._bag = RemoteBag(session, plan.spec)
        self._plan = plan
        self._tell = tell
        self._ahead: AheadUploader | None = None
        self._common: list[Upload] = []

    async def prepare(self, answer: Callable[[bytes], bytes] | None = None) -> None:
        """`answer` takes the questions about a streamed bag."""
        if (spec := self._plan.spec).after:
            from bagflow.inheriting.ancestry import find_inheritance

            spec.inheritance.CopyFrom(await find_inheritance(self._bag.session, spec))
            await asyncio.to_thread(self._plan.read_shared_files)  # an earlier step may just have changed some
        supply = serve_home(self._bag.session, self._bag.spec, answer=answer, tell=self._tell)
        self._ahead = await AheadUploader.begin(self._bag, supply, self._tell)
        if self._ahead and self._ahead.is_mirrored:
            self._common = await asyncio.to_thread(self._ahead.implied.attach_common)

    @property
    def goes_ahead(self) -> bool:
        """Whether some agent lacks files or packages that the bag may need."""
        return bool(self._common) or (self._ahead is not None and self._ahead.lacks_anything)

    def attach(self, task: Task) -> list[Upload]:
        """Add to a task the files that it names. May block, so call this off the loop."""
        return self._ahead.implied.attach(task) if self._ahead and self._ahead.is_mirrored else []

    async def create(self) -> None:
        spec = self._plan.spec
        question: dict[str, Any] = {"create": spec, "first_try": True}
        if self._ahead:
            await self._ahead.ask_with(question, self._plan.uploads, self._common, [spec.command.inputs])
        else:
            await self._bag.ask(self._plan.uploads, **question)

    async def create_whole(self, append: Append, uploads: Sequence[Upload]) -> BagStatus:
        """Only if nothing `goes_ahead`."""
        question: dict[str, Any] = {"create": self._plan.spec, "first_try": True, "first_append": append}
        return (await self._bag.ask([*self._plan.uploads, *uploads], **question)).status

    async def append(self, append: Append, uploads: Sequence[Upload]) -> BagStatus:
        """A seal waits for the snapshot, while the tasks that came with it already run."""
        if not (self._ahead and self._ahead.lacks_anything):
            return (await self._bag.ask(uploads, append=append)).status
        sealing = Append(total=append.total, seal=append.seal) if append.HasField("seal") else None
        append.ClearField("seal")
        status = await self._ahead.ask_with({"append": append}, (), uploads, (task.inputs for task in append.tasks))
        if sealing is None:
            return status
        snapshot = await self._snapshot_unless_finished(self._ahead) if _spent(status) < append.total else []
        return await self._ahead.ask_with_snapshot({"append": sealing}, sealing.seal.snapshot, [snapshot, []])

    async def _snapshot_unless_finished(self, ahead: AheadUploader) -> list[Upload]:
        putting, finishing = asyncio.create_task(ahead.put_snapshot()), asyncio.create_task(self._finish())
        try:
            await asyncio.wait([putting, finishing], return_when=asyncio.FIRST_COMPLETED)
            if finishing.done():
                finishing.result()
                return []
            return putting.result()
        finally:
            await cancel_all([putting, finishing])

    async def _finish(self) -> None:
        async with contextlib.aclosing(self._bag.news(with_results=False)) as all_news:
            async for news in all_news:
                if _spent(news.status) >= news.status.total:
                    return


def _spent(status: BagStatus) -> int:
    """The tasks that need no snapshot. A parent's retry may revive the skipped ones."""
    return finished_count(status) - status.skipped
