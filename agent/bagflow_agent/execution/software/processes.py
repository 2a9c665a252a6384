"""Runs a program that prepares a bag's software under a shepherd, so that nothing of it outlives the agent."""

import asyncio
import contextlib
import os
import signal
from typing import NamedTuple

from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.launching.messages import JobOutcome
from bagflow_agent.execution.results import discard_output

_SHOWN_BYTES = 600  # of each stream; the reason for a pause travels in every status
_READ_BYTES = 65536


class Ending(NamedTuple):
    """How such a program ended."""

    failure: str  # what it did, with the end of its output; empty if it succeeded
    reply: bytes  # what it wrote to descriptor 3


async def run_to_end(
    launcher: Launcher,
    argv: list[bytes],
    environment: dict[bytes, bytes],
    directory: bytes,
    request: bytes = b"",
    umask: int | None = None,
) -> Ending:
    """The program can read `request` from descriptor 3. Raises ShepherdLost."""
    loop, reply = asyncio.get_running_loop(), bytearray()
    child = await launcher.spawn(argv, environment, directory, umask)
    with child.socket as channel:
        channel.setblocking(False)
        try:
            with contextlib.suppress(ConnectionError):  # the outcome says why
                await loop.sock_sendall(channel, request)
                while data := await loop.sock_recv(channel, _READ_BYTES):
                    reply += data
            outcome = await asyncio.shield(child.ended)
        except asyncio.CancelledError:
            child.stop()
            raise
    failure = "" if outcome.exit_code == 0 else await asyncio.to_thread(_failure_of, outcome)
    await discard_output(outcome)
    return Ending(failure, bytes(reply))


def _failure_of(outcome: JobOutcome) -> str:
    if outcome.signal:
        how = f"was killed by signal {outcome.signal} ({signal.strsignal(outcome.signal)})"
    else:
        how = f"failed: {outcome.error}" if outcome.error else f"exited with status {outcome.exit_code}"
    printed = " ".join(b" ".join(map(_tail, (outcome.stdout, outcome.stderr))).decode(errors="replace").split())
    return f"{how}, and printed: {printed}" if printed else how


def _tail(content: bytes | str) -> bytes:
    """`content` is the bytes, or a file's path."""
    if isinstance(content, bytes):
        return content[-_SHOWN_BYTES:]
    with open(content, "rb") as file:
        file.seek(max(0, os.path.getsize(content) - _SHOWN_BYTES))
        return file.read()
