"""Notices that a call has left something in its worker, such as a file's content in a global."""

import abc
import functools
import gc
import logging
import os
import sys
from collections import deque
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from bagflow_common.calls.loading.unpacking import SCALARS
from bagflow_common.files.imports import is_installed

OWN_PACKAGES = ("bagflow", "bagflow_agent", "bagflow_common", "bagflow_overlay", "bagflow_proto", "cloudpickle")

_MAX_OBJECTS = 20_000
# Of a longer container only the members' addresses are compared, and of a still longer one only the length.
_MAX_ENTERED_LENGTH = 256
_MAX_COMPARED_LENGTH = 10_000
# Loggers and abstract classes fill caches of their own as they are used.
_OPAQUE = (ModuleType, CodeType, BuiltinFunctionType, logging.Logger, type(vars(abc.ABC)["_abc_impl"]))
_METHODS = (FunctionType, property)


@functools.cache
def is_library_file(path: str) -> bool:
    return path.startswith("<frozen ") or is_installed(os.fsencode(path))


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_users_frame(frame: FrameType) -> bool:
    return not is_library_file(frame.f_code.co_filename) and package_of(frame.f_globals) not in OWN_PACKAGES


class LibraryCaches:
    """Tells which of the files that libraries opened during one call they may have kept in their modules."""

    def __init__(self) -> None:
        # By a namespace's id and whether a frame ran in it: the namespace, its digest before, and the files.
        self._watched: dict[tuple[int, bool], tuple[dict[str, Any], int | None, set[str]]] = {}

    def watch(self, frame: FrameType, paths: Iterable[str]) -> None:
        """The frame is a library's, and leads to the opening of the paths."""
        for namespace in _namespaces_near(frame):
            key = id(namespace), namespace is frame.f_globals
            if key not in self._watched:
                self._watched[key] = namespace, _library_digest(namespace, key[1]), set()
            self._watched[key][2].update(paths)

    def take_kept(self) -> set[str]:
        watched, self._watched = self._watched, {}
        return {
            path
            for (_, with_definitions), (namespace, before, paths) in list(watched.items())
            if before is None or before != _library_digest(namespace, with_definitions)
            for path in paths
        }


def _namespaces_near(frame: FrameType) -> list[dict[str, Any]]:
    """Of the frame's module, of its package, and of the package's modules whose members the frame's code names."""
    own, package = frame.f_globals, package_of(frame.f_globals)
    named = [sys.modules.get(package), *map(own.get, frame.f_code.co_names)]
    others = [vars(each) for each in named if type(each) is ModuleType]
    others += [each.__globals__ for each in named if type(each) is FunctionType]
    return [own, *(each for each in others if package_of(each) == package)]


def _library_digest(namespace: dict[str, Any], with_definitions: bool) -> int | None:
    """Of a module's data, and perhaps of what its own functions and classes hold."""
    members = dict(namespace)
    roots = [
        member
        for name, member in members.items()
        if not (callable(member) or issubclass(type(member), ModuleType) or str(name).startswith("__"))
    ]
    for member in filter(callable, members.values()) if with_definitions else ():
        if type(member) is FunctionType:
            if member.__globals__ is namespace:
                roots += filter(None, (member.__defaults__, member.__closure__, member.__dict__))
        elif not issubclass(type(member), type):
            if type(member).__module__ != "typing":  # aliases are large, and hold no data
                roots.append(member)
        elif vars(member).get("__module__") == members.get("__name__"):
            roots += [each for each in _without_python_own(vars(member)) if type(each) not in _METHODS]
    return state_digest(roots)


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
