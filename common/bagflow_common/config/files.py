"""Reads the small files that users write by hand. Every function raises BadInput."""

import difflib
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from bagflow_common.errors import BadInput
from bagflow_common.units import shorten
from bagflow_proto.limits import MIB

_MAX_FILE_BYTES = 1 * MIB

Parsers = Mapping[str, Callable[[object], Any]]


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise BadInput(f"{path} is larger than the limit of {_MAX_FILE_BYTES:,} bytes")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_toml(path: Path, example_line: str) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise BadInput(f"{path} is not valid TOML: {error}; write lines like {example_line}") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply") from None


def option_name(written: str) -> str:
    return written.lower().replace("_", "-")


def parse_table(table: Mapping[str, object], parsers: Parsers, prefix: str = "") -> dict[str, Any]:
    """Each value as its option's parser reads it, by the option's name. Messages start with the prefix."""
    parsed: dict[str, Any] = {}
    for written, value in table.items():
        if (name := option_name(written)) not in parsers:
            close = difflib.get_close_matches(name, parsers, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the options are {', '.join(parsers)}"
            if isinstance(value, dict) and not close:
                advice = "options stand under no [heading] of their own"
            raise BadInput(f"{prefix}{shorten(written)} is not an option; {advice}")
        try:
            if name in parsed:
                raise BadInput("it is given twice")
            parsed[name] = parsers[name](value)
        except ValueError as error:
            raise BadInput(f"{prefix}{name}: {error}") from None
    return parsed
