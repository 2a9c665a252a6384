"""A worker's side of multiprocessing's locks, queues and shared memory. `bagflow.pickling.sharing` serves them.

Memory and pipes arrive as file descriptors. A semaphore that was made for forked children has no name by
which another process could open it, so the client works it on the worker's behalf.
"""

import marshal
import mmap
import os
import socket
import threading
from typing import Any

from bagflow_common.calls.loading.references import WrongMachine

# The client's socket, the token that admits to it, and the object's number there.
Handle = tuple[str, bytes, int]

DESCRIPTOR = "descriptor"  # any other request names a method of a semaphore
MESSAGE_BYTES = 4096

_sockets = threading.local()  # the client gives each a thread, which then owns the locks that it takes
_rebuilt: dict[Handle, Any] = {}


def rebuild_semaphore(kind: Any, handle: Handle, max_value: int) -> object:
    if handle not in _rebuilt:
        _socket_to(handle)
        semaphore = _rebuilt[handle] = kind.__new__(kind)
        semaphore._semlock = _RemoteSemaphore(handle, max_value)
        semaphore._make_methods()
    return _rebuilt[handle]


def rebuild_connection(kind: Any, handle: Handle, is_readable: bool, is_writable: bool) -> object:
    return kind(_ask(handle, DESCRIPTOR), is_readable, is_writable)


def rebuild_arena(kind: Any, handle: Handle, size_bytes: int) -> object:
    if handle not in _rebuilt:
        _rebuilt[handle] = kind(size_bytes, _ask(handle, DESCRIPTOR))
    return _rebuilt[handle]


def rebuild_array(handle: Handle, start_bytes: int, dtype: Any, shape: Any, strides: Any) -> object:
    import numpy

    with open(_ask(handle, DESCRIPTOR), "r+b") as file:
        return numpy.ndarray(shape, dtype, mmap.mmap(file.fileno(), 0), start_bytes, strides)


class _RemoteSemaphore:
    """Has the methods of `_multiprocessing.SemLock`."""

    def __init__(self, handle: Handle, max_value: int) -> None:
        self._handle = handle
        self.maxvalue = max_value

    def acquire(self, block: bool = True, timeout: float | None = None) -> Any:
        return _ask(self._handle, "acquire", bool(block), None if timeout is None else float(timeout))

    def __getattr__(self, method: str) -> Any:
        return lambda: _ask(self._handle, method)

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()


def _socket_to(handle: Handle) -> socket.socket:
    key, sockets = f"{handle[0]} {os.getpid()}", vars(_sockets)
    if key not in sockets:
        client = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        client.settimeout(None)  # whatever default a call has set
        try:
            client.connect(handle[0])
        except OSError:
            client.close()
            raise WrongMachine(
                "multiprocessing's locks, queues and shared memory work only on the client's machine"
            ) from None
        client.send(handle[1])
        sockets[key] = client
    return sockets[key]  # type: ignore[no-any-return]


def _ask(handle: Handle, request: str, *arguments: object) -> Any:
    client = _socket_to(handle)
    client.send(marshal.dumps((handle[2], request, arguments)))  # type: ignore[arg-type]
    reply, descriptors, _, _ = socket.recv_fds(client, MESSAGE_BYTES, 1)
    if descriptors:
        os.set_inheritable(descriptors[0], False)
        return descriptors[0]
    if not reply:
        raise BrokenPipeError("the client has gone")
    error, value = marshal.loads(reply)
    if error:
        raise {"ValueError": ValueError, "AssertionError": AssertionError}.get(error, OSError)(value)
    return value
