"""Fits a function that travels by value to its worker. It comes with its own copy of the script's globals."""

from types import FunctionType
from typing import Any

from bagflow_agent.execution.calls.shipped import show_in_tracebacks

# By a module's name, the globals that the initializer set, which the client's do not replace.
pinned: dict[str, dict[str, object]] = {}
# While it is a list, it collects the globals of the functions that are unpickled.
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
        path = names.get("__file__")
        if isinstance(path, str) and path.startswith("/") and not path.startswith(mirror_root):
            names["__file__"] = mirror_root + path
        show_in_tracebacks(function.__code__.co_filename, "")  # the client fills in the lines
