"""Tells, without pickling it again, whether a function or a class would still pickle the same."""

import collections
import dis
import enum
import functools
import logging
import operator
import pathlib
import re
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType

from bagflow_common.calls.loading.unpacking import SCALARS

CACHED_FUNCTION = type(functools.cache(len))

_UNBOUND = object()
# Each is immutable, is pickled by name, or only wraps functions, which are watched by themselves.
_CONSTANT_TYPES = (
    *(ModuleType, CodeType, logging.Logger, enum.Enum, re.Pattern, pathlib.PurePath, range),
    *(staticmethod, classmethod, property, functools.cached_property),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "field").field)),  # type: ignore[attr-defined]
)
# What Python and its library keep in a class for themselves.
_MACHINERY = re.compile(r"_.*_|_abc_impl|_field_defaults")
_METHOD_FACTORIES = ("dataclasses", "reprlib", "collections")


class Bindings:
    """The objects that some functions and classes, pickled by value, refer to by name."""

    def __init__(self, functions: Sequence[FunctionType], classes: Sequence[type]) -> None:
        self._functions = []
        self._read: set[tuple[int, str]] = set()
        self._assigned: set[tuple[int, str]] = set()
        for function in functions:
            if not _is_generated(function):
                names = tuple(dict.fromkeys(_global_names(function.__code__)))
                self._functions.append((weakref.ref(function), names, _bound(function, names)))
                module = id(function.__globals__)
                self._read.update((module, name) for name in names)
                self._assigned.update((module, name) for name in _assigned_globals(function.__code__))
        self._classes = [(vars(each), list(vars(each).values())) for each in classes]
        self._mutable_ids = set(map(id, _mutable(value for _, _, bound in self._functions for value in bound)))

    def are_unchanged(self) -> bool:
        for reference, names, before in self._functions:
            function = reference()
            if function is None:
                return False
            now = _bound(function, names)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        for attributes, before in self._classes:
            if len(attributes) != len(before) or not all(map(operator.is_, attributes.values(), before)):
                return False
        return True

    def may_change_in_place(self) -> bool:
        """Whether some value is mutable, in which case only pickling it again shows a change."""
        attributes = (
            value for each, _ in self._classes for name, value in each.items() if not _MACHINERY.fullmatch(name)
        )
        return bool(self._mutable_ids or _mutable(attributes))


def share_state(several: Iterable[Bindings]) -> bool:
    """Whether one of the definitions could change something that another sees."""
    mutable_ids: set[int] = set()
    read: set[tuple[int, str]] = set()
    assigned: set[tuple[int, str]] = set()
    for each in several:
        if mutable_ids & each._mutable_ids or assigned & each._read or read & each._assigned:
            return True
        mutable_ids |= each._mutable_ids
        read |= each._read
        assigned |= each._assigned
    return False


def is_definition(value: object) -> bool:
    """A function or a class, as opposed to an object with a state, such as a bound method."""
    if type(value) is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)
    return isinstance(value, (FunctionType, type, CACHED_FUNCTION))


def is_constant(value: object) -> bool:
    """Whether it cannot change in place."""
    return not _mutable([value])


def closure_of(function: FunctionType) -> dict[str, CellType]:
    """From Python 3.14, a class's annotations close over its attributes. Those count with the class, and not here."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if name != "__classdict__"}


def _mutable(values: Iterable[object]) -> list[object]:
    found, unvisited = [], list(values)
    while unvisited:
        value = unvisited.pop()
        if type(value) is tuple or type(value) is frozenset:
            unvisited += value
        elif not _is_constant_item(value):
            found.append(value)
    return found


def _is_constant_item(value: object) -> bool:
    return type(value) in SCALARS or value is _UNBOUND or is_definition(value) or isinstance(value, _CONSTANT_TYPES)


def _is_generated(function: FunctionType) -> bool:
    """A method that the standard library wrote for a dataclass or a named tuple."""
    if function.__code__.co_qualname.startswith("__create_fn__."):
        return True
    module = str(function.__globals__.get("__name__"))
    return module in _METHOD_FACTORIES or module.startswith("namedtuple_")


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


@functools.lru_cache(1024)
def _assigned_globals(code: CodeType) -> frozenset[str]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"))
    return frozenset(own).union(*(_assigned_globals(each) for each in code.co_consts if isinstance(each, CodeType)))


def _bound(function: FunctionType, names: Sequence[str]) -> list[object]:
    bound = [function.__globals__.get(name, _UNBOUND) for name in names]
    bound += (function.__code__, function.__defaults__, *function.__dict__.values())
    if function.__kwdefaults__:
        bound += function.__kwdefaults__.values()
    if function.__closure__:
        bound += map(_contents, closure_of(function).values())
    return bound


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND
