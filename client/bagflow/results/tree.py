"""File operations by absolute path that never follow a link, whatever happens to the path meanwhile."""

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import shutil
import signal
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from bagflow.results.steps import LINK, NOTHING, REGULAR, FileVersion
from bagflow_common.files.directories import is_shared_device

# O_PATH also opens a directory that may be entered but not listed.
_DIRECTORY_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_DIRECTORIES_KEPT_OPEN = 32
# A file system serves concurrent flushes with one commit of its journal.
_FLUSHES_AT_ONCE = 16


def parent_directory(path: bytes) -> bytes:
    return path[: path.rfind(b"/")] or b"/"


class SafeTree:
    """Reaches files through open directories.

    A link or a file among a path's parents raises NotADirectoryError. One thread at a time may use it.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[bytes, int] = OrderedDict()

    def close(self) -> None:
        """Close the open directories. Later calls open them again."""
        while self._open:
            os.close(self._open.popitem()[1])

    def directory(self, path: bytes, *, make: bool = False) -> int:
        """The descriptor is valid until a few more directories have been asked for."""
        if path in self._open:
            self._open.move_to_end(path)
            return self._open[path]
        known = path
        while known not in self._open and known != b"/":
            known = parent_directory(known)
        descriptor = os.dup(self._open[known]) if known in self._open else os.open(b"/", _DIRECTORY_FLAGS)
        for name in filter(None, path[len(known) :].split(b"/")):
            parent = descriptor
            try:
                descriptor = _enter(parent, name, make)
            finally:
                os.close(parent)
        self._open[path] = descriptor
        if len(self._open) > _DIRECTORIES_KEPT_OPEN:
            os.close(self._open.popitem(last=False)[1])
        return descriptor

    def at(self, path: bytes, *, make: bool = False) -> tuple[int, bytes]:
        """The directory that holds the path, and the name in it."""
        parent, _, name = path.rpartition(b"/")
        return self.directory(parent or b"/", make=make), name or b"."

    def look(self, path: bytes) -> FileVersion:
        try:
            directory, name = self.at(path)
            return FileVersion.of_status(os.stat(name, dir_fd=directory, follow_symlinks=False))
        except FileNotFoundError:
            return NOTHING

    def peek(self, path: bytes) -> FileVersion:
        """Like `look`, but a path that cannot be reached counts as missing."""
        try:
            return self.look(path)
        except OSError:
            return NOTHING

    def open(self, path: bytes, flags: int, mode: int = 0o600) -> int:
        directory, name = self.at(path, make=bool(flags & os.O_CREAT))
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=directory)

    def read(self, path: bytes) -> io.BufferedReader:
        return open(self.open(path, os.O_RDONLY), "rb")

    def holds(self, path: bytes, current: FileVersion, wanted: FileVersion) -> bool:
        """Whether `current`, which is at the path, has the content of `wanted`."""
        if (current.kind, current.size_bytes) != (wanted.kind, wanted.size_bytes):
            return False
        try:
            if current.kind == LINK:
                directory, name = self.at(path)
                return hashlib.sha256(os.readlink(name, dir_fd=directory)).digest() == wanted.digest
            if current.kind == REGULAR and wanted.digest:
                with self.read(path) as file:
                    return hashlib.file_digest(file, "sha256").digest() == wanted.digest
        except OSError:
            return False
        return current.is_same(wanted)

    def is_open_for_writing(self, path: bytes) -> bool:
        """Whether any process here is writing the file. Linux then refuses a read lease; see fcntl(2)."""
        try:
            with self.read(path) as file:
                # If the file is opened meanwhile, the default signal, SIGIO, would end this process.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return error.errno == errno.EAGAIN and not is_shared_device(os.stat(path).st_dev)
        return False

    def copy(self, source: bytes, target: bytes) -> None:
        """Copy a file or link, with its mode and time."""
        version = self.look(source)
        if version.kind == LINK:
            directory, name = self.at(source)
            self.make_link(target, os.readlink(name, dir_fd=directory))
        else:
            with self.read(source) as old, open(self.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as new:
                shutil.copyfileobj(old, new)
                os.fchmod(new.fileno(), version.mode & 0o777)
        self.set_time(target, version.mtime_ns)

    def make_link(self, path: bytes, target: bytes) -> None:
        directory, name = self.at(path)
        os.symlink(target, name, dir_fd=directory)

    def hard_link(self, source: bytes, target: bytes) -> None:
        (old_directory, old), (new_directory, new) = self.at(source), self.at(target)
        os.link(old, new, src_dir_fd=old_directory, dst_dir_fd=new_directory, follow_symlinks=False)

    def rename(self, source: bytes, target: bytes) -> None:
        """Rename, after making the target's parent directories."""
        (old_directory, old), (new_directory, new) = self.at(source), self.at(target, make=True)
        os.rename(old, new, src_dir_fd=old_directory, dst_dir_fd=new_directory)

    def unlink(self, path: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):
            directory, name = self.at(path)
            os.unlink(name, dir_fd=directory)

    def remove_if_empty(self, path: bytes) -> bool:
        directory, name = self.at(path)
        try:
            os.rmdir(name, dir_fd=directory)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        if path in self._open:
            os.close(self._open.pop(path))
        return True

    def set_mode(self, path: bytes, mode: int) -> None:
        try:
            descriptor = self.open(path, os.O_RDONLY)
        except PermissionError:  # its present mode forbids reading
            directory, name = self.at(path)
            os.chmod(name, mode, dir_fd=directory, follow_symlinks=False)
            return
        try:
            os.fchmod(descriptor, mode)
        finally:
            os.close(descriptor)

    def set_time(self, path: bytes, mtime_ns: int) -> None:
        directory, name = self.at(path)
        os.utime(name, ns=(mtime_ns, mtime_ns), dir_fd=directory, follow_symlinks=False)

    def flush(self, paths: Iterable[bytes]) -> None:
        """Make files and directories survive a power cut."""
        waiting = list(dict.fromkeys(paths))
        if not waiting:
            return
        with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
            for first in range(0, len(waiting), _FLUSHES_AT_ONCE):
                with contextlib.ExitStack() as stack:
                    descriptors = []
                    for path in waiting[first : first + _FLUSHES_AT_ONCE]:
                        with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                            descriptors.append(self.open(path, os.O_RDONLY))
                            stack.callback(os.close, descriptors[-1])
                    for flushing in [pool.submit(os.fsync, descriptor) for descriptor in descriptors]:
                        error = flushing.exception()
                        # Some network file systems cannot flush a directory.
                        if error and getattr(error, "errno", 0) != errno.EINVAL:
                            raise error


def _enter(parent: int, name: bytes, make: bool) -> int:
    try:
        return os.open(name, _DIRECTORY_FLAGS, dir_fd=parent)
    except FileNotFoundError:
        if not make:
            raise
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
        raise
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=parent)
    return _enter(parent, name, make=False)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
