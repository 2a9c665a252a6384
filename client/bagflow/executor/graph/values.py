"""Looks after the values that stay on the mesh: shows, copies and frees them, and notices when they are lost."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import tempfile
import threading
import time
from collections.abc import Sequence

from bagflow.errors import Error, NotFoundError, StorageError
from bagflow.executor.graph.downloads import Downloads
from bagflow.executor.graph.nodes import CallNode
from bagflow.executor.jobs import BrokenExecutor, Jobs
from bagflow.pickling.outcomes import load_value
from bagflow_common.background import SingleFlight
from bagflow_common.calls import values
from bagflow_common.lineage import DONE, FAILED, Lineage
from bagflow_proto.limits import MIB
from bagflow_proto.v1.bag_pb2 import Blob, Data
from bagflow_proto.v1.values_pb2 import ValueOrder

TICK_S = 5.0
# A value that cannot be computed again is given up after this long, in which its agents may come back.
MISSING_PATIENCE_S = 20.0
_FAREWELL_S = 3.0
# A script that reads one result after another would pay round trips for each, so a few small ones come ahead.
_READ_AHEAD_VALUES = 64
_READ_AHEAD_UPTO_BYTES = 2 * MIB
# For the same reason, once one result needs copies to be made, all values get theirs if they are this small in all.
_COPY_ALL_UPTO_BYTES = 64 * MIB
# A held value is copied before a descendant's result has to wait for that, if it took long to make for its size.
_COPY_AHEAD_FROM_S = 1.0
_COPY_AHEAD_BYTES_PER_S = 4 * MIB


class LargeValues:
    """The client's side of large values. `result` is for the user's threads, and the rest is for the loop's."""

    def __init__(self, lineage: Lineage[CallNode], jobs: Jobs, downloads: Downloads) -> None:
        self._lineage, self._jobs, self._downloads = lineage, jobs, downloads
        self._flights = SingleFlight()
        self._loading = threading.RLock()
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._unfreed: list[Blob] = []
        self._is_freeing = self._is_copying = self._is_ticking = False
        self._missing_since: dict[bytes, float] = {}
        self._unread: dict[CallNode, None] = {}  # those that may come ahead, oldest first
        self._read_count = 0
        self._is_exiting = False

    def result(self, node: CallNode, timeout_s: float | None) -> object:
        """The time-out applies only while the value is being computed again, since its future is done."""
        if not (self._closed.done() or (node.is_final and node.loaded)):
            self._jobs.run(self._show_in_time(node, timeout_s), self._closed)
        if node.state not in (DONE, FAILED):
            raise BrokenExecutor("its value was lost, and the Executor ended before it was computed again")
        return self.load(node)

    def load(self, node: CallNode) -> object:
        """Of a value that has been shown, or whose Executor has ended. Raises what its future should."""
        with self._loading:
            if node.error is not None:
                raise node.error
            if node.loaded is None:
                pickled, *buffers = values.split(self._content(node))
                returned, raised = load_value(pickled, node.agent, buffers)
                if raised is not None:
                    raise raised
                node.loaded, node.content = (returned,), None
            return node.loaded[0]

    def note_exit(self) -> None:
        """The script has ended, so nothing will ask for a value that it only passed on."""
        self._is_exiting = True

    def note_large(self, node: CallNode) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            self._jobs.watch(self._tick)
        if node.is_held and not node.children and _blob(node).size_bytes <= _READ_AHEAD_UPTO_BYTES:
            self._unread[node] = None
        is_dear = node.redo_s >= max(_COPY_AHEAD_FROM_S, _blob(node).size_bytes / _COPY_AHEAD_BYTES_PER_S)
        if node.is_held and is_dear:
            self._lineage.ask(node)

    def free(self, value: Data) -> None:
        self._unfreed.append(value.remote.blob)
        self._missing_since.pop(value.remote.blob.digest, None)
        if not self._is_freeing:
            self._is_freeing = True
            self._jobs.watch(self._free)

    def advance(self) -> None:
        freed = self._lineage.freed
        while freed:
            self.free(freed.pop())
        if self._lineage.wants_copies and not self._is_copying:
            self._is_copying = True
            self._jobs.watch(self._copy)

    def forget(self, node: CallNode) -> None:
        self._unread.pop(node, None)

    async def show(self, node: CallNode) -> None:
        """Until the value is here and final, or the call has failed. Raises Error."""
        self._unread.pop(node, None)
        while node.state is not FAILED:
            if node.state is DONE and node.is_large and not node.is_at_client:
                self._pin_down(node.parents)
                await self._bring(node)
                continue
            if node.state is DONE and not node.is_final:
                self._pin_down([node])
            if node.is_final:
                return
            await node.wait()

    async def look_for_losses(self) -> None:
        """An agent that has lost one value has usually lost many, so all are looked for."""
        await self._flights.join(None, lambda: self._audit(ValueOrder.KIND_FIND, list(self._lineage.stored.values())))

    def unspooled(self) -> list[CallNode]:
        """The values that a future could be asked for, and that would end with the Executor."""
        return [
            node
            for node in self._lineage.stored.values()
            if node.is_held and not (node.is_at_client or node.trouble or (self._is_exiting and node.is_used))
        ]

    async def spool(self, nodes: Sequence[CallNode]) -> None:
        if not all(await asyncio.gather(*map(self._spool, nodes))):
            await self.look_for_losses()

    async def leave(self, bags: Sequence[str]) -> None:
        """After an early end, the results that were done still come home, as long as the mesh answers."""
        if not self._is_ticking and not self._unfreed:
            return
        with contextlib.suppress(Error, TimeoutError):
            if nodes := [node for node in self.unspooled() if not (node.is_used or node.children)]:
                async with asyncio.timeout(_FAREWELL_S):
                    await self._downloads.order(ValueOrder.KIND_FIND, [_blob(nodes[0])])
                await asyncio.gather(*map(self._spool, nodes))
            async with asyncio.timeout(_FAREWELL_S):
                await self._downloads.free_all(bags)

    def close(self) -> None:
        self._closed.set_result(None)

    def _pin_down(self, nodes: Sequence[CallNode]) -> None:
        lineage, wanted_copies = self._lineage, self._lineage.wants_copies
        for node in nodes:
            lineage.ask(node)
        if lineage.wants_copies and not wanted_copies:
            sizes_bytes = itertools.accumulate(_blob(node).size_bytes for node in lineage.stored.values())
            if all(size_bytes <= _COPY_ALL_UPTO_BYTES for size_bytes in sizes_bytes):
                for node in list(lineage.stored.values()):
                    lineage.ask(node)
        if nodes:
            self._jobs.wake()

    def _content(self, node: CallNode) -> values.Memory:
        if node.content is not None:
            return node.content
        if node.spooled_at is None:
            raise node.trouble or BrokenExecutor("the Executor ended while the value was still on the mesh")
        try:
            return self._downloads.from_spool(node.spooled_at, _blob(node))
        except (values.DamagedValue, OSError) as error:
            raise StorageError(f"the value that agent {node.agent} made is damaged: {error}") from None

    async def _show_in_time(self, node: CallNode, timeout_s: float | None) -> None:
        self._read_count += node in self._unread
        showing = asyncio.create_task(self.show(node))
        if self._read_count > 1 and node in self._unread:
            self._read_ahead(node)
        try:
            while not (await asyncio.wait([showing], timeout=timeout_s))[0]:
                if node.state not in (DONE, FAILED):
                    raise TimeoutError
                timeout_s = max(timeout_s or 0.0, 0.1)
            showing.result()
        except Error:
            if not self._jobs.done.is_set():
                raise
            await asyncio.Event().wait()  # the Executor's end cancels this, once it has brought what it can
        finally:
            showing.cancel()

    def _read_ahead(self, asked_for: CallNode) -> None:
        del self._unread[asked_for]
        for node in list(itertools.islice(self._unread, _READ_AHEAD_VALUES)):
            if node.children or node.is_used or not node.is_stored:
                del self._unread[node]
            elif not node.is_at_client:
                self._jobs.watch(functools.partial(self._bring_quietly, node))

    async def _bring_quietly(self, node: CallNode) -> None:
        with contextlib.suppress(Error):  # whoever asks for it will meet that again
            await self._bring(node)

    async def _bring(self, node: CallNode) -> None:
        await self._flights.join(node, lambda: self._download(node))

    async def _download(self, node: CallNode) -> None:
        if not node.is_stored or node.is_at_client:
            return
        value, blob = node.value, _blob(node)
        try:
            content = await self._downloads.to_memory(blob)
        except (NotFoundError, values.DamagedValue) as error:
            if isinstance(error, values.DamagedValue):
                await self._downloads.order(ValueOrder.KIND_FREE, [blob])
            await self.look_for_losses()
            return
        if node.value is value:
            node.content = content
            self._lineage.arrived(node)

    async def _spool(self, node: CallNode) -> bool:
        """Returns False if the value may be lost."""
        if not node.is_stored:
            return True
        value = node.value
        try:
            offset = await self._downloads.to_spool(_blob(node))
        except NotFoundError:
            return False
        except Error as error:
            node.trouble = error
        except (OSError, values.DamagedValue) as error:
            node.trouble = StorageError(
                f"cannot keep the value in {tempfile.gettempdir()} ({error}); "
                "ask for it before the Executor ends, or set TMPDIR to a place with room"
            )
        else:
            if node.value is value:
                node.spooled_at = offset
                self._lineage.arrived(node)
        return True

    async def _free(self) -> None:
        """What is freed during one order makes up the next."""
        while blobs := self._unfreed[:]:
            await self._downloads.order(ValueOrder.KIND_FREE, blobs)
            del self._unfreed[: len(blobs)]
        self._is_freeing = False

    async def _copy(self) -> None:
        while self._lineage.wants_copies:
            self._lineage.end_copying(await self._missing(ValueOrder.KIND_COPY, self._lineage.begin_copying()))
            self._jobs.advance()
        self._is_copying = False

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._lineage.tick()
            self._jobs.advance()
            final = [node for node in self._lineage.stored.values() if node.is_final]
            await self._audit(ValueOrder.KIND_COPY, [node for node in final if node.is_used or not node.is_at_client])

    async def _missing(self, kind: ValueOrder.Kind, nodes: Sequence[CallNode]) -> list[CallNode]:
        blobs = list(map(_blob, nodes))
        found = await self._downloads.order(kind, blobs)
        for digest in found & self._missing_since.keys():
            del self._missing_since[digest]
        stored = self._lineage.stored
        return [stored[blob.digest] for blob in blobs if blob.digest not in found and blob.digest in stored]

    async def _audit(self, kind: ValueOrder.Kind, nodes: Sequence[CallNode]) -> None:
        missing, now = await self._missing(kind, nodes), time.monotonic()
        self._lineage.lose(missing)
        for node in missing:
            if not node.is_stored:
                continue
            if node.is_at_client:
                node.reload = functools.partial(self.load, node)
            elif now - self._missing_since.setdefault(_blob(node).digest, now) < MISSING_PATIENCE_S:
                continue
            why = "and it cannot be computed again, as results that were shown may rest on it"
            self._lineage.give_up(node, StorageError(f"every agent that had the call's value is gone, {why}"))
        self._jobs.advance()


def _blob(node: CallNode) -> Blob:
    assert node.value is not None
    return node.value.remote.blob
