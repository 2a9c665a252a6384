"""Opens the sources that a command line names, and pairs or links them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat, zip_longest

from bagflow.planning import sources
from bagflow.planning.sheets import ColumnSplitter, from_csv
from bagflow.planning.sources import Row, Source, Warn
from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import FieldUse
from bagflow_common.units import shorten

_MAX_SOURCES = 100


@dataclass(frozen=True, slots=True)
class SourceOptions:
    """The options that name sources of values, and that say how to read them."""

    ranges: Sequence[str] = ()
    csv_files: Sequence[str] = ()
    arg_files: Sequence[str] = ()
    null: bool = False
    colsep: str | None = None
    header: str | None = None
    link: bool = False

    @property
    def splits(self) -> bool:
        return self.colsep is not None or self.header is not None

    @property
    def names_sources(self) -> bool:
        return bool(self.ranges or self.csv_files or self.arg_files)


# A marker such as `:::`, with its values or its one file. Values from Python are a source already.
Listed = tuple[str, Sequence[str] | Source]


def open_sources(
    listed: Sequence[Listed], options: SourceOptions, field_use: FieldUse, warn: Warn, *, has_command: bool
) -> list[Source]:
    """The factors of a bag's values: CSV files, ranges, the files of -a, and then the listed sources."""
    listed = [*(("::::", [path]) for path in options.arg_files), *listed]
    _check(listed, options, has_command)
    splitter = ColumnSplitter(options.colsep, options.header, field_use) if options.splits else None
    groups = [[from_csv(path, field_use, warn)] for path in options.csv_files]
    groups += [[sources.from_range(text)] for text in options.ranges]
    for marker, items in listed:
        if isinstance(items, Source):
            place, source = "item", items
        elif marker.startswith("::::"):
            place, warns = f"{sources.name_of(items[0])}, line", has_command and not splitter
            source = sources.from_lines(items[0], null=options.null, warn=warn if warns else lambda _: None)
        else:
            place, source = f"after {marker}, value", sources.from_arguments(items)
            if not options.null:
                _refuse_line_breaks(items)
        if splitter and len(source.names) != 1:
            raise BadInput("colsep and header split lines, so each of the values must be one text")
        source = splitter.split(source, place, warn) if splitter else source
        if marker.endswith("+") and groups:
            groups[-1].append(source)
        else:
            groups.append([source])
    if sum(map(len, groups)) == 1:
        return groups[0]
    if options.link:
        linked = [sources.snapshot(source) for group in groups for source in group]
        _refuse_empty(linked, first_number=1)
        return [_linked(linked)]
    # All factors but the first are read many times.
    groups[1:] = [list(map(sources.snapshot, group)) for group in groups[1:]]
    _refuse_empty([*chain(*groups)][len(options.csv_files) :], first_number=len(options.csv_files) + 1)
    first, *others = (_paired(group, warn) for group in groups)
    if first.count is None and any(source.count for source in chain(*groups)):
        first = _refusing_empty(first)
    if options.csv_files and any(factor.count == 0 for factor in (first, *others)):
        warn("a source is empty, so there are no tasks")
    return [first, *others]


def _check(listed: Sequence[Listed], options: SourceOptions, has_command: bool) -> None:
    if options.csv_files and not has_command:
        raise BadInput("--csv needs a command, such as: ./model --rate {rate}")
    for path in options.csv_files:
        if path != "-" and not os.path.lexists(path):
            raise BadInput(f"cannot read {path}: No such file or directory. Unlike GNU parallel's, --csv takes a file")
    if options.splits and not listed:
        raise BadInput("--colsep and --header split the lines of :::: FILE; --csv finds its separator by itself")
    if len(listed) + len(options.ranges) + len(options.csv_files) > _MAX_SOURCES:
        raise BadInput(f"there are more than {_MAX_SOURCES} sources of values; :::: takes files that list values")
    files = [items for marker, items in listed if marker.startswith("::::")]
    if list(options.csv_files).count("-") + files.count(["-"]) > 1:
        raise BadInput("standard input can be the source of values only once")


def _refuse_line_breaks(items: Sequence[str]) -> None:
    """Splitting at the line breaks would tear apart a deliberate text, and not splitting would hide lost tasks."""
    if item := next((item for item in items if "\n" in item and not os.path.lexists(item)), None):
        raise BadInput(
            f"{shorten(item)} has several lines. For a task of each line, as in GNU parallel, write :::: <(COMMAND) "
            'in place of ::: "$(COMMAND)". To keep it as one value, add -0'
        )


def _refuse_empty(several: Sequence[Source], first_number: int) -> None:
    """GNU parallel puts an empty value in its place, and a product would have no tasks. Neither is likely meant."""
    counts = [source.count for source in several]
    if 0 in counts and any(count != 0 for count in counts):
        raise _empty(first_number + counts.index(0))


def _refusing_empty(stream: Source) -> Source:
    def rows() -> Iterator[Row]:
        remaining = stream.rows()
        if (first := next(remaining, None)) is None:
            raise BadInput(f"a source that is read from a pipe is empty{_EMPTY_ADVICE}")
        yield first
        yield from remaining

    return Source(stream.names, None, rows)


_EMPTY_ADVICE = ", so the other sources would make no tasks; for one empty value, as in GNU parallel, write ::: ''"


def _empty(number: int) -> BadInput:
    return BadInput(f"source {number} is empty{_EMPTY_ADVICE}")


def _names(group: Sequence[Source]) -> list[str | None]:
    return [name for source in group for name in source.names]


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

    return Source(_names(group), min(counts) if is_counted else None, rows)


def _linked(group: list[Source]) -> Source:
    """Under --link, a shorter source starts over until the longest ends."""
    count = max(source.count or 0 for source in group)

    def cycle(source: Source) -> Iterator[Row]:
        return islice(chain.from_iterable(rows() for rows in repeat(source.rows)), count)

    return Source(_names(group), count, lambda: (sum(parts, ()) for parts in zip(*map(cycle, group), strict=True)))
