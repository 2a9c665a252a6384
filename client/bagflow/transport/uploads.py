"""Bytes and files that a client sends to the content store."""

import hashlib
import os
from typing import NamedTuple

from bagflow.errors import InputError
from bagflow_proto.v1.bag_pb2 import Blob


class Upload(NamedTuple):
    """A blob, and where to find its bytes whenever an agent turns out to lack them."""

    blob: Blob
    content: bytes | None = None
    path: bytes = b""

    @classmethod
    def of_bytes(cls, content: bytes) -> "Upload":
        return cls(Blob(digest=hashlib.sha256(content).digest(), size_bytes=len(content)), content)

    @classmethod
    def of_file(cls, path: bytes) -> "Upload":
        """Reads the whole file. Raises OSError."""
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            return cls(Blob(digest=digest, size_bytes=file.tell()), path=path)

    def read(self, offset: int, size_bytes: int) -> bytes:
        size_bytes = min(size_bytes, self.blob.size_bytes - offset)
        if self.content is not None:
            return self.content[offset : offset + size_bytes]
        try:
            with open(self.path, "rb") as file:
                data = os.pread(file.fileno(), size_bytes, offset)
        except OSError as error:
            raise InputError(f"cannot read the input {os.fsdecode(self.path)}: {error.strerror}") from None
        if len(data) != size_bytes:
            raise InputError(f"the input {os.fsdecode(self.path)} changed while it was being sent")
        return data
