"""Digests of Python values that depend on their content alone.

A pickle would not do: its bytes vary with the order of sets, with which equal strings are one object, with line
numbers and with cloudpickle's random ids of classes. Objects are still taken apart as pickle takes them apart.
"""

import copyreg
import enum
import functools
import hashlib
import io
import marshal
import pickle
import sys
import threading
import types
import typing
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from bagflow.executor.resuming.identity.bytecode import Dotted, names_in
from bagflow.executor.resuming.identity.modules import telling_words
from bagflow.pickling.bindings import CACHED_FUNCTION, closure_of
from bagflow.pickling.pickler import is_of_the_script
from bagflow.pickling.references import references
from bagflow.pickling.syntax import REDUCERS
from bagflow_common.calls.loading.module_state import LOCK_TYPES
from bagflow_common.calls.loading.references import find_in_module
from bagflow_common.calls.loading.unpacking import SCALARS

# Later formats mark the objects that have several references.
MARSHAL_VERSION = 2

_SCRIPTS = ("__main__", "__mp_main__")
_DEFINITION_TYPES = (types.FunctionType, type, CACHED_FUNCTION)
# What Python keeps in a class for itself, or adds as the class is used.
_CLASS_MACHINERY = frozenset(
    {"__dict__", "__weakref__", "__module__", "__slotnames__", "__firstlineno__", "_abc_impl", "_value2member_map_"}
    | {"__annotations_cache__", "__classdictcell__"}
)
# Of multiprocessing and tqdm. They only order what calls do.
_STATELESS_TYPE_NAMES = ("Lock", "RLock", "BoundedSemaphore", "TqdmDefaultWriteLock")
_SLOT_TYPES = (types.MemberDescriptorType, types.GetSetDescriptorType)
_HEAP_TYPE = 1 << 9  # in `__flags__`; other classes are written in C
# Each member of a set is hashed by itself, so sets that refer to each other can take exponential time.
_MAX_NESTED_SET_MEMBERS = 1_000_000


class Unidentifiable(Exception):
    """A value cannot be compared with that of another run. The message says why."""


@dataclass(slots=True)
class Mentions:
    """The code that a value holds or refers to."""

    names: set[Dotted] = field(default_factory=set)  # in modules that workers import
    words: set[str] = field(default_factory=set)
    parts: dict[str, bytes] = field(default_factory=dict)  # digests of the script's functions and globals
    objects: set[str] = field(default_factory=set)  # the parts that hold an object which gives its own pickle
    classes: dict[type, None] = field(default_factory=dict)  # the script's, in the order in which they were met
    # Digests of what the script has set in libraries, by package and name. They count for code that uses the package.
    library_settings: dict[tuple[str, str], bytes] = field(default_factory=dict)
    futures: dict[object, None] = field(default_factory=dict)  # in the order in which they were met

    def update(self, other: "Mentions") -> None:
        self.library_settings |= other.library_settings
        self.names |= other.names
        self.words |= other.words
        self.parts |= other.parts
        self.objects |= other.objects
        self.classes |= other.classes
        self.futures |= other.futures


# Gives the digest and the mentions of one of the user's functions, classes or modules, and None for a library's.
DigestDefinition = Callable[[object], tuple[bytes, Mentions] | None]


class ValueHasher:
    """Hashes the values of one call or definition. Which of its mutable objects are one and the same counts too."""

    def __init__(self, digest_definition: DigestDefinition | None = None, *, skips_unpicklable: bool = False) -> None:
        """In a module's global, what cannot be pickled stays behind, and a worker uses its own."""
        self._skips_unpicklable = skips_unpicklable
        self.mentions = Mentions()
        self._digest_definition = digest_definition
        self._hash = hashlib.sha256()
        self._met: dict[int, tuple[int, object]] = {}  # by id: in which place, and the object, so that the id holds
        self._reduced_count = 0
        self._set_depth = 0
        self._nested_set_members = 0

    def digest(self, value: object) -> bytes:
        """Raises Unidentifiable, or whatever pickling the value would."""
        outer, self._hash = self._hash, hashlib.sha256()
        self._add(value)
        digest, self._hash = self._hash.digest(), outer
        return digest

    def digest_part(self, label: str, value: object) -> bytes:
        """`label` is what the user would call the value."""
        count_before, digest = self._reduced_count, self.digest(value)
        if self._reduced_count > count_before:
            self.mentions.objects.add(label)
        return digest

    def _mark(self, *scalars: object) -> None:
        self._hash.update(marshal.dumps(scalars, MARSHAL_VERSION))  # type: ignore[arg-type]

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind is bytes:
            self._add_buffer("bytes", value)
        elif kind in SCALARS or value is ... or value is NotImplemented:
            self._mark("scalar", value if kind in SCALARS else (repr(value),))
        elif kind is tuple:
            self._add_all("tuple", value)
        elif kind is frozenset:
            self._add_set("frozenset", value)
        elif kind is types.CodeType:
            self._add_code(value)
        elif issubclass(kind, (types.ModuleType, *_DEFINITION_TYPES)):
            self._add_definition(value)
        elif _is_immutable(kind) or self._is_new(value):
            self._add_object(value, kind)

    def _is_new(self, value: object) -> bool:
        if met := self._met.get(id(value)):
            self._mark("again", met[0])
            return False
        self._met[id(value)] = len(self._met), value
        return True

    def _add_buffer(self, label: str, buffer: bytes | bytearray | memoryview) -> None:
        self._mark(label, len(buffer))
        self._hash.update(buffer)

    def _add_all(self, label: str, values: Iterable[object]) -> None:
        values = tuple(values)
        if SCALARS.issuperset(map(type, values)):
            self._mark(label, values)
            return
        self._mark(label, len(values))
        for value in values:
            self._add(value)

    def _add_set(self, label: str, members: Iterable[object]) -> None:
        digests, met_before = [], len(self._met)
        self._set_depth += 1
        for member in members:
            if type(member) in SCALARS:
                digests.append(b"s" + marshal.dumps(member, MARSHAL_VERSION))  # type: ignore[arg-type]
                continue
            self._nested_set_members += self._set_depth > 1
            if self._nested_set_members > _MAX_NESTED_SET_MEMBERS:
                raise Unidentifiable("they hold too many sets within sets")
            digests.append(b"d" + self.digest(member))
            while len(self._met) > met_before:  # so the order of the members leaves no trace
                self._met.popitem()
        self._set_depth -= 1
        self._mark(label, sorted(digests))

    def _add_object(self, value: Any, kind: type) -> None:
        if kind is list:
            self._add_all("list", value)
        elif kind is dict:
            self._add_all("keys", value)
            self._add_all("values", value.values())
        elif kind is set:
            self._add_set("set", value)
        elif issubclass(kind, Future):
            self._add_future(value)
        elif kind is bytearray or kind is pickle.PickleBuffer:
            self._add_buffer("buffer", value if kind is bytearray else value.raw())
        elif reference := references.reduce(value) or references.reduce_inherited(value):
            self._add_reference(kind, *reference[:2])  # type: ignore[index]
        elif (parts := _essence(value, kind)) is not None:
            self._add_all("essence", (kind, *parts))
        elif isinstance(value, set | frozenset):  # a subclass, which would be reduced to a list
            self._add((kind, getattr(value, "__dict__", None)))
            self._add_set("set", value)
        else:
            self._add_reduced(value, kind)

    def _add_future(self, future: object) -> None:
        """A call of a named Executor counts by its identity. The value of any future is added once it is known."""
        if self._set_depth:
            raise Unidentifiable("they hold a future in a set")
        self._mark("future", getattr(getattr(future, "ticket", None), "identity", b""))
        self.mentions.futures[future] = None

    def _add_reference(self, kind: type, make: Any, arguments: tuple[Any, ...]) -> None:
        if make is find_in_module:
            self._add_global(*arguments)
        elif kind in LOCK_TYPES or kind.__name__ in _STATELESS_TYPE_NAMES:
            self._mark("stateless", kind.__name__)
        elif kind is threading.local or kind is io.TextIOWrapper:  # its attributes, or the name of a log
            self._add_all(kind.__name__, arguments)
        else:
            raise Unidentifiable(f"they share a {kind.__name__} with the script, and a reused call would not change it")

    def _add_reduced(self, value: Any, kind: type) -> None:
        reduce = REDUCERS.get(kind) or cloudpickle.Pickler.dispatch_table.get(kind) or copyreg.dispatch_table.get(kind)
        try:
            reduced: Any = reduce(value) if reduce else NotImplemented
            if reduced is NotImplemented:
                reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            if isinstance(error, RecursionError | MemoryError) or not self._skips_unpicklable:
                raise
            reduced = kind.__qualname__, ()
        if isinstance(reduced, str):
            self._add_global(getattr(value, "__module__", None) or pickle.whichmodule(value, reduced), reduced)  # type: ignore[attr-defined]
            return
        self._reduced_count += 1
        make, arguments, state, items, pairs = [*reduced, None, None, None][:5]
        if type(state) is dict and str(kind.__module__).startswith("pandas"):  # these two appear as an array is used
            state = {name: each for name, each in state.items() if name not in ("_cache", "_readonly")}
        self._add_all("object", (make, arguments, state, tuple(items or ()), tuple(pairs or ())))

    def _add_global(self, module: str, name: str) -> None:
        self._mark("global", module, name)
        self.mentions.names.add((*module.split("."), *name.split(".")))

    def _add_module(self, module: types.ModuleType, chains: Iterable[Dotted]) -> None:
        name = module.__name__
        if name in _SCRIPTS or name not in sys.modules or _is_registered_by_value(name):
            if self._is_new(module):
                self._add_all("module", [pair for pair in vars(module).items() if not pair[0].startswith("__")])
            return
        self._mark("module", name)
        self.mentions.names.update((*name.split("."), *chain) for chain in chains)

    def _add_definition(self, value: Any) -> None:
        if self._digest_definition and (known := self._digest_definition(value)):
            self._mark("definition", known[0])
            self.mentions.update(known[1])
        elif isinstance(value, types.ModuleType):
            self._add_module(value, [()])
        elif not travels_by_value(value):
            self._add_global(str(value.__module__), value.__qualname__)
        elif not self._is_new(value):
            return
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        else:
            self._add_all("cached", (value.cache_parameters(), value.__wrapped__))

    def _add_code(self, code: types.CodeType) -> None:
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        self._mark("code", code.co_code, code.co_exceptiontable, counts, names)
        self._add(code.co_consts)

    def _add_function(self, function: types.FunctionType) -> None:
        code, label = function.__code__, function.__qualname__
        names = names_in(code, function.__globals__.get("__package__") or "")
        self.mentions.names |= names.imported
        self.mentions.words |= telling_words(names)
        self._mark("function", label, function.__name__, str(function.__doc__))
        self._add_part(label, code)
        self._add_part(f"a default of {label}", (function.__defaults__, function.__kwdefaults__))
        self._add((function.__dict__, _annotations(function)))
        for name, cell in closure_of(function).items():
            try:
                contents = cell.cell_contents
            except ValueError:
                continue
            self._add_variable(name, contents, names.locals.get(name) or [()])
        for name in sorted(names.globals.keys() & function.__globals__.keys()):
            self._add_variable(name, function.__globals__[name], names.globals[name])

    def _add_variable(self, name: str, value: object, chains: Iterable[Dotted]) -> None:
        self._mark("variable", name)
        if issubclass(type(value), types.ModuleType):
            self._add_module(value, chains)  # type: ignore[arg-type]
        elif issubclass(type(value), _DEFINITION_TYPES):
            self._add(value)
        else:
            self._add_part(name, value)

    def _add_part(self, label: str, value: object) -> None:
        self._mark("part", digest := self.digest_part(label, value))
        self.mentions.parts.setdefault(label, digest)

    def _add_class(self, cls: type) -> None:
        self.mentions.classes[cls] = None
        self._add_all("class", (cls.__name__, cls.__qualname__, type(cls), *cls.__bases__))
        attributes = {name: value for name, value in vars(cls).items() if name not in _CLASS_MACHINERY}
        if "__dataclass_fields__" in attributes and str(cls.__doc__).startswith(f"{cls.__name__}("):
            del attributes["__doc__"]  # it was made of the defaults' reprs, which may hold addresses
        # Methods may be moved. The order of other attributes can mean something, as it does in an enumeration.
        methods = sorted(name for name, value in attributes.items() if hasattr(type(value), "__get__"))
        for name in (*methods, *(name for name in attributes if name not in methods)):
            if name in methods:
                self._add((name, attributes[name]))
            else:
                self._add_part(f"{cls.__qualname__}.{name}", (name, attributes[name]))


def travels_by_value(definition: Any) -> bool:
    """Whether a function or class cannot be imported by a worker."""
    name = getattr(definition, "__module__", None)
    if isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE:
        return False
    if not isinstance(name, str) or name in _SCRIPTS or is_of_the_script(definition) or _is_registered_by_value(name):
        return True
    found: object = sys.modules.get(name)
    for part in definition.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is not definition


def _is_registered_by_value(module: str) -> bool:
    return any(f"{module}.".startswith(f"{each}.") for each in cloudpickle.list_registry_pickle_by_value())


def _is_immutable(kind: type) -> bool:
    """A library's class that hashes by value, such as a date. Whether two are one object is an accident."""
    return getattr(kind, "__hash__", None) not in (None, object.__hash__) and kind.__module__ not in _SCRIPTS


def _essence(value: Any, kind: type) -> tuple[object, ...] | None:
    """What counts of an object whose pickle holds accidents, or that has no pickle."""
    if isinstance(value, enum.Enum):
        return value._name_, value._value_
    if kind in _SLOT_TYPES:
        return (value.__name__,)
    if kind is functools.cached_property:
        return (value.func,)
    if kind in (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.ForwardRef):
        return (repr(value),)
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy" and kind.__name__ == "ndarray" and not value.dtype.hasobject:
        is_fortran = value.flags.f_contiguous and not value.flags.c_contiguous
        content = pickle.PickleBuffer(value.ravel("F" if is_fortran else "C").view("u1")) if value.nbytes else None
        return value.dtype, value.shape, is_fortran, content
    if package == "pandas" and kind.__name__ == "DataFrame":  # pandas regroups its columns into blocks at will
        columns = [value.iloc[:, index].values for index in range(value.shape[1])]
        return value.columns, value.index, value.attrs, list(value.dtypes), columns
    return None


def _annotations(function: types.FunctionType) -> object:
    try:
        return tuple(function.__annotations__.items())
    except NameError:  # since Python 3.14, one may name what only type checkers import
        return None
