"""The modules beside the script, which workers get from the client as they import them."""

import contextlib
import itertools
import operator
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

from bagflow_common.calls.shipped import ModuleSource
from bagflow_common.calls.surroundings import is_installed, search_path
from bagflow_common.software.editable import BAGFLOW_PACKAGES

ON_EVERY_AGENT = frozenset({*map(bytes.decode, BAGFLOW_PACKAGES), "__main__", "__mp_main__"})


class ImportedModules:
    """The text of the user's modules that the client has imported, read before the files can be edited."""

    def __init__(self) -> None:
        self.home = _script_directory()
        self.sources: dict[str, ModuleSource] = {}
        self._seen: set[str] = set()
        self._module_count = 0
        self._modules: dict[str, object] = {}
        self._namespaces: dict[str, dict[str, Any]] = {}
        self._specs: dict[str, object] = {}  # a reload makes a new one
        self.refresh()

    def refresh(self) -> list[str]:
        """Returns the modules that have been imported or reloaded since the last refresh. With none, it is quick."""
        if len(sys.modules) == self._module_count and (not self._modules or self._are_unchanged()):
            return []
        modules = sys.modules.copy()
        fresh = []
        for name in (modules.keys() - self._seen) | self._modules.keys():
            names = namespace_of(modules.get(name))
            path, spec = names.get("__file__"), names.get("__spec__")
            if not (isinstance(path, str) and path.endswith(".py") and _is_own(self.home, name, path)):
                for known in (self._modules, self._namespaces, self._specs):
                    known.pop(name, None)
            elif self._modules.get(name) is not modules[name] or self._specs[name] is not spec:
                self._modules[name], self._namespaces[name], self._specs[name] = modules[name], names, spec
                with contextlib.suppress(OSError):  # an agent that needs it will say that it is missing
                    # In a worker, the loader has the text that its own client had.
                    read = getattr(names.get("__loader__"), "get_data", lambda path: Path(path).read_bytes())
                    self.sources[name] = path, read(path)
                    fresh.append(name)
        self._seen, self._module_count = set(modules), len(modules)
        return fresh

    def _are_unchanged(self) -> bool:
        specs = map(dict.get, self._namespaces.values(), itertools.repeat("__spec__"))
        modules = map(sys.modules.get, self._modules)
        return all(map(operator.is_, specs, self._specs.values())) and all(
            map(operator.is_, modules, self._modules.values())
        )


class ModuleVersions:
    """One version of each module: as the client had imported it, or else as it is when first asked for."""

    def __init__(self, imported: ImportedModules) -> None:
        self._home = imported.home
        self._path = search_path()
        self._sources: dict[str, ModuleSource | None] = dict(imported.sources)
        self._packages = {package for name in self._sources for package in _packages_of(name)}
        self.imported = tuple(self._sources)
        self.top_names = {name.partition(".")[0] for name in self._sources}
        for entry in dict.fromkeys(self._path):
            if _is_own(self._home, "", entry):
                with contextlib.suppress(OSError), os.scandir(entry) as listing:
                    names = (each.name for each in listing if each.name.endswith(".py") or each.is_dir())
                    self.top_names.update(filter(str.isidentifier, (name.removesuffix(".py") for name in names)))
        self.top_names -= ON_EVERY_AGENT

    def take(self, name: str, source: ModuleSource) -> bool:
        """Returns False if workers may have another version, or would not ask for it."""
        self._packages.update(_packages_of(name))
        return name.partition(".")[0] in self.top_names and self._sources.setdefault(name, source) == source

    def find(self, name: str) -> ModuleSource | None:
        if name not in self._sources:
            path, _ = self._locate(name)
            source = ("", b"") if path == "" or (path is None and name in self._packages) else None
            if path:
                with contextlib.suppress(OSError):
                    source = path, Path(path).read_bytes()
            self._sources.setdefault(name, source)
        return self._sources[name]

    def _locate(self, name: str) -> tuple[str | None, list[str]]:
        """Its file, "" for a namespace package or None if it is not the user's, and where its submodules are."""
        parent, _, last = name.rpartition(".")
        if not last.isidentifier():
            return None, []
        portions = []
        for directory in self._locate(parent)[1] if parent else self._path:
            stem = os.path.join(directory, last)
            for path in (f"{stem}/__init__.py", *(stem + suffix for suffix in EXTENSION_SUFFIXES), f"{stem}.py"):
                if os.path.isfile(path):
                    if not (path.endswith(".py") and _is_own(self._home, name, path)):
                        return None, []
                    return path, [stem] if path.endswith("/__init__.py") else []
            if os.path.isdir(stem):
                portions.append(stem)
        return "" if any(_is_own(self._home, name, portion) for portion in portions) else None, portions


def _script_directory() -> Path:
    """Under `python -m`, an installed command or a notebook, the working directory stands in."""
    main = sys.modules["__main__"]
    script = getattr(main, "__file__", "")
    if script and main.__spec__ is None and os.path.isfile(script):
        directory = Path(script).resolve().parent
        if directory != Path(sys.executable).parent.resolve():
            return directory
    return Path.cwd()


def _is_own(home: Path, name: str, path: str) -> bool:
    is_beside = (path + os.sep).startswith(os.path.join(home, "")) and not is_installed(path)
    return is_beside and name.partition(".")[0] not in ON_EVERY_AGENT


def namespace_of(module: object) -> dict[str, Any]:
    try:
        names = object.__getattribute__(module, "__dict__")  # plain access would make a lazy module load
    except AttributeError:
        return {}
    return names if type(names) is dict else {}


def _packages_of(name: str) -> list[str]:
    return list(itertools.accumulate(name.split(".")[:-1], "{}.{}".format))
