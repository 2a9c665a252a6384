"""The earlier successes that need not be run again."""

import functools
import os
from collections.abc import Sequence

from bagflow.planning.plan import BagPlan
from bagflow.reuse.disk import content_digest
from bagflow.reuse.distant import Disks
from bagflow.reuse.history import EarlierBag, History, footprints_of
from bagflow.reuse.traced import TracedCheck
from bagflow.reuse.untraced import UntracedCheck
from bagflow.transport.remote import RemoteBag
from bagflow.transport.session import Session
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import Directory, Result, Task
from bagflow_proto.v1.client_pb2 import BagStatus

_CHANGES_NAMED = 5


class Successes:
    """Those of the earlier bags of one name. Make one with `read`."""

    def __init__(self, plan: BagPlan, history: History, disks: Disks) -> None:
        command = plan.command
        self._command = command
        self._history = history
        self._traced = functools.cache(lambda disk: TracedCheck(history, disk))
        self._disks = disks
        self._untraced = UntracedCheck(history, disks.of(""), PathWords(plan.spec, os.path.expanduser(b"~")))
        self._shared_inputs = [*command.inputs, *([command.program] if command.HasField("program") else [])]
        self._changed: set[bytes] = set()

    @classmethod
    async def read(cls, session: Session, plan: BagPlan, bags: Sequence[BagStatus]) -> "Successes":
        """`bags` are oldest first."""
        history = History(plan.spec)
        disks = Disks(session, plan.command.directory, min((bag.created_unix_s for bag in bags), default=0.0))
        for bag in bags:
            await history.read(RemoteBag(session, bag.spec), bag, disks)
        return cls(plan, history, disks)

    def find(self, task: Task) -> Result | None:
        """The success that stands for the task. Call it in task order. It may block."""
        stale: tuple[bytes, Result] | None = None
        for bag, result in self._history.successes(task.identity):
            if (path := self._changed_path(bag, result, task)) is None:
                result.task, result.round, result.reused = task.number, 0, True
                return result
            stale = stale or (path, result)
        if stale is None:
            self._note_changed_inputs(task)
            return None
        self._note_changed(stale[0])
        # Shell lines may be steps that build on each other. Tasks of one command share no more than a cache.
        if not self._command.words and (footprints := footprints_of(stale[1])):
            self._traced(self._disks.of(footprints[0].host)).expect_rewrite(stale[1])
        return None

    def report(self, reused: int, total: int, *, is_dry_run: bool = False) -> list[str]:
        """What the user should know, once all tasks have been looked for."""
        verb = "would reuse" if is_dry_run else "reused"
        lines = [f"{verb} {reused:,} earlier result{'s' * (reused != 1)}; {total - reused:,} to run"]
        if names := sorted(map(os.fsdecode, self._changed)):
            shown = ", ".join(names[:_CHANGES_NAMED]) + " and others" * (len(names) > _CHANGES_NAMED)
            lines.append(f"changed since the earlier run, so their tasks run again: {shown}")
        return lines

    def _changed_path(self, bag: EarlierBag, result: Result, task: Task) -> bytes | None:
        """Empty if the success cannot be reused, and no one path is the cause."""
        if bag.changed_setting:
            return b"$" + bag.changed_setting
        if footprints := footprints_of(result):
            return self._traced(self._disks.of(footprints[0].host)).changed_path(bag, result, task.values)
        is_private = self._command.directory.kind == Directory.KIND_PRIVATE
        if result.private_directory and not is_private:
            return b""  # it ran without the user's files
        return self._untraced.changed_path(result, task.values, is_private=is_private)

    def _note_changed_inputs(self, task: Task) -> None:
        """Declared inputs are part of a task's identity, so a change in one leaves no success to check."""
        for file in (*task.inputs, *self._shared_inputs):
            if not file.implied and self._history.input_digest(file.path) not in (None, content_digest(file)):
                self._note_changed(file.path)
        self._shared_inputs = []

    def _note_changed(self, path: bytes) -> None:
        if path and len(self._changed) <= _CHANGES_NAMED:
            self._changed.add(path)
