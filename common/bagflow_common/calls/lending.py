"""Lets a call lend its cores while it waits for calls of its own, which may need those very cores."""

import contextlib
import os
import socket
import threading

WAITING, WORKING = b"+", b"-"

# Only a worker has it. It is the datagram socket that `frames` describes.
channel: socket.socket | None = None

_lock = threading.Lock()
_waiters: set[object] = set()
os.register_at_fork(after_in_child=_waiters.clear)


def set_waiting(waiter: object, is_waiting: bool) -> None:
    """The agent is told when the first waiter begins and when the last one ends."""
    with _lock:
        was_waiting = bool(_waiters)
        (_waiters.add if is_waiting else _waiters.discard)(waiter)
        if channel and was_waiting != bool(_waiters):
            with contextlib.suppress(OSError):  # the agent has gone, and the worker is about to follow
                channel.send(WAITING if _waiters else WORKING)
