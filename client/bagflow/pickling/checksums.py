"""Tells whether large data are the same as before. A checksum means nothing outside this process.

Each `submit` reads every mutable global that the call can reach. GMAC under a random key does that several
times quicker than SHA-256, and two different chunks get the same tag with a chance below 2^-110.
"""

import hashlib
import os
from collections.abc import Iterable

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bagflow_common.calls.encryption import CHUNK_BYTES

_gmac = AESGCM(os.urandom(16))
_NONCE = bytes(12)  # nothing is encrypted, so it may repeat


def checksum(*parts: bytes | memoryview) -> bytes:
    views = [memoryview(part) for part in parts]
    return combine(tag(view[at : at + CHUNK_BYTES]) for view in views for at in range(0, len(view), CHUNK_BYTES))


def tag(chunk: bytes | memoryview) -> bytes:
    return _gmac.encrypt(_NONCE, b"", chunk)


def combine(tags: Iterable[bytes]) -> bytes:
    """The checksum of the data whose chunks, of `CHUNK_BYTES` each, have these tags."""
    return hashlib.sha256(b"".join(tags)).digest()
