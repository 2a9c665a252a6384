"""The directory that holds a mirror. It knows nothing of what belongs there."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator

from bagflow_agent.execution.mirror.messages import DIRECTORY, LINK, MISSING, NOTHING, REGULAR, SPECIAL, Entry
from bagflow_agent.execution.mirror.supervisor.view import namespace
from bagflow_agent.storage import uncached
from bagflow_common.files.paths import is_within, parent_of

_KINDS = {stat.S_IFREG: REGULAR, stat.S_IFDIR: DIRECTORY, stat.S_IFLNK: LINK}
_PERMISSIONS = 0o3777  # never setuid
_CHUNK_BYTES = 2**30


def status_of(location: bytes) -> os.stat_result | None:
    try:
        return os.lstat(location)
    except OSError:
        return None


def kind_of(status: os.stat_result | None) -> int:
    return MISSING if status is None else _KINDS.get(stat.S_IFMT(status.st_mode), SPECIAL)


def entry_of(location: bytes, status: os.stat_result | None) -> Entry:
    if status is None:
        return NOTHING
    kind = kind_of(status)
    target = os.readlink(location) if kind == LINK else b""
    return Entry(kind, status.st_mode & _PERMISSIONS, status.st_size * (kind == REGULAR), status.st_mtime_ns, target)


def copy_bytes(source: int, target: int, offset: int = 0) -> None:
    while count := os.sendfile(target, source, offset, _CHUNK_BYTES):
        offset += count


class MirrorFolder:
    """Creates, fills and removes the files of a mirror on the agent's disk."""

    def __init__(self, root: bytes, has_namespace: bool) -> None:
        self.root = root
        self.has_namespace = has_namespace

    def create(self, path: bytes, entry: Entry) -> int:
        """A regular file becomes a stub: it has its size, and no content. Returns the inode."""
        location = self.root + path
        if entry.kind == LINK:
            is_absolute = entry.target.startswith(b"/") and not self.has_namespace
            os.symlink(self.root + entry.target if is_absolute else entry.target, location)
        elif entry.kind == DIRECTORY:
            os.mkdir(location)
        elif entry.kind == SPECIAL:
            os.mkfifo(location)
        else:
            descriptor = os.open(location, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.ftruncate(descriptor, entry.size_bytes)
            finally:
                os.close(descriptor)
        self.set_attributes(path, entry)
        return os.lstat(location).st_ino

    def set_attributes(self, path: bytes, entry: Entry) -> None:
        location = self.root + path
        if entry.kind != LINK:
            os.chmod(location, entry.mode & _PERMISSIONS)
        os.utime(location, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)

    def entry(self, path: bytes, status: os.stat_result | None) -> Entry:
        """A link's target is given as at home."""
        entry = entry_of(self.root + path, status)
        if entry.kind == LINK and is_within(entry.target, self.root):
            return entry._replace(target=entry.target[len(self.root) :] or b"/")
        return entry

    def graft(self, path: bytes, source: bytes, entry: Entry) -> None:
        """Show something of the agent's at a path."""
        location = self.root + path
        if not self.has_namespace:
            os.symlink(source, location)
        elif entry.kind == LINK:
            os.symlink(entry.target, location)
        else:
            self.create(path, Entry(DIRECTORY if entry.kind == DIRECTORY else REGULAR, stat.S_IRWXU))
            try:
                namespace.bind(source, location)
            except OSError:
                self.delete(path)
                raise

    def ungraft(self, path: bytes) -> None:
        """Unlike `delete`, this cannot reach what is the agent's."""
        location = self.root + path
        if not os.path.islink(location):
            namespace.unbind(location)
        (os.rmdir if stat.S_ISDIR(os.lstat(location).st_mode) else os.unlink)(location)

    def delete(self, path: bytes) -> None:
        """Nothing in it may be grafted."""
        location = self.root + path
        if (status := status_of(location)) is None:
            return
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(location)
            return
        pending = [location]
        while pending:
            os.chmod(directory := pending.pop(), stat.S_IRWXU)
            pending += [each.path for each in os.scandir(directory) if each.is_dir(follow_symlinks=False)]
        shutil.rmtree(location)

    @contextlib.contextmanager
    def unnoticed(self, path: bytes, mtime_ns: int | None = None) -> Iterator[None]:
        """Change a file or directory, even a read-only one, and leave its mode and time as they were."""
        location = self.root + path
        status = os.lstat(location)
        needed = stat.S_IRWXU if stat.S_ISDIR(status.st_mode) else stat.S_IRUSR | stat.S_IWUSR
        if is_locked := status.st_mode & needed != needed:
            os.chmod(location, status.st_mode | needed)
        try:
            yield
        finally:
            if is_locked:
                os.chmod(location, stat.S_IMODE(status.st_mode))
            os.utime(location, ns=(status.st_atime_ns, status.st_mtime_ns if mtime_ns is None else mtime_ns))

    def beside(self, path: bytes, mtime_ns: int | None = None) -> contextlib.AbstractContextManager[None]:
        return self.unnoticed(parent_of(path), mtime_ns)

    def fill(self, path: bytes, stub_bytes: int, data: bytes | str) -> None:
        """Replace the start of a stub. What a task has appended to it stays at the end."""
        location = self.root + path
        size_bytes = os.path.getsize(data) if isinstance(data, str) else len(data)
        with self.unnoticed(path), open(location, "r+b") as file:
            if size_bytes != stub_bytes:  # it has changed at home since it was listed
                file.seek(stub_bytes)
                appended = file.read()
                file.truncate(file.seek(size_bytes))
                file.write(appended)
                file.seek(0)
            if isinstance(data, bytes):
                file.write(data)
            elif size_bytes >= uncached.UNCACHED_FROM_BYTES and os.path.getsize(location) == size_bytes:
                uncached.copy(data, location)
            else:
                with open(data, "rb") as source:
                    copy_bytes(source.fileno(), file.fileno())

    def digest(self, path: bytes) -> bytes:
        with self.unnoticed(path), open(self.root + path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def empty(self, path: bytes, size_bytes: int) -> None:
        """Free a file's content, and leave a hole of this size."""
        with self.unnoticed(path):
            os.truncate(self.root + path, 0)
            os.truncate(self.root + path, size_bytes)
