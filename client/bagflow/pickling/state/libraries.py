"""Finds the variables of libraries that the user's code sets, as in `mpmath.mp.dps = 50`.

A library has much state that belongs to one process. So only what the user's source names is taken, and
the plain data that a setter which it calls would change.
"""

import ast
import contextlib
import functools
import marshal
import re
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from bagflow.pickling.modules import ON_EVERY_AGENT, namespace_of
from bagflow.pickling.state.code import Namespace, UserCode, uses_of
from bagflow_common.calls.loading.module_state import Address

_STATEMENT = r"(?:^|[;:])[ \t]*"
_KEY = r"""\[("[^"\n]*"|'[^'\n]*'|\d+)\]"""
_ASSIGNMENT = re.compile(rf"{_STATEMENT}((?!self\.)[^\W\d][\w.]*)(?:{_KEY})?[ \t]*[-+*/|]?=(?!=)", re.MULTILINE)
_UPDATE = re.compile(rf"{_STATEMENT}([^\W\d][\w.]*)\.(?:update|append|extend|add)\(", re.MULTILINE)
_SETATTR = re.compile(r"""(?:setattr|patch\.object)\(\s*([\w.]+),\s*["'](\w+)["']""")
_SETTER = re.compile(rf"{_STATEMENT}((?:\w+\.)*(?:set|config|enable|disable|use|register)\w*)\(", re.MULTILINE)
# `settings` and `surroundings` carry these, or they describe the process itself.
_LEFT_OUT = ON_EVERY_AGENT | {"sys", "os", "logging", "warnings", "decimal", "multiprocessing", "concurrent"}
_LEFT_OUT |= {"threading", "asyncio", "signal", "_pytest", "pytest", "joblib"}


def library_variables(user_code: UserCode) -> list[tuple[Address, Any]]:
    """Each with the object that has it."""
    return _remembered(user_code, user_code.version(), len(vars(sys.modules["__main__"])))


@functools.lru_cache(4)
def _remembered(user_code: UserCode, version: int, script_globals: int) -> list[tuple[Address, Any]]:
    return list(_search(user_code))


def _search(user_code: UserCode) -> Iterator[tuple[Address, Any]]:
    for names, text in user_code.texts():
        targets, updated, setters = _statements_in(text)
        for path, name in targets:
            if (found := _locate(names, path, user_code)) is not None:
                yield (*found[:2], name), found[2]
        for *path, name in updated:
            if (found := _locate(names, path, user_code)) and _is_plain(getattr(found[2], name, ...)):
                yield (*found[:2], name), found[2]
        for path in setters:
            if (found := _locate(names, path, user_code)) and isinstance(found[2], FunctionType):
                yield from _set_by(found[2])


def is_assigned_from_outside(name: object, user_code: UserCode) -> bool:
    """Whether the user's code sets an attribute or an item of that name, other than on `self`."""
    texts = (text for _, text in user_code.texts())
    return any(target in (name, (name,)) for text in texts for _, target in _statements_in(text)[0])


@functools.lru_cache(4096)
def _statements_in(text: str) -> tuple[list[tuple[list[str], Any]], list[list[str]], list[list[str]]]:
    """A match that is no such statement does no harm, as it is only looked up."""
    targets: list[tuple[list[str], Any]] = [(path.split("."), name) for path, name in _SETATTR.findall(text)]
    for dotted, key in dict.fromkeys(_ASSIGNMENT.findall(text)):
        *path, name = dotted.split(".")
        with contextlib.suppress(SyntaxError, ValueError):
            if key or path:
                targets.append(([*path, name], (ast.literal_eval(key),)) if key else (path, name))
    updated, setters = ([each.split(".") for each in dict.fromkeys(form.findall(text))] for form in (_UPDATE, _SETTER))
    return targets, [path for path in updated if len(path) > 1], setters


def _locate(names: Namespace, path: list[str], user_code: UserCode) -> tuple[str, str, Any] | None:
    """The library module that a dotted name leads into, the path from there, and the object at its end."""
    value = names.get(path[0])
    if (owner := _owner_of(value, path[0])) is None:
        return None
    module, steps = owner
    for step in path[1:]:
        if not _is_library(module, user_code):
            return None
        try:
            value = getattr(value, step)
        except Exception:
            return None
        is_imported = isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value
        module, steps = (value.__name__, []) if is_imported else (module, [*steps, step])
    return (module, ".".join(steps), value) if _is_library(module, user_code) else None


def _owner_of(value: Any, name: str) -> tuple[str, list[str]] | None:
    if isinstance(value, ModuleType):
        return value.__name__, []
    is_definition = isinstance(value, type | FunctionType)
    module = str((value if is_definition else type(value)).__module__)
    name = value.__name__ if is_definition else name
    while module and namespace_of(sys.modules.get(module)).get(name, ...) is not value:
        module = module.rpartition(".")[0]
    return (module, [name]) if module else None


def _is_library(module: str, user_code: UserCode) -> bool:
    return module in sys.modules and module.partition(".")[0] not in _LEFT_OUT and not user_code.owns(module)


def _set_by(setter: FunctionType) -> Iterator[tuple[Address, Any]]:
    module, uses = setter.__globals__.get("__name__", ""), uses_of(setter.__code__)
    if module in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
        for name in sorted(uses.names & setter.__globals__.keys()):
            value = setter.__globals__[name]
            if (name in uses.assigned or type(value) in (dict, list, set)) and _is_plain(value):
                yield (module, "", name), sys.modules[module]


def _is_plain(value: Any) -> bool:
    try:
        return value is not ... and bool(marshal.dumps(value))
    except ValueError:
        return False
