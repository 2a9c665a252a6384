"""What a placeholder such as {/.} or {%.gz} does to its value. The meanings are those of GNU parallel."""

import re
from collections.abc import Callable
from functools import partial

from bagflow_common.errors import BadInput
from bagflow_common.units import shorten

Edit = Callable[[bytes], bytes]

_QUANTIFIER = re.compile(rb"\\.|\[[^\]]*\]|([*+])\??", re.DOTALL)
_SLICE = re.compile(rb":([0-9]{1,9})(?::([0-9]{1,9}))?")
_SUBSTITUTION = re.compile(rb"(/[/#%]|/(?![/#%]))(.+?)/(.*)", re.DOTALL)
_OPERATION = re.compile(rb"(:-|##|#(?!#)|%%|%|\^\^|\^|,,|,)(.+)", re.DOTALL)


def _without_extensions(count: int, path: bytes) -> bytes:
    stem, *extensions = path.rsplit(b".", count)
    return stem if len(extensions) == count and b"/" not in path[len(stem) :] else path


def _extensions(count: int, path: bytes) -> bytes:
    if count == 1:  # GNU parallel then looks for the dot in the directory too
        return path.rpartition(b".")[2] if b"." in path else b""
    return path[len(_without_extensions(count, path)) + 1 :]


def _base(path: bytes) -> bytes:
    return path[path.rfind(b"/") + 1 :]


def _stem(count: int, path: bytes) -> bytes:
    return _without_extensions(count, _base(path))


def _directory(path: bytes) -> bytes:
    parent = path.rstrip(b"/").rpartition(b"/")[0].rstrip(b"/")
    return parent or (b"/" if path.startswith(b"/") else b".")


# By what ends the placeholder. Suffixes are tried in order, so `/.` and `//` come before `.` and `/`.
EDITS: dict[str, Edit] = {
    "": bytes,
    "/.": partial(_stem, 1),
    "//": _directory,
    "/": _base,
    ".": partial(_without_extensions, 1),
}
PLUS_EDITS: dict[str, Edit] = {
    "+/": lambda path: path.rpartition(b"/")[0],
    **{"+" + "." * count: partial(_extensions, count) for count in (1, 2, 3)},
    **{"/" + "." * count: partial(_stem, count) for count in (2, 3)},
    **{"." * count: partial(_without_extensions, count) for count in (2, 3)},
    # These two leave the value as it is. The client drops the combinations that they rule out.
    "choose_k": bytes,
    "uniq": bytes,
}


def edit_with_argument(text: bytes) -> Edit | None:
    """The edit of a `--plus` placeholder that looks like bash's, such as {%.gz} or {/a/b}. Raises BadInput."""
    if match := _SLICE.fullmatch(text):
        start = int(match[1])
        end = start + int(match[2]) if match[2] else None
        return lambda value: value[start:end]
    if match := _SUBSTITUTION.fullmatch(text):
        operator, pattern, new = match.groups()
        anchored = b"^" * (operator == b"/#") + pattern + b"$" * (operator == b"/%")
        return partial(_compile(anchored, text).sub, lambda _: new, count=int(operator == b"/"))
    if not (match := _OPERATION.fullmatch(text)):
        return None
    operator, argument = match.groups()
    if operator == b":-":
        return lambda value: argument if value in (b"", b"0") else value  # 0 is false in Perl
    if operator == b"%":
        return partial(_compile(b"^(.*)" + argument + b"$", text).sub, rb"\1", count=1)
    if operator == b"#":
        argument = _QUANTIFIER.sub(lambda found: found[1] + b"?" if found[1] else found[0], argument)
    if operator in (b"#", b"##", b"%%"):
        return partial(_compile(argument + b"$" if operator == b"%%" else b"^" + argument, text).sub, b"", count=1)
    change = bytes.upper if operator.startswith(b"^") else bytes.lower
    pattern = argument if len(operator) == 2 else b"^(?:" + argument + b")"
    return partial(_compile(pattern, text).sub, lambda found: change(found[0]))


def _compile(pattern: bytes, placeholder: bytes) -> re.Pattern[bytes]:
    if re.search(rb"\[:[a-z]+:\]", pattern):
        raise BadInput(rf"{shorten(placeholder)}: there are no classes such as [:digit:]; write \d, or list them")
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"the placeholder {shorten(placeholder)} has no valid regular expression: {error}") from None
