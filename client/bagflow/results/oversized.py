"""Remarks on tasks that took more memory than their bag declared."""

import math
from collections.abc import Callable, Iterable

from bagflow_common.text import binary_size
from bagflow_proto.limits import GIB, MIB
from bagflow_proto.v1.bag_pb2 import BagSpec, Result


class OversizedTasks:
    """Tells of the first such task, and of any that is twice as large as the last that it told of."""

    def __init__(self, spec: BagSpec, tell: Callable[[str], None]) -> None:
        self._declared_bytes = self._unremarkable_bytes = spec.needs.memory_bytes
        self._tell = tell

    def add(self, results: Iterable[Result]) -> None:
        if not self._declared_bytes:
            return
        largest = max((it for it in results if not it.reused), key=lambda it: it.memory_bytes, default=None)
        if largest is not None and (size_bytes := largest.memory_bytes) > self._unremarkable_bytes:
            self._unremarkable_bytes = 2 * size_bytes
            unit = GIB if size_bytes > 10 * GIB else MIB
            self._tell(
                f"warning: task {largest.task} took {binary_size(math.ceil(size_bytes / unit) * unit)} of memory, more "
                f"than --memory {binary_size(self._declared_bytes)}; agents reserve what they see for later tasks"
            )
