"""Standard output and error, shared between the tasks' bytes, messages and a progress bar."""

import os
import sys
import time

from bagflow.text import message
from bagflow.transport.remote import finished_count
from bagflow_proto.v1.client_pb2 import BagStatus, News

_REDRAW_S = 0.1
_CLEAR_LINE = b"\r\x1b[K"
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<%s, {rate_fmt}{postfix}]"


class Console:
    """The bar is drawn only on a terminal, and never over a line that a task left unfinished."""

    def __init__(self) -> None:
        self.stdout_is_terminal = sys.stdout.isatty()
        self._has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._told: set[str] = set()
        self._is_drawn = False
        self._is_mid_line = False
        self._started_at = time.monotonic()
        self._drawn_at = 0.0
        self._heard_at = 0.0
        self._status: BagStatus | None = None
        self._done_before: int | None = None

    def write(self, data: bytes, *, stderr: bool = False) -> None:
        if not data:
            return
        if stderr or self.stdout_is_terminal:
            self._erase()
            self._is_mid_line = not data.endswith(b"\n")
        if stderr:
            sys.stdout.buffer.flush()
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()
        else:
            sys.stdout.buffer.write(data)

    def say(self, text: str) -> None:
        line = "\n" * self._is_mid_line + message(text) + "\n"
        self.write(line.encode(sys.stderr.encoding, "backslashreplace"), stderr=True)

    def say_once(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            self.say(text)

    def progress(self, news: News, unworked: int = 0) -> None:
        """Also flushes what has been written. `unworked` results were reused, and say nothing about the rate."""
        sys.stdout.buffer.flush()
        if news.storage_trouble:
            self.say_once("storage", f"warning: no results are recorded for now: {news.storage_trouble}")
        self._status = status = news.status
        self._heard_at = time.monotonic()
        if self._done_before is None:
            self._done_before = finished_count(status)
        self._done_before = max(self._done_before, unworked)
        if not self._is_drawn or time.monotonic() - self._drawn_at >= _REDRAW_S:
            self.redraw()

    def redraw(self) -> None:
        status = self._status
        if not self._has_bar or self._is_mid_line or status is None:
            return
        from tqdm import tqdm

        self._drawn_at = time.monotonic()
        unsuccessful = finished_count(status) - status.succeeded
        left_s = max(0.0, status.eta_s - (self._drawn_at - self._heard_at))
        bar = tqdm.format_meter(
            finished_count(status),
            status.total,
            self._drawn_at - self._started_at,
            ncols=(os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1,
            ascii=sys.stderr.encoding != "utf-8",
            unit="task",
            bar_format=_BAR % tqdm.format_interval(left_s) if status.HasField("eta_s") else None,
            postfix=f"{unsuccessful:,} did not succeed" if unsuccessful else None,
            initial=self._done_before or 0,
        )
        sys.stderr.buffer.write(_CLEAR_LINE + bar.encode())
        sys.stderr.buffer.flush()
        self._is_drawn = True

    def end_progress(self) -> None:
        self._erase()
        self._status = None

    def _erase(self) -> None:
        if self._is_drawn:
            sys.stderr.buffer.write(_CLEAR_LINE)
            sys.stderr.buffer.flush()
            self._is_drawn = False
