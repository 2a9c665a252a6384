"""Shows what a call prints, and hands what it logs to the client's handlers."""

import codecs
import contextlib
import contextvars
import hashlib
import sys
from collections import deque
from collections.abc import AsyncIterator
from typing import TextIO

from bagflow_common.calls import log_records
from bagflow_common.calls.log_records import MARK

_Decoder = codecs.getincrementaldecoder("utf-8")


class CallOutput:
    """One call's output. Parts come while the call runs and the whole comes with its result, yet each shows once."""

    def __init__(self, context: contextvars.Context) -> None:
        self._context = context
        self._stdout, self._stderr = _Stream(), _Stream()
        self._waiting_stdout = b""  # a log record may have to come before some of it
        self._unfinished_stderr = ""  # a last line that may be the start of a record
        # Each is a record and what was printed after it. The first waits for the standard output that came before it.
        self._waiting_records: deque[str] = deque()
        self._is_finishing = self._is_stdout_whole = False

    def show_part(self, stdout_offset: int, stdout: bytes, stderr_offset: int, stderr: bytes) -> None:
        if not self._is_finishing:
            self._waiting_stdout += self._stdout.take_new(stdout_offset, stdout)
            self._context.run(self._show_stderr, self._stderr.take_new(stderr_offset, stderr))
            self._context.run(self._show_stdout)

    async def show_rest(self, stdout: AsyncIterator[bytes], stderr: AsyncIterator[bytes]) -> None:
        """Takes both streams from their beginnings."""
        self._is_finishing = True
        stdout, stderr = self._stdout.new_parts(stdout), self._stderr.new_parts(stderr)
        self._waiting_stdout = await anext(stdout, b"")
        await self._catch_up(stdout)
        async for part in stderr:
            self._context.run(self._show_stderr, part)
            await self._catch_up(stdout)
        async for part in stdout:
            self._context.run(self._show_stdout)
            self._waiting_stdout = part
        self._context.run(self._show_stdout)
        self._show_last()

    def show_whole(self, stdout: bytes, stderr: bytes) -> None:
        """What a reused call printed when it ran."""
        self._is_stdout_whole = True
        self.show_part(0, stdout, 0, stderr)
        self._show_last()

    async def _catch_up(self, stdout: AsyncIterator[bytes]) -> None:
        self._context.run(self._show_records)
        while self._waiting_records:
            self._context.run(self._show_stdout)
            self._waiting_stdout = await anext(stdout, b"")
            self._is_stdout_whole = not self._waiting_stdout
            self._context.run(self._show_records)

    def _show_last(self) -> None:
        self._context.run(_print, sys.stdout, self._stdout.decoder.decode(b"", final=True))
        self._context.run(_print, sys.stderr, self._unfinished_stderr + self._stderr.decoder.decode(b"", final=True))

    def _show_stdout(self, upto_offset: int = sys.maxsize) -> None:
        waiting = self._waiting_stdout
        size_bytes = max(0, upto_offset - (self._stdout.offset - len(waiting)))
        self._waiting_stdout = waiting[size_bytes:]
        _print(sys.stdout, self._stdout.decoder.decode(waiting[:size_bytes]))

    def _show_stderr(self, data: bytes) -> None:
        text = self._unfinished_stderr + self._stderr.decoder.decode(data)
        start = text.rfind(MARK[0])
        may_be_a_record = start >= 0 and MARK.startswith(text[start : start + len(MARK)]) and "\n" not in text[start:]
        end = start if may_be_a_record else len(text)
        self._unfinished_stderr = text[end:]
        printed, *marked = text[:end].split(MARK)
        if self._waiting_records:
            self._waiting_records[-1] += printed
        else:
            if not marked and printed:
                self._show_stdout()
            _print(sys.stderr, printed)
        self._waiting_records += marked
        self._show_records()

    def _show_records(self) -> None:
        while self._waiting_records:
            line, _, printed = self._waiting_records[0].partition("\n")
            try:
                logger, record, stdout_offset = log_records.parse(line)
                if stdout_offset > self._stdout.offset and not self._is_stdout_whole:
                    return
                self._show_stdout(stdout_offset)
                log_records.replay(logger, record)
            except Exception:  # a faulty handler is no reason to lose the result
                printed = MARK + self._waiting_records[0]
            self._waiting_records.popleft()
            _print(sys.stderr, printed)


class _Stream:
    """Picks out the bytes of one stream that are new. A call that is run again may print the same again."""

    def __init__(self) -> None:
        self.decoder = _Decoder("replace")
        self.offset = 0  # of the next byte that is expected
        self._shown: list[tuple[int, bytes]] = []  # the size and digest of each part
        self._repeated = 0  # how many of those parts have come again since the stream last began
        self._undecided = b""

    def take_new(self, offset: int, data: bytes) -> bytes:
        if data and not offset:
            self.offset, self._repeated, self._undecided = 0, 0, b""
        if not data or offset != self.offset:
            return b""
        self.offset += len(data)
        rest = memoryview(self._undecided + data)
        while self._repeated < len(self._shown):
            size_bytes, digest = self._shown[self._repeated]
            if len(rest) < size_bytes:
                self._undecided = bytes(rest)
                return b""
            if hashlib.sha256(rest[:size_bytes]).digest() == digest:
                rest = rest[size_bytes:]
                self._repeated += 1
            else:
                del self._shown[self._repeated :]
        self._undecided = b""
        if rest:
            self._shown.append((len(rest), hashlib.sha256(rest).digest()))
            self._repeated += 1
        return bytes(rest)

    async def new_parts(self, whole: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        offset, self._undecided = 0, b""
        async for data in whole:
            if new := self.take_new(offset, data):
                yield new
            offset += len(data)
        if self._undecided:
            yield self._undecided


def _print(stream: TextIO | None, text: str) -> None:
    if text and stream is not None:
        with contextlib.suppress(OSError, ValueError):  # a closed stream is no reason to lose the result
            stream.write(text)
            stream.flush()
