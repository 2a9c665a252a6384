"""Pieces of blocks and outputs that wait on the client's disk."""

import os
import tempfile
import threading
from collections.abc import Iterable
from typing import NamedTuple

from bagflow.errors import StorageError
from bagflow_common.streaming import PIECE_BYTES


class Piece(NamedTuple):
    """Where a piece is in the spool."""

    offset: int
    size_bytes: int


class Spool:
    """One nameless file, whose room is reused, so it is as large as what has waited at once. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[int] = []
        self._end = 0
        try:
            self._file = tempfile.TemporaryFile(prefix="bagflow-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise _trouble(error) from None

    def put(self, data: bytes | memoryview) -> Piece:
        """Takes up to PIECE_BYTES. Raises StorageError."""
        with self._lock:
            if not self._free:
                self._free.append(self._end)
                self._end += PIECE_BYTES
            written = 0
            try:
                while written < len(data):
                    written += os.pwrite(self._file.fileno(), data[written:], self._free[-1] + written)
            except OSError as error:
                raise _trouble(error) from None
            return Piece(self._free.pop(), len(data))

    def get(self, piece: Piece) -> bytes:
        try:
            return os.pread(self._file.fileno(), piece.size_bytes, piece.offset)
        except OSError as error:
            raise _trouble(error) from None

    def free(self, pieces: Iterable[Piece]) -> None:
        with self._lock:
            self._free += (piece.offset for piece in pieces)

    def close(self) -> None:
        with self._lock:
            self._file.close()


def _trouble(error: OSError) -> StorageError:
    return StorageError(f"cannot keep the data of --pipe in a temporary file: {error.strerror}; see TMPDIR")
