"""Gives a worker's modules the values that the client's have, as a fork would.

A worker imports each module afresh. A call's definitions then name the variables that the call can
reach, with the client's values. `bagflow.pickling.state` collects them.
"""

import _thread
import contextlib
import contextvars
import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from bagflow_common.calls.loading import contents, functions
from bagflow_common.calls.loading.imports import after_import
from bagflow_common.calls.loading.references import WrongMachine

# A module, the dotted path from it to the owner, and an attribute's name or a tuple with an item's key.
# A name such as "set_mode()" stands for the value that this function sets, and that `get_mode` returns.
Address = tuple[str, str, str | tuple[object]]
# An address, the value's digest, its `fingerprint`, and its pickled form. With no digest, the value is as imported.
Variable = tuple[Address, bytes, bytes | None, Any]

LOCK_TYPES = (_thread.LockType, _thread.RLock)

_ABSENT = object()
_pending: dict[str, dict[Address, Variable]] = {}  # by module
_applied: dict[Address, bytes] = {}
_as_imported: dict[Address, object] = {}
_latest: Sequence[Variable] | None = None
_load: Callable[[Any], object]


class ProcessBound(NamedTuple):
    """Stands for a value that cannot be pickled, such as a connection. A worker uses the one that it has made."""

    type_name: str
    is_replaced: bool  # by the script, so the worker's is not the same
    is_made_on_demand: bool
    contents: object


class BlobGone(Exception):
    """A value came with an earlier batch, and the present call has no use for it."""


class PartlyBound(NamedTuple):
    """Stands for a dictionary or an instance that holds a `ProcessBound` value, or for a context variable."""

    type_name: str
    items: dict[Any, object]


def adopt(variables: Sequence[Variable], load: Callable[[Any], object]) -> None:
    global _latest, _load
    if variables is _latest:
        return
    _latest, _load = variables, load
    for variable in variables:
        _pending.setdefault(variable[0][0], {})[variable[0]] = variable
    try:
        for address, *_ in variables:
            if address[0] in sys.modules:
                _apply_pending(address)
            else:
                after_import(address[0], _apply_all_of)
    except BaseException:
        _latest = None
        raise


def find_variable(module: str, name: str) -> object:
    """Unpickles a reference to a global of one of the user's modules."""
    imported = importlib.import_module(module)
    _apply_pending((module, "", name))
    return getattr(imported, name)


def fingerprint(value: object) -> bytes | None:
    """Equal for a value on the client and one that a worker's import has made alike. None if that cannot be told."""
    import hashlib

    digest = hashlib.sha256()
    try:
        sink = SimpleNamespace(write=digest.update)
        _Describer(sink, 5, buffer_callback=lambda buffer: digest.update(buffer.raw())).dump(value)
    except Exception:
        return None
    return digest.digest()


def read_through_getter(owner: object, setter: str) -> object:
    return getattr(owner, "get" + setter.removeprefix("set").removesuffix("()"))()


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


class _Describer(pickle.Pickler):
    """Writes down a module's functions by their places in the source, since a lambda has no name to pickle."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType):
            if obj.__globals__.get("__name__") == "__main__":
                raise pickle.PicklingError("no import makes a function of the script")
            cells = [cell.cell_contents for cell in obj.__closure__ or () if cell.cell_contents is not obj]
            return slice, (f"{obj.__module__} {obj.__qualname__} {obj.__code__.co_firstlineno}", cells)
        if isinstance(obj, ModuleType):
            return str, (obj.__name__,)
        return (str, ("lock",)) if isinstance(obj, LOCK_TYPES) else NotImplemented


def _apply_all_of(module: Any) -> None:
    for address in list(_pending.get(module.__spec__.name, ())):
        _apply_pending(address)


def _apply_pending(address: Address) -> None:
    module, path, name = address
    variable = _pending.get(module, {}).pop(address, None)
    # What the client has not changed stays as the initializer or earlier calls left it.
    if variable is None or _applied.get(address, b"") == variable[1]:
        return
    owner: Any = functools.reduce(getattr, filter(None, path.split(".")), sys.modules[module])
    if isinstance(name, tuple):
        present = owner.get(name[0], _ABSENT) if hasattr(owner, "get") else _ABSENT
    elif name.endswith("()"):
        present = read_through_getter(owner, name)
    else:
        present = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name, _ABSENT)
    try:
        value = _value_of(variable, present)
    except BlobGone:
        return
    if value is not present and value is not _ABSENT:
        if isinstance(name, tuple):
            owner[name[0]] = value
        elif not name.endswith("()"):
            setattr(owner, name, value)
        elif value != present:
            _call_setter(getattr(owner, name.removesuffix("()")), value)
    _applied[address] = variable[1]


def _call_setter(setter: Callable[..., object], value: object) -> None:
    """A getter returns several settings as a tuple or a dictionary, which the setter may take apart or whole."""
    if isinstance(value, tuple | dict):
        with contextlib.suppress(TypeError):
            setter(*value) if isinstance(value, tuple) else setter(**value)
            return
    setter(value)


def _value_of(variable: Variable, present: object) -> object:
    address, digest, clients_fingerprint, pickled = variable
    imported = _as_imported.setdefault(address, present)
    # The worker's own object is kept where it will do, since other objects may refer to it.
    if not digest or (clients_fingerprint and imported is not _ABSENT and fingerprint(imported) == clients_fingerprint):
        return imported
    where = ".".join(str(part) for part in address if part)
    try:
        value = _load(pickled)
    except (BlobGone, ImportError, WrongMachine):
        raise
    except Exception as error:
        return _Unavailable(f"the client's {where} cannot be unpickled ({error!r})")
    is_path = isinstance(value, str | os.PathLike) and isinstance(imported, str | os.PathLike)
    if is_path and functions.mirror_root and str(imported) == f"{functions.mirror_root}{value}":
        return imported  # it was derived from `__file__`
    return _with_own_parts(value, present, where)


def _with_own_parts(value: object, own: Any, where: str) -> object:
    if type(value) is ProcessBound:
        is_alike = type_name(own) == value.type_name
        if not value.is_replaced and (contents.restore(own, value.contents) if is_alike else value.is_made_on_demand):
            return own
    elif type(value) is not PartlyBound:
        return value
    elif type(own) is contextvars.ContextVar:
        for item in value.items.values():
            own.set(_with_own_parts(item, own.get(None), where))
        return own
    elif type_name(own) == value.type_name:
        items = own if isinstance(own, dict) else vars(own)
        for key, item in value.items.items():
            if (merged := _with_own_parts(item, items.get(key, _ABSENT), f"{where}[{key!r}]")) is not _ABSENT:
                items[key] = merged
        return own
    return _Unavailable(f"the client's {where} is a {value.type_name}, which cannot be pickled")


class _Unavailable:
    """Takes the place of a value that could not travel, and raises when a call uses it."""

    def __init__(self, reason: str) -> None:
        vars(self)["_reason"] = reason

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise pickle.PicklingError(f"{vars(self)['_reason']}; set it up in an initializer")

    __getattr__ = __setattr__ = __call__ = __bool__ = __eq__ = __str__ = __format__ = __reduce_ex__ = _refuse
    __len__ = __iter__ = __next__ = __contains__ = __getitem__ = __setitem__ = __enter__ = __exit__ = _refuse
