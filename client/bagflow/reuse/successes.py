"""The earlier successes that need not be run again."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cachetools import LRUCache

from bagflow.planning.plan import BagPlan
from bagflow.reuse.earlier_bags import EarlierBag, EarlierBags, footprints_of
from bagflow.reuse.file_view import FileView, content_digest
from bagflow.reuse.mentions import NUMBER_VARIABLES, Mentions, described
from bagflow.reuse.remote_view import FileViews
from bagflow.reuse.traced import TracedCheck
from bagflow.reuse.untraced import UntracedCheck
from bagflow.software.supply import SoftwareSupply
from bagflow.transport.remote import RemoteBag
from bagflow.transport.session import Session
from bagflow_common.templates.words import PathWords
from bagflow_common.text import counted
from bagflow_proto.v1.bag_pb2 import Directory, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus

if TYPE_CHECKING:
    from bagflow.reuse.inherited import EarlierSteps

_CHANGES_NAMED = 5
_CHECKS_REMEMBERED = 64


class Successes:
    """Finds the earlier success that stands for each task of a named bag. `read` creates an instance."""

    def __init__(self, plan: BagPlan, earlier: EarlierBags, views: FileViews, steps: "EarlierSteps | None") -> None:
        command = plan.command
        self._command = command
        self._earlier = earlier
        self._steps = steps
        self._checks: LRUCache[FileView, TracedCheck] = LRUCache(_CHECKS_REMEMBERED)
        self._remade: defaultdict[FileView, dict[bytes, bool]] = defaultdict(dict)
        self._views = views
        words = PathWords(plan.spec, os.path.expanduser(b"~"))
        self._untraced = UntracedCheck(earlier, views.of(""), words)
        self._mentions = Mentions(plan.spec, earlier, views.of(""), words)
        self._shared_inputs = [*command.inputs, *([command.program] if command.HasField("program") else [])]
        self._software = plan.spec.software
        self._software_digests = functools.cache(SoftwareSupply(self._software).digests)
        self._changed: set[bytes] = set()

    @classmethod
    async def read(cls, session: Session, plan: BagPlan, bags: Sequence[BagStatus]) -> "Successes":
        """`bags` are oldest first."""
        earlier = EarlierBags(plan.spec)
        views = FileViews(session, plan.command.directory, min((bag.created_unix_s for bag in bags), default=0.0))
        for bag in bags:
            await earlier.read(RemoteBag(session, bag.spec), bag, views)
        if not plan.spec.after:
            return cls(plan, earlier, views, None)
        from bagflow.reuse.inherited import EarlierSteps

        return cls(plan, earlier, views, await EarlierSteps.read(session, plan.spec))

    def find(self, task: Task) -> Result | None:
        """The success that stands for the task. Tasks must come in order. May block."""
        stale: tuple[bytes, Result] | None = None
        for bag, result in self._earlier.successes(task.identity):
            if (path := self._changed_path(bag, result, task)) is None:
                result.task, result.round, result.reused = task.number, 0, True
                return result
            stale = stale or (path, result)
        if stale is None or (self._steps and not stale[0]):
            self._note_changed_inputs(task)
        if stale is None:
            return None
        self._note_changed(stale[0])
        # Shell lines may be steps that build on each other. Tasks of one command share no more than a cache.
        if not self._command.words and (footprints := footprints_of(stale[1])):
            self._traced(self._views.of(footprints[0].host)).expect_rewrite(stale[1])
        return None

    def report(self, reused: int, total: int, *, is_dry_run: bool = False) -> list[str]:
        """What the user should know, once all tasks have been looked for."""
        verb = "would reuse" if is_dry_run else "reused"
        found = f"{verb} {counted(reused, 'earlier result')}" if reused else "found no earlier result to reuse"
        lines = [f"{found}; {total - reused:,} to run"]
        if names := sorted(map(os.fsdecode, self._changed)):
            shown = ", ".join(names[:_CHANGES_NAMED]) + " and others" * (len(names) > _CHANGES_NAMED)
            lines.append(f"changed since the earlier run, so their tasks run again: {shown}")
        return lines

    def _traced(self, disk: FileView, view: FileView | None = None) -> TracedCheck:
        """`view` shows the files of `disk` as an earlier step leaves them."""
        view = view or disk
        if view not in self._checks:
            self._checks[view] = TracedCheck(self._earlier, view, self._remade[disk])
        return self._checks[view]

    def _changed_path(self, bag: EarlierBag, result: Result, task: Task) -> bytes | None:
        """Empty if the success cannot be reused, and no one path is the cause."""
        if bag.changed_setting:
            return b"$" + bag.changed_setting
        differing = bag.edited_functions | (NUMBER_VARIABLES if result.task != task.number else frozenset())
        if differing and (used := differing & self._mentions.of_task(task, result)):
            return described(used)
        if any(each.software and each.software not in self._software_digests() for each in (result, *result.ranks)):
            return self._software.prefix.path
        footprints, is_private = footprints_of(result), self._command.directory.kind == Directory.KIND_PRIVATE
        disk = view = self._views.of(footprints[0].host if footprints else "")
        if steps := self._steps:
            if (before := steps.before(task.number)) is None:
                return b""  # nobody can tell yet what the task would read
            overlay, ended_unix_s = before
            if is_private and (result.ranks or [result])[0].inputs_digest != steps.inputs_digest(task, overlay):
                return b""
            if not (footprints or is_private) and ended_unix_s > result.started_unix_s:
                return b""
            if path := steps.lost_append(result, overlay, disk):
                return path
            view = steps.view(disk, overlay)
        if footprints:
            was_left = functools.partial(self._earlier.was_left_by, bag)
            return self._traced(disk, view).changed_path(result, task.values, was_left)
        if result.private_directory and not is_private:
            return b""  # the task ran without the user's files
        return self._untraced.changed_path(result, task.values, is_private=is_private)

    def _note_changed_inputs(self, task: Task) -> None:
        """Declared inputs are part of a task's identity, so a change in one leaves no success to check."""
        for file in (*task.inputs, *self._shared_inputs):
            if not file.implied and self._earlier.input_digest(file.path) not in (None, content_digest(file)):
                self._note_changed(file.path)
        self._shared_inputs = []

    def _note_changed(self, path: bytes) -> None:
        if path and len(self._changed) <= _CHANGES_NAMED:
            self._changed.add(path)
