"""The course of `Client.run`: tasks go out while results come back."""

import asyncio
import contextlib
from collections.abc import Callable

from pyroaring import BitMap

from bagflow.api.exit_status import HaltStatus
from bagflow.api.output import OutputWriter
from bagflow.api.progress import ProgressReporter
from bagflow.api.steps.waiting import showing_earlier_steps
from bagflow.errors import InputError, UnreachableError
from bagflow.inspecting.failures import Failures
from bagflow.inspecting.hindrances import skipped_groups
from bagflow.inspecting.records import Progress, RunSummary, status_of
from bagflow.planning.piping.blocks import Blocks
from bagflow.planning.plan import BagPlan
from bagflow.results import journal
from bagflow.results.oversized import OversizedTasks
from bagflow.results.pipeline import PipelineApplier
from bagflow.results.restarts import Restarts
from bagflow.submit.halting import HaltedInput
from bagflow.submit.piping.feed import BlockFeed
from bagflow.submit.serving import serve_earlier_steps
from bagflow.submit.submission import RetryStep, Submission
from bagflow.transport.remote import finished_count, is_running
from bagflow.transport.session import Session
from bagflow_common.background import cancel_all
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result
from bagflow_proto.v1.client_pb2 import BagStatus


class BagRun:
    """Submits one bag, and applies its files and passes on its output as its tasks finish."""

    def __init__(
        self,
        session: Session,
        plan: BagPlan,
        writer: OutputWriter,
        on_progress: Callable[[Progress], object] | None,
        tell: Callable[[str], None],
        retry_step: RetryStep,
        *,
        is_on_mesh: bool,
    ) -> None:
        self._feed = BlockFeed(plan, plan.values, is_on_mesh=is_on_mesh) if isinstance(plan.values, Blocks) else None
        self._submission = Submission(session, plan, tell, retry_step, self._feed)
        self._live_lines = writer.prepare(self._feed, tell)
        self._halt_status = HaltStatus(plan.spec)
        self._tell = tell
        self._name = plan.spec.name
        self._writer = writer
        self._on_progress = on_progress
        self._is_on_mesh = is_on_mesh
        self._failures = Failures()
        self._restarts = Restarts()
        self._oversized = OversizedTasks(plan.spec, tell)
        self._halted_input = HaltedInput(is_stream=plan.values.count is None, is_piped=self._feed is not None)
        self._reported = BitMap()
        self._succeeded = BitMap()
        self._reused = 0
        self._has_warned = False
        self._input_error: InputError | None = None

    async def execute(self) -> RunSummary:
        """However the run is interrupted, the bag is cancelled, unless the mesh was lost."""
        try:
            return await self._execute()
        finally:
            if self._feed:
                self._feed.close()

    async def _execute(self) -> RunSummary:
        submission = self._submission
        try:
            await submission.open()
            if self._is_on_mesh and not submission.is_attached:
                self._tell(f"running as bag {submission.bag.id}")
            # Nobody can come back to an unnamed bag on temporary agents.
            is_lasting = self._is_on_mesh or bool(self._name)
            earlier = await serve_earlier_steps(submission.bag)
            with contextlib.closing(PipelineApplier(submission.bag, earlier, b".", durable=is_lasting)) as applier:
                status = await self._exchange(applier)
                await applier.finish()
        except UnreachableError as error:
            if submission.total and self._is_on_mesh:
                raise UnreachableError(f"{error}\nBag {submission.bag.id} may go on; see `bagflow status`") from None
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and submission.total:
                advice = "; the same command runs what is left" if self._name else ""
                self._tell(f"interrupted, so cancelling the bag{advice}")
            await submission.abort()
            raise
        bag = submission.bag
        for note in (*self._restarts.notes(), *applier.notes()):
            self._tell(note)
        if self._input_error:
            await submission.abort()
        groups, others = await self._failures.largest_groups(bag)
        groups += await skipped_groups(bag, status)
        file_error = applier.error()
        if self._is_on_mesh and not self._name and not file_error:
            with contextlib.suppress(UnreachableError):
                await bag.ask(delivered={})
                journal.expire(bag.spec)
        is_stale = submission.has_stale_results
        trouble = file_error or self._input_error
        return RunSummary(status_of(status, bag.spec), groups, others, is_stale, trouble, self._halt_status.final())

    async def _exchange(self, applier: PipelineApplier) -> BagStatus:
        bag = self._submission.bag
        async with showing_earlier_steps(bag, self._on_progress) as show, ProgressReporter(bag, show) as reporter:
            sending = asyncio.create_task(self._send())
            receiving = asyncio.create_task(self._receive(applier, reporter))
            watchers = [asyncio.create_task(self._live_lines.follow(bag))] if self._live_lines else []
            if self._feed:
                self._feed.throttle.engage()
                watchers.append(asyncio.create_task(self._feed.throttle.follow_slots(bag.session)))
            try:
                running: set[asyncio.Task[object]] = {sending, receiving, *watchers}
                while not receiving.done():
                    ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                    for each in ended:
                        each.result()
                # The last result can overtake the reply to the last append. Other input may never end.
                if receiving.result().HasField("seal"):
                    await sending
                return receiving.result()
            finally:
                await cancel_all([sending, receiving, *watchers])

    async def _send(self) -> None:
        submission = self._submission
        try:
            await submission.send()
        except InputError as error:
            if submission.input_failed:
                self._tell(f"{error}\nNo more input is read; the {submission.total:,} tasks before it go on")
                self._input_error = error
            elif not self._halted_input.has_cancelled and is_running(await submission.bag.status()):
                raise  # otherwise it was cancelled, which the results will show

    async def _receive(self, applier: PipelineApplier, reporter: ProgressReporter) -> BagStatus:
        submission = self._submission
        async for news in submission.bag.news(with_results=True, keeps_open=True):
            status = news.status
            results = [result for result in news.results if self._note(result)]
            self._restarts.add(results)
            self._oversized.add(results)
            self._halt_status.add(results, status)
            if self._feed:
                self._feed.note(results, news)
            if not (self._feed and self._feed.throttle.has_input_ended):
                await self._halted_input.review(submission.bag, status)
            await submission.check(results)
            await applier.apply(results)
            await self._writer.add(submission.bag, results, news)
            reporter.update(news, self._reused)
            if self._input_error and not news.more and finished_count(status) >= submission.total:
                break
        await self._writer.finish(submission.bag, has_halted=self._halt_status.has_halted)
        return status

    def _note(self, result: Result) -> bool:
        """Whether the result is new. After a fault a task may be reported twice, and only a first success counts."""
        has_succeeded = result.state == TASK_STATE_SUCCEEDED
        if result.task in (self._succeeded if has_succeeded else self._reported):
            return False
        self._reported.add(result.task)
        self._failures.add(result)
        self._reused += result.reused
        if has_succeeded:
            self._succeeded.add(result.task)
            if result.error and not self._has_warned:
                self._has_warned = True
                self._tell(f"warning: task {result.task}: {result.error}")
        return True
