"""Finds the agent that has an unfinished task, and reads what the task has printed so far."""

import contextlib
import time
from collections.abc import Sequence

from cachetools import LRUCache
from pyroaring import BitMap

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.net.failures import Failed
from bagflow_agent.daemon.net.relay import Relay
from bagflow_agent.execution.runner import Runner
from bagflow_common.tasksets import pack, unpack
from bagflow_proto.v1.client_pb2 import FindTask, Request, StartedCalls, TaskSighting
from bagflow_proto.v1.relay_pb2 import Finding, Question

_REMEMBERED_TASKS = 1024


class TaskFinder:
    """Both ends of the search for a task. It remembers where each task was last seen."""

    def __init__(self, node: Node, relay: Relay, runner: Runner) -> None:
        self._node, self._relay, self._runner = node, relay, runner
        # A client that follows a task asks several times a second, which is too often for a survey.
        self._paths: LRUCache[tuple[str, int], Sequence[int]] = LRUCache(_REMEMBERED_TASKS)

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
        return finding.sighting

    async def answer(self, question: Question) -> Finding | None:
        sighting = await self._look(question.find_task.bag, question.find_task.find_task)
        return None if sighting is None else Finding(sighting=sighting, decisive=True)

    async def gate_calls(self, request: Request) -> StartedCalls:
        answer = await self._relay.survey(Question(gate_calls=request))
        started = BitMap.union(BitMap(), BitMap(), *(unpack(finding.started_calls) for finding in answer.findings))
        return StartedCalls(tasks=pack(started), is_partial=answer.partial)

    async def answer_gate_calls(self, question: Question) -> Finding | None:
        started = self._runner.gate_calls(question.gate_calls.bag, question.gate_calls.gate_calls)
        return Finding(started_calls=pack(started)) if started else None

    async def _look(self, bag: str, find: FindTask) -> TaskSighting | None:
        if (position := self._node.find_task(bag, find.task)) is None:
            return None
        sighting = TaskSighting(agent=self._node.me.name, task=None if find.stream else position.task)
        if position.since is None:
            sighting.queued_ahead = position.queued_ahead
            return sighting
        sighting.running_s = time.monotonic() - position.since
        if find.stream:
            is_stderr = find.stream == FindTask.STREAM_STDERR
            glimpse = await self._runner.peek(position.run, find.task, is_stderr, find.offset)
            sighting.MergeFrom(TaskSighting(started_unix_s=glimpse.started_unix_s, data=glimpse.data))
        return sighting
