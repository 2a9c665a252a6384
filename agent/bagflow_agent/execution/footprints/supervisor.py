"""A process that watches the tasks of one shepherd at a time. It lets every call go on as it is."""

import contextlib
import os
import select
import signal
import socket

from bagflow_agent.execution.footprints.calls.traced import TracedWorker
from bagflow_agent.execution.footprints.jobs import TracedBatch
from bagflow_agent.execution.footprints.messages import FOLLOW, FOLLOW_WORKER
from bagflow_agent.execution.launching.messages import Decoder, encode
from bagflow_agent.execution.trapping.seccomp import Listener, Trap

_READ_BYTES = 65536


class TraceSupervisor:
    """Answers the traps of a launcher's tasks, and the agent's requests for their traces."""

    def __init__(self, agent: socket.socket, listener: Listener, work_dir: bytes) -> None:
        self._agent = agent
        self._decoder = Decoder()
        self._listener = listener
        self._work_dir = work_dir
        self._batch: TracedBatch | TracedWorker | None = None

    def serve(self, launcher: socket.socket) -> None:
        poll, agent, listener = select.poll(), self._agent.fileno(), self._listener.descriptor
        for descriptor in (agent, listener, launcher.fileno()):
            poll.register(descriptor, select.POLLIN)
        while launcher.fileno() not in (ready := dict(poll.poll())):
            # The agent comes first, since it announces a batch just before the batch's first call.
            if agent in ready and not self._hear_agent():
                poll.unregister(agent)
            if ready.get(listener, 0) & select.POLLIN and (trap := self._listener.receive()):
                self._answer(trap)

    def _hear_agent(self) -> bool:
        """False once the agent has hung up."""
        try:
            data = self._agent.recv(_READ_BYTES)
            for kind, *fields in self._decoder.feed(data):
                if kind == FOLLOW:
                    self._batch = TracedBatch(self._work_dir, *fields)
                elif kind == FOLLOW_WORKER:
                    self._batch = TracedWorker(self._work_dir)
                elif isinstance(self._batch, TracedBatch):
                    self._agent.sendall(encode(self._batch.take()))
        except ConnectionError:
            return False
        return bool(data)

    def _answer(self, trap: Trap) -> None:
        if self._batch is None or self._batch.admits(trap):
            self._listener.resume(trap)
        elif self._listener.is_waiting(trap):
            with contextlib.suppress(ProcessLookupError):
                os.kill(trap.pid, signal.SIGKILL)
