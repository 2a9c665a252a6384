"""Turns a bag's command and a task's values into the arguments to start."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from bagflow_common.errors import BadInput
from bagflow_common.templates import batches
from bagflow_common.templates.edits import Edit
from bagflow_common.templates.fields import Columns, Field, Word
from bagflow_common.templates.shell import BatchLine, ShellLine, quote
from bagflow_proto.v1.bag_pb2 import Command, Placeholders

_SIZES_REMEMBERED = 4  # of batches
# These match a command in which each placeholder is a NUL byte.
_SHELL_WITH_SCRIPT = rb"\b(?:ba|da|z|k)?sh(?: +-[-\w]+(?: pipefail)?){0,8}? +-[a-z]*c[a-z]*"
_SHELL_BEFORE_SCRIPT = re.compile(_SHELL_WITH_SCRIPT + rb"\Z")
_SCRIPT_IN_LINE = re.compile(_SHELL_WITH_SCRIPT + rb""" +(?:'[^'\0]*|"[^"\0]*)?\0|\beval [^;|&\n\0]{0,1000}\0""")
_EXPECTS_A_COMMAND = re.compile(rb"(?<![\\<>])[;&|]\Z")
_SCRIPT_WARNING = (
    "a placeholder stands in the script of `sh -c` or `eval`, which runs values as code; "
    "give the script itself as one quoted word, and they stay text"
)


class Template:
    """A parsed command. It raises BadInput for one that cannot be run safely."""

    def __init__(self, command: Command) -> None:
        columns, options = Columns(command), command.placeholders
        self._command = command
        self._width = columns.count
        self._is_batched = options.HasField("most_values")
        self._words = words = [columns.parse(word) for word in command.words]
        self.needs_shell = len(words) < 2
        self.uses_number = any(field.counter == "#" for word in words for field in word.fields)
        self.program = None if self.needs_shell or words[0].fields else words[0].literals[0]
        takes_values = columns.count and (options.most_values or not self._is_batched)
        if words and takes_values and not any(word.fields for word in words):
            _append_values(words)
        self.warnings = _warnings(words, columns)
        self._line: ShellLine | None = None
        if len(words) == 1:
            self._line = ShellLine(words[0], columns.count)
            self.program = _leading_program(words[0])
            if options.most_values > 1:
                batches.check_line(words[0], repeats_words=options.repeats_words)
        if self._is_batched:
            self._batch_words = lru_cache(_SIZES_REMEMBERED)(partial(_batch_words, words, options.repeats_words))
            self._batch_line = lru_cache(_SIZES_REMEMBERED)(partial(_batch_line, words, options.repeats_words))

    def render(self, values: Sequence[bytes], number: int, slot: int) -> list[bytes]:
        """A program and its arguments or, if `needs_shell`, the arguments for the shell."""
        values = self._used(values)
        if line := self._line_for(values):
            return [b"-c", line.render(values, number, slot)]
        if not self._words:
            # The space keeps a line that starts with a dash from being read as the shell's option.
            text = b" ".join(values)
            return [b"-c", b" " + text if text.startswith((b"-", b"+")) else text]
        arguments = []
        for word in self._batch_words(len(values)) if self._is_batched else self._words:
            if not (self._is_batched and self._is_left_out(word, values)):
                arguments += word.expand(values, number, slot) if word.fields else word.literals
        return arguments

    def display(self, values: Sequence[bytes], number: int, slot: int) -> bytes:
        """The task as a line that a person could paste into a shell."""
        used = self._used(values)
        if line := self._line_for(used):
            return line.display(used, number, slot)
        return b" ".join(map(quote, self.render(values, number, slot)) if self._words else used)

    def check(self, values: Sequence[bytes]) -> None:
        """Raise BadInput if `render` would."""
        values = self._used(values)
        if line := self._line_for(values):
            line.integers(values, 1, 1)

    def _used(self, values: Sequence[bytes]) -> Sequence[bytes]:
        if not self._is_batched and (len(values) == self._width or not self._words):
            return values
        return _used_values(self._command, values)

    def _line_for(self, values: Sequence[bytes]) -> ShellLine | None:
        return self._batch_line(len(values)) if self._line and self._is_batched else self._line

    def _is_left_out(self, word: Word, values: Sequence[bytes]) -> bool:
        return _is_missing(word, values) and not (values and self._command.placeholders.keeps_missing)


def _batch_words(words: list[Word], repeats: bool, count: int) -> list[Word]:
    return [each for word in words for each in batches.repeated(word, count)] if repeats else words


def _batch_line(words: list[Word], repeats: bool, count: int) -> ShellLine:
    return BatchLine(batches.repeated_line(words[0], count) if repeats else words[0], count)


def _used_values(command: Command, values: Sequence[bytes]) -> Sequence[bytes]:
    width, is_batched = len(command.columns), command.placeholders.HasField("most_values")
    if len(values) != width and not (is_batched and width and values and len(values) % width == 0):
        raise BadInput(f"the task has {len(values)} values, but its bag has {width} columns")
    return () if is_batched and not command.placeholders.most_values else values


def _is_missing(word: Word, values: Sequence[bytes]) -> bool:
    """Whether the word is only placeholders for values that the batch lacks."""
    return bool(word.fields) and not any(word.literals) and not any(it.items(values, 1, 1) for it in word.fields)


def render_paths(
    template: bytes, command: Command, values: Sequence[bytes], number: int, escape: Edit | None = None
) -> list[bytes]:
    """What an `--input` or `--output` names for one task: one path, or in a batch one for each value."""
    word, values = _path_word(template, command), _used_values(command, values)
    if not command.placeholders.HasField("most_values"):
        return [b" ".join(word.expand(values, number, 0, escape))]
    if not any(field.takes_all for field in word.fields):
        is_whole = all(field.items(values, number, 0) for field in word.fields)
        return word.expand(values, number, 0, escape) if is_whole else []
    fields = ([replace(it, position=at) if it.takes_all else it for it in word.fields] for at in range(len(values)))
    return [Word(word.literals, each).expand(values, number, 0, escape)[0] for each in fields]


def has_placeholder(template: bytes, command: Command) -> bool:
    """Whether a path differs from task to task."""
    return bool(_path_word(template, command).fields)


def named_values(command: Command, values: Sequence[bytes]) -> dict[str, str]:
    """A task's values by column. A batch has several in each, which are given as the words of a shell line."""
    if command.placeholders.most_values > (width := len(command.columns)):
        values = [b" ".join(map(quote, values[start::width])) for start in range(width)]
    return dict(zip(command.columns, map(os.fsdecode, values), strict=False))


def _path_word(template: bytes, command: Command) -> Word:
    return _parse_path(template, tuple(command.columns), command.placeholders.SerializeToString())


@lru_cache(maxsize=256)
def _parse_path(template: bytes, columns: tuple[str, ...], placeholders: bytes) -> Word:
    word = Columns(Command(columns=columns, placeholders=Placeholders.FromString(placeholders))).parse(template)
    if any(field.counter == "%" for field in word.fields):
        raise BadInput("a path cannot use {%}, since the slot is not known until the task starts; use {#}")
    return word


def _append_values(words: list[Word]) -> None:
    if len(words) > 1:
        words.append(Word([b"", b""], [Field("")]))
        return
    line = words[0].literals[0]
    stripped = line.rstrip()
    if not stripped or _EXPECTS_A_COMMAND.search(stripped):
        raise BadInput("appended to this command, each value would run as a program; put {} where it belongs")
    if b"\n" in stripped and b"<<" in stripped:
        raise BadInput("values cannot be appended to a here-document; put {} where they belong")
    words[0] = Word([(line if stripped.endswith(b"\\") else stripped) + b" ", b""], [Field("")])


def _leading_program(line: Word) -> bytes | None:
    """The first word of a shell line, if it is a plain path such as ./model; a bare name may be a builtin."""
    match = re.match(rb"\s*([\w.+-]*/[\w./+\x80-\xff-]+)(?:[\s;&|<>]|\Z)", b"\0".join(line.literals))
    return match[1] if match else None


def _warnings(words: list[Word], columns: Columns) -> list[str]:
    texts = [b"\0".join(word.literals) for word in words]
    warnings = [
        f"${{{name}}} is left for the shell; for the column, write {{{name}}}"
        for name in dict.fromkeys(columns.shadowed)
    ]
    if len(words) == 1:
        return warnings + [_SCRIPT_WARNING] * bool(_SCRIPT_IN_LINE.search(texts[0]))
    if any(
        word.fields and _SHELL_BEFORE_SCRIPT.search(b" ".join(texts[max(0, index - 10) : index]))
        for index, word in enumerate(words)
    ):
        warnings.append(_SCRIPT_WARNING)
    return warnings
