"""The paths of `--input` and `--output`, which may have wildcards. A value's own `*`, `?` and `[` stay text."""

import glob
import os
import re
from collections.abc import Iterable, Sequence

from bagflow_common.templates.command import render_paths
from bagflow_proto.v1.bag_pb2 import Command

_ESCAPED = re.compile(rb"\[([*?[])\]")
WILDCARD = re.compile(rb"[*?[]")


def render_patterns(templates: Iterable[bytes], command: Command, values: Sequence[bytes], number: int) -> list[bytes]:
    return [path for template in templates for path in render_paths(template, command, values, number, glob.escape)]


def literal(pattern: bytes) -> bytes:
    """The path that a pattern names if its wildcards are taken as text."""
    return _ESCAPED.sub(rb"\1", pattern) if b"[" in pattern else pattern


def has_wildcard(pattern: bytes) -> bool:
    return WILDCARD.search(_ESCAPED.sub(b"", pattern)) is not None


def matches(pattern: bytes, directory: bytes = b".") -> list[bytes]:
    """What a shell would match, with `**` for any depth. A name that exists as written means only itself."""
    path = literal(pattern)
    if not has_wildcard(pattern) or os.path.lexists(os.path.join(directory, path)):
        return [path]
    return sorted({os.path.normpath(match) for match in glob.iglob(pattern, root_dir=directory, recursive=True)})


def fixed_directory(pattern: bytes) -> bytes:
    """The directory that holds all that a pattern can match."""
    directory = os.path.dirname(pattern)
    while re.search(rb"[*?]", _ESCAPED.sub(b"", directory)):
        directory = os.path.dirname(directory)
    return literal(directory)
