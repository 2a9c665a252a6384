"""Lets workers on this machine share multiprocessing's locks, queues and memory, which a fork would inherit.

`bagflow_common.calls.loading.sharing` is the workers' side.
"""

import contextlib
import hmac
import marshal
import os
import pickle
import secrets
import socket
import threading
import weakref
from multiprocessing import connection, context, heap, queues, sharedctypes, synchronize
from typing import Any

from bagflow_common.calls.loading import sharing
from bagflow_common.calls.loading.sharing import DESCRIPTOR, MESSAGE_BYTES, Handle

_SEMAPHORE_METHODS = ("acquire", "release", "_count", "_is_mine", "_get_value", "_is_zero")
# These pickle as their parts, but only while a process is being started.
_COMPOUNDS = (synchronize.Condition, queues.Queue, queues.SimpleQueue, sharedctypes.SynchronizedBase)


def reduce(value: Any) -> object:
    """What `__reduce__` would give, or None for a value that is none of these. The caller keeps the value alive."""
    if isinstance(value, synchronize.SemLock):
        return sharing.rebuild_semaphore, (type(value), _offer(value), value._semlock.maxvalue)  # type: ignore[attr-defined]
    if isinstance(value, connection.Connection):
        return sharing.rebuild_connection, (type(value), _offer(value), value.readable, value.writable)
    if isinstance(value, heap.Arena):
        return sharing.rebuild_arena, (type(value), _offer(value), value.size)
    is_memory = hasattr(value, "_b_base_") and isinstance(getattr(value, "_wrapper", None), heap.BufferWrapper)
    if not (is_memory or isinstance(value, _COMPOUNDS)):
        return None
    starting = context.get_spawning_popen()
    context.set_spawning_popen(True)  # type: ignore[arg-type]
    try:
        return sharedctypes.reduce_ctype(value) if is_memory else value.__reduce_ex__(5)  # type: ignore[attr-defined]
    finally:
        context.set_spawning_popen(starting)


def reduce_view(array: Any) -> object:
    """For an array that lies in shared memory, where writes to a copy would be lost. None for any other."""
    if (mapping := _shared_mapping_at(array.ctypes.data)) is None:
        return None
    return sharing.rebuild_array, (_offer(array), mapping[1], array.dtype, array.shape, array.strides)


def _shared_mapping_at(address: int) -> tuple[int, int] | None:
    """A descriptor of the file that is mapped there, and the address's offset in it."""
    with open("/proc/self/maps", "rb") as maps:
        mappings = [fields for fields in map(bytes.split, maps) if fields[1].endswith(b"s")]
    for span, _, offset, _, inode, *_ in mappings:
        start, end = (int(each, 16) for each in span.split(b"-"))
        if start <= address < end:
            return _open_descriptor(int(inode)), int(offset, 16) + address - start
    return None


def _open_descriptor(inode: int) -> int:
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # `mmap` keeps one
        with contextlib.suppress(OSError):
            if (status := os.fstat(descriptor)).st_ino == inode and status.st_size:
                return descriptor
    raise pickle.PicklingError(
        "an array lies in anonymous shared memory, which no worker can open, so what a call wrote to it would be lost;"
        " use multiprocessing.shared_memory"
    )


class _Server:
    """Hands out descriptors and works semaphores, for the workers that know its token."""

    def __init__(self) -> None:
        self.address = f"\0bagflow-{secrets.token_hex(16)}"
        self.token = secrets.token_bytes(32)
        self.offered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.settimeout(None)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="bagflow-sharing", daemon=True).start()

    def _accept(self) -> None:
        while True:
            worker, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=[worker], name="bagflow-sharing", daemon=True).start()

    def _serve(self, worker: socket.socket) -> None:
        with worker, contextlib.suppress(OSError):
            worker.settimeout(None)
            if hmac.compare_digest(worker.recv(MESSAGE_BYTES), self.token):
                while request := worker.recv(MESSAGE_BYTES):
                    self._answer(worker, *marshal.loads(request))

    def _answer(self, worker: socket.socket, number: int, request: str, arguments: tuple[object, ...]) -> None:
        try:
            value = self.offered[number]
            if request == DESCRIPTOR:
                socket.send_fds(worker, [b"+"], [_descriptor_of(value)])
                return
            answer = getattr(value._semlock, request)(*arguments) if request in _SEMAPHORE_METHODS else None
        except Exception as error:
            worker.send(marshal.dumps((type(error).__name__, str(error))))
            return
        try:
            worker.send(marshal.dumps(("", answer)))
        except OSError:
            if request == "acquire" and answer:  # the worker died while it waited
                value._semlock.release()
            raise


_servers: dict[int, _Server] = {}  # by process, as a forked child needs its own


def _offer(value: object) -> Handle:
    server = _servers.get(os.getpid()) or _servers.setdefault(os.getpid(), _Server())
    server.offered[id(value)] = value
    return server.address, server.token, id(value)


def _descriptor_of(value: Any) -> int:
    if isinstance(value, heap.Arena):
        return value.fd
    if isinstance(value, connection.Connection):
        return value.fileno()
    mapping = _shared_mapping_at(value.ctypes.data)
    assert mapping is not None
    return mapping[0]
