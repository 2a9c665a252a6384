"""Finds the agent that has an unfinished task, and reads what the task has printed so far."""

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bagflow_agent.daemon.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_proto.v1.client_pb2 import FindTask, Request, TaskSighting
from bagflow_proto.v1.relay_pb2 import Finding, Question

if TYPE_CHECKING:
    from bagflow_agent.daemon.driver import Driver

_REMEMBERED_TASKS = 1024


class Tracker:
    def __init__(self, driver: "Driver", relay: Relay) -> None:
        self._driver = driver
        self._relay = relay
        # One who follows a task asks several times a second, which must not be a survey each.
        self._paths: OrderedDict[tuple[str, int], Sequence[int]] = OrderedDict()
        relay.handlers["find_task"] = self._answer

    async def find(self, request: Request) -> TaskSighting:
        key = request.bag, request.find_task.task
        finding = Finding()
        if (path := self._paths.get(key)) is not None:
            with contextlib.suppress(Failed):
                finding = await self._relay.ask(path, Question(find_task=request))
        if not finding.HasField("sighting"):
            finding = next(iter((await self._relay.survey(Question(find_task=request))).findings), finding)
        self._paths.pop(key, None)
        if finding.HasField("sighting"):
            self._paths[key] = list(finding.path)
            if len(self._paths) > _REMEMBERED_TASKS:
                self._paths.popitem(last=False)
        return finding.sighting

    async def _answer(self, question: Question) -> Finding | None:
        sighting = await self._look(question.find_task.bag, question.find_task.find_task)
        return None if sighting is None else Finding(sighting=sighting, decisive=True)

    async def _look(self, bag: str, find: FindTask) -> TaskSighting | None:
        node = self._driver.node
        if (holding := node.workload.holdings.get(bag)) is None:
            return None
        if (running := node.workload.find_run(holding, find.task)) is not None:
            run, task, since = running
            sighting = TaskSighting(agent=node.me.name, running_s=self._driver.now() - since)
            if not find.stream:
                sighting.task.CopyFrom(task)
                return sighting
            glimpse = await self._driver.runner.peek(run, find.task, find.stream == FindTask.STREAM_STDERR, find.offset)
            sighting.MergeFrom(TaskSighting(started_unix_s=glimpse.started_unix_s, data=glimpse.data))
            return sighting
        for position, task in enumerate(holding.queue):
            if task.number == find.task:
                return TaskSighting(agent=node.me.name, task=None if find.stream else task, queued_ahead=position)
        return None
