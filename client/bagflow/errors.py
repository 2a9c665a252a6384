"""What bagflow raises."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from bagflow_common.errors import BadInput


class Error(Exception):
    """The base of all of bagflow's errors."""


class InputError(Error, ValueError):
    """An option, value or file is wrong, or past a limit."""


class NotFoundError(Error, LookupError):
    """The mesh has no such bag, task or file."""


class UnreachableError(Error, ConnectionError):
    """No agent answers, or the mesh key was refused."""


class StorageError(Error):
    """A file could not be stored or read back whole, here or on an agent."""

    # From a call that returned, if all that went wrong is that its versions of these files were set aside.
    conflicts: Mapping[str, str] = MappingProxyType({})  # each path, and where the call's version is
    result: object = None  # what that call returned, unless it is large and stayed on the agent


class WaitTimeoutError(Error, TimeoutError):
    """The bag was still running when the time to wait for it had passed."""


@contextmanager
def as_input_error(prefix: str = "") -> Iterator[None]:
    """Turn BadInput, which the parsers that clients share with agents raise, into a bagflow.Error."""
    try:
        yield
    except BadInput as error:
        raise InputError(f"{prefix}{error}") from None
