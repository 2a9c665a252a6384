"""Tells, without pickling it again, whether a function would still pickle the same."""

import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType

from bagflow_agent.execution.calls.unpacking import SCALARS

CACHED_FUNCTION = type(functools.cache(len))

_UNBOUND = object()


class Bindings:
    """The objects that some functions, pickled by value, refer to by name."""

    def __init__(self, functions: Sequence[FunctionType]) -> None:
        self._watched = []
        for function in functions:
            names = tuple(dict.fromkeys(_global_names(function.__code__)))
            self._watched.append((weakref.ref(function), names, _bound(function, names)))

    def are_unchanged(self) -> bool:
        for reference, names, before in self._watched:
            function = reference()
            if function is None:
                return False
            now = _bound(function, names)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                return False
        return True

    def mutable_reach(self, root: object) -> tuple[bool, bool]:
        """Whether something that can change in place is among root's globals, and among what else it holds."""
        by_value = {id(reference()): (len(names), bound) for reference, names, bound in self._watched}
        mutable = {True: False, False: False}
        unvisited = [(root, False)]
        while unvisited:
            value, is_global = unvisited.pop()
            if id(value) in by_value:
                globals_count, bound = by_value.pop(id(value))
                unvisited += [(item, is_global or index < globals_count) for index, item in enumerate(bound)]
            elif type(value) is tuple or type(value) is frozenset:
                unvisited += [(item, is_global) for item in value]
            elif not _is_constant(value):
                mutable[is_global] = True
        return mutable[True], mutable[False]


def is_definition(value: object) -> bool:
    """A function or a class, as opposed to an object with a state, such as a bound method."""
    if type(value) is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType)
    return isinstance(value, (FunctionType, type, CACHED_FUNCTION))


def _is_constant(value: object) -> bool:
    return (
        type(value) in SCALARS or value is _UNBOUND or is_definition(value) or isinstance(value, ModuleType | CodeType)
    )


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _bound(function: FunctionType, names: Sequence[str]) -> list[object]:
    """The globals come first."""
    bound = [function.__globals__.get(name, _UNBOUND) for name in names]
    bound += (function.__code__, function.__defaults__, *function.__dict__.values())
    if function.__kwdefaults__:
        bound += function.__kwdefaults__.values()
    if function.__closure__:
        bound += map(_contents, function.__closure__)
    return bound


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND
