"""The course of a `bagflow run`: tasks go out while results come back."""

import asyncio
import contextlib

from pyroaring import BitMap

from bagflow.api.client import AsyncClient
from bagflow.cli.display.console import Console
from bagflow.cli.display.failures import report_ending
from bagflow.cli.display.obstacles import showing_progress
from bagflow.cli.display.printing import InOrder, Printer
from bagflow.errors import InputError, UnreachableError
from bagflow.explaining.failures import Failures
from bagflow.planning.plan import BagPlan
from bagflow.results import journal
from bagflow.results.applier import Applier
from bagflow.results.restarts import Restarts
from bagflow.submit.submission import Submission
from bagflow.transport.remote import finished_count, is_running
from bagflow.transport.session import cancel_all
from bagflow_common.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result
from bagflow_proto.v1.client_pb2 import BagStatus


class Run:
    def __init__(self, plan: BagPlan, *, keep_order: bool, tag: bool) -> None:
        self._plan = plan
        self._tag = tag
        self._order = InOrder() if keep_order else None
        self._console = Console()
        self._failures = Failures()
        self._restarts = Restarts()
        self._reported = BitMap()
        self._succeeded = BitMap()
        self._reused = 0
        self._has_bad_input = False
        if tag:
            plan.remember_values()

    async def execute(self, client: AsyncClient) -> int:
        """Returns the exit status. However it is interrupted, the bag is cancelled, unless the mesh was lost."""
        finder = client._finder
        submission = Submission(await finder.session_to_run(self._plan.spec.name), self._plan, self._console.say)
        try:
            await submission.open()
            # Nobody can come back to an unnamed bag on temporary agents.
            is_lasting = bool(finder.target.address or self._plan.spec.name)
            with contextlib.closing(Applier(submission.bag, b".", durable=is_lasting)) as applier:
                status = await self._exchange(submission, applier)
        except UnreachableError as error:
            if submission.total and finder.target.address:
                raise UnreachableError(f"{error}\nBag {submission.bag.id} may go on; see `bagflow status`") from None
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and submission.total:
                advice = "; the same command runs what is left" if self._plan.spec.name else ""
                self._console.say(f"interrupted, so cancelling the bag{advice}")
            await submission.abort()
            raise
        bag = submission.bag
        for note in (*self._restarts.notes(), *applier.summary.notes()):
            self._console.say(note)
        if self._has_bad_input:
            await submission.abort()
        elif not status.total:
            self._console.say("there were no values, so nothing ran; to run a command as one task, use --once")
        exit_status = await report_ending(self._failures, bag, status, self._console.say)
        if trouble := applier.summary.error():
            raise trouble
        if finder.target.address and not bag.spec.name:
            if exit_status:
                self._console.say(f"see `bagflow explain {bag.id}`; `bagflow retry {bag.id}` runs those tasks again")
            with contextlib.suppress(UnreachableError):
                await bag.ask(delivered={})
                journal.expire(bag.spec)
        return 2 if self._has_bad_input else exit_status or int(submission.has_stale_results)

    async def _exchange(self, submission: Submission, applier: Applier) -> BagStatus:
        sending = asyncio.create_task(self._send(submission))
        receiving = asyncio.create_task(self._receive(submission, applier))
        try:
            async with showing_progress(submission.bag, self._console):
                await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
                # The last result can overtake the reply to the last append. Other input may never end.
                if sending.done() or receiving.result().HasField("seal"):
                    await sending
                return await receiving
        finally:
            await cancel_all([sending, receiving])

    async def _send(self, submission: Submission) -> None:
        try:
            await submission.send()
        except InputError as error:
            if submission.input_failed:
                self._console.say(f"{error}\nNo more input is read; the {submission.total:,} tasks before it go on")
                self._has_bad_input = True
            elif is_running(await submission.bag.status()):  # otherwise it was cancelled, which the results will show
                raise

    async def _receive(self, submission: Submission, applier: Applier) -> BagStatus:
        bag = submission.bag
        printer = Printer(bag, self._console, self._plan.values_of if self._tag else None)
        async for news in bag.news(with_results=True, keeps_open=True):
            status = news.status
            results = [result for result in news.results if self._note(result)]
            self._restarts.add(results)
            await submission.check(results)
            await applier.apply(results)
            await printer.print(self._order.admit(results, unpack(news.cancelled)) if self._order else results)
            self._console.progress(news, self._reused)
            if self._has_bad_input and not news.more and finished_count(status) >= submission.total:
                break
        if self._order:
            await printer.print(self._order.rest())
        return status

    def _note(self, result: Result) -> bool:
        """Whether it is news. After a fault a task may be reported twice, and then only a first success is."""
        has_succeeded = result.state == TASK_STATE_SUCCEEDED
        if result.task in (self._succeeded if has_succeeded else self._reported):
            return False
        self._reported.add(result.task)
        self._failures.add(result)
        self._reused += result.reused
        if has_succeeded:
            self._succeeded.add(result.task)
            if result.error:
                self._console.say_once("remark", f"warning: task {result.task}: {result.error}")
        return True
