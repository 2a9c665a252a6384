"""Applies results to a directory, each exactly once.

A batch of results is planned, then staged under temporary names, then committed. The journal is written before each
of the last two, so the next client discards a batch that was being staged, and finishes one that was staged.
"""

import asyncio
import contextlib
import functools
import logging
import os
import shutil
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from bagflow.errors import NotFoundError, StorageError
from bagflow.results import journal, staging
from bagflow.results.batch import ResultBatch, recover
from bagflow.results.journal import ApplyJournal, OtherSteps
from bagflow.results.outcomes import Applied, Summary
from bagflow.results.scope import CommandPaths
from bagflow.results.steps import ResultSteps, Step, steps_of
from bagflow.results.tree import SafeTree, write_all
from bagflow.transport.remote import RemoteBag
from bagflow_common.background import cancel_all
from bagflow_common.files.directories import directory_of
from bagflow_common.files.inherited.journals import run_of
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, BagSpec, Data, Result

T = TypeVar("T")
_DOWNLOADS_AT_ONCE = 16
_LOCK_PAUSE_S = 0.05
_MAX_GAP_ROWS = 200  # reading so many unwanted rows is cheaper than another request
_NO_OTHERS = OtherSteps()


class Applier:
    """Applies one bag's results to one directory.

    Without `durable` it keeps no journal on disk, which suits a bag that ends with its client.
    Outside the directory it changes only the paths that a command's words name, and those in `named`.
    """

    def __init__(
        self,
        bag: RemoteBag,
        directory: bytes,
        *,
        durable: bool = True,
        named: Sequence[bytes] = (),
        others: OtherSteps = _NO_OTHERS,
    ) -> None:
        self.summary = Summary()
        self._others = others
        self._bag = bag
        self._root = os.path.realpath(directory)
        self._home = directory_of(bag.spec).path
        if self._home and os.path.realpath(self._home) == self._root:
            self._home = self._root
        self._is_durable = durable
        self._named = named
        self._journal: ApplyJournal | None = None
        self._tree = SafeTree()
        self._lock = asyncio.Lock()

    @property
    def is_home(self) -> bool:
        """Whether the directory is the one that the bag came from."""
        return self._root == self._home

    def close(self) -> None:
        if self._journal:
            self._journal.close()
            self._journal = None

    async def apply(self, results: Iterable[Result], *, restore: bool = False) -> list[Applied]:
        """Returns once the files are in place, with an outcome for each result that has any.

        `restore` also puts back what is missing of results that were applied before.
        """
        outcomes, pending = [], []
        for result in results:
            if result.changes or result.files:
                try:
                    pending.append(self._steps_of(result))
                except StorageError as error:
                    outcomes.append(Applied(result.task, failure=str(error)))
        if pending:
            try:
                async with self._locked() as held:
                    for batch in _batches(pending):
                        outcomes += await self._apply(held, batch, restore)
            except ConnectionError:
                raise
            except (OSError, sqlite3.Error) as error:
                where = f"; its record is in {journal.folder_of(self._bag.spec)}" * self._is_durable
                raise StorageError(f"cannot bring back the files of bag {self._bag.id}: {error}{where}") from None
        self.summary.add(outcomes)
        return outcomes

    def _steps_of(self, result: Result) -> ResultSteps:
        is_private = bool(result.files)
        return ResultSteps(
            self._bag.id,
            result.task,
            run_of(result),
            succeeded=result.state == TASK_STATE_SUCCEEDED,
            reused=result.reused,
            is_private=is_private,
            is_output=is_private and bool(self._bag.spec.command.outputs),
            is_call=self._bag.spec.HasField("calls"),
            steps=list(steps_of(result, self._root, self._home)),
        )

    @contextlib.asynccontextmanager
    async def _locked(self) -> AsyncIterator[ApplyJournal]:
        async with self._lock:
            if self._journal is None:
                os.makedirs(self._root, exist_ok=True)
                self._journal = self._open_journal()
            async with _holding(self._journal):
                try:
                    yield self._journal
                finally:
                    self._tree.close()

    def _open_journal(self) -> ApplyJournal:
        if self._is_durable:
            try:
                return ApplyJournal(journal.path_of(self._bag.spec, self._root))
            except OSError as error:  # as in a container whose home is read-only
                self._is_durable = False
                if not self._bag.spec.HasField("calls"):  # an Executor brings each call's files only once
                    logging.getLogger("bagflow").warning(
                        f"cannot record which files have arrived ({error}), so a later `wait` or `fetch` would "
                        "bring them again; set XDG_STATE_HOME to a directory that you can write"
                    )
        return ApplyJournal(None)

    async def _apply(self, held: ApplyJournal, results: list[ResultSteps], restore: bool) -> list[Applied]:
        batch = ResultBatch(self._tree, held, self._root, self._home, results, self._others)
        try:
            if unplaced := await _in_thread(lambda: batch.place({})):
                names = await self._names(unplaced)
                await _in_thread(lambda: batch.place(names))
            await _in_thread(lambda: batch.plan(restore=restore))
            await self._download(batch)
            return await _in_thread(batch.commit)
        except BaseException:
            with contextlib.suppress(OSError, sqlite3.Error):
                await _in_thread(lambda: recover(self._tree, held))
            raise

    async def _names(self, tasks: list[int]) -> dict[int, list[bytes]]:
        names = {task: list(self._named) for task in tasks}
        if self._bag.spec.HasField("command"):
            words = CommandPaths(self._bag.spec)
            for first, last in _ranges(sorted(tasks)):
                async for page in self._bag.pages(first, last, with_output=False):
                    for row in page:
                        if row.result.task in names:
                            names[row.result.task] += words.of_task(row.result.task, row.task.values)
        return names

    async def _download(self, batch: ResultBatch) -> None:
        wanted = [(result, step) for result in batch.due for step in result.steps if step.blob]
        waiting = iter(wanted)

        async def work() -> None:
            for result, step in waiting:
                try:
                    await self._download_one(step)
                except ConnectionError:
                    raise
                except (StorageError, NotFoundError, OSError) as error:
                    batch.fail(result, step, error)

        workers = [asyncio.create_task(work()) for _ in wanted[:_DOWNLOADS_AT_ONCE]]
        try:
            await asyncio.gather(*workers)
        finally:
            await cancel_all(workers)

    async def _download_one(self, step: Step) -> None:
        descriptor = staging.create(self._tree, step)
        try:
            async with contextlib.aclosing(self._bag.session.chunks(self._bag.id, Data(blob=step.blob))) as chunks:
                async for chunk in chunks:
                    write_all(descriptor, chunk)
            staging.finish(descriptor, step)
        finally:
            os.close(descriptor)


async def forget(spec: BagSpec) -> None:
    """Remove the bag's journals, after finishing any batch that a killed client left half done."""
    folder, is_needed = journal.folder_of(spec), False
    for path in folder.glob("*.sqlite"):
        with (
            contextlib.suppress(OSError, sqlite3.Error),
            contextlib.closing(ApplyJournal(path)) as held,
            contextlib.closing(SafeTree()) as tree,
        ):
            async with _holding(held):
                await _in_thread(functools.partial(recover, tree, held))
                with held.transaction():
                    is_needed |= held.drop_bag(spec.id)
    if not is_needed:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.asynccontextmanager
async def _holding(held: ApplyJournal) -> AsyncIterator[None]:
    while not held.try_lock():
        await asyncio.sleep(_LOCK_PAUSE_S)
    try:
        yield
    finally:
        held.unlock()


async def _in_thread(work: Callable[[], T]) -> T:
    """A cancellation waits until the work has ended, since the thread works under the caller's lock."""
    future = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(future)
    finally:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])


def _batches(results: Iterable[ResultSteps]) -> Iterator[list[ResultSteps]]:
    """A result that depends on the changes of an earlier result starts a new batch."""
    batch: list[ResultSteps] = []
    tasks: set[int] = set()
    actions: dict[bytes, int] = {}
    for result in results:
        if result.task in tasks or any(
            step.source in actions or actions.get(step.path, step.action) != step.action for step in result.steps
        ):
            yield batch
            batch, tasks, actions = [], set(), {}
        batch.append(result)
        tasks.add(result.task)
        actions.update((step.path, step.action) for step in result.steps)
    yield batch


def _ranges(numbers: Sequence[int]) -> Iterator[tuple[int, int]]:
    first = last = numbers[0]
    for number in numbers:
        if number - last > _MAX_GAP_ROWS:
            yield first, last
            first = number
        last = number
    yield first, last
