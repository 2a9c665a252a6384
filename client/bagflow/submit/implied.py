"""Adds to a bag and its tasks the files that their words name. Everything here blocks."""

import os
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from dataclasses import dataclass
from typing import Protocol

from cachetools import LRUCache

from bagflow.submit.named_paths import NamedPath, PathFinder
from bagflow.submit.snapshot import SnapshotNeeds
from bagflow.transport.uploads import Upload
from bagflow_common.files.access import may_be_closed
from bagflow_common.files.disk import HomeDisk
from bagflow_common.files.paths import is_within, shown
from bagflow_proto.limits import KIB, MAX_SPEC_BYTES, MAX_TASK_BYTES
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory, File, Task

# What a spec or one task carries at most. The rest goes in the snapshot.
_CARRIED_BYTES = 256 * KIB
_ENTRY_BYTES = 128
_MAX_OUTSIDE = 64
# Past this many tasks, a small file travels as a blob, which each agent fetches once.
_INLINE_REPEATS = 4
_FILES_REMEMBERED = 2048


class MeshView(Protocol):
    """What is known of the mesh: which directories some agent lacks, and how much room there is."""

    room_bytes: int  # for what is sent ahead

    def lacks(self, directory: Directory) -> bool: ...


@dataclass(slots=True)
class _Read:
    """A named file that has been read, kept for the next task that names it."""

    file: File
    upload: Upload | None
    uses: int = 0


class ImpliedInputs:
    """Attaches named files to tasks, and notes what the snapshot must carry instead."""

    def __init__(self, spec: BagSpec, mesh: MeshView, warn: Callable[[str], None]) -> None:
        self.needs = SnapshotNeeds()
        self.disk = HomeDisk(spec)
        self._spec = spec
        self._mesh = mesh
        self._warn = warn
        self.paths = PathFinder(spec)
        self._lacks_directory = mesh.lacks(spec.command.directory)
        self._prefix = os.path.join(self.disk.directory, b"")
        self._common: set[bytes] = set()
        self._common_outside: dict[bytes, Directory] = {}
        self._read: LRUCache[bytes, _Read] = LRUCache(_FILES_REMEMBERED)

    def attach_common(self) -> list[Upload]:
        self._spec.command.is_lacked = self._lacks_directory
        named = self.paths.of_every_task
        room_bytes = min(_CARRIED_BYTES, MAX_SPEC_BYTES - self._spec.ByteSize())
        uploads = self._attach(named, self._spec.command.inputs, room_bytes)
        self._common = {it.path for it in named if it.status}
        self._common_outside = {it.directory: it.outside for it in named if it.outside}
        return uploads

    def attach(self, task: Task) -> list[Upload]:
        number, values = task.number, task.values
        can_skip = not self._lacks_directory and self.paths.stays_inside(number, values)
        named = [] if can_skip else self.paths.of_task(number, values)
        if outside := self._common_outside | {it.directory: it.outside for it in named if it.outside}:
            # When there are too many directories, keep those that some agent lacks.
            task.outside.extend(sorted(outside.values(), key=self._mesh.lacks, reverse=True)[:_MAX_OUTSIDE])
        if not (own := [it for it in named if it.path not in self._common]):
            return []
        return self._attach(own, task.inputs, min(_CARRIED_BYTES, MAX_TASK_BYTES - task.ByteSize()))

    def include(self, all_named: Iterable[NamedPath]) -> None:
        """Have the snapshot carry these paths."""
        for named in all_named:
            if self._is_lacked(named):
                self._need_way_to(named)
                if named.status is not None:
                    self.needs.send(named.path)

    def include_outputs(self, paths: Mapping[bytes, bool], stored: dict[bytes, File]) -> None:
        """Have the snapshot carry these files of earlier steps. The mesh has those in `stored`.

        A hidden or ignored one goes only if `paths` says that it may.
        """
        self.needs.stored |= stored
        for path, may_go in paths.items():
            if named := self.paths.look_at(path, may_be_excluded=not may_go):
                self.include([named])

    def withdraw(self, inputs: MutableSequence[File]) -> int:
        """Leave the implied inputs that need a blob to the snapshot, and return their number."""
        count = len(inputs)
        for position in reversed(range(count)):
            if (file := inputs[position]).implied and file.HasField("blob"):
                self.needs.send(os.path.join(self._prefix, file.path))
                del inputs[position]
        return count - len(inputs)

    def _attach(self, named: Iterable[NamedPath], inputs: MutableSequence[File], room_bytes: int) -> list[Upload]:
        uploads = []
        for one in {it.path: it for it in sorted(named, key=_is_read) if self._is_lacked(it)}.values():
            self._need_way_to(one)
            if one.status is None:
                continue
            if room_bytes < _CARRIED_BYTES // 4:
                self.needs.send(one.path)
            elif read := self._read_once(one.path, one.status):
                inputs.append(read.file)
                uploads += [read.upload] if read.upload else []
                room_bytes -= _ENTRY_BYTES + len(one.path) + len(read.file.inline)
        return uploads

    def _is_lacked(self, named: NamedPath) -> bool:
        if named.outside:
            return self._mesh.lacks(named.outside)
        return self._lacks_directory and is_within(named.path, self.disk.directory)

    def _need_way_to(self, named: NamedPath) -> None:
        for directory in (named.directory, *map(os.path.dirname, named.links)):
            self.needs.list_way_to(directory)
        if named.status is not None or may_be_closed(named.path):
            self.needs.note(named.path)
        for link in filter(may_be_closed, named.links):
            self.needs.note(link)

    def _read_once(self, path: bytes, status: os.stat_result) -> _Read | None:
        """None if the file cannot be sent. A task that opens the file then asks its home, and gets any error."""
        read = self._read.get(path)
        if read is None or (read.file.size_bytes, read.file.mtime_ns) != (status.st_size, status.st_mtime_ns):
            if status.st_size > self._mesh.room_bytes:
                self._warn(f"the mesh has no room to keep {shown(path)}")
                return None
            try:
                file = self.disk.read(path)
            except OSError:
                return None
            self._mesh.room_bytes -= file.size_bytes
            file.path, file.implied = path.removeprefix(self._prefix), True
            read = self._read[path] = _Read(file, Upload(file.blob, path=path) if file.HasField("blob") else None)
        read.uses += 1
        if read.uses > _INLINE_REPEATS and len(read.file.inline) > _ENTRY_BYTES:
            read.upload = Upload.of_bytes(read.file.inline)
            read.file.ClearField("inline")
            read.file.blob.CopyFrom(read.upload.blob)
        return read if self._mesh.room_bytes or not read.upload else None


def _is_read(named: NamedPath) -> bool:
    return named.status is not None
