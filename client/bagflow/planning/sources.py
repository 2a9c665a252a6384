"""One source of values: arguments, a file of lines or a range."""

import codecs
import marshal
import os
import re
import select
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from typing import IO

from bagflow_common.errors import BadInput
from bagflow_common.tables import encoding_of
from bagflow_common.units import shorten
from bagflow_proto.limits import KIB, MAX_TASK_BYTES, MAX_TASKS_PER_BAG

Row = tuple[bytes, ...]
Warn = Callable[[str], None]

_CHUNK_BYTES = 64 * KIB
_RANGE = re.compile(r"\s*(-?[0-9]{1,30})\s*-\s*(-?[0-9]{1,30})\s*(?::\s*([0-9]{1,30})\s*)?")


@dataclass(frozen=True, slots=True)
class Source:
    """Rows of values, with the names of their columns."""

    names: Sequence[str | None]  # a column without a name is known by its number
    count: int | None  # None for a stream, which can be read only once
    rows: Callable[[], Iterator[Row]]


def check_row(row: Row, where: str) -> Row:
    joined = b"".join(row)
    if b"\0" in joined:
        raise BadInput(f"{where}: a value has a NUL byte, which no argument can hold")
    if len(joined) > MAX_TASK_BYTES:
        raise BadInput(f"{where}: the values of one task are over the limit of {MAX_TASK_BYTES:,} bytes")
    return row


def check_count(count: int) -> None:
    if count > MAX_TASKS_PER_BAG:
        raise BadInput(f"there are more values than the limit of {MAX_TASKS_PER_BAG:,} tasks in a bag")


def from_arguments(arguments: Sequence[str]) -> Source:
    rows = [check_row((os.fsencode(argument),), "after :::") for argument in arguments]
    return Source([None], len(rows), rows.__iter__)


def from_range(text: str) -> Source:
    match = _RANGE.fullmatch(text)
    if not match:
        raise BadInput(f"--range {shorten(text)} is not of the form A-B or A-B:STEP, such as 1-100 or 0-100:5")
    first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
    if not step:
        raise BadInput(f"--range {text}: the step must be 1 or more")
    if first > last:
        raise BadInput(f"--range {text} runs backwards; write {last}-{first}")
    # 001-100 keeps its zeros, as {001..100} does in bash.
    width = len(match[1]) if match[1].startswith("0") else 0
    numbers = range(first, last + 1, step)
    return Source([None], (last - first) // step + 1, lambda: ((b"%0*d" % (width, n),) for n in numbers))


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def from_lines(path: str, *, null: bool, warn: Warn) -> Source:
    """The lines of a file, or of standard input for `-`. A pipe is a stream; any other file is checked at once."""
    name, target = name_of(path), 0 if path == "-" else path
    with _reading(name):
        mode = os.stat(target).st_mode

    def rows() -> Iterator[Row]:
        # Unbuffered: a thread that waits in a buffered read holds a lock that the interpreter needs to exit.
        with _reading(name), open(target, "rb", buffering=0, closefd=path != "-") as file:
            records = _records(file, name, null)
            yield from zip(records if null else _lines(records, name, warn))

    source = Source([None], None, rows)
    return snapshot(source) if stat.S_ISREG(mode) or stat.S_ISDIR(mode) else source


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"{name} starts as UTF-16 but does not go on so; save it as UTF-8") from None


def _records(file: IO[bytes], name: str, null: bool) -> Iterator[bytes]:
    separator, unit = (b"\0", "value") if null else (b"\n", "line")
    number, unfinished = 1, bytearray()
    chunks = iter(lambda: _read_chunk(file), b"")
    for chunk in chunks if null else _as_utf8(chunks):
        if not null and b"\0" in chunk:
            number += chunk.count(b"\n", 0, chunk.index(b"\0"))
            raise BadInput(
                f"{name}, line {number}: it has a NUL byte; if those separate the values, add -0, "
                "and otherwise save it as UTF-8 text"
            )
        first, *others = chunk.split(separator)
        unfinished += first
        if len(unfinished) > MAX_TASK_BYTES:
            raise BadInput(f"{name}, {unit} {number}: it is longer than the limit of {MAX_TASK_BYTES:,} bytes")
        if others:
            yield bytes(unfinished)
            yield from others[:-1]
            number, unfinished = number + len(others), bytearray(others[-1])
    if unfinished:
        yield bytes(unfinished)


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    if not (first := next(chunks, b"")):
        return
    for text in codecs.iterdecode(chain([first], chunks), encoding_of(first), "surrogateescape"):
        yield text.encode(errors="surrogateescape")


def _read_chunk(file: IO[bytes]) -> bytes:
    # Another program may have left a shared pipe non-blocking, and then "nothing yet" must not pass for the end.
    while (chunk := file.read(_CHUNK_BYTES)) is None:
        select.select([file], [], [])
    return chunk


def _lines(records: Iterator[bytes], name: str, warn: Warn) -> Iterator[bytes]:
    """Drop what editors add: carriage returns, and blank lines at the end."""
    blanks: list[tuple[bytes, int]] = []  # runs of equal blank lines, held back until more follows
    warned = has_warned_of_space = False
    for number, record in enumerate(records, 1):
        line = record.removesuffix(b"\r")
        if b"\r" in line.rstrip(b"\r"):
            raise BadInput(
                f"{name}, line {number}: it has a carriage return inside; if those end the lines, convert them with "
                "tr '\\r' '\\n', and if they belong to a value, separate the values by NUL bytes and add -0"
            )
        if not line or line.isspace():
            check_count(number)
            repeats = blanks.pop()[1] if blanks and blanks[-1][0] == line else 0
            blanks.append((line, repeats + 1))
            continue
        if blanks:
            if not warned:
                warn(f"{name}, line {number - 1} is blank; it counts as a value, as in GNU parallel")
            for blank, repeats in blanks:
                yield from repeat(blank, repeats)
            blanks, warned = [], True
        if not has_warned_of_space and line.endswith((b" ", b"\t")):
            warn(f"{name}, line {number}: the space at its end is part of the value, as in GNU parallel")
            has_warned_of_space = True
        yield line


def snapshot(source: Source) -> Source:
    """Read a stream to its end, so that it is checked and counted, can be repeated, and no task can change it."""
    if source.count is not None:
        return source
    spool = _Spool(source.rows())
    return Source(source.names, spool.count, spool.rows)


class _Spool:
    """Rows in batches: the last one in memory, and the others in a nameless temporary file."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.count = 0
        self._file: IO[bytes] | None = None
        self._sizes: list[int] = []
        self._batch: list[Row] = []
        size = 0
        for row in rows:
            self.count += 1
            self._batch.append(row)
            size += sum(map(len, row)) + 8 * len(row)
            if size > _CHUNK_BYTES:
                check_count(self.count)
                self._spill()
                size = 0

    def rows(self) -> Iterator[Row]:
        offset = 0
        for size in self._sizes:
            assert self._file
            yield from marshal.loads(os.pread(self._file.fileno(), size, offset))
            offset += size
        yield from self._batch

    def _spill(self) -> None:
        import tempfile

        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._sizes.append(self._file.write(marshal.dumps(self._batch)))
            self._file.flush()
        except OSError as error:
            raise BadInput(f"cannot keep the values in a temporary file: {error}; set TMPDIR") from None
        self._batch = []
