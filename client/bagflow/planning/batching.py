"""Applies the options of GNU parallel that decide which values a task gets: -n, -N, -X, -m, --xargs and --plus."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise

from bagflow.planning.options import Options, path_templates, whole_number
from bagflow.planning.sources import Row, Source, snapshot
from bagflow.planning.values import Values
from bagflow_common.errors import BadInput
from bagflow_common.templates.command import Template
from bagflow_common.templates.fields import Columns
from bagflow_proto.v1.bag_pb2 import Command, Placeholders

# GNU parallel fills about this much on Linux, less the size of its environment.
_COMMAND_BYTES = 64_000
# Linux takes 128 KiB in one shell line. The rest is for the names of its variables, which grow with the batch.
_RENDERED_BYTES = 100_000
_MAX_VALUES = 1_000_000
_FILTERS: dict[str, Callable[[Row], bool]] = {
    "choose_k": lambda row: all(one < other for one, other in pairwise(row)),
    "uniq": lambda row: len(set(row)) == len(row),
}


def arrange(words: Sequence[bytes], values: Values, options: Options, jobs: int) -> tuple[Command, Values]:
    """The command with the meaning of its placeholders, and each task's values. -X and -m spread over `jobs` tasks."""
    command = Command(words=words, columns=values.columns)
    placeholders = _placeholders(options)
    most_rows = _most_rows(options)
    fills = any(options.get(key) for key in ("context_replace", "multiple", "xargs")) and most_rows != 0
    if values.columns and (fills or most_rows is not None):
        placeholders.most_values = min(
            _MAX_VALUES, (_MAX_VALUES if most_rows is None else most_rows) * len(values.columns)
        )
        repeats = options.get("context_replace") or options.get("max_replace_args") is not None
        placeholders.repeats_words = bool(repeats and placeholders.most_values)
        placeholders.keeps_missing = bool(options.get("quote"))
    if placeholders.ByteSize():
        command.placeholders.CopyFrom(placeholders)
    used = _used_placeholders(command, options) if placeholders.plus else set()
    for name, keeps in _FILTERS.items():
        if name in used:
            if not used.isdisjoint(("#", "##", "0#")) or placeholders.HasField("most_values"):
                raise BadInput(f"{{{name}}} leaves tasks out, so it cannot go with {{#}}, {{##}}, -n, -N or -X")
            values = _derived(values, lambda rows, keeps=keeps: filter(keeps, rows))  # type: ignore[misc]
    if fills and values.columns:
        spreads = options.get("context_replace") or options.get("multiple")
        template, limit = Template(command), most_rows or _MAX_VALUES
        values = _derived(values, lambda rows: _filled(rows, template, limit, jobs if spreads else 1))
    elif most_rows and values.columns:
        rows, count = values, values.count and math.ceil(values.count / most_rows)
        values = Values([Source(values.columns, count, lambda: _batches(rows, most_rows))], is_batched=True)
    if not used.isdisjoint(("##", "0#")):
        values = Values([snapshot(Source(values.columns, values.count, values.__iter__))], is_batched=True)
        command.placeholders.task_count = values.count or 0
    return command, values


def _placeholders(options: Options) -> Placeholders:
    replace = options.get("replace")
    if replace is not None and (not isinstance(replace, str) or not replace or "\0" in replace):
        raise BadInput("-I takes the text that stands for {}, such as @@")
    text = b"" if replace in (None, "{}") else str(replace).encode(errors="surrogateescape")
    return Placeholders(replace=text, plus=bool(options.get("plus")))


def _most_rows(options: Options) -> int | None:
    for option, given in (("-N", options.get("max_replace_args")), ("-n", options.get("max_args"))):
        if given is not None:
            return whole_number(option, given, least=0, most=_MAX_VALUES)
    return None


def _used_placeholders(command: Command, options: Options) -> set[str]:
    """Without the numbers of their sources."""
    words = map(Columns(command).parse, [*command.words, *path_templates(options)])
    return {re.sub(r"\A-?[1-9][0-9]*(?=[a-z])", "", field.text) for word in words for field in word.fields}


def _derived(values: Values, change: Callable[[Iterable[Row]], Iterator[Row]]) -> Values:
    """Other rows, which are counted and checked at once unless the values are a stream."""
    source = Source(values.columns, None, lambda: change(values))
    return Values([source if values.count is None else snapshot(source)], is_batched=True)


def _batches(rows: Iterable[Row], size: int) -> Iterator[Row]:
    remaining = iter(rows)
    while batch := tuple(chain.from_iterable(islice(remaining, size))):
        yield batch


def _filled(rows: Iterable[Row], template: Template, most_rows: int, jobs: int) -> Iterator[Row]:
    """Batches that reach one of a command's two limits. As in GNU parallel, the last is shared among the jobs."""

    def fullness(values: Row) -> tuple[float, float]:
        rendered_bytes = sum(len(argument) + 1 for argument in template.render(values, 1, 1))
        return len(template.display(values, 1, 1)) / _COMMAND_BYTES, rendered_bytes / _RENDERED_BYTES

    batch: list[Row] = []
    used = [0.0, 0.0]
    for row in rows:
        alone = fullness(row)
        added = [max(two - one, 1 / _COMMAND_BYTES) for two, one in zip(fullness(row + row), alone, strict=True)]
        grown = list(map(operator.add, used, added))
        if batch and (len(batch) == most_rows or max(grown) > 1):
            yield tuple(chain(*batch))
            batch = []
        used = grown if batch else list(alone)
        batch.append(row)
    yield from _batches(batch, math.ceil(len(batch) / jobs))
