"""Acts on a module once it is imported, so that a worker imports nothing that its calls do not need."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, dict[Callable[[Any], None], None]] = {}  # by module, each once and in order
_imported: list[ModuleType] = []  # their actions are due
_depth = 0


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with the module, at once if it is imported already."""
    if module := sys.modules.get(name):
        action(module)
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _actions.setdefault(name, {})[action] = None


class _Finder:
    """Lets the other finders find an awaited module, and wraps its loader."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name not in _actions:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not cls)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs a module through its real loader, and then the actions that wait for it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        global _depth
        module.__loader__ = module.__spec__.loader = self._loader
        _depth += 1
        try:
            self._loader.exec_module(module)
        finally:
            _depth -= 1
        _imported.append(module)
        # An action may need what an importing module has yet to define, so it waits for the outermost.
        while _imported and not _depth:
            done: Any = _imported.pop(0)
            for action in _actions.pop(done.__spec__.name, ()):
                action(done)
