"""Turns a bag's command and a task's values into the arguments to start."""

import re
from collections.abc import Sequence
from functools import lru_cache

from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import Columns, Field, Word
from bagflow_common.templates.shell import ShellLine, quote
from bagflow_proto.v1.bag_pb2 import Command

_SHELL_OPERATOR = re.compile(rb"\|\|?|&&|[12&]?>>?|<|2>&1")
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
        columns = Columns(command.columns)
        self._value_count = columns.count
        self._words = words = [columns.parse(word) for word in command.words]
        self._line: ShellLine | None = None
        self.needs_shell = len(words) < 2
        self.uses_number = any(field.text == "#" for word in words for field in word.fields)
        self.program = None if self.needs_shell or words[0].fields else words[0].literals[0]
        if words and columns.count and not any(word.fields for word in words):
            _append_values(words)
        self.warnings = _warnings(words, columns)
        if len(words) == 1:
            self._line = ShellLine(words[0], columns.count)
            self.program = _leading_program(words[0])

    def render(self, values: Sequence[bytes], number: int, slot: int) -> list[bytes]:
        """A program and its arguments or, if `needs_shell`, the arguments for the shell."""
        self._check_count(values)
        if self._line:
            return [b"-c", self._line.render(values, number, slot)]
        if not self._words:
            # The space keeps a line that starts with a dash from being read as the shell's option.
            line = b" ".join(values)
            return [b"-c", b" " + line if line.startswith((b"-", b"+")) else line]
        arguments = []
        for word in self._words:
            arguments += word.expand(values, number, slot) if word.fields else word.literals
        return arguments

    def display(self, values: Sequence[bytes], number: int, slot: int) -> bytes:
        """The task as a line that a person could paste into a shell."""
        self._check_count(values)
        if self._line:
            return self._line.display(values, number, slot)
        return b" ".join(map(quote, self.render(values, number, slot)) if self._words else values)

    def check(self, values: Sequence[bytes]) -> None:
        """Raise BadInput if `render` would."""
        self._check_count(values)
        if self._line:
            self._line.integers(values, 1, 1)

    def _check_count(self, values: Sequence[bytes]) -> None:
        if len(values) != self._value_count and self._words:
            raise BadInput(f"the task has {len(values)} values, but its bag has {self._value_count} columns")


def render_path(template: bytes, columns: Sequence[str], values: Sequence[bytes], number: int) -> bytes:
    """The path that an `--input` or `--output` names for one task."""
    if len(values) != len(columns):
        raise BadInput(f"the task has {len(values)} values, but its bag has {len(columns)} columns")
    return b" ".join(_parse_path(template, tuple(columns)).expand(values, number, 0))


def has_placeholder(template: bytes, columns: Sequence[str]) -> bool:
    """Whether a path differs from task to task."""
    return bool(_parse_path(template, tuple(columns)).fields)


@lru_cache(maxsize=256)
def _parse_path(template: bytes, columns: tuple[str, ...]) -> Word:
    word = Columns(columns).parse(template)
    if any(field.text == "%" for field in word.fields):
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
    if operator := next((text for text in texts if _SHELL_OPERATOR.fullmatch(text)), None):
        warnings.append(
            f"`{operator.decode()}` is passed to the program as an argument, since several words run without a "
            "shell; to use a shell, quote the whole command as one word"
        )
    if any(
        word.fields and _SHELL_BEFORE_SCRIPT.search(b" ".join(texts[max(0, index - 10) : index]))
        for index, word in enumerate(words)
    ):
        warnings.append(_SCRIPT_WARNING)
    return warnings
