"""Tells the listings that Python makes to find modules from those that a script asks for.

The importer takes each folder of `sys.path` in turn. It calls `stat` on the folder, lists it on the first visit,
and then goes on to a module that it found there, or to the next folder.
"""

import os
import re
from collections.abc import Iterable

_MODULE = re.compile(rb"([^\W\d]\w*)(?:\.pyc?|(?:\.[\w-]+)?\.so)?")
_LIBRARY = re.compile(rb"/lib(?:64)?/python\d|/(?:site|dist)-packages(?:/|\Z)")


def module_name(name: bytes) -> bytes:
    """The name under which a file or folder could be imported, or nothing."""
    match = _MODULE.fullmatch(name)
    return match[1] if match else b""


def is_installed(path: bytes) -> bool:
    """Whether the path lies in Python's own library, or among its packages."""
    return _LIBRARY.search(path) is not None


class ImportListings:
    """Finds the listings that only served imports.

    Feed it every call of one task, in order, with absolute paths. In doubt, a listing is the script's own.
    """

    def __init__(self, python_path: Iterable[bytes] = ()) -> None:
        self._python_path = set(python_path)
        self._last_stat: dict[int, bytes] = {}  # by thread
        self._undecided: dict[int, bytes] = {}  # by thread
        self._by_importer: set[bytes] = set()
        self._by_others: set[bytes] = set()

    def note(self, thread: int, path: bytes, *, is_stat: bool = False, is_listing: bool = False) -> None:
        if is_listing and self._undecided.get(thread) == path:
            return  # a mirror repeats a call after fetching what the call waited for
        if (listed := self._undecided.pop(thread, None)) is not None:
            goes_on = is_stat and path != listed and self._is_next_step(listed, path)
            (self._by_importer if goes_on else self._by_others).add(listed)
        if is_listing and self._last_stat.get(thread) == path:
            self._undecided[thread] = path
        elif is_listing:
            self._by_others.add(path)
        self._last_stat[thread] = path if is_stat else b""

    def is_only_for_imports(self, directory: bytes) -> bool:
        """Whether only the importer listed the directory. Call it once the task has ended."""
        if directory in self._by_others:
            return False
        # A search for a module that is nowhere ends with a listing, and no next step.
        is_undecided = directory in self._undecided.values()
        return is_installed(directory) if is_undecided else directory in self._by_importer

    def _is_next_step(self, listed: bytes, path: bytes) -> bool:
        if is_installed(path) or is_installed(listed) or path in self._python_path:
            return True
        folder, name = os.path.split(path)
        if name.startswith(b"__init__."):
            return os.path.dirname(folder) == listed
        return folder == listed and name.endswith((b".py", b".so"))
