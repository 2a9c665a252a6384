"""Rewrites the few files of an environment that name the place where it was installed."""

import mmap
import os
import re
import shlex
from collections.abc import Sequence

from bagflow_common.files.paths import is_within
from bagflow_common.software.editable import PATH_LITERAL, is_finder, named_directory
from bagflow_common.software.variables import SOURCES_ROOT
from bagflow_proto.v1.bag_pb2 import Software

# Conda builds programs under a prefix of this length, and pads the real one with NULs.
MAX_CONDA_PREFIX_BYTES = 255
_MAX_SHEBANG_BYTES = 127  # before Linux 5.1
# Installers write the second form for a path that is long or has spaces.
_PYTHON_SHEBANG = re.compile(
    rb"#!/\S*/(?:python|pypy)[\d.t]*(?P<options>[ \t][^\n]*)?\n"
    rb"|#!/bin/sh\n'''exec' [^\n]*/(?:python|pypy)[^\n]*\n' '''\n"
)
_ROOT_EXPRESSION = b'__import__("os").environ.get("%b", "")' % SOURCES_ROOT


class Relocation:
    """From the submitter's environment to one replica of it."""

    def __init__(self, software: Software, places: Sequence[bytes], prefix: bytes) -> None:
        self._software = software
        self._prefix = prefix
        self._sites = dict(zip(places, (each.path for each in (*software.sites, *software.libraries)), strict=True))

    def rewritten(self, path: bytes, location: bytes, old_prefixes: Sequence[bytes], is_conda: bool) -> bytes | None:
        """The content that the file at `location` needs at `path` in the replica, or None if it can stay as it is."""
        directory, name = os.path.split(path)
        if directory in self._sites and name.endswith(b".pth"):
            lines = _read(location).splitlines()
            return b"".join(self._path_line(line, self._sites[directory]) + b"\n" for line in lines)
        if directory in self._sites and is_finder(name):
            return PATH_LITERAL.sub(self._source_literal, _read(location))
        if is_conda and _holds_any(location, old_prefixes):
            content = _read(location)
            return self._in_binary(content, old_prefixes) if b"\0" in content else self.in_text(content, old_prefixes)
        if directory == b"bin" and (match := _PYTHON_SHEBANG.match(_read(location, 8192))):
            return self._shebang(match["options"] or b"") + _read(location)[match.end() :]
        return None

    def in_text(self, text: bytes, old_prefixes: Sequence[bytes]) -> bytes:
        return re.sub(_pattern_of(old_prefixes), lambda _: self._prefix, text)

    def _in_binary(self, content: bytes, old_prefixes: Sequence[bytes]) -> bytes:
        """Each C string keeps its place. One without padding was not written by conda, and is left alone."""

        def replace(match: re.Match[bytes]) -> bytes:
            string = self.in_text(match[0].rstrip(b"\0"), old_prefixes)
            return string.ljust(len(match[0]), b"\0") if len(string) < len(match[0]) else match[0]

        return re.sub(_pattern_of(old_prefixes) + rb"[^\0]*+\0++", replace, content)

    def _path_line(self, line: bytes, site: bytes) -> bytes:
        if (directory := named_directory(line, site)) is None:
            return line
        for place, known in self._sites.items():
            if is_within(directory, known):
                return os.path.join(self._prefix, place) + directory[len(known) :]
        if all(directory != source.path for source in self._software.sources):
            return b""  # it does not exist at home, or holds bagflow itself
        path = b"%b + %b" % (_ROOT_EXPRESSION, ascii(os.fsdecode(directory)).encode())
        return b"import sys; %b in sys.path or sys.path.append(%b)" % (path, path)

    def _source_literal(self, match: re.Match[bytes]) -> bytes:
        is_source = any(is_within(os.path.normpath(match[2]), source.path) for source in self._software.sources)
        return b"(%b + %b)" % (_ROOT_EXPRESSION, match[0]) if is_source else match[0]

    def _shebang(self, options: bytes) -> bytes:
        python = self._prefix + b"/bin/python"
        if len(line := b"#!" + python + options) <= _MAX_SHEBANG_BYTES and not re.search(rb"\s", python):
            return line + b"\n"
        quoted = os.fsencode(shlex.quote(os.fsdecode(python)))
        return b"#!/bin/sh\n'''exec' %b%b \"$0\" \"$@\"\n' '''\n" % (quoted, options)


def _pattern_of(prefixes: Sequence[bytes]) -> bytes:
    """/opt/env must not match the start of /opt/env2."""
    return rb"(?:%b)(?![\w.-])" % b"|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))


def _holds_any(location: bytes, texts: Sequence[bytes]) -> bool:
    if not os.path.getsize(location):
        return False
    with open(location, "rb", buffering=0) as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return any(mapped.find(text) >= 0 for text in texts)


def _read(location: bytes, size_bytes: int = -1) -> bytes:
    with open(location, "rb") as file:
        return file.read(size_bytes)
