"""The options that say where `--pipe` cuts, in GNU parallel's spelling."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from bagflow.planning.piping.splitting import MAX_BLOCK_BYTES, BlockShape
from bagflow_common.errors import BadInput
from bagflow_common.units import shorten
from bagflow_proto.limits import MIB

_AMOUNT = re.compile(r"([0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})(?:([kKmMgG])([iI])?)?")
_ESCAPES = {b"0": b"\0", b"r": b"\r", b"n": b"\n", b"t": b"\t", b"'": b"'", b'"': b'"', b"\\": b"\\"}
# Perl and Python both take these, and mean different things by them.
_PERL_ONLY = re.compile(rb"\[:[a-z]+:\]|\\[vZ]")


def block_shape(options: Mapping[str, Any]) -> BlockShape:
    """Raises BadInput."""
    start, end = options.get("recstart"), options.get("recend")
    records = _amount("-N", options.get("max_replace_args"), 0) or _amount("-n", options.get("max_args"), 0)
    lines = _amount("-L", options.get("max_lines"), 1)
    shape = BlockShape(
        size_bytes=_amount("--block", options.get("block"), 1) or MIB,
        record_end=b"\n" if start is None and end is None else _unescaped(end),
        record_start=_unescaped(start),
        records=records * (lines or 1),
        lines=lines,
        header=_header(options.get("header")),
    )
    if shape.records and not (shape.record_end or shape.record_start):
        raise BadInput("with an empty --recend there are no records for -N to count; to cut by size, use --block")
    return shape


def _amount(option: str, given: int | str | None, least: int) -> int:
    """As in GNU parallel, k, m and g are powers of 1000, and K, M, G, ki, mi and gi are powers of 1024."""
    if given is None:
        return 0
    if match := _AMOUNT.fullmatch(str(given)):
        number, prefix, binary = match.groups("")
        base = 1024 if binary or prefix.isupper() else 1000
        amount = float(number)
        for _ in range("kmg".index(prefix.lower()) + 1 if prefix else 0):
            amount *= base
        if least <= amount <= MAX_BLOCK_BYTES:
            return int(amount)
    raise BadInput(
        f"{option} must be a number from {least} and below 2G, such as 500, 64k or 10M, not {shorten(str(given))}"
    )


def _unescaped(given: str | bytes | None) -> bytes:
    """Bytes, which only Python can give, are taken as they are."""
    if isinstance(given, bytes):
        return given
    return re.sub(rb"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), os.fsencode(given or ""))


def _header(given: str | int | None) -> int | re.Pattern[bytes]:
    text = os.fsencode("1" if given == ":" else str(given or 0))
    if text.isdigit() and len(text) < 10:
        return int(text)
    try:
        if foreign := _PERL_ONLY.search(text):
            raise re.error(f"{foreign[0].decode()} is Perl's")
        with warnings.catch_warnings(action="ignore"):
            return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(
            f"--header is `:`, a number of lines or a Python regular expression, and {shorten(text)} is none: {error}"
        ) from None
