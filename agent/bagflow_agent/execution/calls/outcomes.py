"""Pickles what a call returned or raised, for the client to open."""

import contextlib
import io
import pickle
import traceback
import weakref
from types import FunctionType
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS, _DYNAMIC_CLASS_TRACKER_BY_ID

from bagflow_common.calls.loading import functions

_MAX_ERROR_CHARACTERS = 500

_classes_made_here: weakref.WeakSet[type] = weakref.WeakSet()


class _OutcomePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the client's own classes back by reference.

    Sent by value, they would overwrite the originals' methods and attributes on arrival.
    """

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, type) and obj not in _classes_made_here:
            if tracking_id := _DYNAMIC_CLASS_TRACKER_BY_CLASS.get(obj):
                return clients_class, (tracking_id,)
            _classes_made_here.add(obj)
        reduced = super().reducer_override(obj)
        if functions.mirror_root and isinstance(obj, FunctionType) and reduced is not NotImplemented:
            names = reduced[1][1]  # the globals that every function of its module has
            if isinstance(path := names.get("__file__"), str):
                names["__file__"] = path.removeprefix(functions.mirror_root)
        return reduced


def clients_class(tracking_id: str) -> object:
    return _DYNAMIC_CLASS_TRACKER_BY_ID[tracking_id]


def dump_value(value: object) -> bytes:
    stream = io.BytesIO()
    _OutcomePickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def dump_exception(error: BaseException) -> tuple[str, bytes]:
    """One line about the error, and the pickle of (its own pickle or None, its traceback)."""
    report = traceback.TracebackException.from_exception(error)
    line = next(text for text in report.format_exception_only() if not text.startswith(" "))
    summary = line.strip()[:_MAX_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()
    text = "".join(report.format()).replace(functions.mirror_root, "")
    return summary, pickle.dumps((_dump_faithfully(error), text))


def _dump_faithfully(error: BaseException) -> bytes | None:
    """Pickle calls a class with the exception's `args`, which many an `__init__` does not take."""
    attributes = {name: value for name, value in vars(error).items() if _survives_pickling(value)}
    usable = None
    for form in (error, _Uninitialized(type(error), error.args, attributes)):
        with contextlib.suppress(Exception):
            pickled = dump_value(form)
            copy = pickle.loads(pickled)
            usable = usable or pickled
            if str(copy) == str(error):
                return pickled
    return usable


def _survives_pickling(value: object) -> bool:
    try:
        pickle.loads(dump_value(value))
    except Exception:
        return False
    return True


class _Uninitialized:
    """Unpickles as an exception whose `__init__` was not called."""

    def __init__(self, kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, Any]) -> None:
        self._parts = (kind, args, attributes)

    def __reduce__(self) -> tuple[object, ...]:
        return rebuild_exception, self._parts


def rebuild_exception(kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    BaseException.__setattr__(error, "args", args)  # a frozen dataclass refuses assignment
    vars(error).update(attributes)
    return error
