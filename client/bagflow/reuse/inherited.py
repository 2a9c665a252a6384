"""The files that a task of a later step would see now, whether or not the earlier steps' files have come home."""

import contextlib
import functools
import os
import stat

from bagflow.inheriting.ancestry import Ancestry, version_here
from bagflow.inheriting.outputs import changes_at_home
from bagflow.planning.disk_map import DiskMap
from bagflow.results import journal
from bagflow.reuse.file_view import FileView, content_digest
from bagflow.transport.session import Session
from bagflow_common.files.inherited.declared import (
    inherited_matches,
    input_patterns,
    inputs_digest,
    is_link,
    through_links,
)
from bagflow_common.files.inherited.entries import (
    DIRECTORY,
    LINK,
    MISSING,
    REGULAR,
    Entry,
    HomeFile,
    Version,
)
from bagflow_common.files.inherited.journals import Unsettled, appended_runs, query, run_of
from bagflow_common.files.inherited.overlay import Overlay, absolute
from bagflow_common.files.paths import MAX_LINKS
from bagflow_proto.v1.bag_pb2 import BagSpec, Result, Task
from bagflow_proto.v1.client_pb2 import Row
from bagflow_proto.v1.inheritance_pb2 import Inheritance
from bagflow_proto.v1.probe_pb2 import Probe, Reading

_PATHS_REMEMBERED = 65_536
_TYPES = {REGULAR: stat.S_IFREG, DIRECTORY: stat.S_IFDIR}
# No task has seen this version, so a task that read the path runs again.
_UNKNOWN = Version(REGULAR, 0, 2**62, -2)


class InheritedFileView(FileView):
    """This machine's files, with the changes that they lack. `disk` has them as they are."""

    def __init__(self, disk: FileView, overlay: Overlay, inheritance: Inheritance) -> None:
        super().__init__(disk.directory, disk.since_unix_s)
        self.overlay = overlay
        self._disk = disk
        self._inheritance = inheritance
        self._resolve = functools.lru_cache(_PATHS_REMEMBERED)(self._resolve_anew)

    def _read(self, probe: Probe) -> Reading:
        folder, name = os.path.split(absolute(self.directory, probe.path))
        path = self._resolve(folder, 0) + b"/" + name
        if probe.kind != Probe.KIND_TARGET:
            path = self._resolve(path, 0) or b"/"
        entry, is_implied = self.overlay.get(path), self.overlay.is_implied(path.rstrip(b"/"))
        if probe.kind == Probe.KIND_NAMES:
            return Reading(is_found=True, data=b"\0".join(self._names(path)))
        if entry is None or not entry.is_pending or probe.kind == Probe.KIND_IS_SHARED:
            reading = Reading() if entry is None and self.overlay.covers(path) else self._disk.reading(probe, path)
            is_made = is_implied and probe.kind == Probe.KIND_STATUS and not reading.is_found
            return Reading(is_found=True, mode=stat.S_IFDIR | 0o755) if is_made else reading
        version = self._version(entry)
        if probe.kind == Probe.KIND_TARGET:
            return Reading(is_found=version.kind == LINK, data=version.target)
        if probe.kind == Probe.KIND_STATUS and version.kind != MISSING:
            mode, time_ns = _TYPES.get(version.kind, stat.S_IFIFO) | version.mode, version.mtime_ns
            return Reading(is_found=True, mode=mode, size_bytes=version.size_bytes, mtime_ns=time_ns, ctime_ns=time_ns)
        return Reading(data=entry.digest if probe.kind == Probe.KIND_DIGEST and not entry.clash else b"")

    def _resolve_anew(self, path: bytes, links: int) -> bytes:
        """The root is b""."""
        folder, _, name = path.rstrip(b"/").rpartition(b"/")
        if not name:
            return b""
        folder = self._resolve(folder, links)
        entry = self.overlay.get(path := folder + b"/" + name)
        target = entry.version.target if entry else self._disk.target(path)
        return self._resolve(absolute(folder + b"/", target), links + 1) if target and links < MAX_LINKS else path

    def _names(self, directory: bytes) -> set[bytes]:
        names, prefix = set(self._disk.names(directory)), os.path.join(directory, b"")
        for name in self.overlay.names_in(directory.rstrip(b"/")):
            if (entry := self.overlay.get(prefix + name)) and entry.is_pending:
                (names.discard if entry.version.kind == MISSING and not entry.clash else names.add)(name)
            elif not entry and self.overlay.is_implied(prefix + name):
                names.add(name)
        return names

    def _version(self, entry: Entry) -> Version:
        if entry.clash or not entry.places:
            return _UNKNOWN if entry.clash else entry.version
        try:
            runs = {place.path: appended_runs(self._inheritance, place.path) for place in entry.places}
        except Unsettled:
            return _UNKNOWN
        home = {place.path: HomeFile(version_here(place.path), runs.get(place.path, ())) for place in entry.places}
        composition = entry.compose(home)
        return composition.version if composition else _UNKNOWN


class EarlierSteps:
    """What the steps before a named bag have done so far. `read` makes an instance. Other methods may block."""

    def __init__(self, spec: BagSpec, ancestry: Ancestry) -> None:
        self._spec = spec
        self._ancestry = ancestry
        self._ancestors = ancestry.ancestors
        self._common = Overlay(self._ancestors)
        self._common_end_unix_s = 0.0
        self._rows = DiskMap()  # of the ancestors that tasks follow one by one
        self._outputs = DiskMap()
        self._common_view = functools.cache(lambda disk: InheritedFileView(disk, self._common, ancestry.inheritance))

    @classmethod
    async def read(cls, session: Session, spec: BagSpec) -> "EarlierSteps":
        ancestry = await Ancestry.find(session, spec)
        steps = cls(spec, ancestry)
        async for index, rows in ancestry.successes():
            for row, is_at_home in rows:
                steps._note(index, row, is_at_home)
        return steps

    def have_written(self, path: bytes) -> bool:
        return self._outputs.get(absolute(self._spec.command.directory.path, path)) is not None

    def before(self, task: int) -> tuple[Overlay, float] | None:
        """The changes that the home lacks, and when the last ancestor ended. None if one has yet to succeed."""
        overlay, end_unix_s = Overlay(self._ancestors, self._common), self._common_end_unix_s
        for index, ancestor in enumerate(self._ancestors):
            if ancestor.each and (packed := self._rows.get(b"%d %d" % (index, task))) is not None:
                row = Row.FromString(packed[1:])
                end_unix_s = max(end_unix_s, row.result.started_unix_s + row.result.seconds)
                if not packed[0]:
                    overlay.add(index, row)
            elif not self._ancestry.have_succeeded[index]:
                return None
        return overlay, end_unix_s

    def view(self, disk: FileView, overlay: Overlay) -> FileView:
        if overlay.entries:
            return InheritedFileView(disk, overlay, self._ancestry.inheritance)
        return self._common_view(disk) if self._common.entries else disk

    def lost_append(self, result: Result, overlay: Overlay, disk: FileView) -> bytes | None:
        """A file to which the result was appended once, and that an earlier step is about to make anew."""
        for change in changes_at_home(result):
            entry = overlay.get(absolute(disk.directory, change.after.path)) if change.appended else None
            is_remade = entry and entry.is_pending and not (len(entry.places) == 1 and disk.status(change.after.path))
            if is_remade and (not result.changes or run_of(result) in self._applied_runs):
                return change.after.path
        return None

    def inputs_digest(self, task: Task, overlay: Overlay) -> bytes | None:
        """As the task's agent would find it. None if that takes more than the results say."""
        command, directory = self._spec.command, self._spec.command.directory.path
        files = [*command.inputs, *task.inputs, command.program]
        overlay = through_links(overlay, directory, files)
        submitted = [file for file in files if content_digest(file) and not is_link(file)]
        digests = {it.path: content_digest(it) for it in submitted if not overlay.covers(absolute(directory, it.path))}
        paths = [
            path for each in input_patterns(self._spec, task) for path in inherited_matches(overlay, directory, each)
        ]
        if program := self._spec.inheritance.program:
            paths.append(absolute(directory, program))
        for path in paths:
            entry = overlay.get(path)
            if entry and entry.version.kind not in (DIRECTORY, MISSING):
                if not entry.digest or entry.clash:
                    return None
                digests[os.path.relpath(path, directory)] = entry.digest
        return inputs_digest(digests)

    @functools.cached_property
    def _applied_runs(self) -> set[bytes]:
        path = os.fsencode(journal.path_of(self._spec, os.path.realpath(self._spec.command.directory.path)))
        with contextlib.suppress(Unsettled):
            return {run for (run,) in query(path, "SELECT run FROM applied")}
        return set()

    def _note(self, index: int, row: Row, is_at_home: bool) -> None:
        ancestor, result = self._ancestors[index], row.result
        for change in changes_at_home(result):
            self._outputs.put(absolute(ancestor.directory, change.after.path), b"")
        if ancestor.each:
            for part in (result, *result.ranks):
                part.footprint.ClearField("read")
            self._rows.put(b"%d %d" % (index, result.task), bytes([is_at_home]) + row.SerializeToString())
            return
        self._common_end_unix_s = max(self._common_end_unix_s, result.started_unix_s + result.seconds)
        if not is_at_home:
            self._common.add(index, row)
