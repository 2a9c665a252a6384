"""Keeps back what tasks came to, in case the end of the agent's Slurm job was the cause.

Slurm signals a job's processes one by one, and with proctrack/linuxproc the deepest first. So a task can end in its
own way before its shepherd knows of any signal: `trap 'exit 1' TERM` fails, and `model | gzip` succeeds, cut short.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bagflow_agent.effects import Ran
from bagflow_agent.execution import blame
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Result

# Successes are the common case, so their delay stays small beside their run time, and quick ones have none.
SUCCESS_HOLD_SHARE = 0.1
QUICK_S = 1.0


def _hold_s(result: Result) -> float:
    if result.state == TASK_STATE_SUCCEEDED and result.seconds >= QUICK_S:
        return min(blame.HOLD_S, SUCCESS_HOLD_SHARE * result.seconds)
    return blame.HOLD_S if result.state == TASK_STATE_FAILED else 0.0


@dataclass(slots=True)
class _Held:
    by_task: dict[int, tuple[Result, asyncio.TimerHandle]] = field(default_factory=dict)
    run_has_ended: bool = False


class JobEndFilter:
    """Passes news on, but drops a result that comes within its hold of a signal to the agent, before or after."""

    def __init__(self, report: Callable[[Ran], None]) -> None:
        self._report = report
        self._held: dict[int, _Held] = {}  # by run
        self._signalled_at = -math.inf

    def report(self, news: Ran) -> None:
        loop, certain = asyncio.get_running_loop(), []
        for result in news.results:
            if not (hold_s := _hold_s(result)):
                certain.append(result)
            elif loop.time() > self._signalled_at + hold_s:
                timer = loop.call_later(hold_s, self._release, news.run, result.task)
                self._held.setdefault(news.run, _Held()).by_task[result.task] = result, timer
        news = replace(news, results=certain)
        if held := self._held.get(news.run):
            held.run_has_ended = news.ended
            news = replace(news, ended=False, vacated=news.ended)
        self._report(news)

    def held_results(self) -> list[Result]:
        return [result for held in self._held.values() for result, _ in held.by_task.values()]

    def signalled(self) -> None:
        self._signalled_at = asyncio.get_running_loop().time()
        while self._held:
            run, held = self._held.popitem()
            for _, timer in held.by_task.values():
                timer.cancel()
            self._report(Ran(run, ended=held.run_has_ended))

    def _release(self, run: int, task: int) -> None:
        held = self._held[run]
        result, _ = held.by_task.pop(task)
        if not held.by_task:
            del self._held[run]
        self._report(Ran(run, [result], ended=held.run_has_ended and not held.by_task))
