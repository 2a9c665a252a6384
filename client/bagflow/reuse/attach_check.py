"""Decides whether a submission may attach to the running bag of its name."""

import asyncio
import functools
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from bagflow.planning.functions import edited_functions
from bagflow.planning.plan import BagPlan
from bagflow.reuse.earlier_bags import EarlierBags, footprints_of
from bagflow.reuse.file_view import FileView, changed_unix_s, content_digest
from bagflow.reuse.mentions import Mentions, described
from bagflow.reuse.remote_view import FileViews
from bagflow.reuse.traced import TracedCheck
from bagflow.reuse.untraced import is_script, named_files
from bagflow.transport.remote import RemoteBag
from bagflow.transport.session import Session
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus

if TYPE_CHECKING:
    from bagflow.reuse.inherited import EarlierSteps


class AttachCheck:
    """Finds a file or setting that has changed since an identical bag began to run."""

    def __init__(self, session: Session, plan: BagPlan, running: BagStatus) -> None:
        self._bag = RemoteBag(session, spec := running.spec)
        self._status = running
        self._earlier = EarlierBags(plan.spec)
        self._words = PathWords(plan.spec, os.path.expanduser(b"~"))
        self._view = FileView(plan.command.directory.path, running.spec.submitted_unix_s)
        # The running bag goes on writing files, so each check needs views with empty caches.
        self._fresh_views = functools.partial(FileViews, session, spec.command.directory, spec.submitted_unix_s)
        self._attached_unix_s = time.time()
        self._changed_scripts: set[bytes] = set()
        self._edited_functions = edited_functions(spec.surroundings, plan.spec.surroundings)
        self._mentions = Mentions(plan.spec, self._earlier, self._view, self._words)
        self._used_functions: set[bytes] = set()  # among the edited ones
        self._spec = plan.spec
        self._steps: EarlierSteps | None = None

    def note_scripts(self, task: Task) -> None:
        """A running task has no footprint yet, but it surely reads the scripts that it names. May block."""
        for path, status in named_files(self._view, self._words, task.number, task.values):
            if is_script(path, status) and status.mtime_ns / 1e9 > self._bag.spec.submitted_unix_s:
                self._changed_scripts.add(path)
        if self._edited_functions:
            self._used_functions |= self._edited_functions & self._mentions.of_task(task)
        if self._spec.after:  # then the contents of declared inputs are no part of the tasks' identities
            shared = self._spec.command.inputs if task.number == 1 else ()
            for file in (*shared, *task.inputs):
                if not file.implied and content_digest(file) and file.mtime_ns / 1e9 > self._bag.spec.submitted_unix_s:
                    self._changed_scripts.add(file.path)

    async def changed_path(self) -> str | None:
        """A changed file or setting that forbids attaching. Call this after `note_scripts` for every task."""
        await self._earlier.read(self._bag, self._status, self._fresh_views())
        if setting := self._earlier.bags[0].changed_setting if self._earlier.bags else b"":
            return f"${os.fsdecode(setting)}"
        if self._used_functions:
            return os.fsdecode(described(self._used_functions))
        if self._spec.after:
            from bagflow.reuse.inherited import EarlierSteps

            self._steps = await EarlierSteps.read(self._bag.session, self._bag.spec)
        if scripts := sorted(path for path in self._changed_scripts if not self._is_made(path)):
            return os.fsdecode(scripts[0])
        async for page in self._bag.pages(with_output=False):
            if path := await self.stale_input([row.result for row in page]):
                return path
        return None

    async def stale_input(self, results: Sequence[Result]) -> str | None:
        """A file that one of these tasks read, and that changed before this submission."""
        await self._earlier.prepare(self._bag, results, views := self._fresh_views())
        return await asyncio.to_thread(self._find_stale_input, results, views)

    def _find_stale_input(self, results: Iterable[Result], views: FileViews) -> str | None:
        check_on = functools.cache(lambda view: TracedCheck(self._earlier, view))
        for result in results:
            if result.state == TASK_STATE_SUCCEEDED and (footprints := footprints_of(result)):
                view = views.of(footprints[0].host)
                for path in check_on(view).changed_content(result):
                    status = view.status(path)
                    # A file that is older than a later step may be one that its ancestors are about to replace.
                    since_unix_s = self._bag.spec.submitted_unix_s if self._steps else 0.0
                    is_edited = status and since_unix_s < changed_unix_s(status) < self._attached_unix_s
                    if is_edited and not self._is_made(path):
                        return os.fsdecode(path)
        return None

    def _is_made(self, path: bytes) -> bool:
        return self._earlier.is_output(path) or bool(self._steps and self._steps.have_written(path))
