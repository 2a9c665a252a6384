"""Notices that a call has left something in its worker, such as a file's content in a global."""

import functools
import gc
import logging
import os
import sys
from collections import deque
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from bagflow_common.calls.loading.unpacking import SCALARS
from bagflow_common.files.imports import is_installed

_MAX_OBJECTS = 20_000
# Of a longer container only the members' addresses are compared, and of a still longer one only the length.
_MAX_ENTERED_LENGTH = 256
_MAX_COMPARED_LENGTH = 10_000
# A logger fills a cache of its own when it is first used.
_OPAQUE = (ModuleType, CodeType, BuiltinFunctionType, logging.Logger)


@functools.cache
def is_library_file(path: str) -> bool:
    return path.startswith("<frozen ") or is_installed(os.fsencode(path))


def state_digest(roots: Iterable[object]) -> int | None:
    """Changes when an object that the roots lead to is replaced, or gains or loses a member. None for too many."""
    marks: list[object] = []
    seen: dict[int, object] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if type(value) in SCALARS:
            marks.append(value)
        elif id(value) not in seen and not issubclass(type(value), _OPAQUE):
            seen[id(value)] = value
            marks.append(id(value))
            waiting += _members(value, marks)
        if len(marks) > _MAX_OBJECTS:
            return None
    return hash(tuple(marks))


def _members(value: Any, marks: list[object]) -> Iterable[object]:
    kind = type(value)
    if kind is FunctionType:
        is_of_library = is_library_file(value.__code__.co_filename)
        names = None if is_of_library else value.__globals__
        return value.__defaults__, value.__kwdefaults__, value.__closure__, value.__dict__, names
    if issubclass(kind, type):
        module = sys.modules.get(value.__module__)
        path = getattr(module, "__file__", None)
        is_users = value.__module__ == "__main__" or (isinstance(path, str) and not is_library_file(path))
        return [*value.__bases__, *_without_python_own(vars(value))] if is_users else ()
    if kind is dict and "__name__" in value:
        return _without_python_own(value)
    if kind in (dict, list, tuple, set, frozenset, deque):
        marks.append(len(value))
        members = list(value.values() if kind is dict else value) if len(value) <= _MAX_COMPARED_LENGTH else []
        if len(members) <= _MAX_ENTERED_LENGTH:
            return members
        marks.append(hash(tuple(map(id, members))))
        return ()
    return gc.get_referents(value)


def _without_python_own(namespace: Any) -> list[object]:
    """Python adds entries such as `__warningregistry__` and `__slotnames__` as it goes."""
    return [
        member
        for name, member in dict(namespace).items()
        if type(member) is FunctionType or not (isinstance(name, str) and name.startswith("__") and name.endswith("__"))
    ]
