"""Runs an Executor's initializer, and finds the globals and class attributes that it set."""

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, ModuleType

from bagflow_common.calls.loading import classes, functions


class InitializerFailed(Exception):
    """The initializer raised, which breaks the Executor."""


def load(
    load_call: Callable[[], tuple[Callable[..., object], Sequence[object], dict[str, object]]],
) -> Callable[[], None]:
    """Returns a function that runs the initializer, and that raises InitializerFailed if it fails."""
    modules = functions.arrivals = []
    try:
        function, args, _ = load_call()
    finally:
        functions.arrivals = None

    def run() -> None:
        modules_before = [(names, _snapshot(names)) for names in modules]
        classes_before = [(cls, _snapshot(vars(cls))) for cls in classes.known()]
        try:
            function(*args)
        except BaseException as error:
            import logging

            logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
            raise InitializerFailed(f"the initializer raised {error!r}") from error
        for names, before in modules_before:
            functions.pinned.setdefault(names.get("__name__", ""), {}).update(_changed(names, before))
        for names in modules:  # a call may be one of these very functions
            names.update(functions.pinned[names.get("__name__", "")])
        for cls, before in classes_before:
            classes.pin(cls, _changed(vars(cls), before))

    return run


def _snapshot(names: Mapping[str, object]) -> dict[str, tuple[object, bytes | None]]:
    return {name: (value, _fingerprint(value)) for name, value in dict(names).items() if not name.startswith("__")}


def _changed(names: Mapping[str, object], before: dict[str, tuple[object, bytes | None]]) -> dict[str, object]:
    return {
        name: value
        for name, value in dict(names).items()
        if not name.startswith("__")
        and (name not in before or value is not before[name][0] or _fingerprint(value) != before[name][1])
    }


def _fingerprint(value: object) -> bytes | None:
    """Tells whether a value was changed in place."""
    import hashlib

    import cloudpickle

    if isinstance(value, FunctionType | ModuleType | type | staticmethod | classmethod | property | str | bytes):
        return b""
    digest = hashlib.sha256()
    try:
        digest.update(cloudpickle.dumps(value, 5, lambda buffer: digest.update(buffer.raw())))
    except Exception:  # it now holds a connection, say
        return None
    return digest.digest()
