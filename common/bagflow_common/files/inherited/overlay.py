"""The changes of a task's ancestors, laid over its home. Paths are absolute, as at home."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence

from pyroaring import BitMap

from bagflow_common.files.inherited.entries import (
    DIRECTORY,
    LINK,
    MISSING,
    NOTHING,
    REGULAR,
    Arrivals,
    Entry,
    Piece,
    Place,
    Version,
)
from bagflow_common.files.inherited.fingerprints import changes_fingerprint
from bagflow_common.files.inherited.journals import run_of
from bagflow_common.files.paths import lineage, parent_of, shown
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Change, File, Result
from bagflow_proto.v1.client_pb2 import Row
from bagflow_proto.v1.inheritance_pb2 import Ancestor, InheritedResults

_INLINE_BYTES = 32 * MIB  # past this, a small file's row is read again when a task opens the file


def wrote_in_place(ancestor: Ancestor, result: Result) -> bool:
    """Whether the task may have changed the home itself, in a directory that its agent shares."""
    return not (ancestor.is_private or all(part.is_isolated for part in result.ranks or [result]))


def stored_files(row: Row) -> Iterator[File]:
    """All that the row may hold the content of."""
    result = row.result
    yield from (change.after for change in result.changes)
    yield from result.files
    yield from (change.after for part in (result, *result.ranks) for change in part.footprint.written)
    yield from row.task.inputs


def absolute(directory: bytes, path: bytes) -> bytes:
    return b"/" + os.path.normpath(os.path.join(directory, path)).lstrip(b"/")


class Overlay:
    """What some tasks changed, on top of what those `below` changed. Add each task after its own ancestors."""

    def __init__(self, ancestors: Sequence[Ancestor], below: "Overlay | None" = None) -> None:
        self.below = below
        self.entries: dict[bytes, Entry] = {}
        # By directory, with the root as b"": the names that have entries, or lead to some.
        self.names: dict[bytes, dict[bytes, None]] = {}
        self.implied: set[bytes] = set()  # the directories that must be there, since something in them is
        self.pending: set[bytes] = set()  # the paths that the home may lack a change at or below
        self.is_untraced = False  # some task changed the home in ways that nobody recorded
        self._ancestors = ancestors
        self._follows: dict[int, BitMap] = {}
        self._added: dict[str, tuple[BitMap, int]] = {}  # by bag: its tasks, and their changes' fingerprint
        self._room_bytes = _INLINE_BYTES
        self._arrivals: Arrivals = below._arrivals if below else {}

    def extend_to(self, ancestors: Sequence[Ancestor]) -> None:
        """Become the overlay of a later step, whose list starts with the present one."""
        self._ancestors = ancestors

    def get(self, path: bytes) -> Entry | None:
        return self.entries.get(path) or (self.below.get(path) if self.below else None)

    def layers(self) -> list["Overlay"]:
        return [self, *self.below.layers()] if self.below else [self]

    def is_implied(self, path: bytes) -> bool:
        return any(path in layer.implied for layer in self.layers())

    def is_pending(self, path: bytes = b"") -> bool:
        """Whether the home may lack a change at or below the path, or anywhere."""
        return any(path.rstrip(b"/") in layer.pending for layer in self.layers())

    def names_in(self, directory: bytes) -> list[bytes]:
        return list(dict.fromkeys(name for layer in self.layers() for name in layer.names.get(directory, ())))

    def covers(self, path: bytes) -> bool:
        """Whether the home's file at the path no longer counts."""
        entries = (self.get(each) for each in lineage(parent_of(path)))
        return self.get(path) is not None or any(entry and entry.version.kind != DIRECTORY for entry in entries)

    def results_of(self, bag: str) -> list[InheritedResults]:
        """Those that have been added, here and below."""
        added = (layer._added[bag] for layer in self.layers() if bag in layer._added)
        return [InheritedResults(bag=bag, tasks=pack(tasks), fingerprint=fingerprint) for tasks, fingerprint in added]

    def add(self, index: int, row: Row) -> None:
        """Add a success of the ancestor at that place in the list."""
        ancestor, result = self._ancestors[index], row.result
        writer, directory = (index, result.task), ancestor.directory
        tasks, fingerprint = self._added.get(ancestor.bag) or (BitMap(), 0)
        if result.task not in tasks:
            tasks.add(result.task)
            self._added[ancestor.bag] = tasks, fingerprint ^ changes_fingerprint(result)
        if wrote_in_place(ancestor, result):
            for part in result.ranks or [result]:
                self.is_untraced |= not (part.is_isolated or part.HasField("footprint"))
                for change in part.footprint.written:
                    self._add_in_place(absolute(directory, change.real_path or change.after.path), change, writer)
        # The sources of renames are as they were before the task, so nothing is put until all are found.
        found = [(_output_path(ancestor, file.path), self._written(file, writer)) for file in result.files]
        appends = []
        for change in result.changes:
            path = absolute(directory, change.after.path)
            if change.appended:
                appends.append((path, change))
            elif change.moved_from:
                found.append((path, self._moved(path, change, writer, row)))
            else:
                found.append((path, self._written(change.after, writer, Version.of(change.before))))
        for path, entry in found:
            self._replace(path, entry)
        for path, change in appends:
            self._append(path, change, writer, run_of(result))

    def with_aliases(self, real_paths: Mapping[bytes, bytes]) -> "Overlay":
        """An overlay that shows at each path what this one has at and below the path to which it leads."""
        aliased = Overlay(self._ancestors, self)
        waiting = list(real_paths.items())
        while waiting:
            path, real_path = waiting.pop()
            if entry := self.get(real_path):
                aliased._put(path, entry)
            waiting += ((path + b"/" + name, real_path + b"/" + name) for name in self.names_in(real_path))
        return aliased

    def _piece(self, file: File, writer: tuple[int, int], run: bytes = b"") -> Piece:
        bag, task = self._ancestors[writer[0]].bag, writer[1]
        if file.HasField("blob"):
            return Piece(bag, task, file.blob.size_bytes, file.blob.digest, True, None, run)
        inline = file.inline
        self._room_bytes -= len(inline)
        is_kept = file.HasField("inline") and (self._room_bytes >= 0 or not inline)
        digest = file.digest if file.digest and not run else hashlib.sha256(inline).digest()
        return Piece(bag, task, file.size_bytes or len(inline), digest, False, inline if is_kept else None, run)

    def _written(self, file: File, writer: tuple[int, int], before: Version = NOTHING) -> Entry:
        entry = Entry(Version.of(file), writer, before)
        if entry.version.kind == REGULAR:
            entry.piece = self._piece(file, writer)
            entry.digest = entry.piece.digest
        return entry

    def _moved(self, path: bytes, change: Change, writer: tuple[int, int], row: Row) -> Entry:
        directory, inputs = self._ancestors[writer[0]].directory, row.task.inputs
        origin, source = absolute(directory, change.moved_from), Version.of(change.source)
        entry = Entry(Version.of(change.after), writer, Version.of(change.before), source=source)
        old = self.get(origin)
        if old and old.version.kind == REGULAR and (old.needs_home or old.appends or _has_content_of(old, source)):
            entry.piece, entry.places, entry.digest, entry.clash = old.piece, old.places, old.digest, old.clash
            entry.appends, entry.is_in_place = old.appends and list(old.appends), old.is_in_place
            if not old.is_exact and not old.appends:
                entry.places = (Place(origin, source),)
        elif sent := [it for it in inputs if absolute(directory, it.path) == origin and Version.of(it).is_same(source)]:
            entry.piece = self._piece(sent[0], writer)
            entry.digest = entry.piece.digest
        else:
            entry.places = (Place(origin, source),)
        if entry.places:
            entry.places += (Place(path, entry.version, len(entry.appends or ())),)
            entry.arrivals = self._arrivals
        key = path, entry.version.size_bytes, entry.version.mtime_ns
        self._arrivals.setdefault(key, {})[run_of(row.result)] = entry.places[0].path if entry.places else origin
        return entry

    def _append(self, path: bytes, change: Change, writer: tuple[int, int], run: bytes) -> None:
        piece, before, after = self._piece(change.after, writer, run), Version.of(change.before), change.after
        old = self.get(path)
        if old is None or (old.version.kind == REGULAR and old.piece and not old.is_pending):
            start = old.version if old else before
            entry = Entry(start, writer, before, places=(Place(path, before),), is_in_place=old is not None)
        elif old.version.kind != REGULAR:
            entry = Entry(NOTHING, writer, before)
        elif path in self.entries:
            entry = old
        else:
            entry = dataclasses.replace(old, appends=list(old.appends or ()))
        if len(entry.places) == 1 and _rank(before) < _rank(entry.places[0].version):
            # The smallest version that any of the tasks found is one that has none of their appends.
            entry.places = (Place(path, before),)
        if entry.appends is None:
            entry.appends = []
        entry.appends.append(piece)
        size_bytes, mtime_ns = entry.version.size_bytes + piece.size_bytes, max(entry.version.mtime_ns, after.mtime_ns)
        entry.version = Version(REGULAR, after.mode, size_bytes, mtime_ns)
        entry.digest, entry.is_pending = b"", True
        self._put(path, entry)

    def _add_in_place(self, path: bytes, change: Change, writer: tuple[int, int]) -> None:
        after, old = change.after, self.get(path)
        self.is_untraced |= bool(change.moved_from)  # a directory, of whose content there is no record
        entry = Entry(Version.of(after), writer, is_pending=False, is_in_place=True)
        if entry.version.kind == DIRECTORY:
            entry.version = entry.version._replace(mode=after.mode or 0o755)
        elif entry.version.kind == REGULAR and (after.HasField("blob") or after.HasField("inline")):
            entry.piece = self._piece(after, writer)
            entry.digest = entry.piece.digest
        elif entry.version.kind == REGULAR:
            entry.places, entry.digest = (Place(path, entry.version),), b"" if change.appended else after.digest
        if old and old.is_pending and change.appended:
            entry = dataclasses.replace(old, appends=list(old.appends or ()), is_in_place=True)
            if len(old.places) != 1:
                entry.clash = entry.clash or self._clash(path, old.writer, writer)
            self._put(path, entry)
        elif old and not old.is_pending and not self._comes_after(writer, old.writer) and not _are_alike(old, entry):
            entry.piece, entry.places, entry.digest, entry.is_exact = None, (Place(path, NOTHING),), b"", False
            self._put(path, entry)
        else:
            self._replace(path, entry)

    def _replace(self, path: bytes, entry: Entry) -> None:
        old = self.get(path)
        if old and not self._comes_after(entry.writer, old.writer):
            if old.before.kind != MISSING and old.before.is_same(entry.version) and not _are_alike(old, entry):
                return  # the other task found this one's version
            has_found = entry.before.kind != MISSING and entry.before.is_same(old.version)
            is_rival = not (has_found or old.appends or _are_alike(old, entry))
            entry.clash = entry.clash or old.clash or (self._clash(path, old.writer, entry.writer) if is_rival else "")
        self._put(path, entry)

    def _put(self, path: bytes, entry: Entry) -> None:
        self.entries[path] = entry
        is_there = entry.version.kind != MISSING or bool(entry.clash)
        for each in lineage(path):
            directory, _, name = each.rpartition(b"/")
            is_known = directory in self.implied and (directory in self.pending or not entry.is_pending)
            self.names.setdefault(directory, {})[name] = None
            if is_there:
                self.implied.add(directory)
            if entry.is_pending:
                self.pending.update((each, directory))
            if is_known:
                break

    def _comes_after(self, writer: tuple[int, int], earlier: tuple[int, int]) -> bool:
        if writer[0] not in self._follows:
            self._follows[writer[0]] = unpack(self._ancestors[writer[0]].follows)
        return earlier[0] in self._follows[writer[0]]

    def _clash(self, path: bytes, *writers: tuple[int, int]) -> str:
        one, other = (f"task {task} of {self._ancestors[index].label}" for index, task in writers)
        return f"{one} and {other} wrote {shown(path)} differently, and neither comes after the other"


def _output_path(ancestor: Ancestor, path: bytes) -> bytes:
    for link in ancestor.links:
        if path.startswith(link.path + b"/"):
            return absolute(link.real_path, path[len(link.path) + 1 :])
    return absolute(ancestor.directory, path)


def _has_content_of(entry: Entry, version: Version) -> bool:
    """Another task may have set the file's time, which changes its version and not its content."""
    return entry.version.is_same(version) or entry.source.is_same(version)


def _rank(version: Version) -> tuple[int, int]:
    return version.size_bytes, version.kind != MISSING


def _are_alike(one: Entry, other: Entry) -> bool:
    if one.version.kind != other.version.kind or one.version.kind == LINK:
        return one.version.is_same(other.version)
    if one.version.kind != REGULAR or (one.digest and one.digest == other.digest):
        return True
    return bool(one.places and other.places) and one.places[0] == other.places[0] and one.is_exact
