"""One source of values: arguments, a file of lines, a range or a CSV."""

import marshal
import os
import re
import stat
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from bagflow_agent.errors import BadInput
from bagflow_agent.tables import Table
from bagflow_agent.units import shorten
from bagflow_proto.limits import KIB, MAX_TASK_BYTES, MAX_TASKS_PER_BAG

Row = tuple[bytes, ...]

_CHUNK_BYTES = 64 * KIB
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_RANGE = re.compile(r"\s*(-?[0-9]{1,30})\s*-\s*(-?[0-9]{1,30})\s*")


@dataclass(frozen=True, slots=True)
class Source:
    names: Sequence[str | None]  # one for each value in a row; None is known by its number
    count: int | None  # None: a stream, which can be read only once
    rows: Callable[[], Iterator[Row]]


def check_row(row: Row, where: str) -> Row:
    if any(b"\0" in value for value in row):
        raise BadInput(f"{where}: a value has a NUL byte, which no argument can hold")
    if sum(map(len, row)) > MAX_TASK_BYTES:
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
        raise BadInput(f"--range {shorten(text)} is not of the form A-B, such as 1-100")
    first, last = int(match[1]), int(match[2])
    if first > last:
        raise BadInput(f"--range {text} runs backwards; write {last}-{first}")
    # 001-100 keeps its zeros, as {001..100} does in bash.
    width = len(match[1]) if match[1].startswith("0") else 0
    return Source([None], last - first + 1, lambda: ((b"%0*d" % (width, n),) for n in range(first, last + 1)))


def from_csv(path: str) -> Source:
    table = Table("/dev/stdin" if path == "-" else path)
    rows = (
        check_row(tuple(cell.encode(errors="surrogateescape") for cell in cells), f"{table.name}, line {line}")
        for line, cells in table
    )
    return snapshot(Source(table.columns, None, lambda: rows))


def from_lines(path: str, *, null: bool) -> Source:
    """The lines of a file, or of standard input for `-`. A pipe is a stream; a regular file is checked at once."""
    name = "standard input" if path == "-" else path
    with _reading(name):
        regular = stat.S_ISREG(os.stat(0 if path == "-" else path).st_mode)

    def rows() -> Iterator[Row]:
        # Unbuffered: a thread that waits in a buffered read holds a lock that the interpreter needs to exit.
        with _reading(name), open(0 if path == "-" else path, "rb", buffering=0, closefd=path != "-") as file:
            yield from _split(file, name, null)

    source = Source([None], None, rows)
    return snapshot(source) if regular or os.path.isdir(path) else source


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None


def _split(file: IO[bytes], name: str, null: bool) -> Iterator[Row]:
    separator, unit = (b"\0", "value") if null else (b"\n", "line")
    number, rest, ended = 0, b"", False
    while not ended:
        chunk = file.read(_CHUNK_BYTES)
        ended = not chunk
        if not null and b"\0" in chunk:
            line = number + 1 + chunk.count(b"\n", 0, chunk.index(b"\0"))
            raise BadInput(
                f"{name}, line {line}: it has a NUL byte; if those separate the values, add -0, "
                "and if the text is UTF-16, save it as UTF-8"
            )
        *records, rest = (rest + (chunk or separator * bool(rest))).split(separator)
        for record in records:
            number += 1
            if len(record) > MAX_TASK_BYTES:
                rest = record
                number -= 1
                break
            if not null:
                record = (record.removeprefix(_BYTE_ORDER_MARK) if number == 1 else record).removesuffix(b"\r")
            yield (record,)
        if len(rest) > MAX_TASK_BYTES:
            raise BadInput(f"{name}, {unit} {number + 1}: it is longer than the limit of {MAX_TASK_BYTES:,} bytes")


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
