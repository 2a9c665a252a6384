"""What newer Pythons let a script hold, and cloudpickle cannot send by value."""

import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

# By exact type. Each gives what `__reduce__` would.
REDUCERS: dict[type, Callable[[Any], object]] = {}

if sys.version_info >= (3, 12):

    def _reduce_alias(alias: typing.TypeAliasType) -> object:
        """A `type` statement pickles by name, but no worker can import a script's."""
        if alias.__module__ not in ("__main__", "__mp_main__"):
            return NotImplemented
        make = operator.methodcaller("__call__", alias.__name__, alias.__value__, type_params=alias.__type_params__)
        return make, (typing.TypeAliasType,)

    REDUCERS[typing.TypeAliasType] = _reduce_alias

if sys.version_info >= (3, 14):
    import annotationlib

    # A forward reference in a dataclass would take all of the script's globals along.
    REDUCERS[annotationlib.ForwardRef] = lambda reference: (annotationlib.ForwardRef, (reference.__forward_arg__,))

if sys.version_info >= (3, 15):
    REDUCERS[types.LazyImportType] = lambda lazy: (operator.getitem, ((lazy.resolve(),), 0))


def with_annotations_as_text(function: types.FunctionType) -> types.FunctionType:
    """Since Python 3.14 an annotation may name what is imported only for type checkers. Reading it raises."""
    twin = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    if sys.version_info >= (3, 14):
        twin.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.STRING)
    return twin
