"""Hands a planned bag to a mesh, a batch at a time, and applies the rules of `--name`."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence

from bagflow.errors import Error, InputError, UnreachableError
from bagflow.planning.plan import BagPlan
from bagflow.reuse.attach_check import AttachCheck
from bagflow.reuse.identities import Identities
from bagflow.reuse.successes import Successes
from bagflow.submit import earlier_step
from bagflow.submit.head_start import head_start
from bagflow.submit.piping.feed import BlockFeed, stored_tasks
from bagflow.submit.sender import BagSender
from bagflow.submit.serving import serve_home
from bagflow.submit.task_reader import TaskBatch, TaskReader
from bagflow.transport.remote import RemoteBag, is_running, list_bags
from bagflow.transport.session import Session
from bagflow.transport.uploads import Upload
from bagflow_common.text import counted
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Result, Retry, Seal, Task
from bagflow_proto.v1.client_pb2 import Append, BagStatus

# Longer than a keeper waits for a client that has vanished.
_SEAL_PATIENCE_S = 45.0
_CANCEL_PATIENCE_S = 10.0
# Blocks that are read ahead to compare two bags wait in memory.
_READ_AHEAD_BYTES = 256 * MIB

RetryStep = Callable[[RemoteBag, Retry], Awaitable[BagStatus]]


class Submission:
    """One bag on its way to a mesh.

    Call `open`, and then `send`; `abort` if either fails. `tell` gets what the user should know.
    """

    def __init__(
        self,
        session: Session,
        plan: BagPlan,
        tell: Callable[[str], None],
        retry_step: RetryStep,
        feed: BlockFeed | None = None,
    ) -> None:
        self.bag = RemoteBag(session, plan.spec)
        self.total = 0  # tasks sent so far
        self.input_failed = False  # reading further tasks failed
        self.has_stale_results = False
        self.acknowledged = BagStatus()  # the keeper's latest answer
        self._session = session
        self._plan = plan
        self._tell = tell
        self._retry_step = retry_step
        self._feed = feed
        self._sender = BagSender(session, plan, tell)
        self._identities = Identities(plan) if plan.spec.name else None
        self._successes: Successes | None = None
        self._attachment: AttachCheck | None = None
        self._reader: TaskReader | None = None
        self._read_ahead: deque[TaskBatch] = deque()
        self._may_exist = False
        self._is_refused = False

    @property
    def is_attached(self) -> bool:
        return self.bag.id != self._plan.spec.id

    async def open(self) -> None:
        """Create the bag once there is a first task, or attach to the identical one that is running."""
        earlier = await self._earlier_bags()
        running, spec = next(filter(is_running, reversed(earlier)), None), self._plan.spec
        if running and spec.after and await earlier_step.is_outdated(self._session, spec, running):
            await RemoteBag(self._session, running.spec).cancel()
            self._tell(f"cancelled bag {running.bag}, which was waiting to follow an earlier run of its parents")
            earlier, running = await self._bags_of_name(), None
        if running:
            self._attachment = AttachCheck(self._session, self._plan, running)
        elif any(bag.succeeded for bag in earlier):
            self._successes = await Successes.read(self._session, self._plan, earlier)
        await self._sender.prepare(self._feed.stream.answer if self._feed and self._feed.stream else None)
        self._reader = TaskReader(self._items())
        self._read_ahead.append(first := await self._reader.take_first())
        if first.error:
            raise first.error
        self._plan.check_size(len(first.tasks), is_all=first.is_last)
        if earlier and not running and await self._continues(earlier[-1], self._reader):
            await self._join(earlier[-1], "which has the same tasks, and later steps that are still running")
            return
        if not running:
            self._may_exist = True
            if first.is_last and not (spec.name or self._sender.goes_ahead):
                await self._create_whole(first)
            else:
                await self._sender.create()
            running = await self._yield_to_rival()
        if running:
            await self._attach(running)
            return
        await earlier_step.stop_replaced(self._session, spec, earlier)
        for news in (found.news for found in self._plan.parents if found.news):
            await self.bag.ask(parent_news=news)

    async def send(self) -> None:
        """Returns once every task is durable and the bag is sealed."""
        reused = 0
        while batch := await self._next_batch():
            self._check_size(self.total + len(batch.tasks), is_all=batch.is_last and not batch.error)
            self.total += len(batch.tasks)
            reused += len(batch.reused)
            append = Append(tasks=batch.tasks, reused=batch.reused, total=self.total)
            if batch.is_last and not batch.error:
                append.seal.CopyFrom(Seal(fingerprint=self._identities.fingerprint() if self._identities else b""))
            uploads = list(batch.uploads.values())
            with head_start(self._session, uploads, self._reader.upcoming_uploads if self._reader else list):
                self.acknowledged = await self._sender.append(append, uploads)
            if batch.error:
                self.input_failed = True
                raise batch.error
        for line in self._successes.report(reused, self.total) if self._successes else ():
            self._tell(line)

    async def check(self, results: Sequence[Result]) -> None:
        """Results of a bag that was attached to may come from files that had changed by then."""
        if self._attachment and not self.has_stale_results and (path := await self._attachment.stale_input(results)):
            self.has_stale_results = True
            self._tell(f"a task of the running bag read {path} before it changed; the same command will run it again")

    async def abort(self) -> None:
        """Stop reading, and cancel the bag if the mesh can be reached. One of the wrong size is deleted."""
        if self._reader:
            self._reader.close()
        if self._may_exist:
            try:
                ending = self.bag.ask(forget={}) if self._is_refused else self.bag.cancel()
                await asyncio.wait_for(ending, _CANCEL_PATIENCE_S)
            except (UnreachableError, TimeoutError):
                self._tell(f"the mesh does not answer, so bag {self.bag.id} may still be running")
            except Error:
                pass  # it was never created, or has been forgotten

    def _check_size(self, count: int, *, is_all: bool) -> None:
        try:
            self._plan.check_size(count, is_all=is_all)
        except InputError:
            self._is_refused = True
            raise

    async def _create_whole(self, batch: TaskBatch) -> None:
        self._read_ahead, self._reader, self.total = deque(), None, len(batch.tasks)
        append = Append(tasks=batch.tasks, total=self.total, seal=Seal())
        self.acknowledged = await self._sender.create_whole(append, list(batch.uploads.values()))

    def _items(self) -> Iterator[tuple[Task, Sequence[Upload], Result | None]]:
        for task, uploads in self._feed.tasks() if self._feed else stored_tasks(self._plan):
            if self._identities:
                self._identities.assign(task)
            reused = self._successes.find(task) if self._successes else None
            if reused and task.HasField("stdin"):  # a success never runs again
                uploads = [upload for upload in uploads if upload.blob != task.stdin.blob]
                task.ClearField("stdin")
            if self._attachment:
                self._attachment.note_scripts(task)
            elif not reused:
                uploads = [*uploads, *self._sender.attach(task)]
            yield task, uploads, reused

    async def _next_batch(self) -> TaskBatch | None:
        batch = self._read_ahead.popleft() if self._read_ahead else None
        if batch is None and self._reader:
            batch = await self._reader.take()
        if batch and batch.is_last:
            self._reader = None
        return batch

    async def _bags_of_name(self) -> list[BagStatus]:
        name = self._plan.spec.name
        return [bag for bag in await list_bags(self._session, name) if bag.spec.name == name] if name else []

    async def _earlier_bags(self) -> list[BagStatus]:
        """A bag that is still being submitted cannot be compared yet, so wait for its seal or its end."""
        deadline = time.monotonic() + _SEAL_PATIENCE_S
        while True:
            bags = await self._bags_of_name()
            if any(is_running(bag) and bag.spec.HasField("calls") for bag in bags):
                raise self._name_in_use("is running the calls of an Executor")
            if not any(is_running(bag) and not bag.HasField("seal") for bag in bags):
                return bags
            if time.monotonic() > deadline:
                raise self._name_in_use("is still being submitted")
            await asyncio.sleep(0.25)

    async def _yield_to_rival(self) -> BagStatus | None:
        """Of two submissions that took a free name at the same moment, the later withdraws its empty bag."""
        first = next(filter(is_running, await self._bags_of_name()), None)
        if first is None or first.bag == self.bag.id:
            return None
        await self.bag.ask(forget={})
        self._may_exist = False
        return next((bag for bag in await self._earlier_bags() if bag.bag == first.bag), first)

    async def _continues(self, ended: BagStatus, reader: TaskReader) -> bool:
        """Whether that bag has these same tasks, whose successes all hold, and later steps that still need it."""
        assert self._identities
        if not await earlier_step.may_continue(self._session, self._plan.spec, ended):
            return False
        batches, count = self._read_ahead, len(self._read_ahead[0].tasks)
        while count <= ended.total and not batches[-1].is_last:
            if (
                self._plan.command.is_piped
                and sum(it.upload_bytes + it.size_bytes for it in batches) > _READ_AHEAD_BYTES
            ):
                return False
            batches.append(await reader.take())
            count += len(batches[-1].tasks)
        if count != ended.total or batches[-1].error or self._identities.fingerprint() != ended.seal.fingerprint:
            return False
        reused = {result.task for batch in batches for result in batch.reused}
        return reused.issuperset(await earlier_step.successes_of(RemoteBag(self._session, ended.spec)))

    async def _attach(self, running: BagStatus) -> None:
        assert self._identities
        count = 0
        while count <= running.total and (batch := await self._next_batch()):
            count += len(batch.tasks)
            if batch.error:
                raise batch.error
        if count != running.total or self._identities.fingerprint() != running.seal.fingerprint:
            raise self._name_in_use("is still running, with other tasks")
        if not await earlier_step.has_same_parents(self._session, self._plan.spec, running.spec):
            raise self._name_in_use("is still running, and comes after other bags or after earlier runs of them")
        if self._attachment and (path := await self._attachment.changed_path()):
            raise self._name_in_use(f"is still running, and began before {path} changed")
        await self._join(running, "which is already running the same tasks")

    async def _join(self, status: BagStatus, which: str) -> None:
        self.bag, self.total, self._successes = RemoteBag(self._session, status.spec), status.total, None
        self._read_ahead, self._reader, self.acknowledged = deque(), None, status
        serve_home(self._session, status.spec)
        self._tell(f"attached to bag {status.bag}, {which}")
        if retry := earlier_step.implied_retry(self._plan.spec, status):
            self._tell(f"retrying its {counted(status.failed + status.lost + status.cancelled, 'unsuccessful task')}")
            self.acknowledged = await self._retry_step(self.bag, retry)
        self._may_exist = True

    def _name_in_use(self, how: str) -> InputError:
        return InputError(f"a bag named {self._plan.spec.name!r} {how}; wait for it, cancel it, or use another name")
