"""The versions that a task saw, on which the reuse of its result depends."""

import os

from bagflow_agent.execution.mirror.messages import DIRECTORY, REGULAR, Entry, Plain, Read
from bagflow_common.files.imports import ImportListings, module_name


class Reads:
    """Records the first version that a task saw of each path."""

    def __init__(self) -> None:
        self.imports = ImportListings(os.environb.get(b"PYTHONPATH", b"").split(b":"))
        self._reads: dict[bytes, Read] = {}

    def found(self, path: bytes, entry: Entry) -> None:
        """The task learnt only whether the path exists."""
        self._reads.setdefault(path, Read(entry._replace(size_bytes=0, mtime_ns=0) if entry.kind == REGULAR else entry))

    def saw(self, path: bytes, entry: Entry, digest: bytes = b"") -> None:
        known = self._reads.get(path)
        if known is None or not (known.digest or known.names is not None):
            self._reads[path] = Read(entry, digest)

    def listed(self, path: bytes, entry: Entry, names: list[bytes]) -> None:
        self._reads[path] = Read(entry, names=names)

    def report(self) -> dict[bytes, Plain]:
        reads = {}
        for path, read in self._reads.items():
            if read.entry[0] == DIRECTORY and read.names and self.imports.is_only_for_imports(path):
                read = read._replace(names=list(filter(module_name, read.names)), is_for_imports=True)
            # Compiled files change by themselves, and the sources that they came from are recorded anyway.
            if b"/__pycache__" not in path:
                reads[path] = (tuple(read.entry), *read[1:])
        return reads
