"""Shows what a call printed, and hands what it logged to the client's handlers."""

import codecs
import contextlib
from typing import TextIO

from bagflow_common.calls.log_records import MARK, replay


class Printer:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""  # a last line that may be the start of a record

    def write(self, chunk: bytes) -> None:
        text = self._unfinished + self._decoder.decode(chunk)
        start = text.rfind(MARK[0])
        may_be_a_record = start >= 0 and MARK.startswith(text[start : start + len(MARK)]) and "\n" not in text[start:]
        end = start if may_be_a_record else len(text)
        self._unfinished = text[end:]
        printed, *marked = text[:end].split(MARK)
        self._print(printed)
        for part in marked:
            line, _, printed = part.partition("\n")
            try:
                replay(line)
            except Exception:  # a faulty handler is no reason to lose the result
                printed = MARK + part
            self._print(printed)

    def close(self) -> None:
        self._print(self._unfinished + self._decoder.decode(b"", final=True))

    def _print(self, text: str) -> None:
        if text and self._stream is not None:
            with contextlib.suppress(OSError, ValueError):  # nor is a closed stream
                self._stream.write(text)
                self._stream.flush()
