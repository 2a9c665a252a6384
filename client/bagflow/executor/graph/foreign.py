"""Futures that are not the Executor's own: those of another Executor, and plain ones."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from bagflow.executor.calls import Cancelled
from bagflow.executor.graph.nodes import CallNode
from bagflow.pickling.packer import Packer
from bagflow.pickling.paths import paths_in
from bagflow_common.calls.loading import parents


class _Constant(Future[Any]):
    """Stands for a value that is packed already."""

    node: CallNode


class ForeignFutures:
    """Packs such a future's value as an argument when it is done, on the thread that finishes it."""

    def __init__(
        self,
        packer: Packer,
        post: Callable[..., None],
        end: Callable[[CallNode, BaseException | None], None],
        digest: Callable[[object], bytes] | None,
    ) -> None:
        """`post` has `end` called on the loop. A named Executor gives `digest`."""
        self._packer, self._post, self._end, self._digest = packer, post, end, digest
        self._lock = threading.Lock()
        self._pending: dict[Future[Any], CallNode] = {}

    def constant(self, value: object) -> Future[Any]:
        """An argument for many calls that is pickled only once, and now. Raises what pickling does."""
        future = _Constant()
        future.node = CallNode(None)
        self._pack(future.node, value)
        future.set_result(value)
        self._post(self._end, future.node, None)
        return future

    def node(self, future: Future[Any]) -> CallNode:
        if type(future) is _Constant:
            return future.node
        with self._lock:
            if node := self._pending.get(future):
                return node
            node = self._pending[future] = CallNode(None)
        future.add_done_callback(self._take)
        return node

    def _take(self, future: Future[Any]) -> None:
        with self._lock:
            node = self._pending.pop(future)
        error: BaseException | None = Cancelled() if future.cancelled() else future.exception()
        if error is None:
            try:
                self._pack(node, future.result())
            except Exception as raised:
                error = raised
        self._post(self._end, node, error)

    def _pack(self, node: CallNode, value: object) -> None:
        node.packed = payload, blobs = self._packer.pack(parents.same, (value,), {})
        node.paths = [*paths_in(payload), *(path for blob in blobs for path in blob.paths)]
        if self._digest:
            with contextlib.suppress(Exception):  # its children are then not saved, and the report says so
                node.digest = self._digest(value)
