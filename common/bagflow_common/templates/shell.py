"""Puts values into a shell line so that they stay text.

The line that runs assigns each value to a variable, in single quotes, and the user's text refers to that variable.
A shell never parses what a variable holds, so even a misjudged hole cannot turn a value into syntax. The exception
is bash's arithmetic, which evaluates text: holes there take whole numbers only.
"""

import re
from collections.abc import Sequence

from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import Field, Word
from bagflow_common.templates.scanner import HOLE, Hole, Quoting, scan
from bagflow_common.units import shorten

_INTEGER = re.compile(rb"[-+]?[0-9]+")
_PLAIN = re.compile(rb"[\w@%+=:,./\x80-\xff-]+")
_PLAIN_WORDS = re.compile(rb"[\w@%+=:,./\x80-\xff -]*")
_OPEN_NAME = re.compile(rb"(\$\w+|~\w*)\Z")
_REFERENCES = {
    Quoting.BARE: b'"${%s}"',
    Quoting.DOUBLE: b"${%s}",
    Quoting.SINGLE: b"'\"${%s}\"'",
    Quoting.ANSI: b"'\"${%s}\"$'",
    Quoting.COMMENT: b"${%s}",
}


def quote(word: bytes) -> bytes:
    return word if _PLAIN.fullmatch(word) else b"'" + _in_single_quotes(word) + b"'"


def _in_single_quotes(text: bytes) -> bytes:
    return text.replace(b"'", b"'\\''")


class ShellLine:
    """A shell line with placeholders, whose values reach the shell as variables or arguments."""

    def __init__(self, word: Word, value_count: int) -> None:
        self._word = word
        # Latin-1 maps bytes to characters one to one.
        self._holes = scan(HOLE.join(literal.decode("latin-1") for literal in word.literals))
        self._numeric: list[Field] = []
        variables: dict[tuple[Field, bytes], list[bytes]] = {}
        pieces = []
        for literal, field, hole in zip(word.literals, word.fields, self._holes, strict=False):
            pieces.append(literal[: len(literal) - len(hole.lead)].replace(b"%", b"%%"))
            if hole.numeric:
                self._numeric.append(field)
                pieces.append(hole.lead.encode() + b"%s")
                continue
            # A bare backslash only quotes what follows. Any other lead is text, and travels with the value.
            lead = b"" if (hole.lead, hole.quoting) == ("\\", Quoting.BARE) else hole.lead.encode()
            if (field, lead) not in variables:
                count = len(field.items([b""] * value_count, 0, 0))
                variables[field, lead] = [b"_bagflow_%d_%d" % (len(variables), index) for index in range(count)]
            pieces.append(b" ".join(_REFERENCES[hole.quoting] % name for name in variables[field, lead]))
        pieces.append(word.literals[-1].replace(b"%", b"%%"))
        assignments = b"".join(
            b"%s='%s%%s'; " % (name, b"" if index else lead)
            for (_, lead), names in variables.items()
            for index, name in enumerate(names)
        )
        self._format = assignments + b"".join(pieces)
        self._assigned = [field for field, _ in variables]
        self._readable = not any(map(_needs_variable, word.literals, self._holes))

    def render(self, values: Sequence[bytes], number: int, slot: int) -> bytes:
        texts = [_in_single_quotes(item) for field in self._assigned for item in field.items(values, number, slot)]
        if self._numeric:
            texts += self.integers(values, number, slot)
        return self._format % tuple(texts)

    def integers(self, values: Sequence[bytes], number: int, slot: int) -> list[bytes]:
        texts = [b" ".join(field.items(values, number, slot)) for field in self._numeric]
        for field, text in zip(self._numeric, texts, strict=True):
            if not _INTEGER.fullmatch(text):
                raise BadInput(f"the shell calculates with {field}, so it must be a whole number, not {shorten(text)}")
        return texts

    def display(self, values: Sequence[bytes], number: int, slot: int) -> bytes:
        """An equivalent line for people, with the values in place wherever quoting them there is simple."""
        if not self._readable:
            return self.render(values, number, slot)
        self.integers(values, number, slot)
        pieces = [self._word.literals[0]]
        for field, hole, literal in zip(self._word.fields, self._holes, self._word.literals[1:], strict=True):
            pieces += b" ".join(_in_place(item, hole) for item in field.items(values, number, slot)), literal
        return b"".join(pieces)


class BatchLine(ShellLine):
    """A line for many values. Variables would crowd them out, so among plain words they stand in single quotes."""

    def render(self, values: Sequence[bytes], number: int, slot: int) -> bytes:
        literals = self._word.literals
        if self._numeric or not all(map(_PLAIN_WORDS.fullmatch, literals)):
            return super().render(values, number, slot)
        pieces = [literals[0]]
        for field, literal in zip(self._word.fields, literals[1:], strict=True):
            pieces += b" ".join(b"'%s'" % _in_single_quotes(it) for it in field.items(values, number, slot)), literal
        return b"".join(pieces)


def _needs_variable(before: bytes, hole: Hole) -> bool:
    if hole.nested or hole.lead or hole.quoting is Quoting.ANSI:
        return True
    return _OPEN_NAME.search(before[-200:]) is not None


def _in_place(value: bytes, hole: Hole) -> bytes:
    if hole.quoting is Quoting.COMMENT:
        return value.replace(b"\n", b" ")
    if hole.quoting is Quoting.DOUBLE:
        return re.sub(rb'[$`"\\]', rb"\\\g<0>", value)
    return _in_single_quotes(value) if hole.quoting is Quoting.SINGLE else quote(value)
