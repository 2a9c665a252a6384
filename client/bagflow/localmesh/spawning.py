"""The processes of temporary agents. One imports what it needs, and then waits to be told which agent to be."""

import os
import subprocess
import sys
import weakref
from io import IOBase

from bagflow_common.environment.inherited import inherited_environment

# An agent ends when its standard input does, so a forked copy of the client must not hold that open.
_lifelines: weakref.WeakSet[IOBase] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for pipe in _lifelines:
        pipe.close()


os.register_at_fork(after_in_child=_drop_lifelines)


class Spawner:
    """Every process that it spawns holds `alive_fd`, so `gone_fd` reads as ended once they and this one have gone."""

    early: "Spawner | None" = None

    def __init__(self) -> None:
        self.gone_fd, self.alive_fd = os.pipe()
        self._spare: subprocess.Popen[bytes] | None = None

    @classmethod
    def start_early(cls) -> None:
        """An agent's imports are the longest part of a cold start, so one begins before the options are parsed."""
        cls.early = cls()
        cls.early._spare = cls.early.spawn()

    @classmethod
    def take(cls) -> "Spawner":
        spawner, cls.early = cls.early or cls(), None
        return spawner

    def spawn(self, *held_fds: int) -> "subprocess.Popen[bytes]":
        if self._spare and not held_fds:
            spare, self._spare = self._spare, None
            return spare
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
        if self._spare:
            with self._spare:
                self._spare.kill()
        os.close(self.gone_fd)
        os.close(self.alive_fd)
