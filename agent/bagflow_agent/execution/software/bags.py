"""The software of all bags that have work on this agent."""

import asyncio
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bagflow_agent.execution.launcher import Launcher
from bagflow_agent.execution.mirror.home import Homes
from bagflow_agent.execution.software.preparation import BagSoftware
from bagflow_common.software.description import installation_directories, sees_all
from bagflow_proto.v1.bag_pb2 import BagSpec, Task
from bagflow_proto.v1.software_pb2 import PackageKeys

if TYPE_CHECKING:
    from bagflow_agent.execution.software.replication.replicas import Replicas

# A little under the time for which a node pauses, so that its next try is a real one.
_FAILURE_HOLDS_S = 50.0


class SoftwareOfBags:
    """Keeps what was prepared for each bag until the bag has no more work here."""

    def __init__(self, agent_name: str, work_dir: Path, cache_dir: Path, launcher: Launcher, homes: Homes) -> None:
        self._agent_name = agent_name
        self._work_dir = work_dir
        self._cache_dir = cache_dir
        self._launcher = launcher
        self._homes = homes
        self._bags: dict[str, list[BagSoftware]] = {}  # the newest last; tasks may still run with the others
        self._closing: set[asyncio.Task[None]] = set()

    def of(self, spec: BagSpec, tasks: Sequence[Task]) -> BagSoftware:
        """It is prepared anew after a failure, and after a retry, which may follow a repair at home."""
        known = self._bags.setdefault(spec.id, [])
        if known and time.monotonic() > known[-1].failed_at + _FAILURE_HOLDS_S:
            self._close_soon(known.pop())
        task = max(tasks, key=_round_of) if len(tasks) > 1 else tasks[0]
        if not known or known[-1].round < task.round:
            agent = self._agent_name, self._work_dir, self._launcher
            known.append(BagSoftware(spec, task, *agent, self._homes, lambda: self._replicas))
        return known[-1]

    async def lacking(self, wanted: PackageKeys) -> list[bytes]:
        """The packages that would have to come from their home."""
        software = wanted.software
        is_seen = await asyncio.to_thread(sees_all, [*installation_directories(software), *software.sources])
        return [] if is_seen else await self._replicas.lacking(wanted.keys)

    def free(self, bag: str) -> None:
        for software in self._bags.pop(bag, ()):
            self._close_soon(software)

    async def close(self) -> None:
        for bag in list(self._bags):
            self.free(bag)
        await asyncio.gather(*self._closing, return_exceptions=True)

    @functools.cached_property
    def _replicas(self) -> "Replicas":
        from bagflow_agent.execution.software.replication.cache import SoftwareCache  # most agents never need these
        from bagflow_agent.execution.software.replication.replicas import Replicas

        return Replicas(SoftwareCache(self._cache_dir), self._launcher)

    def _close_soon(self, software: BagSoftware) -> None:
        closing = asyncio.create_task(software.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)


def _round_of(task: Task) -> int:
    return task.round
