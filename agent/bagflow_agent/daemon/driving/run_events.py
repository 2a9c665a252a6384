"""Passes what the runner reports to the node."""

import asyncio
import math
import time

from bagflow_agent.core.effects import Ran, Start
from bagflow_agent.core.node import Node
from bagflow_agent.daemon.driving.disk_watch import DiskWatch
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.daemon.store.collector import BlobCollector


class RunEvents:
    """Tells the node how its runs go, once their files are cached and the disk is checked for their failures."""

    def __init__(self, node: Node, steps: Steps, collector: BlobCollector, disk: DiskWatch) -> None:
        self.last_at = -math.inf
        self._node, self._steps, self._collector, self._disk = node, steps, collector, disk
        self._bag_of_run: dict[int, str] = {}

    def admit(self, start: Start) -> bool:
        """Whether the run may start. If not, the node is told why after its step."""
        if why := self._disk.refusal():
            tasks = [task.number for task in start.tasks]
            refusal = Ran(start.run, unstarted=tasks, unfit=why, may_wait=True, is_disk_full=True)
            asyncio.get_running_loop().call_soon(self.ran, refusal)
        elif start.spec.HasField("command"):
            self._bag_of_run[start.run] = start.spec.id
        return not why

    def ran(self, news: Ran) -> None:
        self.last_at = time.monotonic()
        if bag := self._bag_of_run.pop(news.run, "") if news.ended else self._bag_of_run.get(news.run):
            self._collector.cache_files(bag, news.results)
        self._disk.review(news)
        self._node.ran(news, self.last_at)
        self._steps.request()
