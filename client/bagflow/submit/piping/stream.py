"""The client's end of a streamed bag, whose blocks and output no ledger holds.

An agent asks for a task's block when the task is about to start, and sends its output before it reports the result.
So the client has all that the death of any agent could cost, and nothing stays on a disk once it has been printed.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pyroaring import BitMap

from bagflow.errors import StorageError
from bagflow.submit.piping.spool import Piece, Spool
from bagflow_common.streaming import MAX_STREAMED_INLINE_BYTES, PIECE_BYTES, count_pieces
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import TASK_STATE_SUCCEEDED, Blob, Result, Task
from bagflow_proto.v1.home_pb2 import StreamQuestion

# The mesh keeps the blocks of failed tasks for a retry until they add up to this. Under `grep`, most tasks fail.
_KEPT_BYTES = 256 * MIB


@dataclass(slots=True)
class _Output:
    """One stream of one run of a task."""

    attempt: int
    pieces: dict[int, Piece] = field(default_factory=dict)


class BlockStream:
    """Holds each block until its task has finished, and each output until it has been passed on."""

    def __init__(self, *, may_be_retried: bool) -> None:
        self._spool = Spool()
        self._blocks: dict[int, list[Piece]] = {}
        self._outputs: dict[int, dict[bytes, _Output]] = {}  # by task and digest
        self._done = BitMap()  # the tasks whose success has been passed on
        self._room_to_keep_bytes = _KEPT_BYTES * may_be_retried

    def lend(self, task: Task, block: bytes) -> None:
        """Make the block the task's standard input. It blocks, and raises StorageError."""
        if len(block) <= MAX_STREAMED_INLINE_BYTES:
            task.stdin.inline = block
            return
        view = memoryview(block)
        self._blocks[task.number] = [
            self._spool.put(view[offset : offset + PIECE_BYTES]) for offset in range(0, len(block), PIECE_BYTES)
        ]
        task.stdin.with_client.size_bytes = len(block)
        if len(block) <= self._room_to_keep_bytes:
            task.keeps_stdin, task.stdin.with_client.digest = True, hashlib.sha256(block).digest()

    def answer(self, packed: bytes) -> bytes:
        """Raises LookupError and StorageError."""
        question = StreamQuestion.FromString(packed)
        if not question.output:
            return self._spool.get(self._blocks[question.task][question.piece])
        if question.task not in self._done:
            output = self._outputs.setdefault(question.task, {}).setdefault(question.output, _Output(question.attempt))
            if question.piece not in output.pieces:  # an agent repeats what goes unanswered
                output.pieces[question.piece] = self._spool.put(question.data)
        return b""

    def finished(self, tasks: Iterable[int], results: Iterable[Result]) -> None:
        for task in tasks:
            self._spool.free(self._blocks.pop(task, ()))
        self._room_to_keep_bytes -= sum(result.stdin.size_bytes for result in results)

    def output(self, task: int, blob: Blob) -> Iterator[bytes]:
        pieces = self._outputs.get(task, {}).get(blob.digest, _Output(0)).pieces
        if len(pieces) != count_pieces(blob.size_bytes):
            raise StorageError(f"the output of task {task} did not arrive whole")
        return (self._spool.get(pieces[piece]) for piece in range(len(pieces)))

    def passed_on(self, result: Result) -> None:
        """After a failure, another run of the same attempt may yet report a success."""
        outputs = self._outputs.pop(result.task, {})
        if has_succeeded := result.state == TASK_STATE_SUCCEEDED:
            self._done.add(result.task)
        named = result.stdout.with_client.digest, result.stderr.with_client.digest
        for digest, output in outputs.items():
            if has_succeeded or digest in named or output.attempt < result.attempt:
                self._spool.free(output.pieces.values())
            else:
                self._outputs.setdefault(result.task, {})[digest] = output

    def close(self) -> None:
        self._spool.close()
