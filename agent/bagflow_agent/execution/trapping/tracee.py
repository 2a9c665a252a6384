"""Reading a trapped call's arguments out of its process.

All raise OSError: ProcessLookupError or FileNotFoundError if it is gone or the descriptor is bad,
EFAULT for a bad address, and PermissionError if the process may not be inspected.
"""

import ctypes
import mmap
import os
import socket
import sys
from collections.abc import Callable

from bagflow_agent.execution.libc import last_error, libc
from bagflow_agent.execution.trapping.syscalls import AT_FDCWD

_PATH_MAX = 4096
_USUAL_PATH_BYTES = 256
_SOCKADDR_UN_BYTES = 110
_buffer = ctypes.create_string_buffer(_PATH_MAX)
_view = memoryview(_buffer).cast("B")
_Iovec = ctypes.c_size_t * 2
_ours, _theirs = _Iovec(ctypes.addressof(_buffer), 0), _Iovec()
_ONE, _NO_FLAGS = ctypes.c_ulong(1), ctypes.c_ulong(0)


def read_bytes(pid: int, address: int, size_bytes: int) -> bytes:
    _ours[1] = _theirs[1] = size_bytes
    _theirs[0] = address
    if (count := libc.process_vm_readv(pid, _ours, _ONE, _theirs, _ONE, _NO_FLAGS)) < 0:
        raise last_error()
    return bytes(_view[:count])


def write_bytes(pid: int, address: int, data: bytes) -> None:
    _view[: len(data)] = data
    _ours[1] = _theirs[1] = len(data)
    _theirs[0] = address
    if libc.process_vm_writev(pid, _ours, _ONE, _theirs, _ONE, _NO_FLAGS) < 0:
        raise last_error()


def read_path(pid: int, address: int) -> bytes:
    """The path as it was passed. It is empty for the address 0, and cut short where the kernel would refuse it."""
    path = b""
    while address and len(path) < _PATH_MAX:
        # The next page may not be mapped.
        size_bytes = min(_USUAL_PATH_BYTES, mmap.PAGESIZE - address % mmap.PAGESIZE)
        more, end, _ = read_bytes(pid, address, size_bytes).partition(b"\0")
        path += more
        if end:
            break
        address += size_bytes
    return path


def path_peeker() -> Callable[[int, int], bytes | None]:
    """A quicker `read_path` for one thread. It gives None for a long path, and where that would raise."""
    read = ctypes.PyDLL(None).process_vm_readv  # it keeps the interpreter's lock, and leaves errno alone
    buffer = ctypes.create_string_buffer(_USUAL_PATH_BYTES)
    ours, theirs = _Iovec(ctypes.addressof(buffer), _USUAL_PATH_BYTES), _Iovec(0, _USUAL_PATH_BYTES)

    def peek(pid: int, address: int) -> bytes | None:
        theirs[0] = address
        count = read(pid, ours, _ONE, theirs, _ONE, _NO_FLAGS)
        path = buffer.value
        return path if len(path) < count else None

    return peek


def read_socket_path(pid: int, address: int, size_bytes: int) -> bytes:
    """Empty unless the address is that of a socket in the file system."""
    sockaddr = read_bytes(pid, address, min(size_bytes, _SOCKADDR_UN_BYTES))
    is_local = int.from_bytes(sockaddr[:2], sys.byteorder) == socket.AF_UNIX
    return sockaddr[2:].partition(b"\0")[0] if is_local else b""


def descriptor_path(pid: int, descriptor: int) -> bytes:
    """Where a descriptor or AT_FDCWD leads, as this process would name it. That of a pipe has no leading slash."""
    descriptor &= 0xFFFFFFFF  # an int, in a register of 64 bits
    if descriptor == AT_FDCWD & 0xFFFFFFFF:
        return os.readlink(b"/proc/%d/cwd" % pid)
    return os.readlink(b"/proc/%d/fd/%d" % (pid, descriptor))
