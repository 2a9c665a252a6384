"""Keeps a shutdown from being blamed on the tasks that it killed.

A batch system signals tasks and agent together, and a task may be the first to notice.
"""

import asyncio
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from bagflow_agent.core.effects import Ran
from bagflow_agent.execution.launching.signals import SHUTDOWN_SIGNALS
from bagflow_agent.execution.memory_kills import MemoryKills
from bagflow_proto.v1.bag_pb2 import TASK_STATE_FAILED, Result

HOLD_S = 2.0  # a guess at the longest gap between a task's signal and the agent's
_SIGNALS = SHUTDOWN_SIGNALS | {signal.SIGKILL}  # a crash, such as SIGSEGV, is the task's own doing
_EXIT_CODES = {128 + number for number in _SIGNALS}  # as shells and the JVM report them


@dataclass(slots=True)
class _Hold:
    """One run's failures that a shutdown may yet explain."""

    timer: asyncio.TimerHandle
    is_rank: bool
    results: list[Result] = field(default_factory=list)
    run_has_ended: bool = False


class BlameFilter:
    """Passes results on, but delays a death by signal, and drops it if the agent is told to leave meanwhile."""

    def __init__(self, report: Callable[[Ran], None], memory_kills: MemoryKills) -> None:
        self._report = report
        self._memory_kills = memory_kills
        self._holds: dict[int, _Hold] = {}
        self._is_leaving = False

    def report(self, news: Ran, signalled: Collection[int] = (), is_rank: bool = False) -> None:
        """`signalled` names tasks that are known to have been signalled, whatever their exit code."""
        doubtful = [
            result
            for result in news.results
            if result.state == TASK_STATE_FAILED
            and (result.signal in _SIGNALS or result.exit_code in _EXIT_CODES or result.task in signalled)
        ]
        if doubtful and (killed := self._memory_kills.mark(doubtful)):
            news, doubtful = replace(news, out_of_memory=killed), [it for it in doubtful if it.task not in killed]
        if doubtful:
            numbers = {result.task for result in doubtful}
            news = replace(news, results=[result for result in news.results if result.task not in numbers])
            if not self._is_leaving:
                if news.run not in self._holds:
                    timer = asyncio.get_running_loop().call_later(HOLD_S, self._pass_on, news.run)
                    self._holds[news.run] = _Hold(timer, is_rank)
                self._holds[news.run].results += doubtful
        if hold := self._holds.get(news.run):
            hold.run_has_ended = news.ended
            news = replace(news, ended=False)
        self._report(news)

    def held_results(self) -> list[Result]:
        return [result for hold in self._holds.values() for result in hold.results]

    def excuse(self, run: int) -> None:
        # A rank is stopped because another has failed, and its own death may have been the cause.
        if (hold := self._holds.get(run)) and (self._is_leaving or not hold.is_rank):
            hold.timer.cancel()
            hold.results.clear()
            asyncio.get_running_loop().call_soon(self._pass_on, run)

    def leaving(self) -> None:
        self._is_leaving = True
        for run in self._holds:
            self.excuse(run)

    def _pass_on(self, run: int) -> None:
        if hold := self._holds.pop(run, None):
            self._report(Ran(run, hold.results, ended=hold.run_has_ended))
