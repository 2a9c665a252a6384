"""Imports the user's modules from the client's memory, in preference to whatever is on disk by now."""

import contextlib
import io
import marshal
import os
import socket
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from bagflow_common.calls.loading.reimport import sparing_files

# A module's path on the client, and its text. A namespace package has no path.
ModuleSource = tuple[str, bytes]
# With a class's tracking id after it, this names a source whose text is the payload of a call on that class.
CLASS_PREFIX = "class "


class _ShippedLoader(SourceFileLoader):
    """Keeps the client's path as `__file__`, so a module finds its data where that path exists."""

    def __init__(self, name: str, path: str, source: bytes, is_repeated: bool) -> None:
        super().__init__(name, path)
        self._source = source
        self._is_repeated = is_repeated  # the client has run this module's top level already

    def exec_module(self, module: ModuleType) -> None:
        with sparing_files() if self._is_repeated else contextlib.nullcontext():
            super().exec_module(module)

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError("bytecode on disk may be of another version")


class ShippedFinder:
    """An import hook that asks the agent for each module that may be the user's."""

    def __init__(self, top_names: frozenset[str], imported: frozenset[str], root: str, channel: socket.socket) -> None:
        self._top_names = top_names  # those that may be the user's
        self._imported = imported  # by the client
        self._root = root
        self._channel = channel
        self._shipped: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)  # type: ignore[arg-type]

    def find_spec(self, name: str, search: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        may_be_the_users = name in self._top_names or name.rpartition(".")[0] in self._shipped
        if not may_be_the_users or (found := ask_client(self._channel, name)) is None:
            return None
        self._shipped.add(name)
        path, source = found
        if not path:
            return PathFinder.find_spec(name, search) or ModuleSpec(name, None, is_package=True)
        path = self._root + path
        loader = _ShippedLoader(name, path, source, name in self._imported)
        spec = ModuleSpec(name, loader, origin=path)
        spec.has_location = True
        if loader.is_package(name):
            spec.submodule_search_locations = [os.path.dirname(path)]
        _show_in_tracebacks(path, loader.get_source(name) or "")
        return spec


def ask_client(channel: socket.socket, name: str) -> ModuleSource | None:
    ours, theirs = socket.socketpair()
    with ours:
        ours.settimeout(None)  # whatever default a call has set
        with theirs:
            socket.send_fds(channel, [name.encode()], [theirs.fileno()])
        with ours.makefile("rb") as stream:
            reply = stream.read()
    try:
        found: ModuleSource | None = marshal.loads(reply)
    except EOFError:
        raise ImportError(f"cannot get module {name!r} from the client", name=name) from None
    return found


def _show_in_tracebacks(path: str, text: str) -> None:
    import linecache

    # Without a modification time, the entry is never checked against the disk.
    linecache.cache[path] = (len(text), None, io.StringIO(text).readlines(), path)
