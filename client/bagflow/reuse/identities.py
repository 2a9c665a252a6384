"""What makes two tasks of a named bag the same."""

import hashlib
from collections.abc import Iterable

from bagflow.planning.disk_map import DiskMap
from bagflow.planning.inputs import output_paths
from bagflow.planning.plan import BagPlan
from bagflow.reuse.file_view import content_digest
from bagflow_proto.v1.bag_pb2 import Command, Directory, File, Task

# Identities are stored, so any change to what is hashed, or how, needs a new label.
_LABEL = b"bagflow task identity 1"
_IDENTITY_BYTES = 20


def _digest(*groups: Iterable[bytes]) -> bytes:
    """Each part is hashed with its length, so that no two lists of parts give the same bytes."""
    framed = b";".join(b"".join(b"%d:%s" % (len(part), part) for part in group) for group in groups)
    return hashlib.sha256(framed).digest()[:_IDENTITY_BYTES]


def _contents(files: Iterable[File]) -> Iterable[bytes]:
    """Implied inputs are left to the footprint, since a task may name a file that it only writes."""
    return (part for file in files if not file.implied for part in (file.path, content_digest(file)))


def working_directory(command: Command) -> bytes:
    """Empty for a private directory, in which a task is the same from wherever it was submitted."""
    return b"" if command.directory.kind == Directory.KIND_PRIVATE else command.directory.path


class Identities:
    """Gives each task of one submission its identity, in task order."""

    def __init__(self, plan: BagPlan) -> None:
        self._command = command = plan.command
        self._uses_number = plan.template.uses_number
        self._is_piped = command.is_piped
        # An earlier step may yet make or change the inputs, so results record them instead.
        self._is_step = bool(plan.spec.after)
        self._shared = _digest(
            [_LABEL],
            command.words,
            (column.encode() for column in command.columns),
            plan.spec.env,
            [b"%d" % command.directory.kind, working_directory(command)],
            plan.spec.inheritance.inputs if self._is_step else _contents(command.inputs),
            _contents([plan.program] if plan.program and not self._is_step else []),
            *([[b"%d ranks" % plan.spec.ranks.count]] if plan.spec.HasField("ranks") else []),
            *([[b"placeholders", placeholders]] if (placeholders := command.placeholders.SerializeToString()) else []),
            *([[b"strict"]] if command.strict else []),
            *([[b"setup", plan.spec.setup.SerializeToString()]] if plan.spec.HasField("setup") else []),
        )
        self._occurrences = DiskMap()
        self._all = hashlib.sha256()

    def assign(self, task: Task) -> None:
        likeness = _digest(
            [self._shared, b"%d" % (task.number if self._uses_number else 0)],
            task.values,
            () if self._is_step else _contents(task.inputs),
            output_paths(self._command, task.values, task.number),
            *([[task.stdin.blob.digest or hashlib.sha256(task.stdin.inline).digest()]] if self._is_piped else []),
        )
        occurrence = b"%d" % (int(self._occurrences.get(likeness) or 0) + 1)
        self._occurrences.put(likeness, occurrence)
        task.identity = _digest([likeness, occurrence])
        self._all.update(task.identity)

    def fingerprint(self) -> bytes:
        return self._all.digest()
