"""The processes of temporary agents. Each imports what it needs, and then waits to be told which agent to be."""

import contextlib
import os
import subprocess
import sys
import weakref
from collections.abc import Iterator
from io import IOBase

from bagflow_common.environment.inherited import inherited_environment

_MAX_SPARES = 32  # further agents start when a client asks for them

# An agent ends when its standard input does, so a forked copy of the client must not hold that open.
_lifelines: weakref.WeakSet[IOBase] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for pipe in _lifelines:
        pipe.close()


os.register_at_fork(after_in_child=_drop_lifelines)


@contextlib.contextmanager
def warm_agents(count: int = 1) -> Iterator[None]:
    """Start loading `count` temporary agents now, for the next client or Executor in the block that needs some.

    An agent's imports are the longest part of a cold start, and this overlaps them with the program's own.
    """
    spawner = AgentSpawner.warm = AgentSpawner.warm or AgentSpawner()
    try:
        with contextlib.suppress(OSError):  # the client tries again, and reports the cause
            spawner.keep_spares(min(count, _MAX_SPARES))
        yield
    finally:
        if AgentSpawner.warm:
            AgentSpawner.take().close()


class AgentSpawner:
    """Starts agents' processes. Each holds `alive_fd`, so `gone_fd` ends once they and this process have gone."""

    warm: "AgentSpawner | None" = None

    def __init__(self) -> None:
        self.gone_fd, self.alive_fd = os.pipe()
        self._spares: list[subprocess.Popen[bytes]] = []

    @classmethod
    def take(cls) -> "AgentSpawner":
        spawner, cls.warm = cls.warm or cls(), None
        return spawner

    def keep_spares(self, count: int) -> None:
        while len(self._spares) < count:
            self._spares.append(self._start())

    def spawn(self, *held_fds: int) -> "subprocess.Popen[bytes]":
        return self._spares.pop(0) if self._spares and not held_fds else self._start(*held_fds)

    def _start(self, *held_fds: int) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "bagflow_agent.daemon"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=inherited_environment(),
            pass_fds=[self.alive_fd, *held_fds],
            start_new_session=True,  # Ctrl-C is for the client, which then stops things in order
        )
        assert isinstance(process.stdin, IOBase)
        _lifelines.add(process.stdin)
        return process

    def close(self) -> None:
        for spare in self._spares:
            with spare:
                spare.kill()
        os.close(self.gone_fd)
        os.close(self.alive_fd)
