"""CSV files as people save them: the rows of a clean file, or a message that names the line and the cause."""

import csv
import io
import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise, takewhile
from typing import NamedTuple

from bagflow_common.errors import BadInput
from bagflow_common.units import shorten
from bagflow_proto.limits import MAX_TASK_BYTES

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 100  # More than any title takes, or the settings at the top of a sequencer's sample sheet.
_MAX_RTT_MS = 60_000  # No link survives a longer round trip.
_DECLARATION = re.compile(r"sep=([^\"\r\n])\s*", re.IGNORECASE)  # Excel's way to name the separator.
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class CsvRow(NamedTuple):
    """The cells of a row, and the line at which it starts."""

    line: int
    cells: list[str]


def encoding_of(start: bytes) -> str:
    """The encoding that a byte-order mark names, or UTF-8. Given four bytes, the library would start to guess."""
    return json.detect_encoding(start[:3].ljust(3))


class CsvTable:
    """A CSV file with a header, read once and as a stream.

    `required` names columns that it must have, and `likely` those that it may have, in lower case. They tell the
    header from a title above it; without them a title is refused, since it could also be the header of one column.
    `plain_reading` takes a separator, and returns advice on reading the file with no header and no quoting.
    Bytes that are not UTF-8 survive as surrogates: `cell.encode(errors="surrogateescape")` gives them back.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        required: Sequence[str] = (),
        *,
        likely: Collection[str] = (),
        plain_reading: Callable[[str], str] | None = None,
    ) -> None:
        self._plain_reading = plain_reading
        self.name = os.fspath(path)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_BYTES))
        lines = self._read_lines()
        blank, first = next(((index, line) for index, line in enumerate(lines) if _is_filled(line)), (0, ""))
        sample = [first, *islice(lines, _SAMPLE_LINES)]
        skipped, self.separator = self._find_header(sample, blank, required, likely)
        self.has_title = any(_is_filled(line) and not _DECLARATION.fullmatch(line) for line in sample[:skipped])
        # Spaces after the header's separators show that they are layout in the other rows too.
        spaced = f"{self.separator} " in sample[skipped]
        self._rows = self._read_rows(chain(sample[skipped:], lines), blank + skipped, spaced)
        header = next(self._rows)
        self.columns = self._name_columns(header)
        self._header = header
        self.header_line = header.line
        self.header_cells = [cell.strip() for cell in header.cells[: len(self.columns)]]
        self._positions = {name.lower(): position for position, name in enumerate(self.columns)}
        if missing := [name for name in required if name not in self._positions]:
            raise self.error(header.line, f"no column is named {missing[0]}; it needs {', '.join(required)}")

    def __iter__(self) -> Iterator[CsvRow]:
        """The rows that are not blank, each with one cell for each column."""
        width = len(self.columns)
        for row in self._rows:
            line, cells = row
            if any(self._hides_rows(cell) for cell in cells if "\n" in cell or "\r" in cell):
                raise self.error(line, self._explain_quote("a quote here and one further down make one row of several"))
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise self.error(line, self._explain_width(len(cells)))
            if width > 1 and cells == self._header.cells:
                raise self.error(line, "the header is repeated; delete this line")
            yield row if len(cells) == width else CsvRow(line, cells[:width])

    def text(self, row: CsvRow, column: str) -> str:
        """The cell of a required column, which must not be empty."""
        if cell := row.cells[self._positions[column]].strip():
            return cell
        raise self.error(row.line, f"{column} is empty")

    def number(self, row: CsvRow, column: str | int) -> float:
        """The finite number, 0 or more, in a column given by its lower-case name or its position."""
        position = self._positions[column] if isinstance(column, str) else column
        cell = row.cells[position].strip()
        if "," in cell and _DECIMAL_COMMA.fullmatch(cell):
            if _THOUSANDS_COMMA.fullmatch(cell):
                readings = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
                raise self.error(row.line, f"{cell} could mean {readings}; write one of these")
            cell = cell.replace(",", ".")
        try:
            if 0 <= (number := float(cell)) < math.inf:
                return number
        except ValueError:
            pass
        raise self.error(row.line, f"{self.columns[position]} must be a number, 0 or more, not {shorten(cell)}")

    def error(self, line: int, cause: str) -> BadInput:
        return BadInput(f"{self.name}, line {line}: {cause}")

    def _hides_rows(self, cell: str) -> bool:
        """Whether the quotes around a value of several lines are more likely text, such as ditto marks."""
        if cell.count(self.separator) < len(self.columns) - 1:
            return False
        bounds = self.separator + "\r\n"
        # Most programs that write tabs quote nothing.
        return self.separator == "\t" or (cell.lstrip(" ")[0] in bounds and cell.rstrip(" ")[-1] in bounds)

    def _explain_quote(self, cause: str) -> str:
        advice = f'{cause}; write a value that has a quote as "5"" disk"'
        return self._or_plainly(advice, ", and --header :")

    def _or_plainly(self, advice: str, more: str = "") -> str:
        return f"{advice}, or use {self._plain_reading(self.separator)}{more}" if self._plain_reading else advice

    def _read_lines(self) -> Iterator[str]:
        try:
            with (
                open(self.name, "rb") as raw,
                io.TextIOWrapper(raw, encoding_of(raw.peek(3)), errors="surrogateescape", newline="") as file,
            ):
                for number, line in enumerate(iter(lambda: file.readline(MAX_TASK_BYTES + 1), ""), 1):
                    if "\0" in line:
                        raise self.error(number, "it has a NUL byte, as workbooks do; save it as CSV UTF-8")
                    if len(line) > MAX_TASK_BYTES:
                        raise self.error(number, f"it is longer than the limit of {MAX_TASK_BYTES:,} bytes")
                    yield line
        except OSError as error:
            raise BadInput(f"cannot read {self.name}: {error.strerror}") from None
        except UnicodeError:
            raise BadInput(f"{self.name} starts as UTF-16 but does not go on so; save it as CSV UTF-8") from None

    def _find_header(
        self, sample: list[str], blank: int, required: Sequence[str], likely: Collection[str]
    ) -> tuple[int, str]:
        """Where the header is in a sample that follows `blank` blank lines, and the separator."""
        filled = [index for index, line in enumerate(sample) if _is_filled(line)]
        declared = ""
        if filled and (match := _DECLARATION.fullmatch(sample[filled[0]])):
            declared, filled = match[1], filled[1:]
        if not filled:
            raise BadInput(f"{self.name} is empty; it needs a header that names the columns")
        separators = declared or _SEPARATORS
        for index in filled if required else ():
            for separator in separators:
                if {cell.strip().lower() for cell in _split(sample[index:], separator)[0]}.issuperset(required):
                    return index, separator
        first = filled[0]
        if found := _header_below_title(sample, filled, separators, likely):
            return found
        # csv.Sniffer would save no lines here, and it can take a quoted character for the separator.
        records = {separator: _split(sample[first:], separator) for separator in separators}
        if fitting := [separator for separator in separators if len(records[separator][0]) > 1]:
            return first, max(fitting, key=lambda separator: _agreement(records[separator]))
        for separator, (_, *below) in records.items():
            tail = below[len(below) // 2 :]
            if len(below) > 1 and all(len(cells) == len(tail[0]) > 1 for cells in tail):
                raise self.error(blank + first + 1, _explain_title(separator))
        gaps = [below - above > 1 for above, below in pairwise(filled[:3])]
        if gaps == [True, False] or sample[first].startswith(("# ", "```")):
            raise self.error(blank + first + 1, "this looks like a title; start with the header, and then the values")
        return first, separators[0]

    def _read_rows(self, lines: Iterator[str], skipped: int, spaced: bool) -> Iterator[CsvRow]:
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=spaced, strict=True)
        line = skipped + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield CsvRow(line, cells)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise self.error(line, self._explain_quote(f"a quoted value does not end properly ({error})")) from None

    def _name_columns(self, header: CsvRow) -> list[str]:
        names = [cell.strip() for cell in header.cells]
        while not names[-1]:
            names.pop()
        names = [name or str(number) for number, name in enumerate(names, 1)]
        if re.search("[\udc80-\udcff]", "".join(names)):
            raise self.error(header.line, "the header is not UTF-8; save the file as CSV UTF-8")
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            cause = f"{count} columns are named {shorten(name)}; start with a header that names each once"
            raise self.error(header.line, self._or_plainly(cause))
        return names

    def _explain_width(self, found: int) -> str:
        width = len(self.columns)
        counts = f"it has {found} values, but the header in line {self._header.line} names {width}"
        if found < width:
            return f"{counts}; complete or delete this line, or delete any title above the header"
        return f"{counts}; delete any title above the header, or quote the value that contains {self.separator!r}"


def _is_filled(line: str) -> bool:
    return bool(line.strip().strip(f'{_SEPARATORS}" ').strip())


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """A lenient reading of a sample, without blank rows."""
    try:
        rows = [cells for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True) if any(cells)]
    except csv.Error:
        rows = []  # The strict reading will name the line.
    return rows or [[]]


def _header_below_title(
    sample: list[str], filled: list[int], separators: str, likely: Collection[str]
) -> tuple[int, str] | None:
    """The first line with the most likely names and its separator, unless rows of its table stand right above it."""

    def names(index: int, separator: str) -> list[str]:
        return [cell.strip().casefold() for cell in _split([sample[index]], separator)[0] if cell.strip()]

    def rank(place: tuple[int, str]) -> tuple[int, int, int]:
        cells = names(*place)
        return len(set(cells).intersection(likely)), -place[0], len(cells)

    best = index, separator = max(((index, separator) for index in filled for separator in separators), key=rank)
    if index == filled[0]:
        return None
    width = len(names(*best))
    touching = takewhile(lambda line: line in filled, range(index - 1, -1, -1))
    if width == 1:
        is_title = all(" " in sample[line].strip() for line in touching)
    else:
        is_title = all(sample[line].startswith("#") or len(names(line, separator)) != width for line in touching)
    return best if is_title else None


def _agreement(records: list[list[str]]) -> tuple[int, int]:
    width = len(records[0])
    return sum(len(cells) == width for cells in records), width


def _explain_title(separator: str) -> str:
    return (
        f"this looks like a title, since {separator!r} splits the lines below into columns; delete what stands "
        "above the header or, if the file has one column, put its values in double quotes"
    )


@dataclass(frozen=True, slots=True)
class RttMatrix:
    """Round trips between sites. A message from a to b takes half of `rtt_ms[a][b]`."""

    sites: list[str]
    rtt_ms: dict[str, dict[str, float]]


def read_rtt_matrix(path: str | os.PathLike[str]) -> RttMatrix:
    """Read a square table of milliseconds, with the sites' names in its first row and column."""
    table = CsvTable(path)
    sites = table.columns[1:]
    if not sites:
        raise BadInput(f"{table.name}: the first row must name the sites, after one empty cell; delete any title")
    spellings = {site.lower(): site for site in sites} | {site: site for site in sites}
    rtt_ms: dict[str, dict[str, float]] = {}
    for row in table:
        name = row.cells[0].strip()
        if (site := spellings.get(name) or spellings.get(name.lower())) is None:
            raise table.error(row.line, f"the first row names no site {shorten(name)}")
        if site in rtt_ms:
            raise table.error(row.line, f"site {site} has a second row")
        rtt_ms[site] = {other: table.number(row, position) for position, other in enumerate(sites, 1)}
        if max(rtt_ms[site].values()) > _MAX_RTT_MS:
            raise table.error(row.line, f"a round trip is over {_MAX_RTT_MS:,}; the unit is milliseconds")
    if missing := [site for site in sites if site not in rtt_ms]:
        raise BadInput(f"{table.name}: site {missing[0]} has a column but no row")
    return RttMatrix(sites, {site: rtt_ms[site] for site in sites})
