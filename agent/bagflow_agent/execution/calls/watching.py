"""Reads what a call has printed so far, and sends it to the client while the call runs."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from bagflow_agent.execution.mirror.home import Withheld
from bagflow_common.calls import frames
from bagflow_common.calls.client_link import ClientLink
from bagflow_proto.limits import KIB

PART_BYTES = 64 * KIB
_PAUSE_S = 0.2
# The client hears of a call that has run so long even if it is silent. Should this agent die,
# the client will then not take the call for one that has never started.
_TELL_OF_START_S = 2.0


def read_printed(folder: Path, stream: str, offset: int) -> bytes:
    """A part that does not reach the end stops at a line's end, so that the lines of several calls stay whole."""
    try:
        with open(folder / stream, "rb", buffering=0) as spool:
            data = os.pread(spool.fileno(), PART_BYTES, offset)
    except OSError:  # the worker is starting or has ended
        return b""
    return data[: data.rfind(b"\n") + 1] or data if len(data) == PART_BYTES else data


async def forward_output(client: ClientLink, task: int, read: Callable[[str, int], bytes]) -> None:
    """Goes on until it is cancelled. It waits for each part to be shown, so a slow client is never flooded."""
    stdout_offset = stderr_offset = 0
    tell_at = time.monotonic() + _TELL_OF_START_S
    with contextlib.suppress(Withheld):  # the whole output comes with the result anyway
        while True:
            # In this order, all that was printed before a log record is sent with the record or before it.
            stderr = read(frames.STDERR, stderr_offset)
            stdout = read(frames.STDOUT, stdout_offset)
            if stdout or stderr or tell_at < time.monotonic():
                tell_at = float("inf")
                await client.show_output(task, stdout_offset, stdout, stderr_offset, stderr)
                stdout_offset += len(stdout)
                stderr_offset += len(stderr)
            if len(stdout) + len(stderr) < PART_BYTES // 2:
                await asyncio.sleep(_PAUSE_S)
