"""Keeps the reading of a `run --pipe` only a little ahead of its tasks, so that the producer has to wait."""

import asyncio
import contextlib
import threading
from collections.abc import Iterable

from bagflow.errors import Error
from bagflow.transport.remote import list_peers
from bagflow.transport.session import Session
from bagflow_proto.limits import MIB

# Each slot has a block to run and one to start next, however large they are.
_BLOCKS_PER_SLOT = 2
# Smaller blocks end sooner than news of them travels, so more are let out, within both of these.
_BYTES_PER_SLOT, _SMALL_BLOCKS_PER_SLOT = 8 * MIB, 256
# With `-k`, output waits behind a slow task. Past this much, so does the input.
_WAITING_OUTPUT_BYTES = 256 * MIB
_COUNT_SLOTS_EVERY_S = 3.0


class Closed(Exception):
    """The run has ended."""


class Throttle:
    """The thread that reads blocks waits here, and the event loop says what has become of their tasks."""

    def __init__(self, *, is_engaged: bool) -> None:
        self.has_input_ended = False
        self._changed = threading.Condition()
        self._unfinished: dict[int, int] = {}  # the size of each task's block
        self._unfinished_bytes = 0
        self._unprinted: dict[int, int] = {}  # the size of each finished task's output
        self._unprinted_bytes = 0
        self._slots = 1
        self._is_engaged = is_engaged
        self._is_held = self._is_closed = False

    def admit(self, task: int, size_bytes: int) -> None:
        """Blocks until the task may be sent. Raises Closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._has_room(size_bytes))
            if self._is_closed:
                raise Closed
            self._unfinished[task] = size_bytes
            self._unfinished_bytes += size_bytes

    def await_all(self) -> None:
        """After the last block: blocks until every task has finished. Raises Closed."""
        with self._changed:
            self.has_input_ended = True
            self._changed.wait_for(lambda: self._is_closed or not self._unfinished)
            if self._is_closed:
                raise Closed

    def engage(self) -> None:
        self._is_engaged = True

    def unfinished(self) -> list[int]:
        with self._changed:
            return list(self._unfinished)

    def finished(self, tasks: Iterable[int], *, is_halted: bool) -> None:
        with self._changed:
            self._is_held = is_halted
            self._unfinished_bytes -= sum(self._unfinished.pop(task, 0) for task in tasks)
            self._changed.notify()

    def output_waits(self, task: int, size_bytes: int) -> None:
        """Call it with 0 once the output has been passed on."""
        with self._changed:
            self._unprinted_bytes += size_bytes - self._unprinted.pop(task, 0)
            if size_bytes:
                self._unprinted[task] = size_bytes
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    async def follow_slots(self, session: Session) -> None:
        while True:
            with contextlib.suppress(Error):
                slots = sum(peer.agent.slots for peer in await list_peers(session))
                with self._changed:
                    self._slots = max(1, slots)
                    self._changed.notify()
            await asyncio.sleep(_COUNT_SLOTS_EVERY_S)

    def _has_room(self, size_bytes: int) -> bool:
        if not self._is_engaged:
            return True
        count, slots = len(self._unfinished), self._slots
        is_backed_up = self._unprinted_bytes > _WAITING_OUTPUT_BYTES and len(self._unprinted) > _BLOCKS_PER_SLOT * slots
        if self._is_held or is_backed_up:
            return False
        is_small = self._unfinished_bytes + size_bytes <= _BYTES_PER_SLOT * slots
        return count < (_SMALL_BLOCKS_PER_SLOT if is_small else _BLOCKS_PER_SLOT) * slots
