"""The paths outside a bag's directory that its user named, and that its tasks may therefore change."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from bagflow_common.files.access import links_and_target
from bagflow_common.files.paths import is_system, is_within
from bagflow_common.templates.patterns import WILDCARD, literal, render_patterns
from bagflow_common.templates.words import PathWords
from bagflow_proto.v1.bag_pb2 import BagSpec, Directory

# What only the shell can expand: a variable, or braces such as {a,b} and {1..9}.
_UNKNOWN = re.compile(rb"\$\w+|\$\{[^}]*\}|\{[^{}]*(?:,|\.\.)[^{}]*\}")
# A path may be part of a word, as in --out=PATH, -oPATH or open('PATH').
_PART = re.compile(rb"""[^\s'"`=,:;()<>|&]+""")
_SHORT_OPTION = re.compile(rb"-[A-Za-z](?=[/.])")
_LONGEST_PATH_BYTES = 4096


class CommandPaths:
    """Finds what may be a path in a command's words and a task's values."""

    def __init__(self, spec: BagSpec) -> None:
        self._command = spec.command
        self._words = PathWords(spec, os.path.expanduser(b"~"))
        self._variables = [variable.partition(b"=")[2] for variable in spec.env]

    def of_task(self, number: int, values: Sequence[bytes]) -> Iterator[bytes]:
        command = self._command
        if command.directory.kind == Directory.KIND_PRIVATE:
            for pattern in render_patterns(command.outputs, command, values, number):
                yield from (pattern, literal(pattern))
            return
        words = [mention.text for mention in self._words.of_task(number, values)]
        if words and is_system(words[0]):
            del words[0]  # running a system program gives no right to write beside it
        for word in (*words, *self._variables):
            pattern = _UNKNOWN.sub(b"*", word)
            for part in dict.fromkeys([word, pattern, *_PART.findall(pattern)]):
                yield part[2:] if _SHORT_OPTION.match(part) else part


class Scope:
    """The places that a task may change.

    A name covers itself, what is under it, and what is beside it and starts with its stem.
    """

    def __init__(self, root: bytes, names: Iterable[bytes], is_made_by_task: Callable[[bytes], bool]) -> None:
        self._root = root
        self._is_made_by_task = is_made_by_task
        self._paths: set[bytes] = set()
        self._patterns: set[bytes] = set()
        for name in names:
            if name and len(name) < _LONGEST_PATH_BYTES and b"\0" not in name:
                self._add(name)

    def allows(self, path: bytes) -> bool:
        return (
            is_within(path, self._root)
            or any(is_within(path, named) for named in self._paths)
            or any(fnmatch.fnmatchcase(path, pattern) for pattern in self._patterns)
        )

    def leads_to_a_name(self, directory: bytes) -> bool:
        return any(is_within(named, directory) for named in self._paths)

    def resolve(self, path: bytes) -> bytes:
        """Follow the user's links. A link that a task made could lead anywhere, so it is not followed."""
        return links_and_target(path, lambda link: not self._is_made_by_task(link))[-1]

    def _add(self, name: bytes) -> None:
        if wildcard := WILDCARD.search(name):
            cut = name.rfind(b"/", 0, wildcard.start()) + 1
            directory = self.resolve(os.path.join(self._root, name[:cut]))
            if directory != b"/":
                rest, _, last = name[cut:].rpartition(b"/")
                self._patterns.add(os.path.join(glob.escape(directory), rest, _stem(last) + b"*"))
        path = os.path.join(self._root, name)
        directory, last = os.path.split(path)
        places = {self.resolve(path)}
        if last not in (b"", b".", b".."):
            places.add(os.path.join(self.resolve(directory), last))  # a link itself, beside its target
        # A lone slash is far more often a separator, as in `tr / _`, than a place.
        for place in places - {b"/"}:
            if not is_within(place, self._root):
                self._paths.add(place)
                directory, last = os.path.split(place)
                stem = last + b"." if os.path.isdir(place) else _stem(last)
                self._patterns.add(glob.escape(os.path.join(directory, stem)) + b"*")


def _stem(name: bytes) -> bytes:
    """`reads` of `reads.fq.gz`, and all of `.profile`."""
    return name[:1] + name[1:].partition(b".")[0]
