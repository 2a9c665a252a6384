"""Gives a call the values of the futures among its arguments, which are its parents.

The payload of such a call is the marshalled pair of an ordinary payload and its sources, one for each parent. Many
sources may be in a blob, whose digest then stands in their place. In the ordinary payload, a parent is a call of
`parent_value`, or among plain arguments an ellipsis that stands for the next parent.
"""

import marshal
import os
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from bagflow_common.calls import values
from bagflow_common.calls.loading import unpacking

if TYPE_CHECKING:
    from bagflow_common.calls.encryption import Cipher

# A source is one of these kinds, and a content.
PICKLE = 0
BLOB = 1  # the hexadecimal digest of a blob that holds the pickle
CALL = 2  # the payload of a call that returns the value
DELIVERED = 3  # a position among the task's `parent_values` and then `input_values`
# The agent turns those into the two first kinds, or into these.
FILE = 4  # the path and the size of a large value
EARLIER = 5  # the position in the batch of the call that makes it

Source = tuple[int, Any]
LoadedCall = tuple[Callable[..., object], Sequence[object], dict[str, object]]

_MAX_MAPPED_FILES = 64  # for one call, as each holds a descriptor
_PICKLE_START = pickle.PROTO[0]

_parents: "ParentValues | None" = None  # of the call that is being loaded


def has_parents(payload: bytes) -> bool:
    return payload[0] != _PICKLE_START


def parent_value(position: int) -> object:
    assert _parents is not None
    return _parents.load(position)


def same(value: object) -> object:
    return value


class ParentValues:
    """The parents of one call. Each value is loaded anew, so that what a call does to it harms no other."""

    def __init__(self, delivered: Sequence[Source], cipher: Callable[[], "Cipher | None"]) -> None:
        self._delivered = delivered
        self._cipher = cipher
        self._sources: Sequence[Source] = ()
        self._files_opened = 0

    def load_call(self, payload: bytes) -> LoadedCall:
        """Raises DamagedValue with the file's path, or whatever unpickling does."""
        global _parents
        payload, sources = marshal.loads(payload)
        self._sources = marshal.loads(unpacking.open_content(sources)) if isinstance(sources, str) else sources
        definition, args, kwargs = pickle.loads(payload)
        if definition is None:
            _parents = self
            try:
                return unpacking.load_call(payload)
            finally:
                _parents = None
        function: Any = unpacking.load_definition(*definition)
        loaded = map(self.load, range(len(self._sources)))
        args = [next(loaded) if each is ... else each for each in args]
        return function, args, kwargs and {name: next(loaded) if each is ... else each for name, each in kwargs.items()}

    def load(self, position: int) -> object:
        kind, content = self._sources[position]
        if kind == DELIVERED:
            kind, content = self._delivered[content]
        if kind == PICKLE:
            return pickle.loads(content)
        if kind == BLOB:
            return pickle.loads(unpacking.open_content(content))
        if kind == CALL:
            return unpacking.load_call(content)[1][0]
        pickled, *buffers = values.split(self._read(*content))
        return pickle.loads(pickled, buffers=buffers)

    def _read(self, path: str, size_bytes: int) -> values.Memory:
        self._files_opened += 1
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                return values.read(descriptor, 0, size_bytes, self._cipher(), self._files_opened <= _MAX_MAPPED_FILES)
            finally:
                os.close(descriptor)
        except (FileNotFoundError, values.DamagedValue):
            raise values.DamagedValue(path) from None
