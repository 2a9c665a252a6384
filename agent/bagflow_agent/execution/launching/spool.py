"""One output stream of a shepherd's tasks."""

import contextlib
import os

_PIPE_BYTES = 65536  # what a pipe holds on Linux


class SpoolError(Exception):
    """No more output can be kept."""


class Spool:
    """Reads a pipe into memory, and into a file once there is too much.

    Tasks do not write to the file themselves, for then a full disk could pass unnoticed,
    and `>/dev/stderr` would erase what came before.
    """

    def __init__(self, name: str, directory: str) -> None:
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)
        self._name = name
        self._directory = directory
        self._file: int | None = None
        self._path = ""
        self.begin(0, 0)

    def begin(self, max_inline_bytes: int, max_bytes: int) -> None:
        os.set_blocking(self.write_end, True)  # the last task may have changed it, as Node.js does
        self._max_inline_bytes = max_inline_bytes
        self._max_bytes = max_bytes
        self._head = bytearray()
        self._size_bytes = 0
        self._closed = False

    def pump(self) -> bool:
        """Take some of what waits in the pipe, and say whether there was any."""
        try:
            data = os.read(self.read_end, _PIPE_BYTES)
        except BlockingIOError:
            return False
        if not self._closed:
            room_bytes = self._max_bytes - self._size_bytes
            self._keep(data[:room_bytes])
            if len(data) > room_bytes:
                self._closed = True
                raise SpoolError(f"its {self._name} was truncated at the limit of {self._max_bytes:,} bytes")
        return True

    def read(self, offset: int, size_bytes: int) -> bytes:
        """Part of the output so far."""
        if self._file is None or offset >= self._size_bytes:
            return bytes(self._head[offset : offset + size_bytes])
        try:
            return os.pread(self._file, size_bytes, offset)
        except OSError:  # an onlooker must not fail the task
            return b""

    def take(self) -> bytes | str:
        """The output, or the path of the file that holds it."""
        if self._file is None:
            return bytes(self._head)
        file, self._file = self._file, None
        try:
            os.close(file)
        except OSError as error:  # NFS reports a full disk only now
            raise self._give_up(error) from error
        return self._path

    def _keep(self, data: bytes) -> None:
        self._size_bytes += len(data)
        try:
            if self._file is None:
                self._head += data
                if self._size_bytes <= self._max_inline_bytes:
                    return
                data = bytes(self._head)
                del self._head[self._max_inline_bytes :]
                self._path = os.path.join(self._directory, f"output-{os.urandom(8).hex()}")
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            raise self._give_up(error) from error

    def _give_up(self, error: OSError) -> SpoolError:
        """Free the disk for the ledger and the other tasks, and keep what fits in memory."""
        self._closed = True
        file, self._file = self._file, None
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)
        return SpoolError(
            f"cannot write its {self._name} in {self._directory}: {error.strerror}; "
            f"it was truncated at {len(self._head):,} bytes"
        )
