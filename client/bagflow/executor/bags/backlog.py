"""One bag's unfinished calls, which the user's threads and the loop's thread share."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from bagflow.executor.calls import Call
from bagflow.executor.jobs import BrokenExecutor, Jobs
from bagflow_proto.limits import BATCH_BYTES, MIB

# The window holds a few calls for every slot, and about as many more as finished in the last
# half second, which covers a round trip to the other side of the world.
_BASE_WINDOW = 64
_WINDOW_PER_SLOT = 8
_RECENT_S = 0.5
_MAX_RECENT = 8192
_MAX_BATCH_CALLS = 2048
_MAX_UNSTORED_BYTES = 64 * MIB  # past this `map` waits; `submit` never does


class CallSource(Protocol):
    """A thread that goes on adding calls, as that of a `map` does."""

    thread: threading.Thread

    def stop(self) -> None: ...


class Backlog:
    """The calls that are unsent, and those that await results."""

    def __init__(self, changed: threading.Condition, jobs: Jobs) -> None:
        self.changed = changed  # of all the Executor's bags; it also announces results and room
        self.is_closing = False
        self.was_cut_short = False
        self._sender_will_look = False
        self.feeder_threads: list[threading.Thread] = []
        self._jobs, self._wake = jobs, jobs.wake
        self._unsent: deque[tuple[Call, int]] = deque()
        self._unstored_bytes = 0
        self._feeders: list[CallSource] = []
        # Only the sender changes these.
        self.sent: dict[int, Call] = {}
        self.taken = 0  # from the unsent calls, for whatever reason
        self.followers = 0  # the sent calls that wait on the mesh for their parents, and so are outside the window
        self.window = _BASE_WINDOW
        self.finished_at = -math.inf
        self._recent = 0.0

    @property
    def failure(self) -> BrokenExecutor | None:
        return self._jobs.failure

    @property
    def is_full(self) -> bool:
        return (
            len(self._unsent) + len(self.sent) - self.followers >= self.window
            or self._unstored_bytes >= _MAX_UNSTORED_BYTES
        )

    @property
    def room(self) -> int:
        return max(0, self.window - len(self.sent) + self.followers)

    @property
    def added(self) -> int:
        return self.taken + len(self._unsent)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_over(self) -> bool:
        return self.is_closing and not (self._unsent or self.sent or self._feeders)

    def check_open(self) -> None:
        if failure := self._jobs.failure:
            raise BrokenExecutor(*failure.args)
        if self.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def add(self, call: Call) -> None:
        """The caller holds `changed`."""
        size_bytes = len(call.payload)
        for blob in call.blobs:
            size_bytes += blob.size_bytes if blob.data else 0
        self._unsent.append((call, size_bytes))
        self._unstored_bytes += size_bytes
        if not self._sender_will_look and len(self.sent) - self.followers < self.window:
            self._sender_will_look = True
            self._wake()

    def note_look(self) -> None:
        """The sender has sent what it could. If calls are left, it looks again when an append or a call ends."""
        self._sender_will_look = bool(self._unsent) and self.room > 0

    def count_followers(self, change: int) -> None:
        self.followers += change

    def add_feeder(self, feeder: CallSource) -> None:
        with self.changed:
            self.check_open()
            feeder.thread.start()
            self._feeders.append(feeder)
            self.feeder_threads = [*filter(threading.Thread.is_alive, self.feeder_threads), feeder.thread]

    def remove_feeder(self, feeder: CallSource) -> None:
        with self.changed:
            self._feeders = [other for other in self._feeders if other is not feeder]
            self.changed.notify_all()
        self._wake()

    def announce(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def refuse_calls(self) -> None:
        self.is_closing = True

    def close(self) -> None:
        """Refuse further calls, except those that feeders have yet to add."""
        self.is_closing = True
        self.announce()
        self._wake()

    def close_and_empty(self, spare_first: bool = False) -> list[Call]:
        """Returns the unsent calls, claimed."""
        with self.changed:
            self.is_closing = True
            for feeder in self._feeders:
                feeder.stop()
            spared = self._unsent[0][0] if spare_first and self._unsent else None
            return self.take_unsent(lambda call: call is not spared)

    def end(self) -> list[Call]:
        """Returns the unfinished calls, claimed."""
        self.was_cut_short = bool(self.sent)
        unfinished = [*self.close_and_empty(), *self.sent.values()]
        self.sent.clear()
        return unfinished

    def take_unsent(self, is_unwanted: Callable[[Call], bool]) -> list[Call]:
        with self.changed:
            taken = [(call, size_bytes) for call, size_bytes in self._unsent if is_unwanted(call)]
            self._unsent = deque(entry for entry in self._unsent if not is_unwanted(entry[0]))
            self.taken += len(taken)
            self._unstored_bytes -= sum(size_bytes for _, size_bytes in taken)
        return [call for call, _ in taken if call.claim()]

    def take_batch(self, most: int) -> tuple[list[Call], int]:
        """The caller holds `changed`, and later passes the returned size to `stored`."""
        room = min(most, _MAX_BATCH_CALLS)
        calls: list[Call] = []
        batch_bytes, added = 0, self.added
        while self._unsent and len(calls) < room and batch_bytes < BATCH_BYTES:
            call, size_bytes = self._unsent.popleft()
            batch_bytes += size_bytes
            if call.claim():
                calls.append(call)
        self.taken = added - len(self._unsent)
        return calls, batch_bytes

    def stored(self, size_bytes: int) -> None:
        with self.changed:
            if self._unstored_bytes >= _MAX_UNSTORED_BYTES:
                self.changed.notify_all()
            self._unstored_bytes -= size_bytes

    def resize_window(self, slots: int, finished: int = 0) -> None:
        if finished:
            now = time.monotonic()
            self._recent = self._recent * math.exp((self.finished_at - now) / _RECENT_S) + finished
            self.finished_at = now
        self.window = _BASE_WINDOW + _WINDOW_PER_SLOT * slots + min(int(self._recent), _MAX_RECENT)
