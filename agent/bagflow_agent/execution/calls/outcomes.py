"""Pickles what a call returned or raised, for the client to open."""

import contextlib
import io
import pickle
import traceback
from types import FunctionType
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_CLASS, _DYNAMIC_CLASS_TRACKER_BY_ID

from bagflow_common.calls import lending, values
from bagflow_common.calls.loading import classes, functions, unpacking
from bagflow_common.calls.shipped import CLASS_PREFIX, ask_client

_MAX_ERROR_CHARACTERS = 500


class _OutcomePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends the client's own classes back by reference.

    Sent by value, they would overwrite the originals' methods and attributes on arrival.
    """

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, type) and classes.is_clients(obj) and obj in _DYNAMIC_CLASS_TRACKER_BY_CLASS:
            return clients_class, (_DYNAMIC_CLASS_TRACKER_BY_CLASS[obj],)
        reduced = super().reducer_override(obj)
        if functions.mirror_root and isinstance(obj, FunctionType) and reduced is not NotImplemented:
            names = reduced[1][1]  # the globals that every function of its module has
            if isinstance(path := names.get("__file__"), str):
                names["__file__"] = path.removeprefix(functions.mirror_root)
        return reduced


def clients_class(tracking_id: str) -> object:
    """A worker that is given a parent's value may never have run a call that names the class."""
    is_known = tracking_id in _DYNAMIC_CLASS_TRACKER_BY_ID
    if not is_known and lending.channel and (found := ask_client(lending.channel, CLASS_PREFIX + tracking_id)):
        return unpacking.load_call(found[1])[1][0]
    return _DYNAMIC_CLASS_TRACKER_BY_ID[tracking_id]


def dump_value(value: object) -> bytes:
    stream = io.BytesIO()
    _OutcomePickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def dump_parts(value: object) -> list[Any]:
    """The pickle, and the large buffers that it leaves out."""
    stream = io.BytesIO()
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes <= values.MAX_SENT_BYTES:
            return True
        buffers.append(view)
        return False

    _OutcomePickler(stream, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside).dump(value)
    return [stream.getvalue(), *buffers]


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
