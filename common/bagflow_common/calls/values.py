"""The files of large values, which stay on agents until a call or the client needs them.

A file holds the number and the sizes of its parts, and then the parts: a pickle and its out-of-band buffers. On a
standing mesh it is encrypted as a whole. Hashing it would cost more than writing it, so its digest is a random name.
"""

import contextlib
import mmap
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from bagflow_proto.limits import MAX_INLINE_BYTES, MIB

if TYPE_CHECKING:
    from bagflow_common.calls.encryption import Cipher

# A larger pickle stays on its agent. The margin is for encryption.
MAX_SENT_BYTES = MAX_INLINE_BYTES - 32

_RANDOM_BYTES = _BAG_BYTES = 12
_MARK = b"\0a value"
_ALIGNMENT_BYTES = 64
_CHUNK_BYTES = MIB
# A mapping of a file holds a descriptor, so it has to save a copy that matters.
_MAP_FROM_BYTES = 4 * MIB

Memory = bytearray | mmap.mmap


class DamagedValue(Exception):
    """A value's file is gone, or is not as it was written."""


def new_name(bag: str) -> bytes:
    return os.urandom(_RANDOM_BYTES) + bag.encode()[:_BAG_BYTES].ljust(_BAG_BYTES) + _MARK


def is_value(digest: bytes) -> bool:
    return digest.endswith(_MARK)


def bag_of(name: bytes) -> str:
    return name[_RANDOM_BYTES : _RANDOM_BYTES + _BAG_BYTES].decode(errors="replace").rstrip()


def encode(parts: Sequence[bytes | memoryview], cipher: "Cipher | None") -> Iterable[bytes | memoryview]:
    """The file's content, in pieces. Without a cipher, no part is copied."""
    pieces: list[bytes | memoryview] = [struct.pack(f">{1 + len(parts)}Q", len(parts), *map(len, parts))]
    size_bytes = len(pieces[0])
    for part in parts:
        padding = bytes(-size_bytes % _ALIGNMENT_BYTES)
        pieces += (padding, part)
        size_bytes += len(padding) + len(part)
    return cipher.encrypt_chunks(_chunks(pieces)) if cipher else pieces


def split(content: Memory) -> list[memoryview]:
    """The pickle, and then its buffers."""
    view, parts = memoryview(content), []
    (count,) = struct.unpack_from(">Q", view)
    end = 8 + 8 * count
    for size_bytes in struct.unpack_from(f">{count}Q", view, 8):
        start = end + -end % _ALIGNMENT_BYTES
        parts.append(view[start : (end := start + size_bytes)])
    return parts


def read(descriptor: int, offset: int, size_bytes: int, cipher: "Cipher | None", may_map: bool = False) -> Memory:
    """A private, writable copy of the plain content. Raises DamagedValue and OSError."""
    if os.fstat(descriptor).st_size < offset + size_bytes:
        raise DamagedValue("it is cut short")
    if may_map and cipher is None and size_bytes >= _MAP_FROM_BYTES:
        return mmap.mmap(descriptor, size_bytes, access=mmap.ACCESS_COPY, offset=offset)
    content = new_memory(size_bytes)
    view = memoryview(content)
    for start in range(0, size_bytes, 256 * MIB):  # one read gives at most 2 GiB
        os.preadv(descriptor, [view[start : start + 256 * MIB]], offset + start)
    return decrypted(content, cipher)


def decrypted(content: Memory, cipher: "Cipher | None") -> Memory:
    """Raises DamagedValue."""
    if cipher and not cipher.decrypt_in_place(memoryview(content)):
        raise DamagedValue("it does not match its checksum")
    return content


def new_memory(size_bytes: int) -> Memory:
    if size_bytes < _MAP_FROM_BYTES:
        return bytearray(size_bytes)
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)  # faulting in small pages costs more than filling them
    return memory


def _chunks(pieces: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    for piece in pieces:
        view = memoryview(piece)
        for start in range(0, len(view), _CHUNK_BYTES):
            yield view[start : start + _CHUNK_BYTES]
