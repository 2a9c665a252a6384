"""Records as tables for people, as JSON for programs, and as CSV for spreadsheets."""

from __future__ import annotations

import csv
import json
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

import bagflow
from bagflow_common.text import binary_size, excerpt

_CELL_CHARACTERS = 100
_PAGE_ROWS = 10_000
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")  # the signs that OWASP lists for CSV injection

RESULT_HEADER = "TASK STATE EXIT AGENT STARTED SECONDS MEMORY STARTS VALUES ERROR"
PEER_HEADER = "NAME ADDRESS SLOTS RUNNING QUEUED SPEED LOAD FETCHED MEMORY GPUS RESOURCES LABELS"


def print_json(records: Iterable[Any]) -> None:
    """Takes dicts, or dataclasses with slots."""
    for record in records:
        fields = record if isinstance(record, dict) else {name: getattr(record, name) for name in record.__slots__}
        sys.stdout.write(json.dumps(fields) + "\n")


class TextTable:
    """A table that is printed a page at a time. Columns only ever widen, so no earlier page is kept."""

    def __init__(self, header: str, most_characters: int | None = None) -> None:
        self._most_characters = most_characters  # of a line
        self._lines = [header.split()]
        self._widths = [0] * len(header.split())

    def add(self, row: Sequence[object]) -> None:
        self._lines.append([_cell(value) for value in row])
        if len(self._lines) > _PAGE_ROWS:
            self.print()

    def print(self, rows: Iterable[Sequence[object]] = ()) -> None:
        """Print the rows that have been added, and then these."""
        for row in rows:
            self.add(row)
        lines, self._lines = self._lines, []
        for line in lines:
            self._widths = [max(width, _width(cell)) for width, cell in zip(self._widths, line, strict=True)]
        for line in lines:
            cells = (cell + " " * (width - _width(cell)) for width, cell in zip(self._widths, line, strict=True))
            text = "  ".join(cells).rstrip()
            if self._most_characters and len(text) > self._most_characters:
                text = text[: self._most_characters - 3] + "..."
            sys.stdout.buffer.write((text + "\n").encode(sys.stdout.encoding, "backslashreplace"))


def _cell(value: object) -> str:
    text = "-" if value is None or value == "" else str(value)
    return excerpt(text, _CELL_CHARACTERS)


def _width(text: str) -> int:
    if text.isascii():  # as most cells are, and rich takes longer to tell
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def result_row(result: bagflow.Result) -> list[object]:
    return [
        result.task,
        result.state,
        result.exit_code if result.signal is None else f"signal {result.signal}",
        result.agent,
        result.started and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(result.started)),
        None if result.seconds is None else f"{result.seconds:.3f}",
        result.max_rss_bytes and binary_size(result.max_rss_bytes),
        result.starts,
        " ".join(value if name.isdigit() else f"{name}={value}" for name, value in result.values.items()),
        result.error,
    ]


def peer_row(peer: bagflow.Peer) -> list[object]:
    counts = [peer.slots, peer.running, peer.queued]
    labels = ",".join(f"{key}={value}" for key, value in peer.labels.items())
    measures = [f"{peer.speed:.2f}", f"{peer.load:.0%}", binary_size(peer.fetched_bytes)]
    resources = ",".join(f"{name}={amount}" for name, amount in peer.resources.items())
    return [peer.name, peer.address, *counts, *measures, binary_size(peer.memory_bytes), peer.gpus, resources, labels]


def print_csv(row: Sequence[object]) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    _CSV_WRITER.writerow(map(_defused, row))


class _CsvOutput:
    """Writes rows with their exact bytes, and ends them in LF. A dialect that did so would not quote a lone CR."""

    def write(self, row: str) -> None:
        sys.stdout.buffer.write(row.removesuffix("\r\n").encode(errors="surrogateescape") + b"\n")


_CSV_WRITER = csv.writer(_CsvOutput())


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
