"""cloudpickle, extended to what scripts hold, and with large arrays kept out of the pickle."""

import contextlib
import importlib
import io
import marshal
import operator
import pickle
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import PosixPath
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle

from bagflow.pickling.bindings import CACHED_FUNCTION
from bagflow.pickling.references import references
from bagflow.pickling.syntax import REDUCERS, with_annotations_as_text
from bagflow_common.calls.loading.classes import set_class_state
from bagflow_common.calls.loading.functions import set_function_state
from bagflow_common.calls.loading.module_state import find_variable
from bagflow_common.calls.loading.parents import parent_value
from bagflow_common.calls.loading.references import find_in_module
from bagflow_common.calls.loading.unpacking import cache_again
from bagflow_proto.limits import KIB

SHARE_ARGUMENTS_FROM_BYTES = 4 * KIB
# Further arrays of one call stay inside its pickle.
_MAX_BUFFERS = 64
_MAX_REFERRING_ITEMS = 32
# The script's name in a child that multiprocessing starts by spawn or forkserver. No worker can import it.
SPAWNED_MAIN = "__mp_main__"
_SHARING = "bagflow_common.calls.loading.sharing"

Parents = dict[Any, int]  # each future's position


class Reduced:
    """Unpickles as what a function makes of some arguments."""

    def __init__(self, reduced: tuple[object, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles several values with one memo, so that what they share stays shared."""

    def __init__(
        self,
        is_users_module: Callable[[object], bool],
        *,
        refer: Callable[[object], object] | None = None,
        find_global: Callable[[object], tuple[str, str] | None] | None = None,
        inherits: bool = True,
        library_objects: Mapping[int, tuple[str, str]] = MappingProxyType({}),
        parents: Parents | None = None,
    ) -> None:
        """Arguments have `refer`, which reduces the user's functions, classes and modules to definitions.

        Definitions have `find_global`, which names the global of the user's modules that an object is.
        `library_objects` has, by id, the module and the name of each object that must not be copied.
        `parents` collects the futures among a call's arguments.
        """
        self._library_objects = library_objects
        self._parents = parents
        self._is_users_module = is_users_module
        self._find_global = find_global
        self._inherits = inherits
        self.imported: list[object] = []  # the user's functions, classes and modules that were pickled by name
        self.globals: dict[tuple[str, str], None] = {}  # those that were referred to
        self.shared: list[object] = []  # what workers will reach in this process
        self._stream = io.BytesIO()
        self._refer = refer
        self.buffers: list[memoryview] = []
        self.functions: list[FunctionType] = []  # those pickled by value
        self.classes: list[type] = []
        buffers = self.buffers  # a bound method would be a cycle, which keeps arrays locked

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if view.nbytes < SHARE_ARGUMENTS_FROM_BYTES or len(buffers) >= _MAX_BUFFERS:
                return True
            buffers.append(view)
            return False

        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)

    def next_pickle(self, value: object) -> bytes:
        self._stream.seek(0)
        self._stream.truncate()
        self.dump(value)
        return self._stream.getvalue()

    def with_references(self, value: Any, own_module: object = None) -> Any:
        """Pickle does not ask how to reduce a plain container, so one that is a global must be replaced first."""
        if found := self._find_in_library(value):
            return Reduced((find_in_module, found))
        if self._find_global is None:
            return value
        if (found := self._find_global(value)) and found[0] != own_module:
            self.globals[found] = None
            return Reduced((find_variable, found))
        if type(value) is tuple and len(value) <= _MAX_REFERRING_ITEMS:  # such as a function's defaults
            return tuple(self.with_references(item, own_module) for item in value)
        return value

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, CodeType):
            return self._reduce_code(obj)
        if reduce := REDUCERS.get(type(obj)):
            return reduce(obj)
        if type(obj) is PosixPath:
            return PosixPath, (str(obj),)  # whole, for `paths_in`
        if self._parents is not None and issubclass(type(obj), Future):
            return parent_value, (self._parents.setdefault(obj, len(self._parents)),)
        if type(obj) is Reduced:
            return NotImplemented
        if id(obj) in self._library_objects and (found := self._find_in_library(obj)):
            return find_in_module, found
        has_identity = self._find_global and (type(obj) is object or self._is_users_module(type(obj).__module__))
        if has_identity and (referred := self.with_references(obj)) is not obj:
            return referred.__reduce__()
        if reference := references.reduce(obj) or (self._inherits and references.reduce_inherited(obj)):
            if getattr(reference[0], "__module__", "") == _SHARING:  # type: ignore[index]
                self.shared.append(obj)
            return reference
        try:
            reduced: Any = self._reduce_cached(obj) if type(obj) is CACHED_FUNCTION else super().reducer_override(obj)
        except NameError:
            if not isinstance(obj, FunctionType):
                raise
            reduced = super().reducer_override(with_annotations_as_text(obj))
        if reduced is NotImplemented and is_of_the_script(obj):  # it has taken the name of what it wraps
            reduced = self._dynamic_function_reduce(obj)
        if reduced is NotImplemented:
            return self._reduce_importable(obj)
        if self._refer is None:
            if isinstance(obj, FunctionType):
                self.functions.append(obj)
                names, module = reduced[2][1]["__globals__"], obj.__globals__.get("__name__")
                names.update({name: self.with_references(value, module) for name, value in names.items()})
                reduced[2][1]["__defaults__"] = self.with_references(obj.__defaults__, module)
                return (*reduced[:5], set_function_state)
            if isinstance(obj, type) and len(reduced) == 6:  # a built-in type has no state
                self.classes.append(obj)
                return (*reduced[:5], set_class_state)
            return reduced
        return self._refer(obj)

    def _find_in_library(self, value: object) -> tuple[str, str] | None:
        with contextlib.suppress(AttributeError):  # the script may have replaced or deleted it since it was found
            if (found := self._library_objects.get(id(value))) and find_in_module(*found) is value:
                return found
        return None

    def _reduce_importable(self, obj: Any) -> object:
        if isinstance(obj, ModuleType):
            # A function's code tells which of a module's globals it uses.
            is_users = self._refer is not None and self._is_users_module(obj.__name__)
        else:
            is_users = isinstance(obj, FunctionType | type | CACHED_FUNCTION) and self._is_users_module(obj.__module__)
        if is_users and self._refer:
            return self._refer(obj)
        if is_users:
            self.imported.append(obj)
        # cloudpickle does not know a module that has given itself a class of its own.
        if type(obj) is not ModuleType and isinstance(obj, ModuleType) and sys.modules.get(obj.__name__) is obj:
            return importlib.import_module, (obj.__name__,)
        return NotImplemented

    @staticmethod
    def _reduce_code(code: CodeType) -> object:
        """cloudpickle drops the file name, which tracebacks need, so code is marshalled.

        Formats after 2 vary with reference counts. That one cannot hold a slice, which is a constant
        since Python 3.14, so the constants are pickled apart.
        """
        blanks = (None,) * len(code.co_consts)
        if code.co_consts == blanks:
            return marshal.loads, (marshal.dumps(code, 2),)
        return operator.methodcaller("replace", co_consts=code.co_consts), (code.replace(co_consts=blanks),)

    @staticmethod
    def _reduce_cached(cached: Any) -> object:
        """`functools.cache` always pickles by name, but no worker can import a script's functions."""
        if cached.__module__ in ("__main__", SPAWNED_MAIN) or "<" in getattr(cached, "__qualname__", "<"):
            return cache_again, (cached.__wrapped__, cached.cache_parameters())
        return NotImplemented


def is_of_the_script(value: object) -> bool:
    return type(value) is FunctionType and value.__globals__.get("__name__") in ("__main__", SPAWNED_MAIN)
