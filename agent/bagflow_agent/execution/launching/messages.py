"""What an agent and its shepherds say to each other.

Both ends run the same interpreter, so messages are marshalled tuples, each after its length.
"""

import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

_LENGTH_BYTES = 4

# To a shepherd: (SETUP, *ShepherdSetup), (RUN, *JobBatch), (STOP,), (PEEK, *Peek) and (LEASE, until).
# From it: (its pid, the inodes of its output pipes), each BatchProgress, and (OUTPUT, *PartialOutput).
SETUP, RUN, STOP, PEEK, LEASE = range(5)
OUTPUT = "output"


class PipelineWatch(NamedTuple):
    """How far bash follows a line's pipelines. Each step costs time, so a line gets only what it needs."""

    at_exit: bool
    in_subshells: bool
    at_subshell_exit: bool
    tests_status: bool  # the line may have foreseen that a pipeline fails for want of a program


Redirection = tuple[int, bytes, int]  # a descriptor, then a path and open's flags, or no path and the one to copy


class ParsedLine(NamedTuple):
    """What is known of the shell line that a job runs."""

    plain: list[bytes]  # a program and its arguments, if the shell would do no more than start it
    watch: tuple[bool, ...] | None  # a PipelineWatch
    redirections: Sequence[Redirection] = ()  # of the plain program


Job = tuple[list[bytes], dict[bytes, bytes], tuple[Any, ...] | None]  # argv, more environment, and its ParsedLine


class ShepherdSetup(NamedTuple):
    """What the following batches share."""

    environment: dict[bytes, bytes]
    max_inline_bytes: int
    max_output_bytes: int
    linger_s: float  # for what a task leaves running, if that is idle or the task has failed
    patience_s: float  # if it is neither idle nor busy, and the task has no time limit
    # The program that a shell line begins with, if it is plain to see.
    first_word: bytes = b""
    umask: int | None = None  # None keeps the agent's


class JobBatch(NamedTuple):
    """Jobs that a shepherd runs one after another."""

    jobs: list[Job]
    directory: bytes
    timeout_s: float = 0.0  # for each job; 0 means none
    budget_s: float = 0.0  # start no further job after this long
    end_mark: bytes = b""  # a path to look up after each job, for a mirror to see; if that fails, start no more
    stdins: Sequence[bytes | str] = ()  # none, or for each job the bytes or the path of a file


class JobOutcome(NamedTuple):
    """How a job ended. One that its shepherd had to end has an error, and no exit code or signal."""

    exit_code: int | None = None
    signal: int | None = None
    error: str = ""
    started_unix_s: float | None = None
    seconds: float | None = None
    max_rss_bytes: int | None = None
    stdout: bytes | str = b""  # the bytes, or the path of a file that the agent must take away
    stderr: bytes | str = b""
    bad_program: bool = False  # the program could not be started, whatever its arguments
    bad_directory: bool = False
    stopped: bool = False  # by STOP
    signalled: bool = False  # the shepherd or a part of the job got a signal, as when a batch system ends a job
    forfeit: bool = False  # it was killed while paused without a lease, and counts as stopped
    memory_bytes: int = 0  # as in a Result


class BatchProgress(NamedTuple):
    """News of a batch. Jobs beyond the first `started` never start."""

    outcomes: list[tuple[Any, ...]]  # the next ones, in order
    started: int
    ended: bool


class Peek(NamedTuple):
    """Asks what a job has printed so far."""

    job: int  # its position in the batch
    stderr: bool
    offset: int


class PartialOutput(NamedTuple):
    """The answer to a peek."""

    started_unix_s: float | None = None  # None unless that job is running
    data: bytes = b""


def encode(message: tuple[Any, ...]) -> bytes:
    body = marshal.dumps(tuple(message))
    return len(body).to_bytes(_LENGTH_BYTES) + body


class Decoder:
    """Splits a stream of bytes into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Any, ...]]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= (end := _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES])):
            messages.append(marshal.loads(buffer[_LENGTH_BYTES:end]))
            del buffer[:end]
        return messages


def timeout_error(timeout_s: float) -> str:
    return f"timed out after {timeout_s:g}s"
