"""Fits a function that travels by value to its worker. It comes with its own copy of the script's globals."""

from types import CodeType, FunctionType
from typing import Any

# By a module's name, the globals that the initializer set, which the client's do not replace.
pinned: dict[str, dict[str, object]] = {}
# While an initializer is loaded, this list collects the globals of the functions that are unpickled.
arrivals: list[dict[str, Any]] | None = None
# What goes before the client's paths, in a mirror that cannot show them as they are.
mirror_root = ""


def set_function_state(function: FunctionType, state: object) -> None:
    """Stands in for cloudpickle's function of the same purpose."""
    from cloudpickle.cloudpickle import _function_setstate

    _function_setstate(function, state)
    names = function.__globals__
    names.update(pinned.get(names.get("__name__", ""), ()))
    if arrivals is not None and not any(names is other for other in arrivals):
        arrivals.append(names)
    if mirror_root:
        if isinstance(path := names.get("__file__"), str):
            names["__file__"] = _in_mirror(path)
        function.__code__ = _code_in_mirror(function.__code__)  # tracebacks and `inspect` look at its file


def _in_mirror(path: str) -> str:
    return mirror_root + path if path.startswith("/") and not path.startswith(mirror_root) else path


def _code_in_mirror(code: CodeType) -> CodeType:
    constants = tuple(_code_in_mirror(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=_in_mirror(code.co_filename), co_consts=constants)
