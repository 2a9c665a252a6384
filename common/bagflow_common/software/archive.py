"""Presents files as one stream of bytes, without writing that anywhere. `software.proto` gives the format."""

import bisect
import errno
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Blob, File
from bagflow_proto.v1.software_pb2 import ArchiveIndex

LENGTH_BYTES = 8
CHUNK_BYTES = MIB


class Member(NamedTuple):
    """A file or link of a package."""

    path: bytes  # in the archive
    location: bytes  # on this machine
    mode: int  # with the type
    size_bytes: int
    mtime_ns: int

    @classmethod
    def of(cls, path: bytes, location: bytes, status: os.stat_result) -> "Member":
        return cls(path, location, status.st_mode, status.st_size, status.st_mtime_ns)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Archive:
    """The same files give the same bytes. Its methods block, and raise OSError if a file has changed."""

    def __init__(self, members: Sequence[Member], prefixes: Sequence[bytes] = ()) -> None:
        index = ArchiveIndex(prefixes=prefixes)
        for member in members:
            if member.is_link:
                index.files.add(path=member.path, kind=File.KIND_LINK, inline=os.readlink(member.location))
            else:
                mode = 0o755 if member.mode & stat.S_IXUSR else 0o644
                index.files.add(path=member.path, kind=File.KIND_REGULAR, mode=mode, size_bytes=member.size_bytes)
        encoded = index.SerializeToString()
        self._head = len(encoded).to_bytes(LENGTH_BYTES) + encoded
        self._members = [member for member in members if member.size_bytes and not member.is_link]
        self._starts = list(itertools.accumulate((each.size_bytes for each in self._members), initial=len(self._head)))
        self.size_bytes = self._starts[-1]

    def blob(self) -> Blob:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return Blob(digest=digest.digest(), size_bytes=self.size_bytes)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(offset, CHUNK_BYTES) for offset in range(0, self.size_bytes, CHUNK_BYTES))

    def read(self, offset: int, size_bytes: int) -> bytes:
        end = min(offset + size_bytes, self.size_bytes)
        parts = [self._head[offset:end]]
        offset += len(parts[0])
        while offset < end:
            position = bisect.bisect_right(self._starts, offset) - 1
            stop = min(end, self._starts[position + 1])
            parts.append(_read_part(self._members[position], offset - self._starts[position], stop - offset))
            offset = stop
        return b"".join(parts)


def _read_part(member: Member, offset: int, size_bytes: int) -> bytes:
    descriptor = os.open(member.location, os.O_RDONLY | os.O_NONBLOCK)
    try:
        data, status = os.pread(descriptor, size_bytes, offset), os.fstat(descriptor)
    finally:
        os.close(descriptor)
    if len(data) != size_bytes or (status.st_size, status.st_mtime_ns) != (member.size_bytes, member.mtime_ns):
        raise OSError(errno.ESTALE, "it has changed since the bag began", member.location)
    return data
