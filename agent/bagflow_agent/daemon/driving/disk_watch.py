"""Tells a task that failed for lack of room in this agent's state directory from one that failed by itself."""

import math
import os
import tempfile
import time
from pathlib import Path

from bagflow_agent.core.effects import Ran
from bagflow_agent.execution.workspace import NO_ROOM
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Result

# A failed task's own files are gone by the time of the check, so a disk counts as full before its last byte.
MIN_FREE_BYTES = 64 * MIB
_EXHAUSTED_BYTES = 256 * KIB
_PROBE_BYTES = 64 * KIB  # a quota shows only in a write
_PROBE_GAP_S = 1.0
_NO_ROOM_TEXTS = [os.strerror(number) for number in NO_ROOM]


class DiskWatch:
    """Blames failures on the state directory's disk while that is full, and holds back new runs meanwhile."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._was_full = False
        self._probed_at = -math.inf
        self._is_writable = True

    def refusal(self) -> str:
        """Why nothing may start yet. Once the disk was found full, no task's work is wasted on trying it again."""
        self._was_full = self._was_full and self._is_full()
        return self._complaint() if self._was_full else ""

    def review(self, news: Ran) -> None:
        """Mark the failures that are this agent's fault."""
        self._doubt_successes(news)
        failed = [result for result in news.results if result.state == TASK_STATE_FAILED]
        if not failed and not news.unfit:
            return
        named = [result for result in failed if _names_no_room(result)]
        if named or any(text in news.unfit for text in _NO_ROOM_TEXTS) or not self._takes_writes():
            news.is_disk_full = self._is_full()
        if news.is_disk_full:
            self._was_full = True
            news.lacked_room = [result.task for result in (named if self._is_writable else failed)]
        else:
            news.lacked_room = [result.task for result in named if str(self._directory) in result.error]
        if news.is_disk_full or news.lacked_room:
            news.unfit, news.may_wait = self._complaint(), True

    def _doubt_successes(self, news: Ran) -> None:
        """A script without `set -e` ends well even if its files, which lie in this directory, were cut short."""
        made = [result for result in news.results if result.files or result.changes]
        is_exhausted = bool(made) and self._free_bytes()[0] < _EXHAUSTED_BYTES
        for result in made:
            if result.state == TASK_STATE_SUCCEEDED and (is_exhausted or _names_no_room(result)):
                result.state = TASK_STATE_FAILED
                result.error = f"its files in {self._directory} may be cut short: {_NO_ROOM_TEXTS[0]}"
                del result.files[:]

    def _complaint(self) -> str:
        return f"has too little room in its state directory {self._directory}; free some there"

    def _is_full(self) -> bool:
        free_bytes, total_bytes = self._free_bytes()
        return not self._takes_writes() or free_bytes < min(MIN_FREE_BYTES, total_bytes / 2)

    def _free_bytes(self) -> tuple[float, float]:
        """The free bytes and the disk's size. Some file systems tell neither."""
        try:
            disk = os.statvfs(self._directory)
        except OSError:
            return math.inf, 0
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf, disk.f_blocks * disk.f_frsize

    def _takes_writes(self) -> bool:
        if self._probed_at + _PROBE_GAP_S <= time.monotonic():
            self._probed_at, self._is_writable = time.monotonic(), True
            try:
                with tempfile.TemporaryFile(dir=self._directory) as file:
                    file.write(os.urandom(_PROBE_BYTES))
            except OSError as error:
                self._is_writable = error.errno not in NO_ROOM
        return self._is_writable


def _names_no_room(result: Result) -> bool:
    """Whether the agent's error or the task's standard error mentions a full disk."""
    return any(text in result.error or text.encode() in result.stderr.inline for text in _NO_ROOM_TEXTS)
