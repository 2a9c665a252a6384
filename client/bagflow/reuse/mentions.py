"""Whether a task depends on its number or on an exported function, which no footprint shows.

Reading a variable makes no system call. So a task is taken to use what its words, functions or files mention by name.
"""

import functools
import os
import re
import stat
from collections.abc import Iterable

from bagflow.planning.functions import exported_functions
from bagflow.reuse.earlier_bags import EarlierBags, footprints_of
from bagflow.reuse.file_view import FileView
from bagflow.reuse.untraced import is_script, named_files
from bagflow_common.files.digests import MAX_DIGESTED_BYTES
from bagflow_common.templates.words import PathWords
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import BagSpec, File, Result, Task

NUMBER_VARIABLES = frozenset((b"BAGFLOW_TASK", b"PARALLEL_SEQ"))
# A larger file is taken for data, unless it looks like a program.
_MAX_TEXT_BYTES = 1 * MIB
_FILES_REMEMBERED = 65_536
_COMMONS_REMEMBERED = 64


def described(names: Iterable[bytes]) -> bytes:
    """One of the names, as a message shows it."""
    name = min(names)
    return b"$" + name if name in NUMBER_VARIABLES else b"the function " + name


class Mentions:
    """Finds the names of the number's variables and of exported functions in what a task runs."""

    def __init__(self, spec: BagSpec, earlier: EarlierBags, view: FileView, words: PathWords) -> None:
        self._spec = spec
        self._view = view
        self._words = words
        self._functions = exported_functions()
        self._in_file = functools.lru_cache(_FILES_REMEMBERED)(self._search_file)
        self._in_common = functools.lru_cache(_COMMONS_REMEMBERED)(
            lambda digest: self._in_files(earlier.common(digest).read)
        )

    def of_task(self, task: Task, result: Result | None = None) -> set[bytes]:
        """Its files are those that an earlier result read, or else those that its words name. May block."""
        names = self._in_command | self._in_texts(task.values) | self._in_files(task.inputs)
        footprints = footprints_of(result) if result else []
        if not footprints:
            for path, _ in named_files(self._view, self._words, task.number, task.values):
                names |= self._in_file(path)
        for footprint in footprints:
            names |= self._in_files(footprint.read) | self._in_common(footprint.common.digest)
        return names

    @functools.cached_property
    def _in_command(self) -> set[bytes]:
        command = self._spec.command
        return self._in_texts([*command.words, *self._spec.env]) | self._in_files([*command.inputs, command.program])

    def _in_files(self, files: Iterable[File]) -> set[bytes]:
        return {name for file in files if file.path for name in self._in_file(file.path)}

    def _search_file(self, path: bytes) -> set[bytes]:
        status = self._view.status(path)
        if not (status and stat.S_ISREG(status.mode)):
            return set()
        if not 0 < status.size_bytes <= (MAX_DIGESTED_BYTES if is_script(path, status) else _MAX_TEXT_BYTES):
            return set()
        try:
            with open(os.path.join(self._view.directory, path), "rb") as file:
                content = file.read(status.size_bytes)
        except OSError:
            return set()
        if b"\0" in content:  # a compiled program is full of words such as `main`, and calls no shell function
            return {name for name in NUMBER_VARIABLES if name in content}
        return self._in_texts([content])

    def _in_texts(self, texts: Iterable[bytes]) -> set[bytes]:
        """A function brings in what its body mentions."""
        found: set[bytes] = set()
        waiting = list(texts)
        while waiting:
            text = waiting.pop()
            for name in (*NUMBER_VARIABLES, *self._functions):
                if name not in found and name in text and re.search(rb"(?<!\w)%b(?!\w)" % re.escape(name), text):
                    found.add(name)
                    waiting.append(self._functions.get(name, b""))
        return found
