"""Encrypts a bag's arguments and results, since agents store them and they outlive the Executor.

The key is only in the memory of the client, and of the agents that run the calls while the bag lasts.
A message is its nonce, its AES-GCM ciphertext and its tag.

The key is never stored, which is why a named Executor's results are saved by its client and not in the mesh.
"""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import ciphers
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bagflow_proto.limits import MIB

_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 32, 12, 16
OVERHEAD_BYTES = _NONCE_BYTES + _TAG_BYTES
CHUNK_BYTES = MIB
_MAX_AT_ONCE_BYTES = 2**31 - 1  # what AESGCM takes


class Cipher:
    """One Executor's key, for messages and for files."""

    def __init__(self, key: bytes | None = None) -> None:
        self.key = key or os.urandom(_KEY_BYTES)
        self._at_once = AESGCM(self.key)
        # Each holder of the key counts from a random place, which spares a system call for every message.
        counter = itertools.count(int.from_bytes(os.urandom(_NONCE_BYTES)) >> 1)
        self._nonces = map(int.to_bytes, counter, itertools.repeat(_NONCE_BYTES))

    def encrypt(self, data: bytes) -> bytes:
        nonce = next(self._nonces)
        return nonce + self._at_once.encrypt(nonce, data, None)

    def decrypt(self, message: bytes) -> bytes:
        if len(message) <= CHUNK_BYTES:  # a copy is quicker than a view
            return self._at_once.decrypt(message[:_NONCE_BYTES], message[_NONCE_BYTES:], None)
        view = memoryview(message)
        if len(message) <= _MAX_AT_ONCE_BYTES:
            return self._at_once.decrypt(message[:_NONCE_BYTES], view[_NONCE_BYTES:], None)
        decryptor = self._streaming(message[:_NONCE_BYTES]).decryptor()
        return decryptor.update(view[_NONCE_BYTES:-_TAG_BYTES]) + decryptor.finalize_with_tag(message[-_TAG_BYTES:])

    def decrypt_small(self, messages: Iterable[bytes]) -> list[bytes]:
        """Quicker than `decrypt` for each. An empty message stays empty."""
        decrypt = self._at_once.decrypt
        return [each and decrypt(each[:_NONCE_BYTES], each[_NONCE_BYTES:], None) for each in messages]

    def decrypt_in_place(self, message: memoryview) -> bool:
        """Leaves the plain bytes at the message's start. Returns whether they are authentic."""
        decryptor = self._streaming(bytes(message[:_NONCE_BYTES])).decryptor()
        encrypted, scratch = message[_NONCE_BYTES:-_TAG_BYTES], memoryview(bytearray(CHUNK_BYTES + _TAG_BYTES))
        for start in range(0, len(encrypted), CHUNK_BYTES):
            size_bytes = decryptor.update_into(encrypted[start : start + CHUNK_BYTES], scratch)
            message[start : start + size_bytes] = scratch[:size_bytes]
        try:
            decryptor.finalize_with_tag(bytes(message[-_TAG_BYTES:]))
        except InvalidTag:
            return False
        return True

    def encrypt_chunks(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
        nonce = next(self._nonces)
        encryptor = self._streaming(nonce).encryptor()
        yield nonce
        yield from map(encryptor.update, chunks)
        yield encryptor.finalize() + encryptor.tag

    def encrypt_file(self, source: Path, target: Path) -> None:
        """The source may be gone afterwards."""
        with source.open("rb") as plain, target.open("wb") as encrypted:
            encrypted.writelines(self.encrypt_chunks(iter(lambda: plain.read(CHUNK_BYTES), b"")))

    def decrypt_file(self, source: Path, target: Path) -> None:
        with source.open("rb") as encrypted, target.open("wb") as plain:
            size_bytes = os.fstat(encrypted.fileno()).st_size - OVERHEAD_BYTES
            decryptor = self._streaming(encrypted.read(_NONCE_BYTES)).decryptor()
            for start in range(0, size_bytes, CHUNK_BYTES):
                plain.write(decryptor.update(encrypted.read(min(CHUNK_BYTES, size_bytes - start))))
            decryptor.finalize_with_tag(encrypted.read())

    def _streaming(self, nonce: bytes) -> "ciphers.Cipher[ciphers.modes.GCM]":
        return ciphers.Cipher(ciphers.algorithms.AES(self.key), ciphers.modes.GCM(nonce))


class NoCipher(Cipher):
    """Leaves data as they are. It is for temporary agents, whose files are deleted when the Executor ends."""

    def __init__(self) -> None:
        self.key = b""

    def encrypt(self, data: bytes) -> bytes:
        return data

    def decrypt(self, message: bytes) -> bytes:
        return message

    def decrypt_small(self, messages: Iterable[bytes]) -> list[bytes]:
        return list(messages)

    def encrypt_chunks(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
        return map(bytes, chunks)

    def encrypt_file(self, source: Path, target: Path) -> None:
        source.rename(target)

    def decrypt_file(self, source: Path, target: Path) -> None:
        shutil.copyfile(source, target)
