"""Finds the code in a directory of the user's, such as that of an editable package."""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator

from bagflow_common.files.ignoring import IgnoreRules
from bagflow_common.software.description import kind_of
from bagflow_proto.v1.bag_pb2 import Software

_MAX_ENTRIES = 100_000
_CODE = re.compile(rb"\.(?:py|so)\Z")
# A build makes these, so git is told to ignore them, and yet the package needs them.
_BUILT = re.compile(rb"(?:\.so(?:\.[\d.]+)?|\A_?version\.py|\.egg-info)\Z")


def source_files(top: bytes) -> Iterator[bytes]:
    """Modules, and the data files in packages. Hidden and ignored files are left out. It blocks."""
    pending, entries_left = deque([(top, IgnoreRules.above(top, lambda _: None), False)]), _MAX_ENTRIES
    while pending and entries_left > 0:
        directory, rules, is_in_package = pending.popleft()
        entries = []
        with contextlib.suppress(OSError), os.scandir(directory) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(b".") and entry.name != b"__pycache__"]
        entries_left -= len(entries)
        rules = rules.within(directory)
        is_in_package |= directory.endswith(b".egg-info") or any(entry.name == b"__init__.py" for entry in entries)
        for entry in entries:
            is_directory = entry.is_dir(follow_symlinks=False)
            if not _BUILT.search(entry.name) and rules.exclude(entry.path, is_directory=is_directory):
                continue
            if is_directory and kind_of(entry.path) == Software.KIND_SYSTEM:
                pending.append((entry.path, rules, is_in_package))
            elif entry.is_file() and (is_in_package or _CODE.search(entry.name)):
                yield entry.path


def bytecode_files(sources: list[bytes]) -> Iterator[bytes]:
    """Python opens a module's compiled form first, which is as private as its source."""
    known = set(sources)
    for directory in {os.path.dirname(path) for path in sources}:
        with contextlib.suppress(OSError):
            for name in os.listdir(cache := directory + b"/__pycache__"):
                if os.path.join(directory, name.partition(b".")[0] + b".py") in known:
                    yield os.path.join(cache, name)
