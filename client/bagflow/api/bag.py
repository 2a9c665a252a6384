"""A submitted bag, with a method for each command that looks at it or steers it."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path
from typing import overload

from bagflow.api.finder import BagFinder
from bagflow.api.following import Follower
from bagflow.api.forgetting import forget_handles
from bagflow.api.progress import ProgressReporter
from bagflow.api.steps.waiting import news_to_the_end, showing_earlier_steps
from bagflow.errors import InputError, NotFoundError, WaitTimeoutError
from bagflow.inspecting.health import running_tasks
from bagflow.inspecting.records import (
    Explanation,
    Progress,
    Result,
    RunningTask,
    Status,
    TaskExplanation,
    Timing,
    result_of,
    status_of,
    streams_of,
)
from bagflow.planning.options import Duration, Size, seconds, size_bytes
from bagflow.results import journal
from bagflow.results.oversized import OversizedTasks
from bagflow.results.pipeline import PipelineApplier
from bagflow.results.restarts import Restarts
from bagflow.submit.serving import serve_earlier_steps, serve_home
from bagflow.transport.remote import RemoteBag
from bagflow_common.calls.log_records import with_records_as_text
from bagflow_proto.v1.bag_pb2 import Retry
from bagflow_proto.v1.client_pb2 import BagStatus, Row


class AsyncBag:
    """A bag to look at or steer. It comes from `AsyncClient.submit` or `AsyncClient.bag`, while that is open."""

    def __init__(self, finder: BagFinder, remote: RemoteBag, earlier: Sequence[RemoteBag] = ()) -> None:
        self.id: str = remote.id
        self.name: str | None = remote.spec.name or None
        self.columns: list[str] = list(remote.spec.command.columns)  # the keys of each result's `values`
        self._finder = finder
        self._remote = remote
        self._earlier = earlier
        self._was_retried = False

    def __repr__(self) -> str:
        return f"<bag {self.id}{f' {self.name!r}' if self.name else ''}>"

    async def status(self) -> Status:
        return status_of(await self._remote.status(), self._remote.spec)

    async def wait(
        self, timeout: Duration | None = None, *, on_progress: Callable[[Progress], object] | None = None
    ) -> Status:
        """Wait until the bag has ended, however it ends. After `timeout`, raise WaitTimeoutError.

        In the directory that the bag came from, the tasks' files arrive meanwhile. A conflict raises StorageError.
        """
        if not isinstance(timeout, int | float | None):
            timeout = seconds("timeout", timeout)
        try:
            async with asyncio.timeout(timeout):
                ending = await self._await_end(on_progress)
        except TimeoutError:
            if (now := await self.status()).state == "running":
                raise WaitTimeoutError(f"bag {self.id} still has {now.pending:,} unfinished tasks") from None
            ending = await self._await_end(on_progress)
        if self._was_retried and not self._finder.is_on_mesh:
            from bagflow.api.steps.reviving import continue_elsewhere

            self._was_retried = False
            await continue_elsewhere(self._finder, self._remote, lambda step: AsyncBag(self._finder, step).wait())
        return status_of(ending, self._remote.spec)

    async def results(self) -> AsyncGenerator[Result, None]:
        """The tasks that have finished so far, in task order."""
        async for page in self._result_pages():
            for result in page:
                yield result

    async def running(self) -> list[RunningTask]:
        """The tasks that are running now, in task order."""
        return await running_tasks(self._remote)

    async def trace(self) -> AsyncGenerator[Timing, None]:
        """When each finished task ran, in task order. Tasks that never started or were reused are left out."""
        origin_s = (await self._remote.status()).created_unix_s
        async for page in self._remote.pages(with_output=False):
            for row in page:
                if (result := row.result).HasField("started_unix_s") and not result.reused:
                    started_s, recorded_s = result.started_unix_s - origin_s, row.recorded_unix_s - origin_s
                    yield Timing(result.task, result.agent, started_s, started_s + result.seconds, recorded_s)

    async def output(self, task: int | None = None, *, stderr: bool = False, rank: int | None = None) -> bytes:
        """What one finished task printed, or all of them in task order. `rank` keeps to one rank of each."""
        return b"".join([chunk async for chunk in self.stream_output(task, stderr=stderr, rank=rank)])

    async def stream_output(
        self, task: int | None = None, *, stderr: bool = False, follow: bool = False, rank: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The same as `output`, piece by piece. With `follow`, it waits for unfinished tasks and streams them live."""
        chunks = self._raw_output(task, stderr, follow, rank)
        has_log_records = stderr and self._remote.spec.HasField("calls")
        async with contextlib.aclosing(chunks):
            async for chunk in with_records_as_text(chunks) if has_log_records else chunks:
                yield chunk

    async def _raw_output(
        self, task: int | None, stderr: bool, follow: bool, rank: int | None
    ) -> AsyncGenerator[bytes, None]:
        if follow:
            async for _, chunk in self.output_by_task(task, stderr=stderr, follow=True, rank=rank):
                yield chunk
            return
        self._check_rank(rank)
        async for page in self._output_pages(task):
            streams = [data for row in page for data in streams_of(row.result, stderr, rank)]
            if not any(data.blob.size_bytes or data.HasField("with_client") for data in streams):
                yield b"".join(data.inline for data in streams)
                continue
            for data in streams:
                async for chunk in self._remote.session.chunks(self.id, data):
                    yield chunk

    async def output_by_task(
        self, task: int | None = None, *, stderr: bool = False, follow: bool = False, rank: int | None = None
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """`stream_output` with each piece's task. Without `follow`, every task starts with an empty piece."""
        self._check_rank(rank)
        if not follow:
            async for page in self._output_pages(task):
                for row in page:
                    yield row.result.task, b""
                    for data in streams_of(row.result, stderr, rank):
                        async for chunk in self._remote.session.chunks(self.id, data):
                            yield row.result.task, chunk
            return
        if rank is not None:
            raise InputError("--follow shows rank 0 while it runs and then the others, so it cannot go with --rank")
        serve_home(self._remote.session, self._remote.spec)
        follower = Follower(self._remote, stderr, self._finder.tell)
        if task is not None:
            await self._check_number(task)
        async for piece in follower.every_task() if task is None else follower.one_task(task):
            yield piece

    @overload
    async def explain(self, task: None = None) -> Explanation: ...
    @overload
    async def explain(self, task: int) -> TaskExplanation: ...
    async def explain(self, task: int | None = None) -> Explanation | TaskExplanation:
        """Why the bag's tasks wait and why they failed, or where one task ran and how it came there."""
        from bagflow.inspecting.explanations import explain_bag, explain_task

        if task is None:
            return await explain_bag(self._remote)
        await self._check_number(task)
        return await explain_task(self._remote, task)

    async def fetch(self, directory: str | os.PathLike[str] = ".") -> list[Path]:
        """Bring the finished tasks' files into a directory, and return their paths."""
        return [Path(directory, path) async for _, path in self.fetch_by_task(directory)]

    async def fetch_by_task(self, directory: str | os.PathLike[str] = ".") -> AsyncGenerator[tuple[int, str], None]:
        """The same as `fetch`, giving each file's task and its path within the directory as the file arrives."""
        serve_home(self._remote.session, self._remote.spec)
        earlier = await serve_earlier_steps(self._remote)
        with contextlib.closing(PipelineApplier(self._remote, earlier, os.fsencode(directory))) as applier:
            async for task, path in applier.fetch():
                yield task, os.fsdecode(path)
        self._conclude(applier)

    async def report(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page about the bag, which works offline."""
        from bagflow.api.steps.parents import all_before
        from bagflow.inspecting.report.from_mesh import write_report

        await write_report(self._remote, await all_before(self._finder, self._remote), path)

    async def cancel(self, task: int | None = None) -> Status:
        """Stop the bag, or one of its tasks. What has finished is kept."""
        from pyroaring import BitMap

        from bagflow_common.tasksets import pack

        if task is not None:
            await self._check_number(task)
        status = await self._remote.cancel(b"" if task is None else pack(BitMap([task])))
        return status_of(status, self._remote.spec)

    async def retry(self, *, timeout: Duration | None = None, memory: Size | None = None) -> Status:
        """Run again whatever finished without success, with new limits if they are given.

        What was skipped because of it runs too, in all later steps. With no mesh, `wait` runs those.
        """
        from bagflow.api.steps.reviving import retry_step

        if self._remote.spec.HasField("calls"):
            raise InputError(f"bag {self.id} holds an Executor's calls, whose futures take one result each")
        retry = Retry(timeout_s=seconds("--timeout", timeout), memory_bytes=size_bytes("--memory", memory))
        await self._finder.session_to_run(self._remote.spec.name)
        journal.keep(self._remote.spec)
        self._was_retried = True
        return status_of(await retry_step(self._finder, self._remote, retry), self._remote.spec)

    async def forget(self) -> None:
        """Stop the bag and delete it. If it was looked up by name, the earlier bags of that name go too."""
        await forget_handles(self._finder, [*self._earlier, self._remote])

    async def _result_pages(self) -> AsyncGenerator[list[Result], None]:
        async for page in self._remote.pages(with_output=False):
            yield [result_of(row, self._remote.spec.command) for row in page]

    async def _output_pages(self, task: int | None) -> AsyncGenerator[Sequence[Row], None]:
        if task is None:
            async for page in self._remote.pages(with_output=True):
                yield page
        elif 0 < task < 2**32 and (row := await self._remote.row(task)):
            yield [row]
        else:
            await self._check_number(task)
            raise NotFoundError(f"task {task} of bag {self.id} has not finished; --follow waits for it")

    def _check_rank(self, rank: int | None) -> None:
        count = self._remote.spec.ranks.count
        if rank is not None and not 0 <= rank < count:
            raise InputError(f"this bag's ranks are 0 to {count - 1}" if count else "this bag's tasks have no ranks")

    async def _await_end(self, on_progress: Callable[[Progress], object] | None) -> BagStatus:
        remote, restarts = self._remote, Restarts()
        oversized = OversizedTasks(remote.spec, self._finder.tell)
        serve_home(remote.session, remote.spec)
        earlier = await serve_earlier_steps(remote)
        with contextlib.closing(PipelineApplier(remote, earlier, b".", only_at_home=True)) as applier:
            async with showing_earlier_steps(remote, on_progress) as show, ProgressReporter(remote, show) as reporter:
                # An Executor applies the changes of its own calls.
                async for news in news_to_the_end(remote, remote.spec.HasField("command"), self._finder.tell):
                    restarts.add(news.results)
                    oversized.add(news.results)
                    await applier.apply(news.results)
                    reporter.update(news)
            await applier.finish()
        self._conclude(applier, restarts.notes())
        return news.status

    def _conclude(self, applier: PipelineApplier, notes: Sequence[str] = ()) -> None:
        for note in (*notes, *applier.notes()):
            self._finder.tell(note)
        if trouble := applier.error():
            raise trouble

    async def _check_number(self, task: int) -> None:
        total = (await self._remote.status()).total
        if not 1 <= task <= total:
            raise NotFoundError(f"bag {self.id} has no task {task}; it has {total:,}, numbered from 1")
