"""What makes two tasks of a named bag the same, and the earlier successes that need not be run again."""

import hashlib
import os
from collections.abc import Iterable, Sequence

from bagflow.plan import Plan, output_paths
from bagflow.remote import RemoteBag
from bagflow.scratch import Scratch
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, File, Result, Task

# Identities are stored, so any change to what is hashed, or how, needs a new label.
_LABEL = b"bagflow task identity 1"
_IDENTITY_BYTES = 20
_CHANGES_NAMED = 5


def _digest(*groups: Iterable[bytes]) -> bytes:
    """Lengths keep the parts apart."""
    framed = b";".join(b"".join(b"%d:%s" % (len(part), part) for part in group) for group in groups)
    return hashlib.sha256(framed).digest()[:_IDENTITY_BYTES]


def _contents(files: Iterable[File]) -> Iterable[bytes]:
    return (part for file in files if not file.implied for part in (file.path, file.blob.digest))


class Identities:
    """Gives each task of one submission its identity, in task order."""

    def __init__(self, plan: Plan) -> None:
        self._command = command = plan.command
        self._uses_number = plan.template.uses_number
        self._shared = _digest(
            [_LABEL],
            command.words,
            (column.encode() for column in command.columns),
            plan.spec.env,
            [b"%d" % command.directory.kind, command.directory.path],
            _contents(command.inputs),
            _contents([plan.program] if plan.program else []),
            *([[b"%d ranks" % plan.spec.ranks.count]] if plan.spec.HasField("ranks") else []),
        )
        self._occurrences = Scratch()
        self._all = hashlib.sha256()

    def assign(self, task: Task) -> None:
        likeness = _digest(
            [self._shared, b"%d" % (task.number if self._uses_number else 0)],
            task.values,
            _contents(task.inputs),
            output_paths(self._command, task.values, task.number),
        )
        occurrence = b"%d" % (int(self._occurrences.get(likeness) or 0) + 1)
        self._occurrences.put(likeness, occurrence)
        task.identity = _digest([likeness, occurrence])
        self._all.update(task.identity)

    def fingerprint(self) -> bytes:
        return self._all.digest()


class Successes:
    """Those of the earlier bags of one name."""

    def __init__(self, plan: Plan) -> None:
        self._shared = [*plan.command.inputs, *([plan.command.program] if plan.command.HasField("program") else [])]
        self._results = Scratch()
        self._old_digests = Scratch()
        self._changed: set[bytes] = set()
        self._has_compared_shared = False

    async def read(self, bags: Sequence[RemoteBag]) -> None:
        """`bags` are oldest first, so the newest success counts."""
        for bag in bags:
            self._note([*bag.spec.command.inputs, bag.spec.command.program])
            async for page in bag.pages(with_output=True):
                for row in page:
                    if row.result.state == TASK_STATE_SUCCEEDED and row.task.identity:
                        self._results.put(row.task.identity, row.result.SerializeToString())
                        self._note(row.task.inputs)

    def find(self, task: Task) -> Result | None:
        """The success that stands for the task."""
        if (packed := self._results.get(task.identity)) is not None:
            result = Result.FromString(packed)
            result.task, result.round, result.reused = task.number, 0, True
            return result
        for file in (*task.inputs, *(() if self._has_compared_shared else self._shared)):
            if len(self._changed) <= _CHANGES_NAMED and self._old_digests.get(file.path) not in (
                None,
                file.blob.digest,
            ):
                self._changed.add(file.path)
        self._has_compared_shared = True
        return None

    def changes(self) -> str:
        """The files that kept results from being reused, or ""."""
        names = sorted(map(os.fsdecode, self._changed))
        return ", ".join(names[:_CHANGES_NAMED]) + " and others" * (len(names) > _CHANGES_NAMED)

    def _note(self, files: Iterable[File]) -> None:
        for file in files:
            self._old_digests.put(file.path, file.blob.digest)
