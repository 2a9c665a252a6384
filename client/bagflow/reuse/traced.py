"""Whether a success still holds, by what its task read and wrote."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from bagflow.reuse.earlier_bags import changes_of, footprints_of
from bagflow.reuse.file_view import FileView, kind_of
from bagflow.reuse.imports import ImportCheck
from bagflow_proto.v1.bag_pb2 import Change, File, Footprint, Result
from bagflow_proto.v1.probe_pb2 import Reading

_COMMONS_REMEMBERED = 64
_LISTINGS_REMEMBERED = 256

# Whether another task that also writes a path left it with this status.
LeftByOther = Callable[[bytes, Reading | None], bool]


class EarlierWork(Protocol):
    """What the check must know of all the earlier tasks that did the same work."""

    def is_output(self, path: bytes) -> bool: ...

    def common(self, digest: bytes) -> Footprint: ...


class _Findings(NamedTuple):
    """How a set of reads compares with the present files. Tasks that share the reads share these findings."""

    changed: list[File]
    listings: dict[tuple[bytes, bool], list[bytes]]  # by path and `implied`; a listing may come in parts
    modules: list[bytes]  # the Python files
    present: frozenset[bytes]  # the regular files


class TracedCheck:
    """Compares the footprints of successes with one machine's files."""

    def __init__(self, earlier: EarlierWork, view: FileView, remade: dict[bytes, bool] | None = None) -> None:
        """Checks that look at one machine in different ways share `remade`."""
        self._earlier = earlier
        self._view = view
        self._imports = ImportCheck(view)
        # The paths that this bag will write again, and whether from scratch.
        self._remade = {} if remade is None else remade
        self._examine_common = functools.lru_cache(_COMMONS_REMEMBERED)(
            lambda digest: self._examine(earlier.common(digest).read)
        )
        self._foreign_names = functools.lru_cache(_LISTINGS_REMEMBERED)(self._find_foreign_names)

    def changed_path(self, result: Result, values: Sequence[bytes], left_by_other: LeftByOther) -> bytes | None:
        """The first path that is not as the success needs it."""
        changes = list(changes_of(result))
        own = {path for change in changes for path in (change.after.path, change.moved_from) if path}
        for footprint in footprints_of(result):
            for path in self._changed_reads(footprint, values):
                if path not in own and self._is_ours(path, footprint, result):
                    return path
        for part in (result, *result.ranks):
            for change in part.changes:
                if not (self._is_in_place(change, left_by_other) or self._can_be_put_back(change)):
                    return change.after.path
            for change in part.footprint.written:
                path = change.after.path
                if not self._is_in_place(change, left_by_other) and self._is_ours(path, part.footprint, result):
                    return path
        return next((each.after.path for each in changes if each.was_read and self._remade.get(each.after.path)), None)

    def changed_content(self, result: Result) -> Iterator[bytes]:
        """The regular files that the task only read, and that are now different."""
        own = {path for change in changes_of(result) for path in (change.after.path, change.moved_from)}
        for footprint in footprints_of(result):
            for findings in self._findings(footprint):
                for file in findings.changed:
                    is_input = kind_of(file) == File.KIND_REGULAR and file.path not in own
                    if is_input and self._is_ours(file.path, footprint, result):
                        yield file.path

    def expect_rewrite(self, result: Result) -> None:
        """The result's task runs again, so later tasks that read its outputs must run again too."""
        for change in changes_of(result):
            if not change.appended and kind_of(change.after) == File.KIND_REGULAR:
                self._remade[change.after.path] = not change.was_read

    def _findings(self, footprint: Footprint) -> list[_Findings]:
        common = [self._examine_common(footprint.common.digest)] if footprint.HasField("common") else []
        return [self._examine(footprint.read), *common]

    def _examine(self, files: Iterable[File]) -> _Findings:
        changed, listings, present = [], defaultdict(list), []
        for file in files:
            kind = kind_of(file)
            if kind == File.KIND_REGULAR:
                present.append(file.path)
            if not self._view.has(file):
                # Tasks look for what the bag itself goes on to make, such as a folder for all their outputs.
                if kind != File.KIND_MISSING or not self._earlier.is_output(file.path):
                    changed.append(file)
            elif kind == File.KIND_DIRECTORY and file.HasField("inline"):
                listings[file.path, file.implied].append(file.inline)
        modules = [path for path in present if path.endswith((b".py", b".so"))]
        return _Findings(changed, listings, modules, frozenset(present))

    def _changed_reads(self, footprint: Footprint, values: Sequence[bytes]) -> Iterator[bytes]:
        all_findings = self._findings(footprint)
        listings: dict[tuple[bytes, bool], list[bytes]] = defaultdict(list)
        for findings in all_findings:
            yield from (file.path for file in findings.changed)
            if self._remade:
                yield from sorted(self._remade.keys() & findings.present)
            for key, parts in findings.listings.items():
                listings[key] += parts
        for (directory, is_for_import), parts in listings.items():
            if not is_for_import:
                yield from self._foreign_names(directory, *parts)
                continue
            for path in self._imports.new_modules(directory, *parts):
                modules = (module for findings in all_findings for module in findings.modules)
                if not self._earlier.is_output(path) and self._imports.would_import(path, modules, values):
                    yield path

    def _find_foreign_names(self, directory: bytes, *parts: bytes) -> list[bytes]:
        """What has come or gone since a task listed the directory, other than by the bag's own doing."""
        seen = {name for part in parts if part for name in part.split(b"\0")}
        names = (name for name in sorted(seen ^ self._view.names(directory)) if name != b"__pycache__")
        paths = (os.path.normpath(os.path.join(directory, name)) for name in names)
        return [path for path in paths if not self._earlier.is_output(path)]

    def _is_in_place(self, change: Change, left_by_other: LeftByOther) -> bool:
        after, view = change.after, self._view
        status = view.status(after.path)
        if change.appended and after.HasField("inline"):
            return view.has_lines(after.path, after.inline)
        if change.appended and after.HasField("blob"):
            return status is not None and status.size_bytes >= after.blob.size_bytes
        if change.appended:
            return after.digest == view.tail_digest(after.path, after.size_bytes)
        return view.has(after) or left_by_other(after.path, status)

    def _can_be_put_back(self, change: Change) -> bool:
        """A change from a mirror is stored with its result, but must not replace a file that the user made since."""
        if change.moved_from and not self._view.has(_at(change.moved_from, change.source)):
            return False
        path = change.after.path
        if change.HasField("before") and self._view.has(_at(path, change.before)):
            return True
        return (change.appended or not change.was_read) and not (self._view.status(path) or self._view.target(path))

    def _is_ours(self, path: bytes, footprint: Footprint, result: Result) -> bool:
        """Whether the task saw this machine's file. Another machine that shares the directory has disks of its own."""
        if footprint.host in ("", self._view.host):
            return True
        status = self._view.status(path)
        return bool(status and status.mtime_ns / 1e9 > result.started_unix_s) or self._view.is_shared(path)


def _at(path: bytes, version: File) -> File:
    file = File()
    file.CopyFrom(version)
    file.path = path
    return file
