"""Imports the modules that came with a bag, in preference to whatever is on disk by now."""

import io
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

# A module's name -> its path on the client, and its source. A namespace package has no path.
Sources = dict[str, tuple[str, bytes]]


class _ShippedLoader(SourceFileLoader):
    """Keeps the client's path as `__file__`, so a module finds its data where that path exists."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError("bytecode on disk may be of another version")


class ShippedFinder:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)  # type: ignore[arg-type]

    def find_spec(self, name: str, search: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        path, source = self._sources[name]
        if not path:
            return PathFinder.find_spec(name, search) or ModuleSpec(name, None, is_package=True)
        loader = _ShippedLoader(name, path, source)
        spec = ModuleSpec(name, loader, origin=path)
        spec.has_location = True
        if loader.is_package(name):
            spec.submodule_search_locations = [os.path.dirname(path)]
        _show_in_tracebacks(path, loader.get_source(name) or "")
        return spec


def _show_in_tracebacks(path: str, text: str) -> None:
    import linecache

    # Without a modification time, the entry is never checked against the disk.
    linecache.cache[path] = (len(text), None, io.StringIO(text).readlines(), path)
