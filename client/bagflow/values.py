"""The values of a bag's tasks: sources are paired and multiplied, lazily, as in GNU parallel."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from numbers import Number

from bagflow import values_sources as sources
from bagflow.values_sources import Row, Source
from bagflow_agent.errors import BadInput
from bagflow_proto.limits import MAX_TASK_BYTES, MAX_TASKS_PER_BAG

_MARKERS = (":::", ":::+", "::::", "::::+")
_MAX_SOURCES = 100


class Values:
    """The product of some sources, the last fastest, to be read once.

    If `count` is known, every source has been checked. Otherwise reading may block, and may raise BadInput.
    """

    def __init__(self, factors: Sequence[Source], warnings: Sequence[str] = ()) -> None:
        # All but the first are read many times.
        self._factors = [factors[0], *map(sources.snapshot, factors[1:])]
        self.warnings = list(warnings)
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
    """Those of a bag that runs its command once."""
    return Values([Source([], 1, lambda: iter([()]))])


def parse_arguments(
    arguments: Sequence[str],
    *,
    ranges: Sequence[str] = (),
    csv_files: Sequence[str] = (),
    null: bool = False,
    once: bool = False,
) -> tuple[list[bytes], Values]:
    """Split what follows the options into the command's words and its values.

    Sources are numbered in this order: CSV columns, ranges, then those after the command.
    With no source, the values are the lines of standard input.
    """
    starts = [index for index, argument in enumerate(arguments) if argument in _MARKERS]
    words = [os.fsencode(word) for word in arguments[: starts[0] if starts else None]]
    if once:
        if starts or ranges or csv_files:
            raise BadInput("--once makes one task with no values, so it cannot go with :::, ::::, --range or --csv")
        if not words:
            raise BadInput("--once needs a command")
        return words, no_values()
    if csv_files and not words:
        raise BadInput("--csv needs a command, such as: ./model --rate {rate}")
    wanted: list[tuple[str, Sequence[str]]] = []
    for start, end in zip(starts, [*starts[1:], len(arguments)], strict=False):
        marker, items = arguments[start], arguments[start + 1 : end]
        if not marker.startswith("::::"):
            wanted.append((marker, items))
        elif items:
            wanted += [(marker, [path]) for path in items]
        else:
            raise BadInput(f"{marker} needs the name of a file after it")
    if not (wanted or ranges or csv_files):
        wanted.append(("::::", ["-"]))
    if len(wanted) + len(ranges) + len(csv_files) > _MAX_SOURCES:
        raise BadInput(f"there are more than {_MAX_SOURCES} sources of values; :::: takes files that list values")
    if [*csv_files, *(items[0] for marker, items in wanted if marker.startswith("::::"))].count("-") > 1:
        raise BadInput("standard input can be the source of values only once")

    warnings: list[str] = []
    groups = [[sources.from_csv(path, warnings.append)] for path in csv_files]
    groups += [[sources.from_range(text)] for text in ranges]
    for marker, items in wanted:
        if marker.startswith("::::"):
            source = sources.from_lines(items[0], null=null, warn=warnings.append if words else lambda _: None)
        else:
            source = sources.from_arguments(items)
        if not marker.endswith("+"):
            groups.append([source])
        elif groups:
            groups[-1].append(source)
        else:
            raise BadInput(f"{marker} pairs its values with those of the source before it, and there is none")
    warnings += filter(None, map(_unequal_lengths, groups))
    return words, Values([_paired(group) for group in groups], warnings)


def _paired(group: list[Source]) -> Source:
    if len(group) == 1:
        return group[0]
    counts = [source.count for source in group if source.count is not None]
    return Source(
        [name for source in group for name in source.names],
        min(counts) if len(counts) == len(group) else None,
        lambda: (sum(rows, ()) for rows in zip(*(source.rows() for source in group), strict=False)),
    )


def _unequal_lengths(group: list[Source]) -> str:
    counts = sorted({source.count for source in group if source.count is not None})
    if len(counts) < 2:
        return ""
    return f"paired sources have {' and '.join(map(str, counts))} values; only the first {counts[0]} of each are used"


def from_iterable(items: Iterable[object]) -> Values:
    """Values from Python: each item is text, bytes, a path or a number, or a tuple, list or dict of those."""
    if isinstance(items, str | bytes | os.PathLike | Mapping) or not isinstance(items, Iterable):
        raise BadInput(f"values must be a list or another iterable with an item for each task, not {_kind(items)}")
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
