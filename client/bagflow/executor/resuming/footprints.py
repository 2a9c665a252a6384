"""Sorts the files that a call used into its own and its worker's, and compares them with the present files.

The rules of the comparison are those for commands.
"""

import functools
from collections.abc import Callable, Collection, Iterable, MutableMapping
from typing import NamedTuple, TypeVar

import cachetools

from bagflow.executor.resuming.store import CallStore, SavedCall
from bagflow.reuse.file_view import FileView, changed_unix_s, content_digest, kind_of, size_of
from bagflow.reuse.traced import TracedCheck
from bagflow_common.call_usage import KEEPS_ALL, KEEPS_UNOPENED, Trailer
from bagflow_common.files.digests import MAX_DIGESTED_BYTES
from bagflow_common.files.imports import is_installed
from bagflow_proto.v1.bag_pb2 import Change, Directory, File, Footprint, Result
from bagflow_proto.v1.probe_pb2 import Probe, Reading

T = TypeVar("T")
# By a path and its status.
Memory = MutableMapping[tuple[bytes, bytes], T]

_DIGESTS_REMEMBERED = 4096
_LOGS_REMEMBERED = 4
# An agent's clock, which gave a call's start, may be ahead of the clock that gave a file's time.
_CLOCK_SLACK_S = 3600.0


class SortedFiles(NamedTuple):
    """What one result tells of files."""

    own: Footprint
    lasting: Footprint  # the reads that the worker's later calls may depend on too
    native: Footprint  # the other files that were read, though no Python code opened them


def sort_files(trailer: Trailer, changes: Iterable[Change], modules_as_data: Collection[bytes]) -> SortedFiles:
    """`modules_as_data` are the paths of imported modules that the client cannot find by their names."""
    usage = trailer.usage
    own = Footprint(**usage.own) if usage and usage.own else Footprint.FromString(trailer.mirror_footprint)
    earlier = [Footprint(**fields) for fields, _ in usage.earlier] if usage else []
    started_processes = [usage.has_started_process, *(each for _, each in usage.earlier)] if usage else [False]
    retained = {*usage.retained, *modules_as_data} if usage else set()
    opened = usage.opened if usage else set()
    for footprint, has_started_process in zip((own, *earlier), started_processes, strict=True):
        if not has_started_process:  # to another process, the user's modules are files like any other
            reads = [file for file in footprint.read if _is_data(file) or file.path in retained or file.path in opened]
            footprint.ClearField("read")
            footprint.read.extend(reads)
    own.written.extend(map(_without_content, changes))
    lasting = Footprint(host=earlier[0].host if earlier else own.host)
    lasting.read.extend(file for footprint in earlier for file in footprint.read)
    keeps = usage.keeps if usage else 0
    for file in own.read:
        if keeps == KEEPS_ALL or file.path in retained or (keeps == KEEPS_UNOPENED and file.path not in opened):
            lasting.read.append(file)
    # What a worker made as it started is no input, such as a log or a folder that was missing at first.
    made = {change.after.path for footprint in (own, *earlier) for change in footprint.written}
    kept = [file for file in lasting.read if file.path not in made]
    explained = made | opened | retained
    native = [file for file in own.read if file.path not in explained and _has_content(file)]
    return SortedFiles(own, Footprint(host=lasting.host, read=kept), Footprint(host=own.host, read=native))


def _has_content(file: File) -> bool:
    """Whether the file may have been read, and not only looked at."""
    return kind_of(file) == File.KIND_REGULAR and bool(content_digest(file) or size_of(file) > MAX_DIGESTED_BYTES)


def _is_data(file: File) -> bool:
    """Modules and packages are compared as code, so that an edited comment runs nothing again."""
    return not (file.implied or file.path.endswith((b".py", b".pyc")) or is_installed(file.path))


def _without_content(change: Change) -> Change:
    """A change from a mirror, as it would have been noted in a shared directory."""
    after = File()
    after.CopyFrom(change.after)
    if kind_of(after) == File.KIND_REGULAR and not change.appended:
        after.kind, after.size_bytes, after.digest = File.KIND_REGULAR, size_of(after), content_digest(after)
        after.ClearField("inline")
        after.ClearField("blob")
    return Change(after=after, appended=change.appended, was_read=change.was_read, moved_from=change.moved_from)


class CallFilesCheck:
    """Remembers which files calls wrote, and tells whether a saved call's files are as it needs them."""

    def __init__(self, store: CallStore, directory: Directory) -> None:
        """The path of `directory` is set with the first call."""
        self._store = store
        self._directory = directory
        self._digests: Memory[Reading] = cachetools.LRUCache(_DIGESTS_REMEMBERED)
        self._logs: Memory[frozenset[int]] = cachetools.LRUCache(_LOGS_REMEMBERED)

    def note_outputs(self, writers: Iterable[tuple[bytes, Footprint, float]], now_unix_s: float) -> None:
        """Within a transaction. Each writer is a call's code, its footprint and the time of its `submit`.

        A file is shared if calls update it in turn, or overwrite it at the same time. Otherwise the script may read it
        after each call, and so needs each call's own version.
        """
        outputs, versions = [], []
        for code, footprint, submitted_unix_s in writers:
            for change in footprint.written:
                after = change.after
                outputs.append((code, after.path, now_unix_s, 0.0 if change.was_read else submitted_unix_s, False))
                if not change.appended:
                    versions.append((code, after.path, self._store.run, size_of(after), after.mtime_ns))
        self._store.insert(
            "INSERT INTO outputs",
            outputs,
            "ON CONFLICT (code, path) DO UPDATE SET is_shared = is_shared OR saved_unix_s > excluded.since_unix_s,"
            " saved_unix_s = excluded.saved_unix_s",
        )
        self._store.insert("INSERT OR IGNORE INTO versions", versions)

    def changed_path(self, call: SavedCall, details: Result) -> bytes | None:
        """The first path in `details` that is not as the call needs it. The script may have changed any since."""
        view = _PresentFiles(self._directory.path, details.started_unix_s - _CLOCK_SLACK_S, self._digests, self._logs)
        check = TracedCheck(_SameCode(self._store, call.code), view)
        return check.changed_path(details, (), functools.partial(self._was_left_by_other, call))

    def _was_left_by_other(self, call: SavedCall, path: bytes, status: Reading | None) -> bool:
        query, version = self._store.query, (status.size_bytes, status.mtime_ns) if status else (0, 0)
        if not query("SELECT 1 FROM outputs WHERE code = ? AND path = ? AND is_shared", call.code, path):
            return False
        is_known = query(
            "SELECT 1 FROM versions WHERE (code, path, run, size_bytes, mtime_ns) = (?, ?, ?, ?, ?)",
            *(call.code, path, call.run, *version),
        )
        # The last writer in a run that was killed may have left no result.
        was_in_killed_run = status and query(
            "SELECT 1 FROM runs WHERE id = ? AND NOT has_ended AND ? BETWEEN began_unix_s AND active_until_unix_s",
            *(call.run, changed_unix_s(status)),
        )
        if is_known or was_in_killed_run:
            query("INSERT OR IGNORE INTO versions VALUES (?, ?, ?, ?, ?)", call.code, path, self._store.run, *version)
        return bool(is_known or was_in_killed_run)


class _SameCode:
    """The saved calls of one function, which count as one bag's tasks do."""

    def __init__(self, store: CallStore, code: bytes) -> None:
        self._store = store
        self._code = code

    def is_output(self, path: bytes) -> bool:
        return bool(self._store.query("SELECT 1 FROM outputs WHERE code = ? AND path = ?", self._code, path))

    def common(self, digest: bytes) -> Footprint:
        raise LookupError("the footprints of calls share no reads")


class _PresentFiles(FileView):
    """A view for one check. What it learns of a file's content holds for as long as the file's status is the same."""

    def __init__(self, directory: bytes, since_unix_s: float, digests: Memory[Reading], logs: Memory[frozenset[int]]):
        super().__init__(directory, since_unix_s)
        self._digests = digests
        self._logs = logs

    def _read(self, probe: Probe) -> Reading:
        read = functools.partial(super()._read, probe)
        return self._recall(self._digests, probe.path, read) if probe.kind == Probe.KIND_DIGEST else read()

    def _hash_lines(self, path: bytes) -> frozenset[int]:
        return self._recall(self._logs, path, functools.partial(super()._hash_lines, path))

    def _recall(self, memory: Memory[T], path: bytes, read: Callable[[], T]) -> T:
        version = path, (self.status(path) or Reading()).SerializeToString()
        if version not in memory:
            memory[version] = read()
        return memory[version]
