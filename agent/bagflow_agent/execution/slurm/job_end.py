"""Delays results, in case the end of the agent's Slurm job is what ended their tasks.

Slurm signals a job's processes one by one, and with proctrack/linuxproc the deepest first. So a task can end in its
own way before its shepherd knows of any signal: `trap 'exit 1' TERM` fails, and a script's `model | gzip` succeeds.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from bagflow_agent.core.effects import Ran
from bagflow_agent.execution import blame
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, TASK_STATE_SUCCEEDED, Result

# Successes are the common case, so their delay stays small beside their run time.
SUCCESS_HOLD_SHARE = 0.1
# Shorter commands are delayed as if they took this long. Shorter calls are not, since a script may await each.
QUICK_S = 1.0


def _hold_s(result: Result) -> float:
    if result.state == TASK_STATE_SUCCEEDED and (result.seconds >= QUICK_S or result.HasField("exit_code")):
        return min(blame.HOLD_S, SUCCESS_HOLD_SHARE * max(QUICK_S, result.seconds))
    return blame.HOLD_S if result.state == TASK_STATE_FAILED else 0.0


@dataclass(slots=True)
class _Held:
    """One run's results that the end of the job may yet explain."""

    by_first_task: dict[int, tuple[list[Result], asyncio.TimerHandle]] = field(default_factory=dict)
    run_has_ended: bool = False


class JobEndFilter:
    """Delays each result briefly, and drops it if the agent is signalled just before or after."""

    def __init__(self, report: Callable[[Ran], None]) -> None:
        self._report = report
        self._held: dict[int, _Held] = {}  # by run
        self._signalled_at = -math.inf

    def report(self, news: Ran) -> None:
        loop = asyncio.get_running_loop()
        by_hold_s: dict[float, list[Result]] = {}
        for result in news.results:
            by_hold_s.setdefault(_hold_s(result), []).append(result)
        news = replace(news, results=by_hold_s.pop(0.0, []))
        for hold_s, results in by_hold_s.items():
            if loop.time() > self._signalled_at + hold_s:
                timer = loop.call_later(hold_s, self._pass_on, news.run, results[0].task)
                self._held.setdefault(news.run, _Held()).by_first_task[results[0].task] = results, timer
        if held := self._held.get(news.run):
            held.run_has_ended = news.ended
            news = replace(news, ended=False, vacated=news.ended)
        self._report(news)

    def held_results(self) -> list[Result]:
        return [each for held in self._held.values() for results, _ in held.by_first_task.values() for each in results]

    def signalled(self) -> None:
        self._signalled_at = asyncio.get_running_loop().time()
        while self._held:
            run, held = self._held.popitem()
            for _, timer in held.by_first_task.values():
                timer.cancel()
            self._report(Ran(run, ended=held.run_has_ended))

    def _pass_on(self, run: int, first_task: int) -> None:
        held = self._held[run]
        results, _ = held.by_first_task.pop(first_task)
        if not held.by_first_task:
            del self._held[run]
        self._report(Ran(run, results, ended=held.run_has_ended and not held.by_first_task))
