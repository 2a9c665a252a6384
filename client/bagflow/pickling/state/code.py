"""What the user's code is, and what a piece of it refers to."""

import dis
import functools
import importlib.util
import linecache
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from bagflow.pickling.modules import ON_EVERY_AGENT, namespace_of
from bagflow.pickling.references import is_of_a_library

Namespace = dict[str, Any]

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


class Uses(NamedTuple):
    """What some code, with the functions defined inside it, takes from outside."""

    chains: tuple[tuple[str, ...], ...]  # each is a global's name, and the attributes that are then taken from it
    imports: tuple[tuple[str, int], ...]  # each module's name and the number of its leading dots
    names: frozenset[str]
    assigned: frozenset[str]  # globals


@functools.lru_cache(4096)
def uses_of(code: CodeType) -> Uses:
    chains: list[list[str]] = []
    imports, names, assigned = [], set(code.co_names), set()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    is_in_chain = False
    for position, step in enumerate(steps):
        if is_in_chain and step.opname in _ATTRIBUTE_LOADS:
            chains[-1].append(step.argval)
            continue
        is_in_chain = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_in_chain:
            chains.append([step.argval])
        elif step.opname == "STORE_GLOBAL":
            assigned.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            level = steps[position - 2].argval
            imports.append((step.argval, level if type(level) is int else 0))
    for inner in (uses_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        chains += map(list, inner.chains)
        imports += inner.imports
        names |= inner.names
        assigned |= inner.assigned
    return Uses(tuple(dict.fromkeys(map(tuple, chains))), tuple(imports), frozenset(names), frozenset(assigned))


class UserCode:
    """The script, and the imported modules that are neither installed nor Python's own."""

    def __init__(self) -> None:
        self._modules: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._module_count = 0
        cells = vars(sys.modules["__main__"]).get("_ih")  # IPython's
        self._cells: list[str] = cells if isinstance(cells, list) else []

    def modules(self) -> dict[str, Any]:
        """In the order in which their imports ended, so a module comes before those that import from it."""
        if len(sys.modules) != self._module_count:
            imported = sys.modules.copy()
            self._modules = {
                name: module
                for name, module in imported.items()
                if name in self._modules or (name not in self._seen and _is_users(name, namespace_of(module)))
            }
            self._seen, self._module_count = set(imported), len(imported)
        return self._modules

    def version(self) -> int:
        """It grows when there is more source, through an import or a notebook's cell."""
        return len(sys.modules) + len(self._cells)

    def owns(self, name: object) -> bool:
        return isinstance(name, str) and name in self.modules()

    def has_unimported(self, name: str) -> bool:
        """Whether importing that would run a module of the user's for the first time."""
        top = name.partition(".")[0]
        if name in sys.modules or top in sys.modules:
            return name not in sys.modules and self.owns(top)
        return bool(top and self.modules()) and _is_found_among_users(top, tuple(sys.path))

    def texts(self) -> Iterator[tuple[Namespace, str]]:
        """Each piece of source with the globals in which it ran."""
        main = vars(sys.modules["__main__"])
        if "-c" in sys.orig_argv[:-1] and "__file__" not in main:
            yield main, sys.orig_argv[sys.orig_argv.index("-c") + 1].replace(";", "\n")
        yield from ((main, cell) for cell in self._cells)
        for names in (main, *map(namespace_of, self.modules().values())):
            if isinstance(path := names.get("__file__"), str):
                yield names, _text_of(path, id(names.get("__spec__")))


@functools.lru_cache(4096)
def _text_of(path: str, version: int) -> str:
    linecache.checkcache(path)
    return "".join(linecache.getlines(path))


@functools.lru_cache(1024)
def _is_found_among_users(name: str, search_path: tuple[str, ...]) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and _is_users(name, {"__file__": spec.origin, "__name__": name})


def _is_users(name: str, names: Namespace) -> bool:
    path = names.get("__file__")
    if not (isinstance(path, str) and path.endswith(".py")) or names.get("__name__") != name:
        return False
    return name.partition(".")[0] not in ON_EVERY_AGENT and not is_of_a_library(path)
