"""Sources with several values in a row: a `--csv` file, or lines that `--colsep` splits."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from bagflow.planning.sources import Row, Source, Warn, check_row, snapshot
from bagflow_common.errors import BadInput
from bagflow_common.tables import CsvTable
from bagflow_common.templates.fields import FieldUse
from bagflow_common.units import shorten

_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,7}\Z")
_COLUMN_NAME = re.compile(r"[^\W\d]+")
_SUMMARY = re.compile(rb"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_ROWS_COMPARED = 20
_SPELLINGS = {"\t": r"\t", "|": r"\|"}


def from_csv(path: str, field_use: FieldUse, warn: Warn) -> Source:
    table = CsvTable("/dev/stdin" if path == "-" else path, likely=field_use.names, plain_reading=_plain_reading)
    table_rows = iter(table)
    first_rows = list(islice(table_rows, _ROWS_COMPARED))
    if table.has_title:
        warn(f"{table.name}: the header is in line {table.header_line}, so what stands above it is left out")
    if not any(name.casefold() in field_use.names for name in table.columns):
        _check_header(table, [cells for _, cells in first_rows], warn)
    names = [None if name == str(number) else name for number, name in enumerate(table.columns, 1)]

    place = f"{table.name}, line"
    if len(names) == 1 and " " in table.columns[0] and first_rows and _COLUMN_NAME.fullmatch(first_rows[0].cells[0]):
        line, (cell,) = first_rows[0]
        warn(f"{place} {line}: {cell!r} counts as a value; if it is the header, delete the title above it")

    def rows() -> Iterator[tuple[int, Row]]:
        for line, cells in chain(first_rows, table_rows):
            yield line, check_row(tuple(cell.encode(errors="surrogateescape") for cell in cells), f"{place} {line}")

    return snapshot(Source(names, None, lambda: _warning_of_odd_ends(rows(), place, warn)))


def _warning_of_odd_ends(rows: Iterator[tuple[int, Row]], place: str, warn: Warn) -> Iterator[Row]:
    """The rows, with a warning if the first or last looks like a title, units, a total or a note. It stays a task."""
    ends: list[tuple[int, Row]] = []  # the last two
    for count, (number, row) in enumerate(rows, 1):
        ends = [*ends[-1:], (number, row)]
        if count == 2 and _is_sparse(ends[0][1], row):
            warn(
                f"{place} {ends[0][0]}: it is mostly empty, but counts as a task; if it is a title or units, delete it"
            )
        yield row
    if not ends:
        return
    number, row = ends[-1]
    if _SUMMARY.fullmatch(label := next((cell.strip() for cell in row if cell.strip()), b"")):
        warn(f"{place} {number}: the row {shorten(label)} counts as a task; if it sums up the others, delete it")
    elif _is_sparse(row, ends[0][1]):
        warn(f"{place} {number}: it is mostly empty, but counts as a task; if it is a note, delete it")


def _is_sparse(row: Row, neighbour: Row) -> bool:
    return 2 * sum(map(bool, row)) <= sum(map(bool, neighbour))


def _plain_reading(separator: str) -> str:
    return f"--colsep '{_SPELLINGS.get(separator, separator)}' with :::: FILE in place of --csv"


def _check_header(table: CsvTable, rows: Sequence[Sequence[str]], warn: Warn) -> None:
    """Refuse a header that looks like values. A command that names no column does not show that there is one."""
    header = shorten(" ".join(table.columns))
    plainly = _plain_reading(table.separator)
    columns = [[row[position].strip() for row in rows] for position in range(len(table.columns))]
    named = [(name, cells) for name, cells in zip(table.header_cells, columns, strict=True) if name]
    if all(_NUMBER.fullmatch(name) for name, _ in named) or any(_is_like(name, cells) for name, cells in named):
        raise table.error(
            table.header_line,
            f"{header} would be taken for the header, but looks like values; add a header, or use {plainly}. "
            "If it is the header, name one of its columns in the command",
        )
    warn(
        f"{table.name}, line {table.header_line}: {header} is taken for the header, so it is no task; "
        f"for a file with no header, use {plainly}"
    )


def _is_like(name: str, cells: Sequence[str]) -> bool:
    shapes = {_shape(cell) for cell in cells if cell}
    return name in cells or shapes == {_shape(name)}


def _shape(cell: str) -> str:
    """What the values of one column tend to share: being numbers, a file's extension, or all but their digits."""
    if _NUMBER.fullmatch(cell):
        return "0"
    extension = _EXTENSION.search(cell)
    return extension[0] if extension else re.sub("[0-9]+", "0", cell)


class ColumnSplitter:
    """Splits lines like GNU parallel's `--colsep` and `--header`: quotes are text, and outer spaces go."""

    def __init__(self, colsep: str | None, header: str | None, field_use: FieldUse) -> None:
        if header not in (None, ":"):
            raise BadInput("--header takes only a colon, which makes the first line of each source its header")
        pattern = r"\t" if colsep is None else colsep
        if re.search(r"\[:[a-z]+:\]", pattern):
            raise BadInput(r"--colsep knows no classes such as [:space:]; write \s, or list the characters")
        try:
            self._separator = re.compile(os.fsencode(pattern))
        except (re.error, OverflowError, RecursionError) as error:
            raise BadInput(f"--colsep {shorten(pattern)} is not a regular expression: {error}") from None
        if self._separator.match(b"") or self._separator.fullmatch(b"\0"):
            raise BadInput(
                f"--colsep {shorten(pattern)} is a regular expression that matches everywhere; "
                r"put a backslash before a special character, as in '\|'"
            )
        self._pattern = pattern
        self._has_header = header is not None
        self._field_use = field_use

    def split(self, source: Source, place: str, warn: Warn) -> Source:
        """`place` with a number says where a row is. A stream is read as far as its first row."""
        filled = ((number, line) for number, (line,) in enumerate(source.rows(), 1) if line.strip())
        if (first := next(filled, None)) is None:
            # With no row to show the columns, the source has whichever the command asks for.
            asked = sorted(self._field_use.names) if self._has_header else []
            return Source([*asked, *[None] * max(1, self._field_use.last_position)], 0, lambda: iter(()))
        first_number, first_cells = first[0], self._cells(first[1])
        width = len(first_cells)

        if width == 1 and (other := re.search(rb"[\t,;|]", first[1])):
            spelling = _SPELLINGS.get(other[0].decode(), other[0].decode())
            warn(
                f"{place} {first_number}: it has no '{self._pattern}', so it is one column; "
                f"if '{spelling}' separates the columns, use --colsep '{spelling}'"
            )
        if any(len(cell) > 1 and cell.startswith(b'"') and cell.endswith(b'"') for cell in first_cells):
            warn(f"{place} {first_number}: with --colsep, quotes are part of a value; --csv would remove them")

        def rows() -> Iterator[tuple[int, Row]]:
            for number, line in filled if self._has_header else chain([first], filled):
                cells = self._cells(line)
                if len(cells) < width or any(cells[width:]):
                    raise BadInput(
                        f"{place} {number}: --colsep splits it into {len(cells)} values, but the first into {width}"
                    )
                yield number, cells[:width]

        names = _names(first_cells, f"{place} {first_number}") if self._has_header else [None] * width
        split = Source(names, None, lambda: _warning_of_odd_ends(rows(), place, warn))
        return split if source.count is None else snapshot(split)

    def _cells(self, line: bytes) -> Row:
        return tuple((cell or b"").strip() for cell in self._separator.split(line))


def _names(header: Row, where: str) -> list[str | None]:
    name, count = Counter(filter(None, header)).most_common(1)[0] if any(header) else (b"", 0)
    if count > 1:
        raise BadInput(f"{where}: {count} columns are named {shorten(name)}")
    return [os.fsdecode(cell) or None for cell in header]
