"""`--line-buffer`: whole lines of the running tasks, and each byte once although a task may start again."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncGenerator, Callable

from pyroaring import BitMap

from bagflow.transport.remote import RemoteBag
from bagflow_common.tasksets import unpack
from bagflow_proto.limits import KIB, MIB
from bagflow_proto.v1.client_pb2 import FindTask

_PAUSE_S = 0.05
# A look asks every agent, so looking takes at most this share of the time.
_LOOKING_SHARE = 0.2
_READS_AT_ONCE = 16
# After an answer of this size, the next look follows at once.
_BUSY_BYTES = 32 * KIB
# A longer line waits until its task has ended.
_MAX_LINE_BYTES = 4 * MIB


class ShownOutput:
    """What has been shown of one stream of a task. A new reading of the stream is checked against that."""

    def __init__(self) -> None:
        self.offset = 0  # of the present reading
        self.start: tuple[str, float] | None = None  # the run of the task that is being read
        self.partial_line = b""
        self._shown_bytes = 0
        self._shown = hashlib.sha256()
        self._reread = hashlib.sha256()

    @property
    def is_behind(self) -> bool:
        return self.offset < self._shown_bytes

    def read_again(self) -> None:
        self.offset, self.partial_line, self._reread = 0, b"", hashlib.sha256()

    def forget(self) -> None:
        self._shown_bytes, self._shown = 0, hashlib.sha256()
        self.read_again()

    def new_part(self, data: bytes) -> bytes | None:
        """Takes the reading's next bytes. None if it does not begin with what was shown."""
        old_bytes = max(0, self._shown_bytes - self.offset)
        self.offset += len(data)
        if old_bytes:
            self._reread.update(data[:old_bytes])
            if not self.is_behind and self._reread.digest() != self._shown.digest():
                return None
        return data[old_bytes:]

    def whole_lines(self, data: bytes, ends: tuple[bytes, ...]) -> bytes:
        """Takes a new part, and returns the lines that it completes, which count as shown."""
        if not (end := max(map(data.rfind, ends)) + 1):
            self.partial_line += data
            return b""
        lines, self.partial_line = self.partial_line + data[:end], data[end:]
        self._shown_bytes += len(lines)
        self._shown.update(lines)
        return lines


class LiveLines:
    """Looks at the running tasks again and again. `show` takes a task, whether it is standard error, and lines."""

    def __init__(
        self,
        show: Callable[[int, bool, bytes], None],
        is_wanted: Callable[[int], bool],
        turn: asyncio.Lock,
        tell: Callable[[str], None],
        line_ends: tuple[bytes, ...],
    ) -> None:
        self._show = show
        self._is_wanted = is_wanted
        self._turn = turn  # to write
        self._tell = tell
        self._line_ends = line_ends
        self._streams: dict[tuple[int, bool], ShownOutput] = {}
        self._ended = BitMap()
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def follow(self, bag: RemoteBag) -> None:
        while True:
            began_at = time.monotonic()
            running = BitMap.union(BitMap(), *(unpack(share.running_tasks) for share in (await bag.status()).shares))
            tasks = [task for task in running - self._ended if self._is_wanted(task)]
            has_more = await asyncio.gather(*(self._read(bag, task, it) for task in tasks for it in (False, True)))
            if not any(has_more):
                await asyncio.sleep(max(_PAUSE_S, min(1.0, (time.monotonic() - began_at) / _LOOKING_SHARE)))

    def end(self, task: int) -> None:
        """Call it with the turn to write, before `rest`."""
        self._ended.add(task)

    async def rest(
        self, task: int, is_stderr: bool, chunks: Callable[[], AsyncGenerator[bytes, None]]
    ) -> AsyncGenerator[bytes, None]:
        """What a finished task's output adds to the lines that were shown, or all of it if it differs from them."""
        if (shown := self._streams.pop((task, is_stderr), None)) is not None:
            shown.read_again()
            async with contextlib.aclosing(chunks()) as reading:
                async for chunk in reading:
                    if (new := shown.new_part(chunk)) is None:
                        break
                    yield new
                else:
                    if not shown.is_behind:
                        return
            self._tell_of_restart(task)
        async for chunk in chunks():
            yield chunk

    async def _read(self, bag: RemoteBag, task: int, is_stderr: bool) -> bool:
        """Returns whether more may be waiting."""
        shown = self._streams.get((task, is_stderr)) or ShownOutput()
        if len(shown.partial_line) > _MAX_LINE_BYTES:
            return False
        stream = FindTask.STREAM_STDERR if is_stderr else FindTask.STREAM_STDOUT
        async with self._reads:
            sighting = (await bag.ask(find_task=FindTask(task=task, stream=stream, offset=shown.offset))).sighting
        async with self._turn:
            if task in self._ended or not sighting.HasField("started_unix_s"):
                return False
            start, shown.start = shown.start, (sighting.agent, sighting.started_unix_s)
            if shown.offset and start != shown.start:
                shown.read_again()
                return True
            if sighting.data:
                self._streams[task, is_stderr] = shown
                if (new := shown.new_part(sighting.data)) is None:
                    self._tell_of_restart(task)
                    shown.forget()
                elif lines := shown.whole_lines(new, self._line_ends):
                    self._show(task, is_stderr, lines)
        return len(sighting.data) > _BUSY_BYTES

    def _tell_of_restart(self, task: int) -> None:
        self._tell(f"task {task} started again and printed something else, so its output follows from the beginning")
