"""A result's files and changes, as steps that can be carried out one by one and written to a journal."""

import hashlib
import marshal
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from bagflow.errors import StorageError
from bagflow_common.files.disk import file_kind
from bagflow_proto.v1.bag_pb2 import Blob, Change, File, Result

REGULAR, DIRECTORY, LINK = File.KIND_REGULAR, File.KIND_DIRECTORY, File.KIND_LINK
SPECIAL, MISSING = File.KIND_SPECIAL, File.KIND_MISSING
RANKS_CLASH = "another of its ranks wrote it too"


class FileVersion(NamedTuple):
    """What is at a path, in enough detail to notice a change."""

    kind: int = MISSING
    size_bytes: int = 0
    mtime_ns: int = 0
    mode: int = 0
    digest: bytes = b""

    @classmethod
    def of_status(cls, status: os.stat_result) -> "FileVersion":
        return cls(file_kind(status), status.st_size, status.st_mtime_ns, stat.S_IMODE(status.st_mode))

    @classmethod
    def of_file(cls, file: File) -> "FileVersion":
        if file.kind == LINK and file.inline:
            return cls(LINK, len(file.inline), file.mtime_ns, file.mode, hashlib.sha256(file.inline).digest())
        return cls(file.kind or MISSING, file.size_bytes, file.mtime_ns, file.mode, file.digest)

    def is_same(self, other: "FileVersion") -> bool:
        if self.kind == other.kind == REGULAR:
            return self.size_bytes == other.size_bytes and self.mtime_ns == other.mtime_ns
        return self.kind == other.kind and (self.kind != LINK or self.mtime_ns == other.mtime_ns)


NOTHING = FileVersion()


class Action(IntEnum):
    """What a step does."""

    WRITE = 1  # a file, link or pipe
    MOVE = 2  # gives a file of the user's another name
    APPEND = 3
    TOUCH = 4  # sets a mode or time
    MAKE_DIRECTORY = 5
    DELETE = 6


@dataclass(slots=True)
class Step:
    """One change to one path. All paths are absolute."""

    action: int
    path: bytes
    after: FileVersion
    before: FileVersion = NOTHING  # what the task found
    found: FileVersion = NOTHING  # what was there when the step was planned
    was_read: bool = False
    source: bytes = b""  # of a move
    source_version: FileVersion = NOTHING
    staged: bytes = b""  # the temporary name of the new file
    refusal: str = ""  # why the step may not change its path
    inline: bytes = b""
    blob: Blob | None = None


@dataclass(slots=True)
class ResultSteps:
    """A task's result, as the steps that apply it."""

    bag: str
    task: int
    run: bytes  # tells this run of the task from any other, also once a later bag has reused it
    succeeded: bool
    reused: bool = False
    is_private: bool = False  # it ran in a private directory, so it found none of the user's files
    is_output: bool = False  # its files are named by --output
    is_call: bool = False
    is_repeat: bool = False  # it has been applied here before
    steps: list[Step] = field(default_factory=list)


class Problem(NamedTuple):
    """A change that was not made as the task made it."""

    path: bytes
    reason: str
    aside: bytes = b""  # where the task's version is
    is_conflict: bool = True  # false for an expected problem, which does not cause exit status 1


def steps_of(result: Result, root: bytes, home: bytes) -> Iterator[Step]:
    """The steps, with paths in the bag's directory `home` moved to `root`. Raises StorageError."""
    for file in result.files:
        step = _step(file, _locate(file.path, root, home))
        if step.action != Action.DELETE:
            yield step
    written: set[bytes] = set()
    for change in result.changes:
        step = _changed(change, root, home)
        if step.action in (Action.WRITE, Action.MOVE):
            step.refusal = RANKS_CLASH if step.path in written else ""
            written.add(step.path)
        yield step


def _locate(path: bytes, root: bytes, home: bytes) -> bytes:
    if not path or b"\0" in path:
        raise StorageError(f"{os.fsdecode(path)!r} is not a path")
    if home and path.startswith(home + b"/"):
        path = path[len(home) :].lstrip(b"/")
    return b"/" + os.path.normpath(os.path.join(root, path)).lstrip(b"/")


def _step(file: File, path: bytes) -> Step:
    blob = file.blob if file.HasField("blob") else None
    # Results stored by older versions give no kind.
    kind = file.kind or (REGULAR if blob else DIRECTORY)
    inline = file.inline
    if blob:
        size_bytes, digest = blob.size_bytes, blob.digest
    elif kind == LINK or file.HasField("inline"):
        size_bytes, digest = len(inline), hashlib.sha256(inline).digest()
    else:
        size_bytes, digest = file.size_bytes, file.digest
    if kind == LINK and (not inline or b"\0" in inline):
        raise StorageError(f"the link {os.fsdecode(file.path)} has no valid target")
    mode = file.mode & (0o3777 if kind == DIRECTORY else 0o777)  # a file is never setuid or setgid
    action = Action.DELETE if kind == MISSING else Action.MAKE_DIRECTORY if kind == DIRECTORY else Action.WRITE
    return Step(action, path, FileVersion(kind, size_bytes, file.mtime_ns, mode, digest), inline=inline, blob=blob)


def _changed(change: Change, root: bytes, home: bytes) -> Step:
    step = _step(change.after, _locate(change.after.path, root, home))
    if step.path == root and step.after.kind != DIRECTORY:
        raise StorageError("it removed the bag's directory")
    step.before, step.was_read = FileVersion.of_file(change.before), change.was_read
    if step.action != Action.WRITE or step.after.kind != REGULAR:
        return step
    if change.moved_from:
        step.source, step.source_version = _locate(change.moved_from, root, home), FileVersion.of_file(change.source)
        step.action = Action.MOVE
        if step.source == step.path:
            step.action, step.source_version = Action.TOUCH, step.before
    elif change.appended:
        step.action = Action.APPEND
    return step


def pack(results: Iterable[ResultSteps]) -> bytes:
    """The journal's form of the results. Only appends keep their content; the other steps have staged files."""
    return marshal.dumps(
        [
            (
                (result.bag, result.task, result.run, result.succeeded, result.reused),
                (result.is_private, result.is_output, result.is_call, result.is_repeat),
                [_flatten(step) for step in result.steps],
            )
            for result in results
        ]
    )


def _flatten(step: Step) -> tuple[object, ...]:
    versions = tuple(step.after), tuple(step.before), tuple(step.found), tuple(step.source_version)
    inline = step.inline if step.action == Action.APPEND else b""
    return int(step.action), step.path, versions, step.was_read, step.source, step.staged, step.refusal, inline


def unpack(packed: bytes) -> list[ResultSteps]:
    results = []
    for fields, kinds, steps in marshal.loads(packed):
        results.append(result := ResultSteps(*fields, *kinds))
        for action, path, versions, was_read, source, staged, refusal, inline in steps:
            after, before, found, moved = (FileVersion(*version) for version in versions)
            result.steps.append(
                Step(action, path, after, before, found, was_read, source, moved, staged, refusal, inline)
            )
    return results
