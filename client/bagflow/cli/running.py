"""The course of a `bagflow run`: tasks go out while results come back."""

import asyncio
import contextlib
from collections.abc import Sequence

from pyroaring import BitMap

from bagflow.cli.console import Console
from bagflow.cli.failures import report_ending
from bagflow.cli.obstacles import showing_progress
from bagflow.cli.printing import InOrder, Printer
from bagflow.client import AsyncClient
from bagflow.errors import InputError, UnreachableError
from bagflow.failures import Failures
from bagflow.plan import Plan
from bagflow.remote import RemoteBag, finished_count, is_running
from bagflow.retrieval import Retrieval
from bagflow.session import cancel_all
from bagflow.submission import Submission
from bagflow_agent.bags.tasksets import unpack
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Directory, Result
from bagflow_proto.v1.client_pb2 import BagStatus


class Run:
    def __init__(self, plan: Plan, *, keep_order: bool, tag: bool) -> None:
        self._plan = plan
        self._tag = tag
        self._order = InOrder() if keep_order else None
        self._console = Console()
        self._failures = Failures()
        self._retrieval: Retrieval | None = None
        self._reported = BitMap()
        self._succeeded = BitMap()
        self._reused = 0
        self._has_bad_input = False
        if tag or plan.command.outputs:
            plan.remember_values()

    async def execute(self, client: AsyncClient) -> int:
        """Returns the exit status. However it is interrupted, the bag is cancelled, unless the mesh was lost."""
        router = client._router
        submission = Submission(await router.session_to_run(self._plan.spec.name), self._plan, self._console.say)
        try:
            await submission.open()
            status = await self._exchange(submission)
        except UnreachableError as error:
            if submission.total and router.place.address:
                raise UnreachableError(f"{error}\nBag {submission.bag.id} may go on; see `bagflow status`") from None
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and submission.total:
                advice = "; the same command runs what is left" if self._plan.spec.name else ""
                self._console.say(f"interrupted, so cancelling the bag{advice}")
            await submission.abort()
            raise
        bag = submission.bag
        if self._retrieval and (note := self._retrieval.note()):
            self._console.say(note)
        if self._has_bad_input:
            await submission.abort()
        elif not status.total:
            self._console.say("there were no values, so nothing ran")
        exit_status = await report_ending(self._failures, bag, status, self._console.say)
        if self._retrieval:
            self._retrieval.check()
        if router.place.address and not bag.spec.name:
            if exit_status:
                self._console.say(f"see `bagflow explain {bag.id}`; `bagflow retry {bag.id}` runs those tasks again")
            with contextlib.suppress(UnreachableError):
                await bag.ask(delivered={})
        return 2 if self._has_bad_input else exit_status

    async def _exchange(self, submission: Submission) -> BagStatus:
        sending = asyncio.create_task(self._send(submission))
        receiving = asyncio.create_task(self._receive(submission))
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

    async def _receive(self, submission: Submission) -> BagStatus:
        bag = submission.bag
        printer = Printer(bag, self._console, self._plan.values_of if self._tag else None)
        async for news in bag.news(with_results=True, keeps_open=True):
            status = news.status
            results = [result for result in news.results if self._note(result)]
            await self._bring_files(bag, results)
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
        if result.private_directory and self._plan.command.directory.kind == Directory.KIND_SUBMITTERS:
            self._console.say_once(
                "private",
                f"agent {result.agent} does not share this directory, so its tasks run in private ones. "
                "What they leave there is brought back; send them files with --input",
            )
        return True

    async def _bring_files(self, bag: RemoteBag, results: Sequence[Result]) -> None:
        if with_files := [(result, self._plan.values_of(result.task)) for result in results if result.files]:
            self._retrieval = self._retrieval or Retrieval(bag, b".")
            await self._retrieval.bring(with_files)
