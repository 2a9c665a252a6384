"""A task's private directory: what goes in, and what comes back. Everything here blocks."""

import errno
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from bagflow_agent.storage.blobs import BlobStore
from bagflow_common.errors import BadInput
from bagflow_common.files.directories import Unfit
from bagflow_common.files.paths import shown
from bagflow_common.templates.command import has_placeholder
from bagflow_common.templates.patterns import fixed_directory, has_wildcard, literal, matches
from bagflow_proto.limits import INLINE_FILE_BYTES, KIB
from bagflow_proto.v1.bag_pb2 import Blob, Command, File

MAX_FILES = 100_000  # of one task; their list must fit in a message
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
INLINE_BYTES_PER_RESULT = 256 * KIB
_PERMISSIONS = 0o777  # never setuid
_SECOND_NS = 10**9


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
    named = [file.blob for file in files if file.HasField("blob") and not file.implied]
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


def _has_content(file: File) -> bool:
    return file.HasField("blob") or file.HasField("inline")


def _too_many_files() -> BadInput:
    return BadInput(f"it left more than {MAX_FILES:,} files; pack them into an archive")


@functools.cache
def _real_path(directory: Path) -> bytes:
    return os.path.realpath(os.fsencode(directory))


def common_directories(command: Command) -> list[bytes]:
    """The outputs such as `results/`, which all tasks write into, and so expect to find."""
    return [
        literal(output)
        for output in command.outputs
        if output.endswith(b"/") and not has_wildcard(output) and not has_placeholder(output, command)
    ]


class Workspace:
    """One task's private directory. Outputs are patterns, as `render_patterns` gives them."""

    def __init__(self, work_dir: Path, blobs: BlobStore) -> None:
        self._work_dir = work_dir
        self._blobs = blobs
        self._root = b""
        self.path = b""
        self._given_files: dict[bytes, tuple[int, int, int]] = {}
        self._given_directories = {b""}

    @property
    def exists(self) -> bool:
        return bool(self._root)

    def fill(
        self, program: File | None, inputs: Sequence[File], outputs: Sequence[bytes], directories: Sequence[bytes] = ()
    ) -> None:
        """Make the directory, with `directories` in it. Raises BadInput for a path that leads outside, and OSError."""
        self._root = self.path = os.path.join(_real_path(self._work_dir), b"task-" + os.urandom(6).hex().encode())
        os.mkdir(self._root, stat.S_IRWXU)
        files = {_inside(file.path, "input"): file for file in inputs if not file.implied}
        if program is not None:
            # A program such as ../bin/model needs the directory to lie deep enough.
            path = os.path.normpath(program.path)
            nest = b"work/" * path.split(b"/").count(b"..")
            _inside(os.path.join(nest, program.path), "program")
            if nest:
                self.path = os.path.normpath(os.path.join(self._root, nest))
                os.makedirs(self.path)
            files[path] = program
        for path, file in files.items():
            self._give(path, file)
        for pattern in outputs:
            self._make_directory(fixed_directory(_inside(pattern, "output")))
        for path in directories:
            self._make_directory(_inside(path, "output"))
        for path, file in sorted(files.items(), reverse=True):
            if not _has_content(file):  # last, since one may be read-only
                os.chmod(self._at(path), file.mode & _PERMISSIONS or stat.S_IRWXU)
                if file.mtime_ns:
                    os.utime(self._at(path), ns=(file.mtime_ns, file.mtime_ns))

    def collect(self, outputs: Sequence[bytes], may_lack: bool = False) -> list[File]:
        """Take the named outputs or, with none named, all that is new or changed. Then remove the directory."""
        found: dict[bytes, os.stat_result] = {}
        for output in outputs:
            pattern, is_written = _inside(output, "output"), False
            for top in matches(pattern, self.path):
                is_named = top == literal(pattern)
                for path, status in self._walk(top):
                    # An input that a wildcard or a directory takes in is an output only if the task changed it.
                    is_output = (is_named and path == top) or self._is_new(path, status)
                    is_written = is_written or is_named or is_output
                    if is_output:
                        found[path] = status
            if not (is_written or may_lack or os.path.isdir(self._at(literal(pattern)))):
                raise BadInput(f"it did not write its output {shown(literal(output))}")
        if not outputs:
            found = {path: status for path, status in self._walk(b".") if self._is_new(path, status)}
        found.pop(b".", None)
        if len(found) > MAX_FILES:
            raise _too_many_files()
        files = self._take(found)
        self.remove()
        return files

    def remove(self) -> None:
        if self._root:
            remove_tree(self._root)
            self._root = b""

    def _at(self, path: bytes) -> bytes:
        return os.path.normpath(os.path.join(self.path, path))

    def _make_directory(self, path: bytes) -> None:
        if path not in self._given_directories:
            os.makedirs(self._at(path), exist_ok=True)
        while path not in self._given_directories:
            self._given_directories.add(path)
            path = os.path.dirname(path)

    def _give(self, path: bytes, file: File) -> None:
        if not _has_content(file):
            self._make_directory(path)
            return
        self._make_directory(os.path.dirname(path))
        target = self._at(path)
        if file.HasField("blob"):
            self._blobs.copy(file.blob, target)
        else:
            with open(target, "xb") as stream:
                stream.write(file.inline)
        os.chmod(target, file.mode & _PERMISSIONS)
        # Bags of older releases give no time. One in the past lets a change show within a tick of the clock.
        mtime_ns = file.mtime_ns or time.time_ns() - _SECOND_NS
        os.utime(target, ns=(mtime_ns, mtime_ns))
        self._given_files[path] = _version(os.stat(target))

    def _is_new(self, path: bytes, status: os.stat_result) -> bool:
        return path not in self._given_directories and self._given_files.get(path) != _version(status)

    def _walk(self, top: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
        """Files and empty directories. Below `top`, links to directories are left out, like sockets and pipes."""
        pending, count = [top], 0
        while pending:
            path = pending.pop()
            location = self._at(path)
            try:
                status = os.stat(location)
            except OSError:
                continue
            if stat.S_ISDIR(status.st_mode):
                if path != top and os.path.islink(location):
                    continue
                if names := os.listdir(location):
                    pending += [os.path.normpath(os.path.join(path, name)) for name in names]
                    continue
            elif not stat.S_ISREG(status.st_mode):
                continue
            if (count := count + 1) > MAX_FILES + len(self._given_files):
                raise _too_many_files()
            yield path, status

    def _take(self, found: dict[bytes, os.stat_result]) -> list[File]:
        files, large, room_bytes = [], [], INLINE_BYTES_PER_RESULT
        for path, status in sorted(found.items()):
            file = File(path=path, kind=File.KIND_DIRECTORY, mode=status.st_mode & _PERMISSIONS)
            file.mtime_ns = status.st_mtime_ns
            files.append(file)
            if stat.S_ISREG(status.st_mode):
                file.kind, file.size_bytes = File.KIND_REGULAR, status.st_size
                if status.st_size <= min(INLINE_FILE_BYTES, room_bytes) and (status.st_mode & stat.S_IRUSR):
                    with open(self._at(path), "rb") as stream:
                        file.inline = stream.read(status.st_size)
                    file.digest = hashlib.sha256(file.inline).digest()
                    room_bytes -= status.st_size
                else:
                    large.append(file)
        # Whatever is reached through a link is copied, before its target can be moved.
        linked = {file.path for file in large if os.path.realpath(self._at(file.path)) != self._at(file.path)}
        for file in sorted(large, key=lambda file: file.path not in linked):
            file.blob.CopyFrom(self._store(self._at(file.path), must_copy=file.path in linked))
        return files

    def _store(self, source: bytes, must_copy: bool) -> Blob:
        if must_copy or not os.access(os.path.dirname(source), os.W_OK):
            descriptor, copy = tempfile.mkstemp(dir=self._root)
            os.close(descriptor)
            source = shutil.copyfile(source, copy)
        return self._blobs.adopt(Path(os.fsdecode(source)))
