"""The asynchronous client, on which the blocking one and the command line are built."""

import asyncio
import logging
import os
from collections.abc import Iterable
from typing import Self, Unpack

from bagflow.api.bag import AsyncBag
from bagflow.connecting.finder import BagFinder
from bagflow.connecting.target import MeshTarget
from bagflow.errors import InputError, as_input_error
from bagflow.planning.options import Options, PathName, path_templates
from bagflow.planning.plan import BagPlan
from bagflow.planning.values import from_iterable, no_values
from bagflow.records import Link, Peer, Status, links_of, peers_of, status_of
from bagflow.submit.submission import Submission
from bagflow.transport.remote import list_peers
from bagflow_common.templates.fields import refuse_foreign_placeholders

_log = logging.getLogger("bagflow")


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
        slots: int | None = None,
        overlay: str | None = None,
        key_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._finder = BagFinder(
            MeshTarget(connect, local=local, slots=slots, overlay=overlay, key_file=key_file), _log.info
        )

    @classmethod
    def _through(cls, finder: BagFinder) -> Self:
        """For the command line, which starts its temporary agents before it imports this module."""
        client = cls.__new__(cls)
        client._finder = finder
        return client

    async def __aenter__(self) -> Self:
        try:
            if self._finder.target.address:
                await self._finder.target.open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Bags on a mesh go on. Those on temporary agents stop."""
        await self._finder.close()

    async def submit(
        self,
        command: str | Iterable[PathName | float] | None,
        values: Iterable[object] | None = None,
        **options: Unpack[Options],
    ) -> AsyncBag:
        """Make a task of each of the values, and return once the bag is durable.

        `command` is a program and its arguments, or one line for the shell, or None if each value is such a line.
        A value is text, bytes, a path or a number; a tuple of them fills {1} and {2}, and a dict fills {name}.
        Without values the bag has one task, as with `once=True`.
        The options are those of `bagflow submit`.
        """
        plan = await asyncio.to_thread(_plan, command, values, options)
        for warning in plan.warnings:
            _log.warning(warning)
        return await self._submit(plan)

    async def _submit(self, plan: BagPlan) -> AsyncBag:
        submission = Submission(await self._finder.session_to_run(plan.spec.name), plan, self._finder.tell)
        try:
            await submission.open()
            await submission.send()
        except BaseException:
            await submission.abort()
            raise
        status = submission.acknowledged
        if self._finder.target.address and not status.copies:
            self._finder.tell(f"only agent {status.keeper} holds this bag; it is copied once another agent can take it")
        return AsyncBag(self._finder, submission.bag)

    async def bag(self, id_or_name: str) -> AsyncBag:
        """The bag with that id, or the newest with that name. Raises NotFoundError."""
        *earlier, newest = await self._finder.find(id_or_name)
        return AsyncBag(self._finder, newest, earlier)

    async def status(self) -> list[Status]:
        """Every bag, oldest first."""
        return [status_of(bag, bag.spec.name) for bag in await self._finder.bags()]

    async def peers(self) -> list[Peer]:
        """Every agent, by name."""
        return peers_of(await list_peers(await self._finder.target.open()))

    async def overlay(self) -> list[Link]:
        """Every link between two agents."""
        return links_of(await list_peers(await self._finder.target.open()))


def _plan(
    command: str | Iterable[PathName | float] | None, values: Iterable[object] | None, options: Options
) -> BagPlan:
    given = [command] if isinstance(command, str | bytes | os.PathLike) else command or ()
    words = [os.fsencode(str(word) if isinstance(word, int | float) else word) for word in given]
    if not words and values is None:
        raise InputError("there is nothing to run; give a command, or shell lines as the values")
    if options.get("once") and values is not None:
        raise InputError("once=True makes one task with no values, so it cannot go with values")
    with as_input_error():
        rows = no_values() if values is None else from_iterable(values)
        refuse_foreign_placeholders([*words, *path_templates(options)], rows.columns)
    return BagPlan(words, rows, options)
