"""Opens calls in a worker. `bagflow.pickling` makes them.

`Pickled` is (pickles, buffers): pickles that share one memo, and their out-of-band buffers. Each
is the bytes themselves or the hexadecimal digest of a blob.

A definition is (key, parts), for a function or a class. Its last buffer is empty, or is the pickle of
the variables for `module_state`. A worker keeps what it has loaded under
the key, as it keeps an imported module; with an empty key each call gets a fresh copy.

A task's first value is the encrypted pickle of either (definition, args, kwargs), where the arguments are
plain, or (None, parts, (positions, keywords)), where the parts holds the callable and every
argument, and `positions` says where each belongs.
"""

import functools
import io
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType

from bagflow_common.calls.frames import BytesOrFile
from bagflow_common.calls.loading import classes, module_state

Pickled = tuple[Sequence[BytesOrFile], Sequence[BytesOrFile]]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_MAX_DEFINITIONS = 64
# A mapping holds a file descriptor, so it has to save a copy that matters.
_MAP_FROM_BYTES = 4 << 20

# The blobs of the current batch.
blobs: dict[str, BytesOrFile] = {}
_definitions: dict[bytes, tuple[object, list[tuple[type, classes.Attributes]], Sequence[module_state.Variable]]] = {}


class CannotUnpickle(Exception):
    """Loading a call failed, and would on any agent. It has a message and the kind of the error."""


def load_call(payload: bytes) -> tuple[Callable[..., object], Sequence[object], dict[str, object]]:
    definition, args, kwargs = pickle.loads(payload)
    if definition is not None:
        return load_definition(*definition), args, kwargs  # type: ignore[return-value]
    positions, keywords = kwargs
    placed = dict(zip(positions, _load_pickled(args), strict=True))
    function, *values = (placed[position] for position in range(len(placed)))
    positional = len(values) - len(keywords)
    return function, values[:positional], dict(zip(keywords, values[positional:], strict=True))  # type: ignore[return-value]


def load_definition(key: bytes, parts: Pickled) -> object:
    loaded = _definitions.pop(key, None)
    if loaded is None:
        classes.take_arrivals()  # of a load that failed
        variables = pickle.loads(open_content(parts[1][-1])) if parts[1][-1] else ()
        module_state.adopt(variables, _load_value)
        loaded = _load_pickled((parts[0], parts[1][:-1]))[0], classes.take_arrivals(), variables
    defined, its_classes, variables = loaded
    if variables:
        module_state.adopt(variables, _load_value)
    for cls, attributes in its_classes:
        classes.apply(cls, attributes)
    if key:
        _definitions[key] = loaded
        if len(_definitions) > _MAX_DEFINITIONS:
            del _definitions[next(iter(_definitions))]
    return defined


def loaded_definitions() -> Mapping[bytes, object]:
    """A live view of what the worker keeps."""
    return _definitions


def load_member(key: bytes, parts: Pickled, index: int) -> object:
    """One of a tuple of functions and classes, which were defined together since they share a global."""
    return load_definition(key, parts)[index]  # type: ignore[index]


def cache_again(function: Callable[..., object], parameters: dict[str, int]) -> object:
    return functools.lru_cache(parameters["maxsize"], bool(parameters["typed"]))(function)


def find_in_main(name: str) -> object:
    """Stands as `__main__.__getattr__`, so that a call can pickle the script's classes and functions by name."""
    tracker = sys.modules.get("cloudpickle.cloudpickle")
    candidates = list(tracker._DYNAMIC_CLASS_TRACKER_BY_ID.values()) if tracker else []
    for defined, *_ in _definitions.values():
        for member in defined if isinstance(defined, tuple) else [defined]:
            candidates += [*getattr(member, "__globals__", {}).values(), member]
    for candidate in reversed(candidates):
        is_definition = isinstance(candidate, type | FunctionType)
        if is_definition and (candidate.__module__, candidate.__qualname__) == ("__main__", name):
            return candidate
    raise AttributeError(f"module '__main__' has no attribute {name!r}")


def _load_value(parts: Pickled) -> object:
    if any(isinstance(content, str) and content not in blobs for content in (*parts[0], *parts[1])):
        raise module_state.BlobGone
    return _load_pickled(parts)[0]


def _load_pickled(parts: Pickled) -> list[object]:
    pickles, buffers = parts
    stream = io.BytesIO(b"".join(map(open_content, pickles)))
    unpickler = pickle.Unpickler(stream, buffers=[open_content(buffer) for buffer in buffers])
    return [unpickler.load() for _ in pickles]


def open_content(content: BytesOrFile) -> bytearray | mmap.mmap:
    """A private, writable copy: what one call does to an array, no other call sees."""
    if isinstance(content, str):
        content = blobs[content]
    if isinstance(content, bytes):
        return bytearray(content)
    with open(content, "rb") as file:
        if os.fstat(file.fileno()).st_size < _MAP_FROM_BYTES:
            return bytearray(file.read())
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
