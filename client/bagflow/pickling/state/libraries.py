"""Finds the variables of libraries that the user's code sets, as in `mpmath.mp.dps = 50`.

A library has much state that belongs to one process. So only what the user's source names is taken, and
for a setter that it calls, what the getter returns and the plain data that the setter would change.
"""

import ast
import contextlib
import copy
import functools
import marshal
import re
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from bagflow.pickling.bindings import is_constant
from bagflow.pickling.modules import ON_EVERY_AGENT, namespace_of
from bagflow.pickling.state.code import Namespace, UserCode, uses_of
from bagflow.pickling.state.search import ABSENT, Found, Getter
from bagflow_common.calls.loading.module_state import Address, read_through_getter

_STATEMENT = r"(?:^|[;:])[ \t]*"
_KEY = r"""\[("[^"\n]*"|'[^'\n]*'|\d+)\]"""
_ASSIGNMENT = re.compile(rf"{_STATEMENT}((?!self\.)[^\W\d][\w.]*)(?:{_KEY})?[ \t]*[-+*/|]?=(?!=)", re.MULTILINE)
_UPDATE = re.compile(rf"{_STATEMENT}([^\W\d][\w.]*)\.(?:update|append|extend|add)\(", re.MULTILINE)
_SETATTR = re.compile(r"""(?:setattr|patch\.object)\(\s*([\w.]+),\s*["'](\w+)["']""")
_SETTER = re.compile(rf"{_STATEMENT}((?:\w+\.)*(?:set|config|enable|disable|use|register)\w*)\(", re.MULTILINE)
_ENTERED = re.compile(r"\bwith[ \t]+([^\W\d][\w.]*)\.\w+\(")
_IMPORT_FROM = re.compile(r"\bfrom[ \t]+([\w.]+)[ \t]+import\b")
# Not the setters of what each worker must have for itself.
_HAS_GETTER = re.compile(r"set(?!\w*(?:thread|device|state|seed|start_method))\w+\b", re.IGNORECASE)
# `settings` and `surroundings` carry these, or they describe the process itself.
_LEFT_OUT = ON_EVERY_AGENT | {"sys", "os", "logging", "warnings", "decimal", "multiprocessing", "concurrent"}
_LEFT_OUT |= {"threading", "asyncio", "signal", "_pytest", "pytest", "joblib"}

_Located = tuple[str, str, Any]  # a library's module, a dotted path from there, and the object at its end
_Variable = tuple[Address, Getter]


class LibraryUse(NamedTuple):
    """What the user's source does to libraries."""

    variables: list[_Variable]
    # By id, the module and the name of each object that the source configures. Doing so to a copy would have no effect.
    objects: dict[int, tuple[str, str]]
    kept_alive: list[object]  # so that no other object gets one of those ids


class _Statements(NamedTuple):
    """What a piece of source seems to do. Dotted names are split."""

    assigned: list[tuple[list[str], Any]]  # each is an owner, and the last part of an `Address`
    updated: list[list[str]]
    setters: list[list[str]]
    entered: list[list[str]]  # objects whose methods give context managers
    sources: list[str]  # modules from which it imports names


def library_use(user_code: UserCode) -> LibraryUse:
    return _remembered(user_code, user_code.version(), len(vars(sys.modules["__main__"])))


@functools.lru_cache(4)
def _remembered(user_code: UserCode, version: int, script_globals: int) -> LibraryUse:
    use = LibraryUse([], {}, [])
    for names, text in user_code.texts():
        statements = _statements_in(text)
        locate = functools.partial(_locate, names, statements.sources, user_code)
        use.variables.extend(_variables(statements, locate))
        configured = [path for path, _ in statements.assigned] + statements.updated + statements.entered
        for module, path, value in filter(None, map(locate, configured)):
            if not is_constant(value):  # a module, a class and a logger are pickled by name anyway
                use.objects[id(value)] = module, path
                use.kept_alive.append(value)
    return use


def _variables(statements: _Statements, locate: Callable[[list[str]], _Located | None]) -> Found:
    for path, name in statements.assigned:
        if found := locate(path):
            yield _variable((*found[:2], name), found[2])
    for path in statements.updated:
        if (found := locate(path)) and found[1] and _is_plain(found[2]):
            yield _in_owner(*found[:2], _variable)
    for path in statements.setters:
        if (found := locate(path)) and found[0].partition(".")[0] not in sys.stdlib_module_names:
            if _HAS_GETTER.fullmatch(found[1].rpartition(".")[2]):
                yield _in_owner(found[0], found[1] + "()", _setting)
            if isinstance(found[2], FunctionType):
                yield from _set_by(found[2])


def _in_owner(module: str, dotted: str, make: Callable[[Address, Any], _Variable]) -> _Variable:
    path, _, name = dotted.rpartition(".")
    return make((module, path, name), functools.reduce(getattr, filter(None, path.split(".")), sys.modules[module]))


def _variable(address: Address, owner: Any) -> _Variable:
    def get() -> object:
        try:
            return owner[name[0]] if isinstance(name := address[2], tuple) else getattr(owner, name)
        except Exception:
            return ABSENT

    return address, get


def _setting(address: Address, owner: Any) -> _Variable:
    """Its getter returns the same object for as long as the value is equal, which is how a change is noticed."""
    latest: object = ABSENT

    def get() -> object:
        nonlocal latest
        with contextlib.suppress(Exception):  # there is no getter, or it needs arguments
            value = read_through_getter(owner, str(address[2]))
            if (_is_plain(value) or is_constant(value)) and value != latest:
                latest = copy.deepcopy(value)
        return latest

    return address, get


def is_assigned_from_outside(name: object, user_code: UserCode) -> bool:
    """Whether the user's code sets an attribute or an item of that name, other than on `self`."""
    texts = (text for _, text in user_code.texts())
    return any(target in (name, (name,)) for text in texts for _, target in _statements_in(text).assigned)


@functools.lru_cache(4096)
def _statements_in(text: str) -> _Statements:
    """A match that is no such statement does no harm, as it is only looked up."""
    targets: list[tuple[list[str], Any]] = [(path.split("."), name) for path, name in _SETATTR.findall(text)]
    for dotted, key in dict.fromkeys(_ASSIGNMENT.findall(text)):
        *path, name = dotted.split(".")
        with contextlib.suppress(SyntaxError, ValueError):
            if key or path:
                targets.append(([*path, name], (ast.literal_eval(key),)) if key else (path, name))
    updated, setters, entered = (
        [each.split(".") for each in dict.fromkeys(form.findall(text))] for form in (_UPDATE, _SETTER, _ENTERED)
    )
    return _Statements(targets, updated, setters, entered, _IMPORT_FROM.findall(text))


def _locate(names: Namespace, sources: list[str], user_code: UserCode, path: list[str]) -> _Located | None:
    """Where in a library a dotted name leads."""
    if (value := names.get(path[0])) is None or (owner := _owner_of(value, path[0], sources)) is None:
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


def _owner_of(value: Any, name: str, sources: list[str]) -> tuple[str, list[str]] | None:
    if isinstance(value, ModuleType):
        return value.__name__, []
    has_name = isinstance(value, type | FunctionType | BuiltinFunctionType)
    module = str((value if has_name else type(value)).__module__)
    name = value.__name__ if has_name else name
    while module and namespace_of(sys.modules.get(module)).get(name, ...) is not value:
        module = module.rpartition(".")[0]
    if not (module or is_constant(value)):  # such as a library's plain dictionary
        module = next((each for each in sources if namespace_of(sys.modules.get(each)).get(name) is value), "")
    return (module, [name]) if module else None


def _is_library(module: str, user_code: UserCode) -> bool:
    return module in sys.modules and module.partition(".")[0] not in _LEFT_OUT and not user_code.owns(module)


def _set_by(setter: FunctionType) -> Found:
    module, uses = setter.__globals__.get("__name__", ""), uses_of(setter.__code__)
    if module in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
        for name in sorted(uses.names & setter.__globals__.keys()):
            value = setter.__globals__[name]
            if (name in uses.assigned or type(value) in (dict, list, set)) and _is_plain(value):
                yield _variable((module, "", name), sys.modules[module])


def _is_plain(value: Any) -> bool:
    try:
        return value is not ... and bool(marshal.dumps(value))
    except ValueError:
        return False
