"""The standard input of a shepherd's task."""

import contextlib
import os
import select
from collections.abc import Iterator

from bagflow_agent.execution.launching.memory_file import open_memory_file

_CHUNK_BYTES = 1 << 20


class Feeder:
    """Writes a block into a pipe as the task reads it.

    The task does not get the file itself, for programs tell the two apart: `wc` pads its numbers otherwise, and
    `gzip` records the file's time.
    """

    def __init__(self, poll: "select.poll") -> None:
        self.write_end: int | None = None
        self._poll = poll
        self._source = -1

    @contextlib.contextmanager
    def as_standard_input(self, block: bytes | str) -> Iterator[None]:
        """Processes that start meanwhile read the block, which is bytes or a file's path. Raises OSError."""
        with contextlib.ExitStack() as stack:
            self._source = os.open(block, os.O_RDONLY) if isinstance(block, str) else open_memory_file(b"block")
            if isinstance(block, bytes):
                os.pwrite(self._source, block, 0)
            read_end, self.write_end = os.pipe()
            self._poll.register(self.write_end, select.POLLOUT)
            stack.callback(os.close, read_end)
            stack.callback(os.close, usual := os.dup(0))
            stack.callback(os.dup2, usual, 0)
            os.set_blocking(self.write_end, False)
            os.dup2(read_end, 0)
            yield

    def pump(self) -> None:
        """Write as much as the pipe takes. Raises OSError if the block cannot be read."""
        assert self.write_end is not None
        try:
            if os.sendfile(self.write_end, self._source, None, _CHUNK_BYTES):
                return
        except BlockingIOError:
            return
        except BrokenPipeError:
            pass  # the task has read all that it wants
        except OSError:
            self.close()
            raise
        self.close()

    def close(self) -> None:
        if self.write_end is not None:
            self._poll.unregister(self.write_end)
            os.close(self.write_end)
        if self._source >= 0:
            os.close(self._source)
        self.write_end, self._source = None, -1
