"""What bagflow raises."""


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


class WaitTimeoutError(Error, TimeoutError):
    """The bag was still running when the time to wait for it had passed."""
