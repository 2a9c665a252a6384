"""Reads tasks on a thread, a bounded way ahead, since pipes, generators and hashing all block."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from bagflow.transport.uploads import Upload
from bagflow_proto.limits import BATCH_BYTES
from bagflow_proto.v1.bag_pb2 import Result, Task

# The keeper handles a batch in one go, so this bounds how long it attends to nothing else.
_BATCH_TASKS = 4000
# Tasks start only once their whole batch's files have been sent.
_BATCH_UPLOAD_BYTES = 64 * BATCH_BYTES
_END_PATIENCE_S = 0.005


@dataclass(slots=True)
class TaskBatch:
    """Tasks that go to the keeper in one request, with their files."""

    tasks: list[Task] = field(default_factory=list)
    reused: list[Result] = field(default_factory=list)
    uploads: dict[bytes, Upload] = field(default_factory=dict)
    size_bytes: int = 0
    upload_bytes: int = 0
    is_last: bool = False
    error: BaseException | None = None  # what ended the input after these tasks

    @property
    def is_full(self) -> bool:
        return (
            len(self.tasks) >= _BATCH_TASKS
            or self.size_bytes >= BATCH_BYTES
            or self.upload_bytes >= _BATCH_UPLOAD_BYTES
        )


class TaskReader:
    """Reads tasks into batches.

    A batch is whatever has been read since the last one was taken, so slow input never waits for more.
    """

    def __init__(self, items: Iterator[tuple[Task, Sequence[Upload], Result | None]]) -> None:
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._taken = threading.Condition()
        self._batch = TaskBatch()
        self._closed = False
        threading.Thread(target=self._read, args=[items], name="bagflow-values", daemon=True).start()

    async def take_first(self) -> TaskBatch:
        """Gives the input a moment to end, since a bag that is sent whole costs the mesh far less."""
        await self._has_news.wait()
        self._has_news.clear()
        if not self._batch.is_last:
            timer = self._loop.call_later(_END_PATIENCE_S, self._has_news.set)
            await self._has_news.wait()
            timer.cancel()
        return await self.take()

    async def take(self) -> TaskBatch:
        while True:
            with self._taken:
                if self._batch.tasks or self._batch.is_last:
                    batch, self._batch = self._batch, TaskBatch()
                    self._taken.notify()
                    return batch
                self._has_news.clear()
            await self._has_news.wait()

    def upcoming_uploads(self) -> list[Upload]:
        with self._taken:
            return list(self._batch.uploads.values())

    def close(self) -> None:
        with self._taken:
            self._closed = True
            self._taken.notify()

    def _read(self, items: Iterator[tuple[Task, Sequence[Upload], Result | None]]) -> None:
        failure = None
        try:
            for task, uploads, reused in items:
                with self._taken:
                    self._add(task, uploads, reused)
                    while self._batch.is_full and not self._closed:
                        self._taken.wait()
                    if self._closed:
                        return
        except BaseException as error:
            failure = error
        with self._taken:
            self._batch.is_last, self._batch.error = True, failure
        self._wake()

    def _add(self, task: Task, uploads: Sequence[Upload], reused: Result | None) -> None:
        batch = self._batch
        if not batch.tasks:
            self._wake()
        batch.tasks.append(task)
        batch.size_bytes += task.ByteSize()
        if reused:
            batch.reused.append(reused)
            batch.size_bytes += reused.ByteSize()
        for upload in uploads:
            if batch.uploads.setdefault(upload.blob.digest, upload) is upload:
                batch.upload_bytes += upload.blob.size_bytes

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._has_news.set)
