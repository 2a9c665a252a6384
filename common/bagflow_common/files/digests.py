"""Checksums of files, which the agent records and the client compares."""

import hashlib
import os

# Up to this size a file is compared by content, so that a new time alone runs nothing again.
MAX_DIGESTED_BYTES = 16 * 1024 * 1024
_TAIL_BYTES = 256


def file_digest(path: bytes) -> bytes:
    """The SHA-256 of a file, or nothing if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0, opener=_open_at_once) as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:
        return b""


def tail_digest(path: bytes, size_bytes: int) -> bytes:
    """The SHA-256 of the bytes just before `size_bytes`, which appending to the file does not change."""
    start = max(0, size_bytes - _TAIL_BYTES)
    try:
        with open(path, "rb", buffering=0, opener=_open_at_once) as file:
            return hashlib.sha256(os.pread(file.fileno(), size_bytes - start, start)).digest()
    except OSError:
        return b""


def _open_at_once(path: str, flags: int) -> int:
    """A pipe may have taken the file's place, and opening that would block."""
    return os.open(path, flags | os.O_NONBLOCK)
