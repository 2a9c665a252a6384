"""cloudpickle, extended to what scripts hold, and with large arrays kept out of the pickle."""

import io
import marshal
import operator
import pickle
from collections.abc import Callable
from pathlib import PosixPath
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from bagflow.pickling.bindings import CACHED_FUNCTION
from bagflow.pickling.references import References
from bagflow.pickling.syntax import REDUCERS, with_annotations_as_text
from bagflow_common.calls.loading.classes import set_class_state
from bagflow_common.calls.loading.functions import set_function_state
from bagflow_common.calls.loading.unpacking import cache_again
from bagflow_proto.limits import KIB

SHARE_ARGUMENTS_FROM_BYTES = 4 * KIB
# Further arrays of one call stay inside its pickle.
_MAX_BUFFERS = 64
# The script's name in a child that multiprocessing starts by spawn or forkserver. No worker can import it.
SPAWNED_MAIN = "__mp_main__"

_references = References()


class CallPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles several values with one memo, so that what they share stays shared."""

    def __init__(self, refer: Callable[[object], object] | None) -> None:
        """`refer` reduces a function or class that cannot be imported. Without it, such is pickled by value."""
        self._stream = io.BytesIO()
        self._refer = refer
        self.buffers: list[memoryview] = []
        self.functions: list[FunctionType] = []  # those pickled by value
        self.classes: list[type] = []
        buffers = self.buffers  # a bound method would be a cycle, which keeps arrays locked

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if view.nbytes < SHARE_ARGUMENTS_FROM_BYTES or len(buffers) >= _MAX_BUFFERS:
                return True
            buffers.append(view)
            return False

        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)

    def next_pickle(self, value: object) -> bytes:
        self._stream.seek(0)
        self._stream.truncate()
        self.dump(value)
        return self._stream.getvalue()

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, CodeType):
            return self._reduce_code(obj)
        if reduce := REDUCERS.get(type(obj)):
            return reduce(obj)
        if type(obj) is PosixPath:
            return PosixPath, (str(obj),)  # whole, for `paths_in`
        if reference := _references.reduce(obj):
            return reference
        try:
            reduced: Any = self._reduce_cached(obj) if type(obj) is CACHED_FUNCTION else super().reducer_override(obj)
        except NameError:
            if not isinstance(obj, FunctionType):
                raise
            reduced = super().reducer_override(with_annotations_as_text(obj))
        if reduced is NotImplemented:
            return reduced
        if self._refer is None:
            if isinstance(obj, FunctionType):
                self.functions.append(obj)
                return (*reduced[:5], set_function_state)
            if isinstance(obj, type) and len(reduced) == 6:  # a built-in type has no state
                self.classes.append(obj)
                return (*reduced[:5], set_class_state)
            return reduced
        return self._refer(obj)

    @staticmethod
    def _reduce_code(code: CodeType) -> object:
        """cloudpickle drops the file name, which tracebacks need, so code is marshalled.

        Formats after 2 vary with reference counts. That one cannot hold a slice, which is a constant
        since Python 3.14, so the constants are pickled apart.
        """
        blanks = (None,) * len(code.co_consts)
        if code.co_consts == blanks:
            return marshal.loads, (marshal.dumps(code, 2),)
        return operator.methodcaller("replace", co_consts=code.co_consts), (code.replace(co_consts=blanks),)

    @staticmethod
    def _reduce_cached(cached: Any) -> object:
        """`functools.cache` always pickles by name, but no worker can import a script's functions."""
        if cached.__module__ in ("__main__", SPAWNED_MAIN) or "<" in getattr(cached, "__qualname__", "<"):
            return cache_again, (cached.__wrapped__, cached.cache_parameters())
        return NotImplemented
