"""Cuts a stream into blocks of whole records, at the same places as GNU parallel 20221122 does."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bagflow_common.errors import BadInput
from bagflow_proto.limits import GIB, MIB

MAX_BLOCK_BYTES = 2 * GIB - 1
_MAX_HEADER_BYTES = 16 * MIB
_READ_BYTES = 1 * MIB
# The block size grows by this factor, and stays so, whenever it holds no whole record.
_GROWTH = 1.3

Read = Callable[[int], bytes]  # gives at most so many bytes, as soon as there are some, and none at the end


@dataclass(frozen=True, slots=True)
class BlockShape:
    """Where a stream is cut. A boundary lies between a record's end and the next one's start."""

    size_bytes: int
    record_end: bytes = b"\n"
    record_start: bytes = b""
    records: int = 0  # in each block, whatever its size
    lines: int = 0  # in each record, if `records` is 0
    header: int | re.Pattern[bytes] = 0  # its lines, or what matches it


class Splitter:
    """Gives each block with the header before it. It holds about one block, and raises BadInput past the limits."""

    def __init__(self, read: Read, shape: BlockShape) -> None:
        self._read = read
        self._shape = shape
        self._boundary = shape.record_end + shape.record_start
        self._buffer = bytearray()
        self._header = b""
        self._has_ended = False

    def __iter__(self) -> Iterator[bytes]:
        if self._shape.header:
            self._take_header(self._shape.header)
        yield from self._by_count() if self._shape.records else self._by_size()
        if self._buffer:
            yield self._cut(len(self._buffer))

    def _by_size(self) -> Iterator[bytes]:
        size_bytes = self._shape.size_bytes
        while not self._has_ended:
            self._fill((len(self._buffer) // size_bytes + 1) * size_bytes)
            if end := self._end_of_lines() if self._shape.lines else self._end_of_records():
                yield self._cut(end)
            else:
                size_bytes = min(math.ceil(size_bytes * _GROWTH + 1), MAX_BLOCK_BYTES)

    def _end_of_records(self) -> int:
        found = -1 if self._has_ended else self._buffer.rfind(self._boundary)
        return found + len(self._shape.record_end) if found >= 0 else 0

    def _end_of_lines(self) -> int:
        newline = self._buffer.rfind(b"\n")
        for _ in range(self._buffer.count(b"\n") % self._shape.lines):
            newline = self._buffer.rfind(b"\n", 0, newline)
        return newline + 1

    def _by_count(self) -> Iterator[bytes]:
        """A boundary at a block's very start does not count, since nothing comes before it."""
        buffer, boundary = self._buffer, self._boundary
        while True:
            found = 0
            for _ in range(self._shape.records):
                search_from = found + 1
                while (found := buffer.find(boundary, search_from)) < 0:
                    search_from = max(search_from, len(buffer) - len(boundary) + 1)
                    if not self._read_more(_READ_BYTES):
                        return
            yield self._cut(found + len(self._shape.record_end))

    def _take_header(self, header: int | re.Pattern[bytes]) -> None:
        """Input that ends before its header does is taken to have none."""
        while not self._has_ended:
            if isinstance(header, int):
                self._read_more(self._shape.size_bytes)
                end = self._end_of_first_lines(header)
            else:
                self._fill(len(self._buffer) + self._shape.size_bytes)
                end = match.end() if (match := header.match(self._buffer)) else None
            if end is not None:
                self._header = self._cut(end)
                return
            if len(self._buffer) > _MAX_HEADER_BYTES:
                raise BadInput(f"--header matches nothing in the first {_MAX_HEADER_BYTES // MIB} MiB of the input")

    def _end_of_first_lines(self, count: int) -> int | None:
        end = 0
        for _ in range(count):
            if not (end := self._buffer.find(b"\n", end) + 1):
                return None
        return end

    def _fill(self, size_bytes: int) -> None:
        while len(self._buffer) < size_bytes and self._read_more(size_bytes - len(self._buffer)):
            pass

    def _read_more(self, most_bytes: int) -> bool:
        if len(self._buffer) > MAX_BLOCK_BYTES:
            raise BadInput("a block of --pipe would have over 2 GiB; check --recstart and --recend, or lower -N")
        data = b"" if self._has_ended else self._read(min(most_bytes, _READ_BYTES))
        self._buffer += data
        self._has_ended = not data
        return bool(data)

    def _cut(self, end: int) -> bytes:
        with memoryview(self._buffer) as view:
            block = b"".join((self._header, view[:end]))
        del self._buffer[:end]
        return block
