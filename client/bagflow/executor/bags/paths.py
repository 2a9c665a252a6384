"""The directories outside the working directory that calls name.

An agent that shares the working directory runs a call untrapped only if it shares these too.
"""

import functools
import os
from collections.abc import Iterable

from bagflow.pickling.packer import SharedBlob
from bagflow.pickling.paths import paths_in
from bagflow.submit.named_paths import PathFinder
from bagflow_common.files.paths import is_within
from bagflow_proto.v1.bag_pb2 import BagSpec, Command, Directory

_REMEMBERED = 8192
_MAX_DIRECTORIES = 64  # for one call


class OutsideDirectories:
    """Finds those directories in a call's pickles, and remembers what it found for each path."""

    def __init__(self, directory: Directory, common_paths: Iterable[bytes]) -> None:
        """Every call counts as naming `common_paths`."""
        self._inside = directory.path
        # The rules are those for a command's values.
        self._naming = PathFinder(BagSpec(command=Command(words=[b"true", b"{}"], columns=["1"], directory=directory)))
        self._of_path = functools.lru_cache(_REMEMBERED)(self._look)
        self._common = self.of_paths(common_paths)

    def of_call(self, payload: bytes, blobs: Iterable[SharedBlob]) -> list[Directory]:
        paths = paths_in(payload)
        for blob in blobs:
            if blob.paths:
                paths = [*paths, *blob.paths]
        if not paths:
            return self._common
        return [*self._common, *(each for each in self.of_paths(paths) if each not in self._common)]

    def of_paths(self, paths: Iterable[bytes]) -> list[Directory]:
        found = {each.path: each for path in paths for each in self._of_path(path)}
        return list(found.values())[:_MAX_DIRECTORIES]

    def _look(self, path: bytes) -> list[Directory]:
        if is_within(path, self._inside) and b".." not in path:
            return []
        return [named.outside for named in self._naming.of_task(1, [os.path.normpath(path)]) if named.outside]
