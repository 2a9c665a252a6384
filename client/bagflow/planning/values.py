"""The values of a bag's tasks: sources are paired and multiplied, lazily, as in GNU parallel."""

import contextlib
import logging
import math
import operator
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Number

from bagflow.errors import as_input_error
from bagflow.planning import sources
from bagflow.planning.combining import Listed, SourceOptions, open_sources
from bagflow.planning.shell_words import as_command
from bagflow.planning.sources import Row, Source, Warn
from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import FieldUse
from bagflow_common.units import shorten
from bagflow_proto.limits import MAX_TASK_BYTES, MAX_TASKS_PER_BAG

_MARKERS = (":::", ":::+", "::::", "::::+")

_log = logging.getLogger("bagflow")


class Values:
    """The values of a bag's tasks, to be read once: the product of some sources, of which the last varies fastest.

    If `count` is known, every source has been checked. Otherwise reading may block, and may raise BadInput.
    """

    def __init__(self, factors: Sequence[Source], *, is_batched: bool = False) -> None:
        """Only the first factor may be a stream. The rows of a batched one may hold several values for each column."""
        self._is_batched = is_batched
        self._factors = factors
        names = (name for factor in factors for name in factor.names)
        self.columns = [name or str(number) for number, name in enumerate(names, 1)]
        if repeated := [name for name, count in Counter(self.columns).items() if count > 1]:
            raise BadInput(f"two sources have a column named {repeated[0]}; rename one")
        counts = [factor.count for factor in self._factors if factor.count is not None]
        sources.check_count(math.prod(counts))
        self.count = math.prod(counts) if len(counts) == len(factors) else None

    def __iter__(self) -> Iterator[Row]:
        if any(factor.count == 0 for factor in self._factors):
            return
        combined = self._is_batched or len(self.columns) > 1
        for number, row in enumerate(_product(self._factors), 1):
            if number > MAX_TASKS_PER_BAG:
                sources.check_count(number)
            if combined and sum(map(len, row)) > MAX_TASK_BYTES:
                sources.check_row(row, f"task {number}")
            yield row


def _product(factors: Sequence[Source]) -> Iterator[Row]:
    *outer, last = factors
    if not outer:
        return last.rows()
    return (head + tail for head in _product(outer) for tail in last.rows())


def no_values() -> Values:
    """The values of a bag that runs its command once."""
    return Values([Source([], 1, lambda: iter([()]))])


@as_input_error()
def parse_arguments(
    arguments: Sequence[str],
    *,
    ranges: Sequence[str] = (),
    csv_files: Sequence[str] = (),
    arg_files: Sequence[str] = (),
    null: bool = False,
    once: bool = False,
    colsep: str | None = None,
    header: str | None = None,
    link: bool = False,
    quote: bool = False,
    path_templates: Sequence[str | bytes] = (),
    warn: Warn = _log.warning,
) -> tuple[list[bytes], Values]:
    """Read a command and its values as `bagflow run` does, for `Client.run`, `submit` or `dry_run`.

    Sources are numbered in this order: CSV columns, ranges, `arg_files`, then those after the command.
    With no source, the values are the lines of standard input. For a pipe, `warn` may be called as it is read.
    `path_templates` are those of `input` and `output`, whose placeholders help to find a CSV file's header.
    With `quote`, words that look like the shell's are the program's arguments all the same.
    """
    if any(isinstance(given, str | bytes) for given in (arguments, ranges, csv_files, arg_files, path_templates)):
        raise BadInput("arguments, ranges, csv_files, arg_files and path_templates are lists, even of one item")
    options = SourceOptions(ranges, csv_files, arg_files, null, colsep, header, link)
    starts = [index for index, argument in enumerate(arguments) if argument in _MARKERS]
    words = [os.fsencode(word) for word in arguments[: starts[0] if starts else None]]
    words = words if quote else as_command(words)
    if once:
        if starts or options.names_sources or options.splits:
            raise BadInput("--once makes one task with no values, so it cannot go with :::, ::::, -a, --range or --csv")
        if not words:
            raise BadInput("--once needs a command")
        return words, no_values()
    listed = _sources_after_command(arguments, starts)
    if not (listed or options.names_sources):
        _require_standard_input(has_command=bool(words))
        listed.append(("::::", ["-"]))
    field_use = FieldUse.of([*words, *map(os.fsencode, path_templates)])
    values = Values(open_sources(listed, options, field_use, warn, has_command=bool(words)))
    if words and values.count and not quote and re.match(rb"\s*\{1?\}(?:\s|\Z)", words[0]):
        _refuse_command_as_program(next(iter(values))[0])
    return words, values


def from_keywords(templates: Sequence[bytes], items: Iterable[object] | None, options: SourceOptions) -> Values:
    """The values of `Client.submit`: the sources that its keywords name, and then the items."""
    if options == SourceOptions():
        return items if isinstance(items, Values) else no_values() if items is None else from_iterable(items)
    if isinstance(items, Values):
        raise BadInput("parse_arguments has read these values already; give it the options that concern their sources")
    listed: list[Listed] = [] if items is None else [(":::", _source_of(items))]
    if not (listed or options.names_sources):
        raise BadInput("colsep, header, link and null need values, arg_file, range or csv")
    return Values(open_sources(listed, options, FieldUse.of(templates), _log.warning, has_command=bool(templates)))


def _refuse_command_as_program(value: bytes) -> None:
    """GNU parallel does not quote the values of a command that starts with one."""
    if b" " in value and not os.path.lexists(value):
        raise BadInput(
            f"{shorten(value)} would be the name of a program, since a value stays text; to run values as shell "
            "commands, give no command, or start it with `eval {}`"
        )


def _sources_after_command(arguments: Sequence[str], starts: list[int]) -> list[Listed]:
    """Each source's marker, with its values or its one file."""
    wanted: list[Listed] = []
    for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False):
        marker, items = arguments[start], arguments[start + 1 : end]
        if not marker.startswith("::::"):
            wanted.append((marker, items))
        elif items:
            wanted += [(marker, [path]) for path in items]
        else:
            raise BadInput(f"{marker} needs the name of a file after it")
    return wanted


def _require_standard_input(*, has_command: bool) -> None:
    """A terminal or /dev/null is what a command has when nobody meant to give it values."""
    with contextlib.suppress(OSError):
        if not stat.S_ISCHR(os.fstat(0).st_mode):
            return
    if not has_command:
        raise BadInput("there is nothing to run; give a command and its values, or pipe shell lines in")
    raise BadInput(
        "the command has no values. To run it as one task, put --once before it. Otherwise give values with :::, "
        "::::, --range, --csv or a pipe; `:::: -` reads them from the terminal"
    )


def from_iterable(items: Iterable[object]) -> Values:
    """Values from Python: each item is text, bytes, a path or a number, or a tuple, list or dict of those."""
    return Values([_source_of(items)])


def _source_of(items: Iterable[object]) -> Source:
    if isinstance(items, str | bytes | os.PathLike | Mapping) or not isinstance(items, Iterable):
        raise BadInput(f"values must be a list or another iterable with an item for each task, not {_kind(items)}")
    if hasattr(items, "columns"):
        raise BadInput(f"iterating over {_kind(items)} gives its columns; pass its rows, as a list of dicts")
    try:
        sources.check_count(operator.length_hint(items))
    except OverflowError:
        sources.check_count(MAX_TASKS_PER_BAG + 1)
    if isinstance(items, range):
        return Source([None], len(items), lambda: ((b"%d" % number,) for number in items))
    iterator = iter(items)
    try:
        first = next(iterator)
    except StopIteration:
        return Source([None], 0, lambda: iter(()))
    keys = list(first) if isinstance(first, Mapping) else None
    width = len(_row(first, keys, 1))

    def rows() -> Iterator[Row]:
        for number, item in enumerate(chain([first], iterator), 1):
            if len(row := _row(item, keys, number)) != width:
                raise BadInput(f"item {number} has {len(row)} values, but the first has {width}")
            yield row

    source = Source([None] * width if keys is None else [str(key) for key in keys], None, rows)
    return source if isinstance(items, Iterator) else sources.snapshot(source)


def _row(item: object, keys: list[object] | None, number: int) -> Row:
    where = f"item {number}"
    cells: Iterable[object]
    if keys is None:
        cells = item if isinstance(item, tuple | list) else (item,)
    elif isinstance(item, Mapping) and item.keys() == set(keys):
        cells = (item[key] for key in keys)
    else:
        raise BadInput(f"{where} must be a dict with the keys of the first: {', '.join(map(str, keys))}")
    return sources.check_row(tuple(_encode(cell, where) for cell in cells), where)


def _encode(value: object, where: str) -> bytes:
    if isinstance(value, Number):
        return str(value).encode()
    if not isinstance(value, str | bytes | os.PathLike):
        raise BadInput(f"{where}: a value must be text, bytes, a path or a number, not {_kind(value)}")
    try:
        return os.fsencode(value)
    except UnicodeEncodeError as error:
        raise BadInput(f"{where}: {error}") from None


def _kind(value: object) -> str:
    return f"a {type(value).__name__}"
