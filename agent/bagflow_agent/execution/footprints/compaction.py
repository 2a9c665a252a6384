"""Keeps footprints small. Tasks of one bag read much the same, such as the thousand files of a Python package."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto.v1.bag_pb2 import File, Footprint, Result

# A stored file costs a transfer and a flush, so it must save at least this much in each result.
_WORTH_SHARING_BYTES = 1024
_MAX_INLINE_BYTES = 16 * 1024
_SETS_REMEMBERED = 4
_LISTINGS_REMEMBERED = 64

Reads = frozenset[bytes]  # serialized Footprints of one read each, which concatenate into one Footprint


class Compactor:
    """Moves the reads that one bag's results have in common into a blob that they share."""

    def __init__(self, blobs: BlobStore) -> None:
        self._blobs = blobs
        self._previous: Reads = frozenset()
        self._shared: deque[tuple[Reads, bytes]] = deque(maxlen=_SETS_REMEMBERED)  # with their concatenations
        self._listings: dict[bytes, tuple[bytes, frozenset[bytes]]] = {}

    async def compact(self, result: Result) -> None:
        """Move the reads that other tasks share to `common`. Raises OSError."""
        footprint = result.footprint
        if footprint.ByteSize() < _WORTH_SHARING_BYTES:
            return
        reads = frozenset(Footprint(read=[file]).SerializeToString() for file in self._split(footprint.read))
        common, content = self._choose(reads)
        if common:
            footprint.common.CopyFrom(await asyncio.to_thread(self._blobs.put, content))
            footprint.ClearField("read")
            footprint.MergeFromString(_join(reads - common))

    def _choose(self, reads: Reads) -> tuple[Reads, bytes]:
        repeated, self._previous = reads & self._previous, reads
        fitting = (shared for shared in self._shared if shared[0] <= reads)
        common, content = max(fitting, key=lambda shared: len(shared[1]), default=(frozenset(), b""))
        if sum(map(len, repeated)) >= len(content) + _WORTH_SHARING_BYTES:
            common, content = repeated, _join(repeated)
            self._shared.append((common, content))
        if sum(map(len, reads)) - len(content) > _MAX_INLINE_BYTES:
            common, content = reads, _join(reads)
            self._shared.append((common, content))
        return common, content

    def _split(self, files: Iterable[File]) -> Iterator[File]:
        """A listing that grows as the bag writes is split into an earlier listing and the names added since."""
        for file in files:
            if file.kind != File.KIND_DIRECTORY or len(file.inline) < _WORTH_SHARING_BYTES:
                yield file
                continue
            names = frozenset(file.inline.split(b"\0"))
            earlier, earlier_names = self._listings.get(file.path, (b"", frozenset()))
            if not earlier or not earlier_names <= names or len(file.inline) - len(earlier) > _MAX_INLINE_BYTES // 4:
                if len(self._listings) >= _LISTINGS_REMEMBERED:
                    del self._listings[next(iter(self._listings))]
                earlier, earlier_names = self._listings[file.path] = file.inline, names
            for part in filter(None, (earlier, b"\0".join(sorted(names - earlier_names)))):
                yield File(path=file.path, kind=File.KIND_DIRECTORY, inline=part, implied=file.implied)


def _join(reads: Reads) -> bytes:
    return b"".join(sorted(reads))
