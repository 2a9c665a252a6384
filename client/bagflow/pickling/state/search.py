"""Follows what the user's code refers to, and finds the variables of the user's modules on the way.

Only what the code names is found, so a large or secret global that no call uses costs nothing and does not travel.
"""

import builtins
import contextlib
import enum
import functools
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from types import FunctionType, ModuleType
from typing import Any

from bagflow.pickling.bindings import CACHED_FUNCTION, is_constant, is_definition
from bagflow.pickling.modules import namespace_of
from bagflow.pickling.pickler import is_of_the_script
from bagflow.pickling.state.code import UserCode, uses_of
from bagflow_common.calls.loading.module_state import Address

ABSENT = object()
_MACHINERY = re.compile(r"__.*__|_abc_impl|_field_defaults|_fields")

Getter = Callable[[], Any]
Found = Iterator[tuple[Address, Getter]]


class VariableSearch:
    """One search. Its user adds whatever turns up in the values of the variables that it yields."""

    def __init__(self, user_code: UserCode, by_value: Iterable[FunctionType]) -> None:
        """The functions of `by_value` take their own globals along."""
        self.unvisited: list[object] = []
        self.owners: list[Sized] = []  # the namespaces in which a new attribute would matter
        self._user_code = user_code
        self._by_value = set(by_value)
        self._visited: dict[int, object] = {}

    def variables(self) -> Found:
        while self.unvisited:
            if id(value := self.unvisited.pop()) not in self._visited:
                self._visited[id(value)] = value
                yield from self._visit(value)

    def _visit(self, value: Any) -> Found:
        kind = type(value)  # `isinstance` would wake a lazy proxy
        if issubclass(kind, ModuleType):
            if self._user_code.owns(module := namespace_of(value).get("__name__", "")):
                self.owners.append(vars(value))
                yield from _globals(module, [name for name in vars(value) if not _MACHINERY.fullmatch(name)])
        elif issubclass(kind, type):
            yield from self._visit_class(value)
        elif kind is FunctionType:
            yield from self._visit_function(value)
        elif issubclass(kind, property):
            self.unvisited += filter(None, (value.fget, value.fset, value.fdel))
        elif issubclass(kind, functools.cached_property | functools.partialmethod):
            self.unvisited.append(value.func)
        elif (wrapped := wrapped_by(value)) is not None:
            self.unvisited.append(wrapped)

    def _visit_class(self, cls: type) -> Found:
        self.unvisited += cls.__bases__
        if not (self._user_code.owns(cls.__module__) and _is_importable(cls)):
            return
        self.owners.append(attributes := vars(cls))
        for name, value in list(attributes.items()):
            is_data = not (hasattr(type(value), "__get__") or _MACHINERY.fullmatch(name) or issubclass(cls, enum.Enum))
            is_function = type(wrapped_by(value) or value) is FunctionType
            if is_data or (is_function and (not _MACHINERY.fullmatch(name) or is_of_the_script(value))):
                yield _variable((cls.__module__, cls.__qualname__, name), attributes)
            else:
                self.unvisited.append(value)

    def _visit_function(self, function: FunctionType) -> Found:
        for cell in function.__closure__ or ():  # a decorator's wrapper holds the real function there
            with contextlib.suppress(ValueError):
                if is_definition(cell.cell_contents) or isinstance(cell.cell_contents, ModuleType):
                    self.unvisited.append(cell.cell_contents)
        names = function.__globals__
        is_users = self._user_code.owns(module := names.get("__name__", ""))
        if not (is_users or is_of_the_script(function) or function in self._by_value):
            return
        is_imported = is_users and function not in self._by_value
        uses = uses_of(function.__code__)
        # What a function only assigns counts too, or a later call's value would undo the assignment.
        for first, *attributes in (*uses.chains, *zip(sorted(uses.assigned))):
            if is_imported and not _MACHINERY.fullmatch(first) and (first in names or not hasattr(builtins, first)):
                yield _variable((module, "", first), names)
            yield from self._follow(names.get(first), attributes)
        for name, level in uses.imports:
            with contextlib.suppress(ImportError, ValueError):
                absolute = importlib.util.resolve_name("." * level + name, names.get("__package__"))
                yield from self._follow_import(absolute, uses.names)
        if "import_module" in uses.names:
            self.unvisited += self._user_code.modules().values()
        if is_imported and not uses.names.isdisjoint(("globals", "eval", "exec")):
            self.unvisited.append(sys.modules[module])
        if is_imported and _is_importable(function):
            self.owners.append(vars(function))
            for name in vars(function):
                if not _MACHINERY.fullmatch(name):
                    yield _variable((module, function.__qualname__, name), vars(function))
            if not is_constant(function.__defaults__):
                yield (module, function.__qualname__, "__defaults__"), lambda: function.__defaults__

    def _follow(self, value: Any, attributes: Sequence[str]) -> Found:
        for name in attributes:
            if not issubclass(type(value), ModuleType) or name == "__dict__":
                break
            names = namespace_of(value)
            if self._user_code.owns(names.get("__name__")) and not _MACHINERY.fullmatch(name):
                yield _variable((value.__name__, "", name), names)
            value = names.get(name)
        if issubclass(type(value), ModuleType):  # it is passed on whole, so any of its globals may be read
            self.unvisited.append(value)

    def _follow_import(self, name: str, used_names: frozenset[str]) -> Found:
        if self._user_code.has_unimported(name):  # nothing is known of what that module uses
            self.unvisited += self._user_code.modules().values()
        top = name.partition(".")[0]
        for module, imported in self._user_code.modules().items():
            if module == name or (module.partition(".")[0] == top and module.rpartition(".")[2] in used_names):
                named = sorted(used_names & vars(imported).keys())
                yield from _globals(module, [each for each in named if not _MACHINERY.fullmatch(each)])
                if not used_names.isdisjoint(("getattr", "vars", "__dict__")):
                    self.unvisited.append(imported)


def wrapped_by(value: Any) -> Any:
    """The function inside a decorator's object, or None."""
    if type(value) in (staticmethod, classmethod, CACHED_FUNCTION):
        return value.__wrapped__
    return namespace_of(value).get("__wrapped__") if callable(value) else None


def _is_importable(definition: Any) -> bool:
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _globals(module: str, names: Iterable[str]) -> Found:
    return (_variable((module, "", name), vars(sys.modules[module])) for name in names)


def _variable(address: Address, namespace: Mapping[Any, object]) -> tuple[Address, Getter]:
    return address, functools.partial(namespace.get, address[2], ABSENT)
