"""The asynchronous client, on which the blocking client and the command line are built.

Its methods import gRPC and the like only when they are called, so that temporary agents start meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Self, Unpack

from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError

if TYPE_CHECKING:
    from bagflow.api.bag import AsyncBag
    from bagflow.api.finder import BagFinder
    from bagflow.api.overview import Overview
    from bagflow.inspecting.records import Link, Peer, Progress, RunSummary, Status
    from bagflow.planning.options import CommandLine, Duration, Options
    from bagflow.planning.plan import BagPlan
    from bagflow.transport.remote import RemoteBag
    from bagflow_proto.v1.bag_pb2 import Retry
    from bagflow_proto.v1.client_pb2 import BagStatus


class AsyncClient:
    """Submits bags of commands, and looks at them.

    `connect` is the address of any agent of a mesh, by default BAGFLOW_CONNECT. Without one, bags run on `local`
    temporary agents of `slots` each, which stop when the client is closed. Notes go to the logger "bagflow".
    """

    def __init__(
        self,
        connect: str | None = None,
        *,
        local: int | None = None,
        slots: int | str | None = None,
        overlay: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._target = MeshTarget(connect, local=local, slots=slots, overlay=overlay, key_file=key_file)
        self.address = self._target.address  # of the mesh; None with temporary agents

    @functools.cached_property
    def _finder(self) -> BagFinder:
        from bagflow.api.finder import BagFinder

        return BagFinder(self._target, _tell)

    async def __aenter__(self) -> Self:
        try:
            if self.address:
                await self._target.open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Bags on a mesh go on. Those on temporary agents stop."""
        await (self._finder if "_finder" in vars(self) else self._target).close()

    async def submit(
        self, command: CommandLine, values: Iterable[object] | None = None, **options: Unpack[Options]
    ) -> AsyncBag:
        """Make a task of each of the values, and return once the bag is durable.

        `command` is a program and its arguments, or one line for the shell, or None if each value is such a line.
        A value is text, bytes, a path or a number; a tuple of them fills {1} and {2}, and a dict fills {name}.
        Without values the bag has one task, as with `once=True`.
        The options are those of `bagflow submit`. `after` and `after_each` also take bags, one or several.
        """
        plan = await self._plan(command, values, options)
        from bagflow.api.bag import AsyncBag
        from bagflow.submit.submission import Submission

        submission = Submission(await self._finder.session_to_run(plan.spec.name), plan, _tell, self._retry_step)
        try:
            await submission.open()
            await submission.send()
        except BaseException:
            await submission.abort()
            raise
        status = submission.acknowledged
        if self.address and not status.copies:
            _tell(f"only agent {status.keeper} holds this bag; it is copied once another agent can take it")
        return AsyncBag(self._finder, submission.bag)

    async def run(
        self,
        command: CommandLine,
        values: Iterable[object] | None = None,
        *,
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        keep_order: bool = False,
        line_buffer: bool = False,
        tag: Callable[[Sequence[bytes]], bytes] | None = None,
        raise_errors: bool = True,
        **options: Unpack[Options],
    ) -> RunSummary:
        """Do what `bagflow run` does: send tasks while their output and files come back, until the bag has ended.

        Each task's output goes to `on_stdout` and `on_stderr` as the task finishes, or in task order with
        `keep_order`. With `line_buffer`, whole lines go there while it runs. `tag` makes a prefix for its lines from
        its values. An interruption cancels the bag.
        A failed task is no error. The summary's `error` is raised, unless `raise_errors` is false.
        """
        if options.get("name") is None:
            self._target.start()
        plan = await self._plan(command, values, options)
        from bagflow.api.output import OutputWriter
        from bagflow.api.running import BagRun

        if tag:
            plan.remember_values()
        writer = OutputWriter(
            on_stdout, on_stderr, keep_order, tag and (lambda task: tag(plan.values_of(task))), line_buffer
        )
        session = await self._finder.session_to_run(plan.spec.name)
        run = BagRun(session, plan, writer, on_progress, _tell, self._retry_step, is_on_mesh=bool(self.address))
        summary = await run.execute()
        if summary.error and raise_errors:
            raise summary.error
        return summary

    async def dry_run(
        self, command: CommandLine, values: Iterable[object] | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[bytes, None]:
        """The shell lines that `run` would run. With a name, the tasks that would be reused are left out."""
        plan = await self._plan(command, values, options, is_dry_run=True)
        from bagflow.api.preview import preview

        async with contextlib.aclosing(preview(self._finder, plan)) as lines:
            async for line in lines:
                yield line

    async def bag(self, id_or_name: str, *, only_looks: bool = False) -> AsyncBag:
        """The bag with that id, the newest with that name, your `last`, or the only one whose id starts so.

        Such a start has at least four characters, unless the caller `only_looks`. Raises NotFoundError.
        """
        from bagflow.api.bag import AsyncBag

        *earlier, newest = await self._finder.find(id_or_name, only_looks=only_looks)
        return AsyncBag(self._finder, newest, earlier)

    async def forget(
        self,
        id_or_name: str | Iterable[str] = (),
        *more: str,
        finished: bool = False,
        older_than: Duration | None = None,
        all_users: bool = False,
    ) -> list[tuple[str | None, str | None]]:
        """Delete bags. A name stands for all its bags, and for the calls that an Executor saved under it.

        `finished` and `older_than` choose among your own bags those that have ended and that no later step needs.
        Returns the id and name of each. Saved calls have no id. Raises NotFoundError, and then deletes nothing.
        """
        from bagflow.api.forgetting import forget_ended, forget_named

        texts = [*([id_or_name] if isinstance(id_or_name, str) else id_or_name), *more]
        if not finished and older_than is None and not all_users:
            return await forget_named(self._finder, texts)
        if texts or not (finished or older_than is not None):
            raise InputError("either name the bags to forget, or choose them with --finished or --older-than")
        return await forget_ended(self._finder, older_than, all_users)

    async def status(self) -> list[Status]:
        """Every bag, oldest first."""
        from bagflow.inspecting.records import statuses_of

        return statuses_of(await self._finder.bags())

    async def peers(self) -> list[Peer]:
        """Every agent, by name."""
        return (await self._overview(with_bags=False)).peers

    async def overlay(self) -> list[Link]:
        """Every link between two agents."""
        return (await self._overview(with_bags=False)).links

    async def overview(self) -> Overview:
        """The bags, agents and links together, for a dashboard."""
        return await self._overview(with_bags=True)

    async def _retry_step(self, bag: RemoteBag, retry: Retry) -> BagStatus:
        from bagflow.api.steps.reviving import retry_step

        return await retry_step(self._finder, bag, retry)

    async def _plan(
        self, command: CommandLine, values: Iterable[object] | None, options: Options, *, is_dry_run: bool = False
    ) -> BagPlan:
        """Parents come first, since with no mesh their files must be there before the inputs are read."""
        if self.address and str(options.get("jobs")) == "0":
            options = {**options, "jobs": None}  # a mesh has its own slots, and may grow
        slots = await self._slots_to_count_from(options)
        if options.get("after") in (None, ()) and options.get("after_each") in (None, ()):
            return await _plan_on_thread(command, values, options, slots)
        from bagflow.api.bag import AsyncBag
        from bagflow.api.steps.parents import find_parents

        await_end = None if is_dry_run else lambda bag: AsyncBag(self._finder, bag).wait()
        parents = await find_parents(self._finder, options, await_end)
        plan = await _plan_on_thread(command, values, options, slots)
        plan.follow(parents)
        return plan

    async def _slots_to_count_from(self, options: Options) -> int | None:
        """All agents' slots, for -j 50% and for sharing out batches. None stands for this machine's cores."""
        if not self.address:
            shape = self._target.shape
            return shape.slots and shape.slots * shape.agents
        is_relative = options.get("jobs") is not None and not str(options["jobs"]).isdigit()
        if not (is_relative or options.get("context_replace") or options.get("multiple")):
            return None
        slots = sum(peer.slots for peer in await self.peers())
        if is_relative and not slots:
            raise InputError(f"-j {options['jobs']} counts from the mesh's slots, and it has none yet; give a number")
        return slots or None

    async def _overview(self, *, with_bags: bool) -> Overview:
        session = await self._target.open()
        from bagflow.api.overview import Overview
        from bagflow.transport.remote import list_bags, list_peers

        return Overview(await list_peers(session), await list_bags(session) if with_bags else ())


def _tell(note: str) -> None:
    """Log what the user should know. A note that starts as a warning gets that level."""
    text = note.removeprefix("warning: ")
    logging.getLogger("bagflow").log(logging.INFO if text == note else logging.WARNING, text)


async def _plan_on_thread(
    command: CommandLine, values: Iterable[object] | None, options: Options, slots: int | None
) -> BagPlan:
    """Hashing the inputs can take minutes. A daemon thread does it, which Ctrl-C need not wait for."""
    import asyncio
    import concurrent.futures

    from bagflow.planning.plan import plan_bag

    future: concurrent.futures.Future[BagPlan] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(plan_bag(command, values, options, slots))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="bagflow-plan", daemon=True).start()
    return await asyncio.wrap_future(future)
