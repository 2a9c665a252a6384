"""The values of a bag's tasks: sources are paired and multiplied, lazily, as in GNU parallel."""

import contextlib
import logging
import math
import operator
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from numbers import Number

from bagflow.errors import as_input_error
from bagflow.planning import sources
from bagflow.planning.sheets import ColumnSplitter, from_csv
from bagflow.planning.sources import Row, Source, Warn
from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import FieldUse
from bagflow_common.units import shorten
from bagflow_proto.limits import MAX_TASK_BYTES, MAX_TASKS_PER_BAG

_MARKERS = (":::", ":::+", "::::", "::::+")
_MAX_SOURCES = 100

_log = logging.getLogger("bagflow")


class Values:
    """The values of a bag's tasks, to be read once: the product of some sources, of which the last varies fastest.

    If `count` is known, every source has been checked. Otherwise reading may block, and may raise BadInput.
    """

    def __init__(self, factors: Sequence[Source]) -> None:
        """Only the first factor may be a stream."""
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
        combined = len(self.columns) > 1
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
    null: bool = False,
    once: bool = False,
    colsep: str | None = None,
    header: str | None = None,
    path_templates: Sequence[str | bytes] = (),
    warn: Warn = _log.warning,
) -> tuple[list[bytes], Values]:
    """Read a command and its values as `bagflow run` does, for `Client.run`, `submit` or `dry_run`.

    Sources are numbered in this order: CSV columns, ranges, then those after the command.
    With no source, the values are the lines of standard input. For a pipe, `warn` may be called as it is read.
    `path_templates` are those of `input` and `output`, whose placeholders help to find a CSV file's header.
    """
    if any(isinstance(given, str | bytes) for given in (arguments, ranges, csv_files, path_templates)):
        raise BadInput("arguments, ranges, csv_files and path_templates are lists, even of one item")
    starts = [index for index, argument in enumerate(arguments) if argument in _MARKERS]
    words = [os.fsencode(word) for word in arguments[: starts[0] if starts else None]]
    splits = colsep is not None or header is not None
    if once:
        if starts or ranges or csv_files or splits:
            raise BadInput("--once makes one task with no values, so it cannot go with :::, ::::, --range or --csv")
        if not words:
            raise BadInput("--once needs a command")
        return words, no_values()
    if csv_files and not words:
        raise BadInput("--csv needs a command, such as: ./model --rate {rate}")
    wanted = _sources_after_command(arguments, starts)
    if not (wanted or ranges or csv_files):
        _require_standard_input(has_command=bool(words))
        wanted.append(("::::", ["-"]))
    if splits and not wanted:
        raise BadInput("--colsep and --header split the lines of :::: FILE; --csv finds its separator by itself")
    if len(wanted) + len(ranges) + len(csv_files) > _MAX_SOURCES:
        raise BadInput(f"there are more than {_MAX_SOURCES} sources of values; :::: takes files that list values")
    if [*csv_files, *(items[0] for marker, items in wanted if marker.startswith("::::"))].count("-") > 1:
        raise BadInput("standard input can be the source of values only once")

    field_use = FieldUse.of([*words, *map(os.fsencode, path_templates)])
    splitter = ColumnSplitter(colsep, header, field_use) if splits else None
    groups = [[from_csv(path, field_use, warn)] for path in csv_files]
    groups += [[sources.from_range(text)] for text in ranges]
    for marker, items in wanted:
        if marker.startswith("::::"):
            place = f"{sources.name_of(items[0])}, line"
            source = sources.from_lines(items[0], null=null, warn=warn if words and not splits else lambda _: None)
        else:
            place, source = f"after {marker}, value", sources.from_arguments(items)
            if not null:
                _warn_of_line_breaks(items, warn)
        source = splitter.split(source, place, warn) if splitter else source
        if not marker.endswith("+"):
            groups.append([source])
        elif groups:
            groups[-1].append(source)
        else:
            raise BadInput(f"{marker} pairs its values with those of the source before it, and there is none")
    # All sources but the first are read many times.
    first, *others = (_paired(group, warn) for group in groups)
    factors = [first, *map(sources.snapshot, others)]
    if empty := [number for number, factor in enumerate(factors, 1) if others and factor.count == 0]:
        warn(f"source {empty[0]} is empty, so there are no tasks; GNU parallel would use one empty value for it")
    return words, Values(factors)


def _sources_after_command(arguments: Sequence[str], starts: list[int]) -> list[tuple[str, Sequence[str]]]:
    """Each source's marker, with its values or its one file."""
    wanted: list[tuple[str, Sequence[str]]] = []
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


def _warn_of_line_breaks(items: Sequence[str], warn: Warn) -> None:
    """Only a warning, since splitting at the line breaks would tear apart a file's name or a deliberate text."""
    if item := next((item for item in items if "\n" in item and not os.path.lexists(item)), None):
        warn(
            f"{shorten(item)} has several lines but is one value, where GNU parallel makes a task of each line; "
            'for that, write :::: <(COMMAND) in place of ::: "$(COMMAND)". If it is meant, add -0'
        )


def _paired(group: list[Source], warn: Warn) -> Source:
    if len(group) == 1:
        return group[0]
    counts = [source.count for source in group if source.count is not None]
    is_counted = len(counts) == len(group)
    if is_counted and len(set(counts)) > 1:
        listed = " and ".join(map(str, sorted(set(counts))))
        warn(f"paired sources have {listed} values; only the first {min(counts)} of each are used")

    def rows() -> Iterator[Row]:
        for count, parts in enumerate(zip_longest(*(source.rows() for source in group))):
            if None in parts:
                if not is_counted:
                    warn(f"paired sources differ in length; only the first {count} values of each are used")
                return
            yield sum(parts, ())

    return Source([name for source in group for name in source.names], min(counts) if is_counted else None, rows)


def from_iterable(items: Iterable[object]) -> Values:
    """Values from Python: each item is text, bytes, a path or a number, or a tuple, list or dict of those."""
    if isinstance(items, str | bytes | os.PathLike | Mapping) or not isinstance(items, Iterable):
        raise BadInput(f"values must be a list or another iterable with an item for each task, not {_kind(items)}")
    if hasattr(items, "columns"):
        raise BadInput(f"iterating over {_kind(items)} gives its columns; pass its rows, as a list of dicts")
    try:
        sources.check_count(operator.length_hint(items))
    except OverflowError:
        sources.check_count(MAX_TASKS_PER_BAG + 1)
    if isinstance(items, range):
        return Values([Source([None], len(items), lambda: ((b"%d" % number,) for number in items))])
    iterator = iter(items)
    try:
        first = next(iterator)
    except StopIteration:
        return Values([Source([None], 0, lambda: iter(()))])
    keys = list(first) if isinstance(first, Mapping) else None
    width = len(_row(first, keys, 1))

    def rows() -> Iterator[Row]:
        for number, item in enumerate(chain([first], iterator), 1):
            if len(row := _row(item, keys, number)) != width:
                raise BadInput(f"item {number} has {len(row)} values, but the first has {width}")
            yield row

    source = Source([None] * width if keys is None else [str(key) for key in keys], None, rows)
    return Values([source if isinstance(items, Iterator) else sources.snapshot(source)])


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
