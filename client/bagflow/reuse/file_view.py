"""Compares the user's present files with the versions that results recorded."""

import functools
import hashlib
import os
import stat
from collections.abc import Iterable

from bagflow_common.files import probes
from bagflow_common.files.digests import MAX_DIGESTED_BYTES
from bagflow_proto.v1.bag_pb2 import File
from bagflow_proto.v1.probe_pb2 import Probe, Reading

_PATHS_REMEMBERED = 65_536
_LISTINGS_REMEMBERED = 4096
_LOGS_REMEMBERED = 16


def kind_of(file: File) -> File.Kind:
    return file.kind or (File.KIND_REGULAR if file.HasField("blob") else File.KIND_DIRECTORY)


def size_of(file: File) -> int:
    return file.size_bytes or file.blob.size_bytes or len(file.inline)


def content_digest(file: File) -> bytes:
    """Empty if the content was not recorded."""
    return file.blob.digest or file.digest or (hashlib.sha256(file.inline).digest() if file.HasField("inline") else b"")


def changed_unix_s(status: Reading) -> float:
    return status.ctime_ns / 1e9


class FileView:
    """This machine's files, each examined once. No recorded version is older than `since_unix_s`."""

    def __init__(self, directory: bytes, since_unix_s: float) -> None:
        self.directory = directory
        self.host = os.uname().nodename
        self.since_unix_s = since_unix_s
        self._look = functools.lru_cache(_PATHS_REMEMBERED)(self._look_anew)
        self.names = functools.lru_cache(_LISTINGS_REMEMBERED)(self._list)
        self._line_hashes = functools.lru_cache(_LOGS_REMEMBERED)(self._hash_lines)

    def status(self, path: bytes) -> Reading | None:
        reading = self._look(Probe.KIND_STATUS, path)
        return reading if reading.is_found else None

    def target(self, path: bytes) -> bytes:
        """A link's target, or empty for anything else."""
        return self._look(Probe.KIND_TARGET, path).data

    def text(self, path: bytes) -> bytes:
        return self._look_anew(Probe.KIND_TEXT, path).data

    def tail_digest(self, path: bytes, size_bytes: int) -> bytes:
        return self._read(Probe(kind=Probe.KIND_TAIL_DIGEST, path=path, size_bytes=size_bytes)).data

    def is_shared(self, path: bytes) -> bool:
        """Whether all machines that have the directory see the same at that path."""
        return self._look(Probe.KIND_IS_SHARED, path).is_found

    def reading(self, probe: Probe, path: bytes) -> Reading:
        """The same probe of another path."""
        if probe.kind in (Probe.KIND_TEXT, Probe.KIND_TAIL_DIGEST):
            return self._read(Probe(kind=probe.kind, path=path, size_bytes=probe.size_bytes))
        return self._look(probe.kind, path)

    def expect(self, paths: Iterable[bytes]) -> None:
        """A hint that `status` will soon be called for these paths."""

    def has(self, file: File) -> bool:
        """Whether the recorded version is at its path now."""
        kind = kind_of(file)
        if kind == File.KIND_LINK:
            return self.target(file.path) == file.inline
        status = self.status(file.path)
        if status is None or kind == File.KIND_MISSING:
            return status is None and kind == File.KIND_MISSING
        if kind == File.KIND_DIRECTORY:
            return stat.S_ISDIR(status.mode)
        if kind == File.KIND_SPECIAL:
            return not (stat.S_ISDIR(status.mode) or stat.S_ISREG(status.mode))
        return stat.S_ISREG(status.mode) and self._has_content(file, status)

    def has_lines(self, path: bytes, text: bytes) -> bool:
        """Whether each line of the text is somewhere in a file of this machine. Tasks append in no fixed order."""
        return self._line_hashes(path).issuperset(map(hash, text.removesuffix(b"\n").split(b"\n")))

    def _has_content(self, file: File, status: Reading) -> bool:
        if file.mode and (file.mode ^ status.mode) & stat.S_IXUSR:
            return False
        digest = content_digest(file)
        if not (file.mtime_ns or digest or size_of(file)):
            return True  # only its existence counted
        if status.size_bytes != size_of(file):
            return False
        if status.mtime_ns == file.mtime_ns:
            # `cp -p` and `touch -r` give new content an old time, but they cannot set the time of the last change.
            may_be_backdated = status.ctime_ns != status.mtime_ns and changed_unix_s(status) > self.since_unix_s
            if not (digest and may_be_backdated and status.size_bytes <= MAX_DIGESTED_BYTES):
                return True
        return bool(digest) and self._look(Probe.KIND_DIGEST, file.path).data == digest

    def _read(self, probe: Probe) -> Reading:
        return probes.read(self.directory, probe)

    def _look_anew(self, kind: Probe.Kind, path: bytes) -> Reading:
        return self._read(Probe(kind=kind, path=path))

    def _list(self, path: bytes) -> frozenset[bytes]:
        return frozenset(self._look_anew(Probe.KIND_NAMES, path).data.split(b"\0")) - {b""}

    def _hash_lines(self, path: bytes) -> frozenset[int]:
        try:
            with open(os.path.join(self.directory, path), "rb") as file:
                return frozenset(hash(line.removesuffix(b"\n")) for line in file)
        except OSError:
            return frozenset()
