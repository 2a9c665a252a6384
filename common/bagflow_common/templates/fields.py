"""Finds the placeholders in a word, and gives each the meaning that it has in GNU parallel."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bagflow_common.errors import BadInput
from bagflow_common.units import shorten

_BRACES = re.compile(rb"\{\{([^{}]*)\}\}|\{([^{}]*)\}")
_POSITION = re.compile(r"-?[1-9][0-9]{0,8}")
_NAME = re.compile(r"[^\W\d][\w-]*")
_MAX_LISTED_COLUMNS = 30
_MAX_POSITION = 100_000
# GNU parallel's Perl expressions, and those placeholders of its --plus that no other language has.
_FOREIGN = (
    r"-?\d*=[^\0]{1,500}?="
    r"|(?:-?\d+|[^\W\d]\w*)?(?:\+/|\+\.{1,3}|/?\.{2,3})"
    r"|##|0#|0%|choose_k"
    r"|\d*(?::-[^\W\d][\w.-]*|%%?[._-][^\W\d][\w.-]*|%%?_[\w.-]+|//?[\w.#%-]+/[\w.-]*)"
)
_FOREIGN_INSIDE = re.compile(_FOREIGN)
_FOREIGN_PLACEHOLDER = re.compile(rf"(?<![${{])\{{({_FOREIGN})\}}")


def _without_extension(path: bytes) -> bytes:
    dot = path.rfind(b".")
    return path[:dot] if dot > path.rfind(b"/") else path


def _base(path: bytes) -> bytes:
    return path[path.rfind(b"/") + 1 :]


def _directory(path: bytes) -> bytes:
    parent = path.rstrip(b"/").rpartition(b"/")[0].rstrip(b"/")
    return parent or (b"/" if path.startswith(b"/") else b".")


# Suffixes are tried in order, so `/.` and `//` come before `.` and `/`.
_EDITS: dict[str, Callable[[bytes], bytes]] = {
    "": bytes,
    "/.": lambda path: _without_extension(_base(path)),
    "//": _directory,
    "/": _base,
    ".": _without_extension,
}


@dataclass(frozen=True, slots=True)
class Field:
    """One placeholder."""

    text: str  # what stands between the braces
    position: int | None = None  # the index of its value, or None for all of the values
    edit: Callable[[bytes], bytes] = bytes

    def __str__(self) -> str:
        return "{" + self.text + "}"

    def items(self, values: Sequence[bytes], number: int, slot: int) -> list[bytes]:
        if self.position is not None:
            return [self.edit(values[self.position])]
        if self.text == "#":
            return [b"%d" % number]
        if self.text == "%":
            return [b"%d" % slot]
        return list(map(self.edit, values))


@dataclass(slots=True)
class Word:
    """Text around placeholders: there is one more literal than there are fields."""

    literals: list[bytes]
    fields: list[Field]

    def expand(self, values: Sequence[bytes], number: int, slot: int) -> list[bytes]:
        """The arguments that the word becomes. A field with several values starts a new argument for each."""
        arguments = [self.literals[0]]
        for field, literal in zip(self.fields, self.literals[1:], strict=True):
            first, *others = field.items(values, number, slot) or [b""]
            arguments[-1] += first
            arguments += others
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
        readings = {inside.removesuffix(suffix).casefold() for inside in insides for suffix in _EDITS}
        positions = {reading for reading in readings if _POSITION.fullmatch(reading)}
        names = frozenset(reading for reading in readings - positions if re.search(r"\w", reading))
        return cls(names, min(_MAX_POSITION, max((abs(int(position)) for position in positions), default=0)))


def refuse_foreign_placeholders(templates: Iterable[bytes], columns: Sequence[str]) -> None:
    """Refuse GNU parallel's other placeholders, even across words. As text they would be the same in every task."""
    for match in _FOREIGN_PLACEHOLDER.finditer(b" ".join(templates).decode(errors="replace")) if columns else ():
        if match[1] not in columns:
            raise BadInput(
                f"{match[0]} is a placeholder of GNU parallel that bagflow lacks. In a shell line, edit the value as "
                f"a variable: 'f={{}}; echo \"${{f%%.*}}\"'. For the text itself, write {{{match[0]}}}"
            )


class Columns:
    """The names by which placeholders reach a task's values."""

    def __init__(self, names: Sequence[str]) -> None:
        self.count = len(names)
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
            if not escaped and text.endswith(b"$", 0, match.start()) and self._is_shell_parameter(inside):
                continue
            field = self._field(inside)
            if escaped and _FOREIGN_INSIDE.fullmatch(inside):
                field = "is GNU parallel's"
            # With no values, {} can only be the command's own, as in `find -exec`.
            if field is None or not (self.count or escaped or inside in ("#", "%")):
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
        return Word([*literals, b"".join(pieces) + text[end:]], fields)

    def _is_shell_parameter(self, inside: str) -> bool:
        if inside in self._names:
            self.shadowed.append(inside)
        return inside == "#" or re.match(r"\w", inside) is not None

    def _field(self, inside: str) -> Field | str | None:
        """A placeholder, or why the text looks like one and is not, or None for other braces."""
        if inside in ("#", "%"):
            return Field(inside)
        if inside in _EDITS:
            return Field(inside, None, _EDITS[inside])
        readings = [(inside.removesuffix(suffix), edit) for suffix, edit in _EDITS.items() if inside.endswith(suffix)]
        for name, edit in readings:
            if name in self._names:
                return Field(inside, self._names[name], edit)
        for name, edit in readings:
            if _POSITION.fullmatch(name):
                if abs(position := int(name)) > self.count:
                    return f"asks for value {name}, but each task has {self.count}"
                return Field(inside, position - 1 if position > 0 else self.count + position, edit)
            if (found := self._folded.get(name.casefold())) is not None:
                return Field(inside, found, edit)
        if self._names and any(self._looks_like_a_column(name) for name, _ in readings):
            listed = [*self._names][:_MAX_LISTED_COLUMNS] + ["..."] * (len(self._names) > _MAX_LISTED_COLUMNS)
            return f"is not a column; the columns are {', '.join(listed)}"
        return None

    def _looks_like_a_column(self, name: str) -> bool:
        # `{frist name}` is a mistake and `{print x}` is awk, and only likeness to a column tells them apart.
        if _NAME.fullmatch(name):
            return True
        from difflib import get_close_matches

        unusual = [column for column in self._names if not _NAME.fullmatch(column)]
        return bool(unusual and get_close_matches(name, unusual, 1, cutoff=0.85))
