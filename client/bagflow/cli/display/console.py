"""Standard output and error, shared between the tasks' bytes, messages and a progress bar."""

from __future__ import annotations

import contextlib
import os
import sys
import time

import bagflow
from bagflow_common.text import excerpt, harmless

_REDRAW_S = 0.1
_NAME_CHARACTERS = 20
_CLEAR_LINE = b"\r\x1b[K"
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<%s, {rate_fmt}{postfix}]"


def say(text: str) -> None:
    """Tell the user something, on standard error."""
    with contextlib.suppress(BrokenPipeError):
        print(_message(text), file=sys.stderr, flush=True)


def _message(text: str) -> str:
    return "bagflow: " + "\n".join(map(harmless, text.split("\n")))


def discard_output() -> None:
    """Send standard output nowhere from now on, including what is already in its buffer."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class ProgressConsole:
    """Prints output and messages around a bar, which is drawn only on a terminal and never over an unfinished line."""

    def __init__(self) -> None:
        self.stdout_is_terminal = sys.stdout.isatty()
        self._has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._warned_of: set[str] = set()  # kinds of obstacle
        self._is_drawn = False
        self._is_mid_line = False
        self._started_at = time.monotonic()
        self._drawn_at = 0.0
        self._shown = ""  # the bag of the bar
        self._done_before = 0

    def write(self, data: bytes, *, stderr: bool = False, flush: bool = False) -> None:
        if not data:
            return
        if stderr or self.stdout_is_terminal:
            self.erase_bar()
            self._is_mid_line = not data.endswith(b"\n")
        if stderr:
            sys.stdout.buffer.flush()
            sys.stderr.buffer.write(data)
            sys.stderr.buffer.flush()
        else:
            sys.stdout.buffer.write(data)
            if flush:
                sys.stdout.buffer.flush()

    def say(self, text: str) -> None:
        line = "\n" * self._is_mid_line + _message(text) + "\n"
        self.write(line.encode(sys.stderr.encoding, "backslashreplace"), stderr=True)

    def progress(self, progress: bagflow.Progress) -> None:
        """Flush what has been written, warn of each kind of obstacle once, and redraw the bar."""
        sys.stdout.buffer.flush()
        for obstacle in progress.obstacles:
            # Each failing agent is named, and overdue tasks once more whenever the time so far has doubled.
            age = int(time.monotonic() - self._started_at + 64).bit_length()
            key = {"failing": obstacle.message, "overdue": f"overdue {age}"}.get(obstacle.kind, obstacle.kind)
            if key not in self._warned_of:
                self._warned_of.add(key)
                advice = f"; {obstacle.advice}" * (obstacle.kind in ("grantor", "home"))
                self.say(f"warning: {obstacle.message}{advice}")
        status = progress.status
        if progress.earlier and status.blocked == status.pending and not status.succeeded:
            status = progress.earlier
        if self._shown != status.bag:
            self._shown, self._started_at = status.bag, time.monotonic() if self._shown else self._started_at
            self._done_before = status.total - status.pending
        if status is progress.status:
            self._done_before = max(self._done_before, progress.reused)
        is_due = not self._is_drawn or time.monotonic() - self._drawn_at >= _REDRAW_S
        if self._has_bar and is_due and not self._is_mid_line:
            self._draw(status, is_step=bool(progress.status.after))

    def erase_bar(self) -> None:
        if self._is_drawn:
            sys.stderr.buffer.write(_CLEAR_LINE)
            sys.stderr.buffer.flush()
            self._is_drawn = False

    def _draw(self, status: bagflow.Status, *, is_step: bool) -> None:
        from tqdm import tqdm

        self._drawn_at = time.monotonic()
        unsuccessful = status.total - status.pending - status.succeeded
        counts = {"did not succeed": unsuccessful, "blocked": status.blocked}
        bar = tqdm.format_meter(
            status.total - status.pending,
            status.total,
            self._drawn_at - self._started_at,
            ncols=(os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1,
            ascii=sys.stderr.encoding != "utf-8",
            unit="task",
            bar_format=None if status.eta_s is None else _BAR % tqdm.format_interval(status.eta_s),
            prefix=excerpt(status.name or status.bag, _NAME_CHARACTERS) if is_step else "",
            postfix=", ".join(f"{count:,} {what}" for what, count in counts.items() if count) or None,
            initial=self._done_before,
        )
        sys.stderr.buffer.write(_CLEAR_LINE + bar.encode())
        sys.stderr.buffer.flush()
        self._is_drawn = True
