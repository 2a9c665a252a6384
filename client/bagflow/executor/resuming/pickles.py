"""The stored form of a call's value, which holds nothing that belongs to one process or one release of bagflow."""

import io
import pickle
import re
import sys
from collections.abc import Collection
from typing import Any

import cloudpickle

from bagflow.executor.resuming.identity.values import travels_by_value

_PROTOCOL = 5
# A worker's pickle refers to the script's classes through a function of bagflow's.
_INTERNAL_NAME = re.compile(rb"bagflow|cloudpickle")


def portable(pickled: memoryview, value: object, classes: Collection[type]) -> bytes | memoryview:
    """`pickled` is the worker's pickle of `value`. `classes` are the script's classes that the call could reach."""
    if not _INTERNAL_NAME.search(pickled):
        return pickled
    stream = io.BytesIO()
    _Pickler(stream, classes).dump(value)
    return stream.getvalue()


def load(stored: bytes, classes: Collection[type]) -> object:
    return _Unpickler(io.BytesIO(stored), classes).load() if classes else pickle.loads(stored)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores a class of the script as its name, and its place among the call's classes that have that name."""

    def __init__(self, stream: io.BytesIO, classes: Collection[type]) -> None:
        super().__init__(stream, _PROTOCOL)
        self._classes = classes

    def persistent_id(self, value: object) -> tuple[str, int] | None:
        if not isinstance(value, type):
            return None
        if value in self._classes:
            return value.__qualname__, _namesakes(value.__qualname__, self._classes).index(value)
        name = value.__qualname__
        if vars(sys.modules["__main__"]).get(name) is value and travels_by_value(value):
            raise pickle.PicklingError(f"their code does not name the class {name}")
        if str(value.__module__).partition(".")[0].startswith("bagflow"):
            raise pickle.PicklingError(f"{name} is a class of bagflow's")
        return None


class _Unpickler(pickle.Unpickler):
    """Gives a stored value the present script's classes."""

    def __init__(self, stream: io.BytesIO, classes: Collection[type]) -> None:
        super().__init__(stream)
        self._classes = classes

    def persistent_load(self, reference: Any) -> object:
        name, place = reference
        return _namesakes(name, self._classes)[place]


def _namesakes(name: str, classes: Collection[type]) -> list[type]:
    return [each for each in classes if each.__qualname__ == name]
