"""Finds the placeholders in a word, and gives each the meaning that it has in GNU parallel."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bagflow_common.errors import BadInput
from bagflow_common.templates.edits import EDITS, PLUS_EDITS, Edit, edit_with_argument
from bagflow_common.units import shorten
from bagflow_proto.v1.bag_pb2 import Command

_BRACES = re.compile(rb"\{\{([^{}]*)\}\}|\{([^{}]*)\}")
_POSITION = re.compile(r"-?[1-9][0-9]{0,8}")
_NUMBERED = re.compile(r"(-?[1-9][0-9]{0,8})?(.*)", re.DOTALL)
_NAME = re.compile(r"[^\W\d][\w-]*")
_MAX_LISTED_COLUMNS = 30
_MAX_POSITION = 100_000
# GNU parallel's Perl expressions, and those placeholders of its --plus that no other language has.
_FOREIGN = (
    r"-?\d*=[^\0]{1,500}?="
    r"|(?:-?\d+|[^\W\d]\w*)?(?:\+/|\+\.{1,3}|/?\.{2,3})"
    r"|##|0#|0%|\d*choose_k"
    r"|\d*(?::-[^\W\d][\w.-]*|%%?[._-][^\W\d][\w.-]*|%%?_[\w.-]+|//?[\w.#%-]+/[\w.-]*)"
)
_LACKED_IN_PLUS = ("0%", "host", "sshlogin", "hgrp", "agrp")
_FOREIGN_INSIDE = re.compile(_FOREIGN)
_FOREIGN_PLACEHOLDER = re.compile(rf"(?<![${{])\{{({_FOREIGN})\}}")


@dataclass(frozen=True, slots=True)
class Field:
    """One placeholder."""

    text: str  # what stands between the braces
    position: int | None = None  # the index of its value, or None for all of the values
    edit: Edit = bytes
    counter: str = ""  # "#" if it shows the task's number in place of a value, and "%" if the slot's

    def __str__(self) -> str:
        return "{" + self.text + "}"

    @property
    def takes_all(self) -> bool:
        return self.position is None and not self.counter

    def items(self, values: Sequence[bytes], number: int, slot: int) -> list[bytes]:
        if self.position is not None:
            # The last batch may be too short.
            return [self.edit(values[self.position])] if -len(values) <= self.position < len(values) else []
        if self.counter:
            return [self.edit(b"%d" % (number if self.counter == "#" else slot))]
        return list(map(self.edit, values))


@dataclass(slots=True)
class Word:
    """Text around placeholders: there is one more literal than there are fields."""

    literals: list[bytes]
    fields: list[Field]

    def expand(self, values: Sequence[bytes], number: int, slot: int, escape: Edit | None = None) -> list[bytes]:
        """The arguments that the word becomes. A field with several values starts a new argument for each."""
        arguments = [self.literals[0]]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            first, *others = field.items(values, number, slot) or [b""]
            arguments[-1] += escape(first) if escape else first
            arguments += map(escape, others) if escape else others
            arguments[-1] += literal
        return arguments


@dataclass(frozen=True, slots=True)
class FieldUse:
    """What some templates ask of their values, before the columns are known."""

    names: frozenset[str]  # in lower case
    last_position: int

    @classmethod
    def of(cls, templates: Iterable[bytes]) -> "FieldUse":
        insides = {
            match[2].decode(errors="replace") for text in templates for match in _BRACES.finditer(text) if match[2]
        }
        readings = {inside.removesuffix(suffix).casefold() for inside in insides for suffix in EDITS | PLUS_EDITS}
        positions = {reading for reading in readings if _POSITION.fullmatch(reading)}
        names = frozenset(reading for reading in readings - positions if re.search(r"\w", reading))
        return cls(names, min(_MAX_POSITION, max((abs(int(position)) for position in positions), default=0)))


def refuse_foreign_placeholders(templates: Iterable[bytes], command: Command) -> None:
    """Refuse GNU parallel's other placeholders, even across words. As text they would be the same in every task."""
    text = b" ".join(templates).decode(errors="replace")
    for match in _FOREIGN_PLACEHOLDER.finditer(text) if command.columns else ():
        if match[1] in command.columns or match[0].encode() == command.placeholders.replace:
            continue
        if re.match(r"-?\d*=", match[1]):
            advice = "that bagflow lacks. Use a placeholder of --plus, or the shell: 'f={}; echo \"${f/a/b}\"'"
        elif not command.placeholders.plus:
            advice = "that needs --plus"
        else:
            continue
        raise BadInput(
            f"{match[0]} is a placeholder of GNU parallel {advice}. For the text itself, write {{{match[0]}}}"
        )


class Columns:
    """The names by which placeholders reach a task's values."""

    def __init__(self, command: Command) -> None:
        names, self._options = command.columns, command.placeholders
        self.count = len(names)
        self._most_values = max(self.count, self._options.most_values)
        self._edits = EDITS | PLUS_EDITS if self._options.plus else EDITS
        self._names = {name: position for position, name in enumerate(names) if name != str(position + 1)}
        self._folded: dict[str, int | None] = {}
        for name, position in self._names.items():
            self._folded[name.casefold()] = None if name.casefold() in self._folded else position
        self.shadowed: list[str] = []  # columns that were written as ${name}, which is the shell's

    def parse(self, text: bytes) -> Word:
        if b"\0" in text:
            raise BadInput(f"{shorten(text)} has a NUL byte, which no command or path can hold")
        literals, fields, pieces, end = [], [], [], 0
        for match in _BRACES.finditer(text):
            escaped = match[1] is not None
            inside = match[1 if escaped else 2].decode(errors="surrogateescape")
            if self._options.replace and self._is_replaced(match[0], inside):
                continue
            if not escaped and text.endswith(b"$", 0, match.start()) and self._is_shell_parameter(inside):
                continue
            field = self._field(inside)
            if escaped and _FOREIGN_INSIDE.fullmatch(inside):
                field = "is GNU parallel's"
            # With no values, {} can only be the command's own, as in `find -exec`.
            if field is None or not (self.count or escaped or (isinstance(field, Field) and field.counter)):
                continue
            pieces.append(text[end : match.start()])
            end = match.end()
            if escaped:
                pieces.append(match[0][1:-1])
            elif isinstance(field, str):
                raise BadInput(f"{{{inside}}} {field}. For the text itself, write {{{{{inside}}}}}")
            else:
                literals.append(b"".join(pieces))
                fields.append(field)
                pieces = []
        word = Word([*literals, b"".join(pieces) + text[end:]], fields)
        return self._with_replacements(word) if self._options.replace and self.count else word

    def _is_replaced(self, braces: bytes, inside: str) -> bool:
        """Under -I, {} and {1} are text, so that they can reach a command that has placeholders of its own."""
        return braces == self._options.replace or not inside or _POSITION.fullmatch(inside) is not None

    def _with_replacements(self, word: Word) -> Word:
        result = Word([], [])
        for index, literal in enumerate(word.literals):
            parts = literal.split(self._options.replace)
            result.literals += parts
            result.fields += [Field("")] * (len(parts) - 1) + word.fields[index : index + 1]
        return result

    def _is_shell_parameter(self, inside: str) -> bool:
        if inside in self._names:
            self.shadowed.append(inside)
        return re.match(r"[#\w]", inside) is not None

    def _field(self, inside: str) -> Field | str | None:
        """A placeholder, or why the text looks like one and is not, or None for other braces."""
        if inside in ("#", "%"):
            return Field(inside, counter=inside)
        if inside in self._edits and inside not in self._names:
            return Field(inside, None, self._edits[inside])
        readings = [(inside.removesuffix(end), edit) for end, edit in self._edits.items() if inside.endswith(end)]
        for name, edit in readings:
            if name in self._names:
                return Field(inside, self._names[name], edit)
        for name, edit in readings:
            if _POSITION.fullmatch(name):
                return self._numbered(inside, int(name), edit)
            if (found := self._folded.get(name.casefold())) is not None:
                return Field(inside, found, edit)
        if self._options.plus and (field := self._plus_field(inside)):
            return field
        if self._names and any(self._looks_like_a_column(name) for name, _ in readings):
            listed = [*self._names][:_MAX_LISTED_COLUMNS] + ["..."] * (len(self._names) > _MAX_LISTED_COLUMNS)
            return f"is not a column; the columns are {', '.join(listed)}"
        return None

    def _numbered(self, inside: str, number: int, edit: Edit) -> Field | str:
        if abs(number) > self._most_values:
            return f"asks for value {number}, but each task has {self._most_values}"
        return Field(inside, number - 1 if number > 0 else number, edit)

    def _plus_field(self, inside: str) -> Field | str | None:
        total = b"%d" % self._options.task_count
        if inside in ("##", "0#"):
            return Field(inside, None, lambda number: total if inside == "##" else number.zfill(len(total)), "#")
        if inside == "slot":
            return Field(inside, counter="%")
        if inside in _LACKED_IN_PLUS:
            return "is a placeholder of GNU parallel that bagflow lacks; use {%} or $BAGFLOW_AGENT"
        match = _NUMBERED.fullmatch(inside)
        assert match
        if (edit := edit_with_argument(match[2].encode(errors="surrogateescape"))) is None:
            return None
        return self._numbered(inside, int(match[1]), edit) if match[1] else Field(inside, None, edit)

    def _looks_like_a_column(self, name: str) -> bool:
        # `{frist name}` is a mistake and `{print x}` is awk, and only likeness to a column tells them apart.
        if _NAME.fullmatch(name):
            return True
        from difflib import get_close_matches

        unusual = [column for column in self._names if not _NAME.fullmatch(column)]
        return bool(unusual and get_close_matches(name, unusual, 1, cutoff=0.85))
