"""Finds, in a worker, what a call refers to rather than copies."""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any


class WrongMachine(OSError):
    """A call needs something of the client's machine that this one lacks."""


def find_in_module(module: str, path: str) -> object:
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def local_with(attributes: dict[str, object]) -> object:
    local = threading.local()
    vars(local).update(attributes)
    return local


def connect_proxy(rebuild: Callable[..., object], *arguments: object) -> object:
    try:
        return rebuild(*arguments)
    except OSError as error:
        raise WrongMachine(f"cannot reach the client's multiprocessing manager: {error}") from None


def identify_file(path: str) -> tuple[str, int, int]:
    """The host is included, since two machines that write to one page of a network file undo each other's writes."""
    status = os.stat(path)
    return os.uname().nodename, status.st_dev, status.st_ino


def map_file(
    path: str,
    identity: tuple[str, int, int],
    span: tuple[int, int, int],
    kind: Any,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> object:
    """`span` has the mapping's offset and size, and where in it the array starts, in bytes."""
    if not os.path.exists(path) or identify_file(path) != identity:
        raise WrongMachine(
            f"the writable memmap {path} can be filled only by agents on the client's machine that see that file;"
            " to send a copy, open it with mode 'r'"
        )
    numpy = importlib.import_module("numpy")
    offset_bytes, size_bytes, start_bytes = span
    whole = numpy.memmap(path, "u1", "r+", offset_bytes, size_bytes)
    array = numpy.ndarray.__new__(kind, shape, dtype, whole, start_bytes, strides)
    if isinstance(array, numpy.memmap):
        vars(array).update(vars(whole))
    return array
