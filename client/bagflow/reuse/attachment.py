"""Whether a running bag can stand for an identical submission, though files may have changed since it began."""

import asyncio
import functools
import os
import time
from collections.abc import Iterable, Sequence

from bagflow.planning.plan import BagPlan
from bagflow.reuse.disk import Disk, changed_unix_s
from bagflow.reuse.distant import Disks
from bagflow.reuse.history import History, footprints_of
from bagflow.reuse.traced import TracedCheck
from bagflow.reuse.untraced import is_script, named_files
from bagflow.transport.remote import RemoteBag
from bagflow.transport.session import Session
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus


class Attachment:
    def __init__(self, session: Session, plan: BagPlan, running: BagStatus) -> None:
        self._bag = RemoteBag(session, running.spec)
        self._status = running
        self._history = History(plan.spec)
        self._words = PathWords(plan.spec, os.path.expanduser(b"~"))
        self._disk = Disk(plan.command.directory.path, running.spec.submitted_unix_s)
        self._attached_unix_s = time.time()
        self._changed_scripts: set[bytes] = set()

    def note_scripts(self, task: Task) -> None:
        """A task that still runs has no footprint yet, but it surely reads the scripts that it names. It may block."""
        for path, status in named_files(self._disk, self._words, task.number, task.values):
            if is_script(path, status) and status.mtime_ns / 1e9 > self._bag.spec.submitted_unix_s:
                self._changed_scripts.add(path)

    async def changed_path(self) -> str | None:
        """One for which the bag cannot be attached to. Call it once every task has been noted."""
        await self._history.read(self._bag, self._status, self._fresh_disks())
        if setting := self._history.bags[0].changed_setting if self._history.bags else b"":
            return f"${os.fsdecode(setting)}"
        if scripts := sorted(path for path in self._changed_scripts if not self._history.is_output(path)):
            return os.fsdecode(scripts[0])
        async for page in self._bag.pages(with_output=False):
            if path := await self.stale_input([row.result for row in page]):
                return path
        return None

    async def stale_input(self, results: Sequence[Result]) -> str | None:
        """A file of which one of the tasks read a version that had been replaced before this submission."""
        await self._history.prepare(self._bag, results, disks := self._fresh_disks())
        return await asyncio.to_thread(self._find_stale_input, results, disks)

    def _fresh_disks(self) -> Disks:
        """The bag goes on writing, so nothing that was seen before still counts."""
        spec = self._bag.spec
        return Disks(self._bag.session, spec.command.directory, spec.submitted_unix_s)

    def _find_stale_input(self, results: Iterable[Result], disks: Disks) -> str | None:
        check_on = functools.cache(lambda disk: TracedCheck(self._history, disk))
        for result in results:
            if result.state == TASK_STATE_SUCCEEDED and (footprints := footprints_of(result)):
                disk = disks.of(footprints[0].host)
                for path in check_on(disk).changed_content(result):
                    status = disk.status(path)
                    if status and changed_unix_s(status) < self._attached_unix_s and not self._history.is_output(path):
                        return os.fsdecode(path)
        return None
