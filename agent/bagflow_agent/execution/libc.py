"""Calls that the `os` module lacks."""

import ctypes
import os
from collections.abc import Callable

libc = ctypes.CDLL(None, use_errno=True)


def call(function: Callable[..., int], *arguments: int | bytes | None) -> int:
    """Raises OSError where the function returns -1."""
    result = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result == -1:
        raise last_error()
    return result


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))
