"""A value that is on the mesh."""

import operator
import uuid
from concurrent.futures import Future
from typing import Any


class Remote:
    """One of the values that a call returns. Among the arguments of another call it stands for that value."""

    __slots__ = ("_token", "future", "position")

    def __init__(self, future: Future[Any], position: int) -> None:
        self.future, self.position = future, position
        self._token = ""

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self.future, self.position)

    def __dask_tokenize__(self) -> str:
        self._token = self._token or uuid.uuid4().hex
        return self._token


def value_of(value: object) -> object:
    """As the task of a persisted chunk, it lets any other scheduler read that too."""
    return value.future.result()[value.position] if type(value) is Remote else value
