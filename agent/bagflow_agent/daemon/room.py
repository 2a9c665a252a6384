"""Tells a task that failed for lack of room in this agent's state directory from one that failed by itself."""

import errno
import math
import os
import tempfile
import time
from pathlib import Path

from bagflow_agent.effects import Ran
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, Result

# A failed task's own files are gone by the time of the check, so a disk counts as full before its last byte.
MIN_FREE_BYTES = 64 * MIB
_PROBE_BYTES = 64 * KIB  # a quota shows only in a write
_PROBE_GAP_S = 1.0
_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT)]


class RoomWatch:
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
        failed = [result for result in news.results if result.state == TASK_STATE_FAILED]
        if not failed and not news.unfit:
            return
        named = [result for result in failed if _names_no_room(result)]
        if named or any(text in news.unfit for text in _NO_ROOM) or not self._takes_writes():
            news.is_disk_full = self._is_full()
        if news.is_disk_full:
            self._was_full = True
            news.lacked_room = [result.task for result in (named if self._is_writable else failed)]
        else:
            news.lacked_room = [result.task for result in named if str(self._directory) in result.error]
        if news.is_disk_full or news.lacked_room:
            news.unfit, news.may_wait = self._complaint(), True

    def _complaint(self) -> str:
        return f"has too little room in its state directory {self._directory}; free some there"

    def _is_full(self) -> bool:
        try:
            disk = os.statvfs(self._directory)
        except OSError:
            return False
        is_low = disk.f_bavail * disk.f_frsize < min(MIN_FREE_BYTES, disk.f_blocks * disk.f_frsize / 2)
        return not self._takes_writes() or is_low

    def _takes_writes(self) -> bool:
        if self._probed_at + _PROBE_GAP_S <= time.monotonic():
            self._probed_at, self._is_writable = time.monotonic(), True
            try:
                with tempfile.TemporaryFile(dir=self._directory) as file:
                    file.write(os.urandom(_PROBE_BYTES))
            except OSError as error:
                self._is_writable = error.errno not in (errno.ENOSPC, errno.EDQUOT)
        return self._is_writable


def _names_no_room(result: Result) -> bool:
    """In the agent's own words, or in those of a program that wrote in a private directory or a mirror."""
    return any(text in result.error or text.encode() in result.stderr.inline for text in _NO_ROOM)
