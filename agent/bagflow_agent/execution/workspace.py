"""A task's private directory: what goes in, and what comes back. Everything here blocks."""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from bagflow_agent.errors import BadInput
from bagflow_agent.execution.directories import Unfit, shown
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import Blob, File

MAX_FILES = 100_000  # of one task; their list must fit in a message
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_PERMISSIONS = 0o777  # never setuid


def remove_tree(path: str | bytes | os.PathLike[str]) -> None:
    """Remove what can be removed, read-only directories included."""
    shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path) and not os.path.islink(path):
        _make_accessible(os.fsencode(path))
        shutil.rmtree(path, ignore_errors=True)


def _make_accessible(top: bytes) -> None:
    pending = [top]
    while pending:
        directory = pending.pop()
        try:
            os.chmod(directory, stat.S_IRWXU)
            pending += [entry.path for entry in os.scandir(directory) if entry.is_dir(follow_symlinks=False)]
        except OSError:
            continue  # somebody else's, such as what a container left


def missing_blobs(files: Sequence[File], blobs: BlobStore, work_dir: Path) -> list[Blob]:
    """What must be fetched for these files. Raises Unfit if there is no room for that and for the task's copies."""
    named = [file.blob for file in files if file.HasField("blob")]
    missing = list({blob.digest: blob for blob in named if not blobs.use(blob.digest)}.values())
    needed_bytes = sum(blob.size_bytes for blob in named + missing)
    free_bytes = shutil.disk_usage(work_dir).free
    if needed_bytes > free_bytes:
        raise Unfit(f"too little room for the inputs in {work_dir}: {needed_bytes:,} bytes needed, {free_bytes:,} free")
    return missing


def _inside(path: bytes, role: str) -> bytes:
    normal = os.path.normpath(path)
    if not path or b"\0" in path or os.path.isabs(normal) or normal.split(b"/")[0] == b"..":
        raise BadInput(f"the {role} '{shown(path)}' is not inside the task's directory")
    return normal


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Workspace:
    def __init__(self, work_dir: Path, blobs: BlobStore) -> None:
        self._work_dir = work_dir
        self._blobs = blobs
        self._root = b""
        self.path = b""
        self._given_files: dict[bytes, tuple[int, int, int]] = {}
        self._given_directories = {b""}

    def fill(self, program: File | None, inputs: Sequence[File], outputs: Sequence[bytes]) -> None:
        """Make the directory. Raises BadInput for a path that leads outside, and OSError."""
        self._root = self.path = os.path.realpath(tempfile.mkdtemp(prefix=b"task-", dir=os.fsencode(self._work_dir)))
        files = {_inside(file.path, "input"): file for file in inputs}
        if program is not None:
            # A program such as ../bin/model needs the directory to lie deep enough.
            path = os.path.normpath(program.path)
            nest = b"work/" * path.split(b"/").count(b"..")
            _inside(os.path.join(nest, program.path), "program")
            self.path = os.path.normpath(os.path.join(self._root, nest))
            os.makedirs(self.path, exist_ok=True)
            files[path] = program
        for path, file in files.items():
            self._give(path, file)
        for path in outputs:
            self._make_directory(os.path.dirname(_inside(path, "output")))
        for path, file in sorted(files.items(), reverse=True):
            if not file.HasField("blob"):  # last, since one may be read-only
                os.chmod(self._at(path), file.mode & _PERMISSIONS or stat.S_IRWXU)

    def collect(self, outputs: Sequence[bytes], may_lack: bool = False) -> list[File]:
        """Move the named outputs into the store or, with none named, all that is new or changed."""
        found: dict[bytes, os.stat_result] = {}
        for output in outputs:
            path = _inside(output, "output")
            if os.path.isfile(self._at(path)) or os.path.isdir(self._at(path)):
                found.update(self._walk(path))
            elif not may_lack:
                raise BadInput(f"it did not write its output {shown(output)}")
        if not outputs:
            found = {path: status for path, status in self._walk(b".") if self._is_new(path, status)}
        found.pop(b".", None)
        # Whatever is reached through a link is copied, before its target can be moved.
        linked = {path for path in found if os.path.realpath(self._at(path)) != self._at(path)}
        order = sorted(found, key=lambda path: path not in linked)
        files = [self._take(path, found[path], must_copy=path in linked) for path in order]
        return sorted(files, key=lambda file: file.path)

    def remove(self) -> None:
        if self._root:
            remove_tree(self._root)

    def _at(self, path: bytes) -> bytes:
        return os.path.normpath(os.path.join(self.path, path))

    def _make_directory(self, path: bytes) -> None:
        if path not in self._given_directories:
            os.makedirs(self._at(path), exist_ok=True)
        while path not in self._given_directories:
            self._given_directories.add(path)
            path = os.path.dirname(path)

    def _give(self, path: bytes, file: File) -> None:
        if not file.HasField("blob"):
            self._make_directory(path)
            return
        self._make_directory(os.path.dirname(path))
        target = self._at(path)
        shutil.copyfile(self._blobs.path(file.blob.digest), target)  # through a link, a task could change the store
        os.chmod(target, file.mode & _PERMISSIONS)
        # Backdated, so that a change shows even within one tick of the file system's clock.
        status = os.stat(target)
        os.utime(target, (status.st_atime, int(status.st_mtime) - 1))
        self._given_files[path] = _version(os.stat(target))

    def _is_new(self, path: bytes, status: os.stat_result) -> bool:
        return path not in self._given_directories and self._given_files.get(path) != _version(status)

    def _walk(self, top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
        """Files and empty directories. Below `top`, links to directories are left out, like sockets and pipes."""
        pending, count = [top], 0
        while pending:
            path = pending.pop()
            location = self._at(path)
            if os.path.isdir(location):
                if path != top and os.path.islink(location):
                    continue
                if names := os.listdir(location):
                    pending += [os.path.normpath(os.path.join(path, name)) for name in names]
                    continue
            elif not os.path.isfile(location):
                continue
            if (count := count + 1) > MAX_FILES:
                raise BadInput(f"it left more than {MAX_FILES:,} files; pack them into an archive")
            yield path, os.stat(location)

    def _take(self, path: bytes, status: os.stat_result, must_copy: bool) -> File:
        file = File(path=path, mode=status.st_mode & _PERMISSIONS)
        if stat.S_ISREG(status.st_mode):
            source = self._at(path)
            if must_copy or not os.access(os.path.dirname(source), os.W_OK):
                descriptor, copy = tempfile.mkstemp(dir=self._root)
                os.close(descriptor)
                source = shutil.copyfile(source, copy)
            file.blob.CopyFrom(self._blobs.adopt(Path(os.fsdecode(source))))
        return file
