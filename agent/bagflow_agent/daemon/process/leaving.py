"""When an agent leaves: on a signal, at the end of its lifetime, when idle, or with its parent."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from bagflow_agent.core.node import Node
from bagflow_agent.daemon.steps import Steps
from bagflow_agent.execution.launching.signals import SHUTDOWN_SIGNALS
from bagflow_agent.execution.runner import Runner

log = logging.getLogger(__name__)

# After the grace, how long handing over may take. What is not handed over by then is recovered as after a crash.
HANDOVER_S = 20.0
_IDLE_POLL_S = 0.25


def handover_margin_s(lifetime_s: float) -> float:
    """The end of a lifetime is kept free of tasks, so that the agent is gone before it is killed."""
    return min(HANDOVER_S, lifetime_s / 10)


class Leaving:
    """Watches for reasons to leave, and tells the node. An order to leave is not lost when the node restarts."""

    def __init__(self, grace_s: float) -> None:
        self.is_overdue = asyncio.Event()  # stop now, without handing over
        self._grace_s = grace_s
        self._running: tuple[Node, Steps, Runner] | None = None
        self._signals = 0
        self._grace_ends_at = math.inf

    @property
    def has_begun(self) -> bool:
        return self._grace_ends_at < math.inf or self.is_overdue.is_set()

    @contextlib.contextmanager
    def directing(self, node: Node, steps: Steps, runner: Runner) -> Iterator[None]:
        """Orders to leave go to this node meanwhile. With no node, the agent has nothing to hand over."""
        self._running = node, steps, runner
        try:
            yield
        finally:
            self._running = None

    def leave(self, why: str, grace_s: float, handover_s: float = HANDOVER_S) -> None:
        now = time.monotonic()
        if now + grace_s >= self._grace_ends_at and grace_s > 0:
            return
        self._grace_ends_at = now + grace_s
        if self._running is None:
            self.is_overdue.set()
            return
        log.info("leaving: %s", why)
        node, steps, runner = self._running
        runner.leaving()
        node.leave(grace_s, now)
        steps.request()
        asyncio.get_running_loop().call_later(grace_s + handover_s, self._give_up)

    def _give_up(self) -> None:
        log.warning("the hand-over did not finish in time; the state directory keeps what this agent held")
        self.is_overdue.set()

    def watch_signals(self) -> None:
        for number in SHUTDOWN_SIGNALS:
            if number == signal.SIGTERM or signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)

    def _signalled(self, number: signal.Signals) -> None:
        if self._signals and number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
            return  # a batch system may repeat its warning
        self._signals += 1
        if self._signals == 1:
            why = f"{number.name}; running tasks have {self._grace_s:g} s to finish, or until a second signal"
            self.leave(why, self._grace_s)
        elif self._signals == 2:
            self.leave(f"{number.name} again; stopping the running tasks", 0.0)
        else:
            self.is_overdue.set()
        if self._running is not None:
            _, _, runner = self._running
            runner.signalled()

    def watch_parent(self) -> None:
        loop, pipe = asyncio.get_running_loop(), sys.stdin.fileno()

        def readable() -> None:
            if not os.read(pipe, 4096):
                loop.remove_reader(pipe)
                self.is_overdue.set()

        loop.add_reader(pipe, readable)

    async def watch_lifetime(self, ends_at: float, margin_s: float) -> None:
        await asyncio.sleep(ends_at - time.monotonic())
        self.leave("its lifetime is over", 0.0, margin_s)

    async def watch_idleness(self, last_busy_at: Callable[[], float], idle_exit_s: float) -> None:
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < idle_exit_s:
            await asyncio.sleep(max(_IDLE_POLL_S, min(5.0, idle_exit_s / 100)))
            busy_at = max(busy_at, last_busy_at())
        self.leave(f"it has been idle for {idle_exit_s:g} s", self._grace_s)
