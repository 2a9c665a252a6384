"""Reads and writes that bypass the page cache, with O_DIRECT. Everything here blocks.

Where the file system or an offset does not allow that, they go through the cache.
A mirror's supervisor uses this too, so it imports only the standard library.
"""

import contextlib
import errno
import fcntl
import mmap
import os
from collections import deque
from collections.abc import Iterator

# Most large blobs are written once and read once or never. Filling the page cache with them costs as much CPU as
# encrypting and hashing them, and pushes out what tasks use. A blob that is read again and again does get cached.
UNCACHED_FROM_BYTES = 32 * 2**20
_BLOCK_BYTES = 4096  # offsets, sizes and addresses must be multiples of the device's block
_BUFFER_BYTES = 4 * 1024 * 1024
_spare_buffers: deque[memoryview] = deque(maxlen=4)


def read(descriptor: int, offset: int, size_bytes: int) -> bytes:
    if size_bytes <= _BUFFER_BYTES and not offset % _BLOCK_BYTES:
        with _buffer() as buffer, _direct(descriptor):
            whole_blocks = buffer[: size_bytes + -size_bytes % _BLOCK_BYTES]
            return bytes(buffer[: min(size_bytes, os.preadv(descriptor, [whole_blocks], offset))])
    return os.pread(descriptor, size_bytes, offset)


def write(descriptor: int, offset: int, data: bytes) -> int:
    """Returns how many of the bytes it wrote, which may be none."""
    size_bytes = min(len(data), _BUFFER_BYTES) // _BLOCK_BYTES * _BLOCK_BYTES
    if size_bytes and not offset % _BLOCK_BYTES:
        with _buffer() as buffer, _direct(descriptor):
            buffer[:size_bytes] = memoryview(data)[:size_bytes]
            return os.pwrite(descriptor, buffer[:size_bytes], offset)
    return 0


def copy(source: str | bytes | os.PathLike[str], target: str | bytes | os.PathLike[str]) -> None:
    """Only the source bypasses the cache, since the copy is about to be read."""
    with open(source, "rb", buffering=0) as file, open(target, "wb") as copied, _buffer() as buffer:
        with _direct(file.fileno()):
            while size_bytes := file.readinto(buffer):
                copied.write(buffer[:size_bytes])
        while size_bytes := file.readinto(buffer):
            copied.write(buffer[:size_bytes])


@contextlib.contextmanager
def _buffer() -> Iterator[memoryview]:
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = memoryview(mmap.mmap(-1, _BUFFER_BYTES))  # it starts at a page
    try:
        yield buffer
    finally:
        _spare_buffers.append(buffer)


@contextlib.contextmanager
def _direct(descriptor: int) -> Iterator[None]:
    """Ends quietly at EINVAL, with which open(2) says that a file system refuses direct I/O or its alignment."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with contextlib.suppress(OSError):  # then the same calls go through the cache
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
