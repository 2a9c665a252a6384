"""Adds what tasks appended to the end of a file, which others may be appending to as well."""

import contextlib
import errno
import mmap
import os
from collections.abc import Iterator

from bagflow.results.steps import MISSING, REGULAR, FileVersion, Step
from bagflow.results.tree import SafeTree, write_all

_CHUNK_BYTES = 1 << 20


class Appender:
    """Appends each step's bytes once. With `is_resuming`, it first looks for what a killed client has appended."""

    def __init__(self, tree: SafeTree, is_resuming: bool) -> None:
        self._tree = tree
        self._is_resuming = is_resuming
        self._searched_bytes: dict[bytes, int] = {}

    def append(self, step: Step, path: bytes) -> FileVersion:
        """Returns the file's new version. Raises OSError."""
        old = self._tree.look(path)
        if old.kind not in (MISSING, REGULAR):
            raise OSError(errno.EINVAL, "it is not a regular file")
        descriptor = self._tree.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, step.after.mode | 0o200)
        try:
            with self._content(step) as content:
                done_bytes = self._count_done(step, path, content) if self._is_resuming and old.size_bytes else 0
                for offset in range(done_bytes, len(content), _CHUNK_BYTES):
                    write_all(descriptor, content[offset : offset + _CHUNK_BYTES])
                has_grown = done_bytes < len(content) or old.kind == MISSING
            with contextlib.suppress(PermissionError):  # only a file's owner may set these
                if old.kind == MISSING or (step.before.kind == REGULAR and step.before.mode & 0o777 != step.after.mode):
                    os.fchmod(descriptor, step.after.mode)
                if has_grown:  # in any order of appends, the time is the one that a later step has seen
                    mtime_ns = max(step.after.mtime_ns, old.mtime_ns)
                    os.utime(descriptor, ns=(mtime_ns, mtime_ns))
            version = FileVersion.of_status(os.fstat(descriptor))
        finally:
            os.close(descriptor)
        if has_grown:
            self._searched_bytes[path] = version.size_bytes
        return version

    @contextlib.contextmanager
    def _content(self, step: Step) -> Iterator[bytes | mmap.mmap]:
        if not step.staged or not self._tree.look(step.staged).size_bytes:
            yield step.inline
            return
        with self._tree.read(step.staged) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content

    def _count_done(self, step: Step, path: bytes, content: bytes | mmap.mmap) -> int:
        """How much of the content is in the file already, after what it held when the step was planned."""
        start = self._searched_bytes.get(path, step.found.size_bytes if path == step.path else 0)
        with self._tree.read(path) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as present:
            if (found := present.find(content, start)) >= 0 and start <= len(present):
                self._searched_bytes[path] = found + len(content)
                return len(content)
            tail_bytes = len(present) - start
            is_cut_short = 0 < tail_bytes < len(content) and all(
                present[start + offset : start + offset + _CHUNK_BYTES]
                == content[offset : min(offset + _CHUNK_BYTES, tail_bytes)]
                for offset in range(0, tail_bytes, _CHUNK_BYTES)
            )
            return tail_bytes if is_cut_short else 0
