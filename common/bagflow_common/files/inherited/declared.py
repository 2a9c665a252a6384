"""Which inherited files a task's `--input` options match."""

import fnmatch
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bagflow_common.files.inherited.entries import DIRECTORY, MISSING
from bagflow_common.files.inherited.overlay import Overlay, absolute
from bagflow_common.templates.patterns import has_wildcard, literal, render_patterns
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Task


def input_patterns(spec: BagSpec, task: Task) -> list[bytes]:
    patterns = render_patterns(spec.inheritance.inputs, spec.command, task.values, task.number)
    return [os.path.normpath(pattern) for pattern in patterns]


def through_links(overlay: Overlay, directory: bytes, submitted: Iterable[File]) -> Overlay:
    """An ancestor may have written an input by another path. The client sends a link for each that has one."""
    return overlay.with_aliases({absolute(directory, it.path): it.inline for it in submitted if is_link(it)})


def is_link(file: File) -> bool:
    return file.kind == File.KIND_LINK


def fits(name: bytes, pattern: bytes) -> bool:
    """As in a shell, a wildcard matches no hidden name."""
    is_visible = not name.startswith(b".") or pattern.startswith(b".")
    return name == literal(pattern) or (is_visible and fnmatch.fnmatchcase(name, pattern))


def inherited_matches(overlay: Overlay, directory: bytes, pattern: bytes) -> Iterator[bytes]:
    """The overlay's files, links and empty directories at or below the matches."""
    for top in _matches(overlay, directory.rstrip(b"/"), [part for part in pattern.split(b"/") if part != b"."]):
        waiting = [top]
        while waiting:
            entry = overlay.get(path := waiting.pop())
            if entry is None or entry.version.kind == DIRECTORY:
                waiting += (path + b"/" + name for name in overlay.names_in(path))
            if entry and (entry.version.kind != MISSING or entry.clash or not entry.is_exact):
                yield path


def _matches(overlay: Overlay, here: bytes, parts: Sequence[bytes]) -> Iterator[bytes]:
    if not parts:
        yield here
    elif parts[0] == b"**":
        yield from _matches(overlay, here, parts[1:])
        for name in overlay.names_in(here) if parts[1:] else ():
            if not name.startswith(b"."):
                yield from _matches(overlay, here + b"/" + name, parts)
    else:
        names = overlay.names_in(here) if has_wildcard(parts[0]) else [literal(parts[0])]
        for name in names:
            if fits(name, parts[0]):
                yield from _matches(overlay, here + b"/" + name, parts[1:])


def inputs_digest(digests: Mapping[bytes, bytes]) -> bytes:
    """Of the regular files that a task was given, by their paths."""
    return hashlib.sha256(b"".join(b"%s\0%s" % each for each in sorted(digests.items()))).digest()
