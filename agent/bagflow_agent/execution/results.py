"""From how a process ended to a task's result."""

import asyncio
from pathlib import Path

from bagflow_agent.execution.launching.messages import JobOutcome, timeout_error
from bagflow_agent.storage.blobs import BlobStore
from bagflow_proto import limits
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Data, Result

__all__ = ["discard_output", "fail", "failure", "timeout_error", "to_data", "to_result"]


def failure(number: int, error: str) -> Result:
    return Result(task=number, state=TASK_STATE_FAILED, error=error)


def fail(result: Result, error: str) -> None:
    """Fail a result; one that has failed already keeps its first cause."""
    if result.state != TASK_STATE_FAILED or not result.error:
        result.error = error
    result.state = TASK_STATE_FAILED


async def to_data(blobs: BlobStore, content: bytes | str, inline_bytes: int = limits.MAX_INLINE_BYTES) -> Data:
    """`content` is the bytes, or the path of a file that is taken away. Raises OSError."""
    if isinstance(content, str):
        return Data(blob=await asyncio.to_thread(blobs.adopt, Path(content)))
    if len(content) > inline_bytes:
        return Data(blob=await asyncio.to_thread(blobs.put, content))
    return Data(inline=content)


async def to_result(number: int, outcome: JobOutcome, blobs: BlobStore, ranks: int = 1) -> Result:
    """The ranks of a task share what it may carry inline."""
    inline_bytes = limits.MAX_INLINE_BYTES // ranks
    result = Result(
        task=number,
        state=TASK_STATE_SUCCEEDED if outcome.exit_code == 0 else TASK_STATE_FAILED,
        exit_code=outcome.exit_code,
        signal=outcome.signal,
        error=outcome.error,
        started_unix_s=outcome.started_unix_s,
        seconds=outcome.seconds,
        max_rss_bytes=outcome.max_rss_bytes,
    )
    if outcome.memory_bytes:
        result.memory_bytes = outcome.memory_bytes
    try:
        if outcome.stdout:
            result.stdout.CopyFrom(await to_data(blobs, outcome.stdout, inline_bytes))
        if outcome.stderr:
            result.stderr.CopyFrom(await to_data(blobs, outcome.stderr, inline_bytes))
    except OSError as error:
        fail(result, f"cannot keep its output in {blobs.root}: {error.strerror}")
        await discard_output(outcome)
    return result


async def discard_output(outcome: JobOutcome) -> None:
    for content in (outcome.stdout, outcome.stderr):
        if isinstance(content, str):
            await asyncio.to_thread(Path(content).unlink, missing_ok=True)
