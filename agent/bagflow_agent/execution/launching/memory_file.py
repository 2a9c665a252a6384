"""A file that has no name and needs no disk."""

from bagflow_agent.execution.libc import call, libc

_MFD_CLOEXEC = 1  # linux/memfd.h


def open_memory_file(label: bytes) -> int:
    """conda's Pythons are built for an old C library, and so lack `os.memfd_create`."""
    return call(libc.memfd_create, label, _MFD_CLOEXEC)
