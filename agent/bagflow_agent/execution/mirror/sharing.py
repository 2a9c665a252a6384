"""Which directories outside a bag's own this agent shares with the home."""

import asyncio
from collections.abc import Iterable

from bagflow_common.files.directories import is_shared
from bagflow_proto.v1.bag_pb2 import Task


class SharedDirectories:
    """Remembers, for one bag, which of the home's directories this agent sees too."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, bytes], bool] = {}

    async def has(self, path: bytes, fingerprint: bytes) -> bool:
        if (path, fingerprint) not in self._known:
            self._known[path, fingerprint] = await asyncio.to_thread(is_shared, path, fingerprint)
        return self._known[path, fingerprint]

    async def has_all_named(self, tasks: Iterable[Task]) -> bool:
        return all([await self.has(each.path, each.fingerprint) for task in tasks for each in task.outside])

    def split(self, task: Task) -> tuple[list[bytes], list[bytes]]:
        """Those that the task names and the agent lacks, and those that it has, as `has_all_named` found."""
        lacked, had = list[bytes](), list[bytes]()
        for each in task.outside:
            (had if self._known.get((each.path, each.fingerprint)) else lacked).append(each.path)
        return lacked, had
