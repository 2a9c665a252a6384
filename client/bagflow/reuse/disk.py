"""The user's files as they are now. However many results name a path, it is looked at once."""

import functools
import hashlib
import os
import stat

from bagflow_agent.execution.footprints.digests import MAX_DIGESTED_BYTES, file_digest
from bagflow_proto.v1.bag_pb2 import File

_PATHS_REMEMBERED = 131_072
_LISTINGS_REMEMBERED = 4096
_LOGS_REMEMBERED = 16


def kind_of(file: File) -> File.Kind:
    return file.kind or (File.KIND_REGULAR if file.HasField("blob") else File.KIND_DIRECTORY)


def size_of(file: File) -> int:
    return file.size_bytes or file.blob.size_bytes or len(file.inline)


def content_digest(file: File) -> bytes:
    """Empty if it is not known."""
    return file.blob.digest or file.digest or (hashlib.sha256(file.inline).digest() if file.HasField("inline") else b"")


class Disk:
    """Paths are relative to the bag's directory, or absolute. No version to compare is older than `since_unix_s`."""

    def __init__(self, directory: bytes, since_unix_s: float) -> None:
        self.directory = directory
        self._since_unix_s = since_unix_s
        self.status = functools.lru_cache(_PATHS_REMEMBERED)(self._status)
        self.names = functools.lru_cache(_LISTINGS_REMEMBERED)(self._names)
        self._digest = functools.lru_cache(_PATHS_REMEMBERED)(file_digest)
        self._target = functools.lru_cache(_PATHS_REMEMBERED)(_link_target)
        self._line_hashes = functools.lru_cache(_LOGS_REMEMBERED)(_line_hashes)

    def absolute(self, path: bytes) -> bytes:
        return os.path.join(self.directory, path)

    def has(self, file: File) -> bool:
        """Whether that version is at its path."""
        kind = kind_of(file)
        if kind == File.KIND_LINK:
            return self._target(self.absolute(file.path)) == file.inline
        status = self.status(file.path)
        if status is None or kind == File.KIND_MISSING:
            return status is None and kind == File.KIND_MISSING
        if kind == File.KIND_DIRECTORY:
            return stat.S_ISDIR(status.st_mode)
        if kind == File.KIND_SPECIAL:
            return not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode))
        return stat.S_ISREG(status.st_mode) and self._has_content(file, status)

    def has_lines(self, path: bytes, text: bytes) -> bool:
        """Whether each line of the text is somewhere in the file. Tasks append in no fixed order."""
        return self._line_hashes(self.absolute(path)).issuperset(map(hash, text.removesuffix(b"\n").split(b"\n")))

    def _has_content(self, file: File, status: os.stat_result) -> bool:
        if file.mode and (file.mode ^ status.st_mode) & stat.S_IXUSR:
            return False
        digest = content_digest(file)
        if not (file.mtime_ns or digest or size_of(file)):
            return True  # only its existence counted
        if status.st_size != size_of(file):
            return False
        if status.st_mtime_ns == file.mtime_ns:
            # `cp -p` and `touch -r` give new content an old time, but they cannot set the time of the last change.
            may_be_backdated = status.st_ctime_ns != status.st_mtime_ns and status.st_ctime > self._since_unix_s
            if not (digest and may_be_backdated and status.st_size <= MAX_DIGESTED_BYTES):
                return True
        return bool(digest) and self._digest(self.absolute(file.path)) == digest

    def _status(self, path: bytes) -> os.stat_result | None:
        try:
            return os.stat(self.absolute(path))
        except (OSError, ValueError):
            return None

    def _names(self, path: bytes) -> frozenset[bytes]:
        try:
            return frozenset(os.listdir(self.absolute(path)))
        except (OSError, ValueError):
            return frozenset()


def _line_hashes(path: bytes) -> frozenset[int]:
    try:
        with open(path, "rb") as file:
            return frozenset(hash(line.removesuffix(b"\n")) for line in file)
    except OSError:
        return frozenset()


def _link_target(path: bytes) -> bytes | None:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return None
