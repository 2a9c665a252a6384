"""Words of a command whose tasks each take several values, as under GNU parallel's -n, -N and -X."""

import re
from dataclasses import replace

from bagflow_common.errors import BadInput
from bagflow_common.templates.fields import Field, Word
from bagflow_common.units import shorten

_Part = bytes | Field

_BLANK = re.compile(rb"([ \t])")
_ESCAPED = re.compile(rb"\\.", re.DOTALL)
_ENDS_A_COMMAND = re.compile(rb"[;|\n]|(?<![<>])&")
# It matches a line in which each placeholder for all values is a NUL byte.
_ASSIGNED = re.compile(rb"""(?:\A|[;&|(\n])\s{0,100}(\w+)=[^\s;&|()"'`\0]{0,200}\0""")


def repeated(word: Word, count: int) -> list[Word]:
    """The arguments that a word becomes when each run of text around {} is repeated for each of `count` values."""
    words = [Word([b""], [])]
    for run in _runs(word):
        for position in range(count if _takes_all(run) else 1):
            if position:
                words.append(Word([b""], []))
            for part in run:
                if isinstance(part, bytes):
                    words[-1].literals[-1] += part
                else:
                    words[-1].fields.append(replace(part, position=position) if part.takes_all else part)
                    words[-1].literals.append(b"")
    return words


def repeated_line(line: Word, count: int) -> Word:
    joined, *others = repeated(line, count)
    for word in others:
        joined.literals[-1] += b" " + word.literals[0]
        joined.literals += word.literals[1:]
        joined.fields += word.fields
    return joined


def check_line(line: Word, *, repeats_words: bool) -> None:
    """Refuse a shell line in which a batch's second value would be run as a program, or break the quoting."""
    if not repeats_words:
        marks = [b"\0" if field.takes_all else b"_" for field in line.fields]
        marked = b"".join(literal + mark for literal, mark in zip(line.literals, [*marks, b""], strict=True))
        if match := _ASSIGNED.search(marked):
            name = match[1].decode()
            raise BadInput(f'{name}={{}} would get one value and run the next; write {name}=({{}}) or {name}="{{}}"')
        return
    for run in filter(_takes_all, _runs(line)):
        text = _ESCAPED.sub(b"", b"_".join(part for part in run if isinstance(part, bytes)))
        is_open = text.count(b"(") != text.count(b")") or any(text.count(mark) % 2 for mark in b"'\"`")
        if is_open or _ENDS_A_COMMAND.search(text):
            shown = b"".join(part if isinstance(part, bytes) else str(part).encode(errors="replace") for part in run)
            raise BadInput(
                f"-X and -N repeat {shorten(shown)} for each value, which breaks the shell line; put a space between "
                "the placeholder and the shell's signs, or use -m or -n, which repeat nothing"
            )


def _runs(word: Word) -> list[list[_Part]]:
    """The word cut at each blank, which is a run by itself. Quotes do not count, as in GNU parallel."""
    runs: list[list[_Part]] = [[]]
    for index, literal in enumerate(word.literals):
        first, *others = _BLANK.split(literal)
        runs[-1].append(first)
        runs += [[text] for text in others]
        runs[-1] += word.fields[index : index + 1]
    return runs


def _takes_all(run: list[_Part]) -> bool:
    return any(isinstance(part, Field) and part.takes_all for part in run)
