"""Follows dotted names through the text of the user's modules, to the statements and packages that they reach.

Workers import those modules afresh, so their text decides what a call does, and not their state in the client.
"""

import contextlib
import functools
import hashlib
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from bagflow.executor.resuming.identity.bytecode import ONLY_IMPORTED, CodeNames, Dotted
from bagflow.executor.resuming.identity.packages import Packages, top_level_spec
from bagflow.executor.resuming.identity.statements import ModuleText, Statement, parse_module
from bagflow_common.calls.surroundings import is_installed
from bagflow_common.files import imports

# A module's path and text as workers get them from the client, or None if they do not.
FindShipped = Callable[[str], tuple[str, bytes] | None]

# Code with one of these words may reach any name of any module.
_DYNAMIC_WORDS = frozenset({"__import__", "eval", "exec", "globals", "import_module", "__globals__", "f_globals"})
_DYNAMIC_NAMES = frozenset({("sys", "modules"), ("pydoc", "locate"), ("pkgutil", "resolve_name")})
_COMMAND_LINE_WORDS = frozenset({"argv", "parse_args", "parse_known_args", "parse_intermixed_args"})
_SUBCLASS_WORDS = frozenset({"__subclasses__", "__init_subclass__", "__new__"})
_IGNORED_PACKAGES = frozenset({"__main__", "__mp_main__", "bagflow", "bagflow_common", "cloudpickle"})
_REACHES_REMEMBERED = 1024
_MAX_ATTRIBUTES = 8


@dataclass(slots=True)
class ReachedCode:
    """The code that some dotted names lead to."""

    parts: dict[str, bytes] = field(default_factory=dict)  # digests, by what the user would call each part
    modules: set[str] = field(default_factory=set)  # the user's
    packages: set[str] = field(default_factory=set)
    is_dynamic: bool = False  # the code finds names as it runs, so it may reach more
    digest: bytes = b""


def telling_words(names: CodeNames) -> set[str]:
    """Those of the code's words that widen what it reaches."""
    words = names.words & (_DYNAMIC_WORDS | _COMMAND_LINE_WORDS | _SUBCLASS_WORDS)
    return words if "eval" in names.globals else words - {"eval"}  # as an attribute, it is a model's method


class UserModules:
    """The user's modules, as one generation of workers imports them. Editable packages count among them."""

    def __init__(self, find_shipped: FindShipped, packages: Packages) -> None:
        self.packages = packages
        self.text = functools.cache(self._read)
        self.reach = functools.lru_cache(_REACHES_REMEMBERED)(self._reach)
        self._find_shipped = find_shipped
        self._command_line = sys.argv[1:]
        self._began_unix_s = time.time()

    def digest(self, name: str) -> bytes:
        """Of a whole module of the user's, or else of the package that has it."""
        if module := self.text(name):
            return _joined(statement.digest for statement in module.statements)
        return self.packages.digest(name.partition(".")[0])

    def doubt(self, name: str) -> str:
        """Why `digest` may not be that of the module or package which a worker has just imported, or nothing."""
        if (module := self.text(name)) is None:
            return "" if top_level_spec(name) else f"only agents have the package {name}, so it cannot be compared"
        if module.path and not self._find_shipped(name):  # the worker read the file by itself
            with contextlib.suppress(OSError):
                if not self._began_unix_s < os.stat(module.path).st_mtime <= time.time():
                    return ""
            return f"the module {name} was edited while they ran"
        return ""

    def _reach(self, names: frozenset[Dotted], words: frozenset[str]) -> ReachedCode:
        search = _Search(self.text, set(words))
        search.follow(names)
        reach = ReachedCode(modules={each.name for each in search.found}, packages=search.packages)
        reach.is_dynamic = search.is_dynamic
        for module, statements in search.found.items():
            reach.parts |= _parts(module, statements)
        reach.parts |= {f"the package {name}": self.packages.digest(name) for name in search.packages}
        reach.parts |= {f"the import of {'.'.join(dotted)}": b"imported" for dotted in search.for_effects}
        if search.words & _COMMAND_LINE_WORDS:
            reach.parts["sys.argv"] = _joined(map(os.fsencode, self._command_line))
        reach.digest = _joined(each for label, part in sorted(reach.parts.items()) for each in (label.encode(), part))
        return reach

    def _read(self, name: str) -> ModuleText | None:
        """None for a module that is installed, compiled or missing."""
        package = name.partition(".")[0]
        if package in _IGNORED_PACKAGES:
            return None
        if shipped := self._find_shipped(name):
            return parse_module(name, *shipped)
        if package in sys.stdlib_module_names or (spec := _locate(name)) is None:
            return None
        places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
        if all(is_installed(place) or imports.is_installed(os.fsencode(place)) for place in places):
            return None
        if not spec.origin:
            return ModuleText(name, "")
        try:
            return (
                parse_module(name, spec.origin, Path(spec.origin).read_bytes()) if spec.origin.endswith(".py") else None
            )
        except OSError:
            return None


class _Search:
    """One walk from some dotted names through the statements that they use."""

    def __init__(self, text_of: Callable[[str], ModuleText | None], words: set[str]) -> None:
        self.found: dict[ModuleText, set[Statement]] = {}
        self.packages: set[str] = set()
        self.for_effects: set[Dotted] = set()  # what modules import from packages, and never use
        self.words = words
        self._text_of = text_of
        self._waiting: list[Dotted] = []
        self._followed: set[Dotted] = set()

    @property
    def is_dynamic(self) -> bool:
        return bool(self.words & _DYNAMIC_WORDS)

    def follow(self, names: Iterable[Dotted]) -> None:
        self._waiting += names
        while self._waiting:
            while self._waiting:
                if (dotted := self._waiting.pop()) not in self._followed:
                    self._followed.add(dotted)
                    self._follow(dotted)
            for module in list(self.found):
                if self.is_dynamic:
                    self._take_whole(module)
                elif self.words & _SUBCLASS_WORDS:
                    self._take(module, [each for each in module.statements if each.is_subclass])

    def _follow(self, dotted: Dotted) -> None:
        if not dotted or not dotted[0]:
            return
        if dotted[:2] in _DYNAMIC_NAMES:
            self.words.add("import_module")
        if "argv" in dotted:
            self.words.add("argv")
        module, rest = self._text_of(dotted[0]), dotted[1:]
        if self._is_package(dotted[0]) and dotted[-1] != ONLY_IMPORTED:
            self.packages.add(dotted[0])
        while module:
            self._import(module)
            if not rest or rest[0] == "__dict__":
                self._take_whole(module)
                return
            if rest[-1] != ONLY_IMPORTED:
                self._take_name(module, rest[0], rest[1:])
            is_submodule = module.is_package and rest[0].isidentifier()
            module, rest = self._text_of(f"{module.name}.{rest[0]}") if is_submodule else None, rest[1:]

    def _is_package(self, name: str) -> bool:
        return self._text_of(name) is None and name not in sys.stdlib_module_names and name not in _IGNORED_PACKAGES

    def _import(self, module: ModuleText) -> None:
        if module not in self.found:
            self.found[module] = set()
            for_effects = [dotted for dotted in module.unused_imports if self._is_package(dotted[0])]
            self.for_effects.update(for_effects)
            self._waiting += [*module.imports, *for_effects]
            self._take(module, [each for each in module.statements if each.has_effects])

    def _take_whole(self, module: ModuleText) -> None:
        self._take(module, module.statements)
        wanted = [*module.starred, *(each.target for each in module.statements if each.target)]
        if module.is_package:  # its submodules are attributes too
            wanted += [tuple(name.split(".")) for name in list(sys.modules) if name.startswith(f"{module.name}.")]
        self._waiting += [dotted for dotted in wanted if dotted not in self._followed]

    def _take_name(self, module: ModuleText, name: str, attributes: Dotted) -> None:
        statements = module.by_name.get(name, [])
        self._take(module, statements)
        # A longer name can only come from imports that lead in a circle.
        attributes = attributes[:_MAX_ATTRIBUTES]
        self._waiting += [(*each.target, *attributes) for each in statements if each.target]
        self._waiting += [(*source, name, *attributes) for source in module.starred]

    def _take(self, module: ModuleText, statements: list[Statement]) -> None:
        for statement in statements:
            if statement not in self.found[module]:
                self.found[module].add(statement)
                if names := statement.names:
                    self.words |= telling_words(names)
                    self._waiting += names.imported
                    own = tuple(module.name.split("."))
                    self._waiting += [
                        (*own, name, *chain) for name, chains in names.globals.items() for chain in chains
                    ]


def _parts(module: ModuleText, statements: set[Statement]) -> dict[str, bytes]:
    """The order of statements counts where they have effects or bind a name twice. Otherwise they may be moved."""
    digests: dict[str, list[bytes]] = defaultdict(list)
    ordered = sorted(statements, key=lambda each: each.position)
    for statement in ordered:
        label = f"{module.name}.{min(statement.binds)}" if statement.binds else f"the top level of {module.name}"
        digests[label] += [statement.digest, os.fsencode(module.path)]
    is_rebound = any(len({each.digest for each in module.by_name[name]}) > 1 for s in ordered for name in s.binds)
    if in_order := [each for each in ordered if is_rebound or each.has_effects]:
        places = [min(each.binds, default="").encode() for each in in_order]
        digests[f"the top level of {module.name}"] += places
    return {label: _joined(parts) for label, parts in digests.items()}


def _joined(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(b"%d:%s" % (len(part), part) for part in parts)).digest()


def _locate(name: str) -> ModuleSpec | None:
    """Unlike `find_spec`, it imports no parent package."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return top_level_spec(name)
    above = _locate(parent)
    if not (above and above.submodule_search_locations):
        return None
    spec = PathFinder.find_spec(last, list(above.submodule_search_locations))
    if spec and not spec.origin:  # Python would look for a namespace package's folders anew, from `sys.path`
        spec.submodule_search_locations = [os.path.join(each, last) for each in above.submodule_search_locations]
    return spec
