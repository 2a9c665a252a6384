"""The launcher: forks a shepherd for each socket that the agent sends, and clears up after any that is killed.

The agent cannot fork them itself: gRPC does not survive a fork, and its memory would count as each task's.
"""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys
import time

from bagflow_agent.execution.launching import trees
from bagflow_agent.execution.launching.shepherd import Shepherd
from bagflow_agent.execution.launching.signals import catch_signals, open_signal_pipe

_SWEEP_S = 0.02


class _Launcher:
    """Forks shepherds, and kills what a dead one leaves behind."""

    def __init__(self, work_dir: str, task_file_limit: int) -> None:
        self._work_dir = work_dir
        self._task_file_limit = task_file_limit
        self._agent = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)  # every task inherits it
        self._signals = open_signal_pipe()
        # Each shepherd's socket stays open here too, so the agent sees it close only once its tasks are gone.
        self._sockets: dict[int, int] = {}

    def serve(self) -> None:
        sources = [self._agent.fileno(), self._signals]
        while self._agent.fileno() in sources or self._sockets:
            for source in select.select(sources, [], [])[0]:
                if source == self._signals:
                    os.read(source, 4096)
                    self._reap()
                    continue
                request, descriptors, _, _ = socket.recv_fds(self._agent, 1, 2)
                if not request:
                    sources.remove(source)
                elif descriptors:
                    self._fork_shepherd(*descriptors)

    def _fork_shepherd(self, link: int, channel: int | None = None) -> None:
        try:
            pid = os.fork()
        except OSError:
            os.close(link)
        else:
            if pid == 0:
                self._become_shepherd(link, channel)
            self._sockets[pid] = link
        if channel is not None:
            os.close(channel)

    def _become_shepherd(self, link: int, channel: int | None) -> None:
        try:
            os.setsid()
            self._agent.close()
            for descriptor in (self._signals, *self._sockets.values()):
                os.close(descriptor)
            link = _lowest_copy(link)
            channel = None if channel is None else _lowest_copy(channel)
            shepherd = Shepherd(socket.socket(fileno=link), self._work_dir, channel)
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._task_file_limit, hard_limit))
            shepherd.serve()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                if pid in self._sockets:
                    link = self._sockets.pop(pid)
                    if status:
                        self._kill_orphans()
                    os.close(link)

    def _kill_orphans(self) -> None:
        while orphans := trees.own_descendants(spared_children=self._sockets):
            for orphan in orphans:
                trees.send_signal(orphan.pid, signal.SIGKILL)
            time.sleep(_SWEEP_S)


def _lowest_copy(descriptor: int) -> int:
    """Move a descriptor below the tasks' limit on open files, and keep tasks from inheriting it."""
    copy = os.dup(descriptor)
    os.close(descriptor)
    return copy


def main() -> None:
    catch_signals()
    trees.adopt_orphans()
    gc.freeze()  # so that shepherds go on sharing this memory
    _Launcher(work_dir=sys.argv[1], task_file_limit=int(sys.argv[2])).serve()
    os._exit(0)
