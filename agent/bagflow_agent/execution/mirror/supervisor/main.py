"""Starts a mirror's trapped launcher, and serves it until it has ended."""

import contextlib
import marshal
import os
import select
import socket
import sys

from bagflow_agent.execution.launching.messages import encode
from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.messages import Config, Plain
from bagflow_agent.execution.mirror.supervisor import namespace
from bagflow_agent.execution.trapping.forking import fork_launcher
from bagflow_agent.execution.trapping.seccomp import Listener

_LENGTH_BYTES = 4


def main() -> None:
    agent, folder = socket.socket(fileno=int(sys.argv[3])), os.fsencode(sys.argv[4])
    root = folder + b"/root"

    def prepare_launcher() -> None:
        agent.close()
        if has_namespace:
            os.chroot(root)
            os.chdir("/")

    try:
        os.mkdir(root)
        os.mkdir(folder + b"/spare")
        has_namespace = namespace.enter(root)
        listener, launcher = fork_launcher(prepare_launcher)
    except OSError as error:
        agent.sendall(encode((messages.FAILED, error.strerror)))
    else:
        agent.sendall(encode((messages.READY, has_namespace)))
        _serve(agent, listener, launcher, folder, has_namespace)
    os._exit(0)


def _serve(
    agent: socket.socket, listener: Listener, launcher: socket.socket, folder: bytes, has_namespace: bool
) -> None:
    # Imported after the fork, as the launcher's memory counts in every task's peak.
    from bagflow_agent.execution.mirror.supervisor.disk import Disk
    from bagflow_agent.execution.mirror.supervisor.session import Session

    def send(message: Plain) -> None:
        with contextlib.suppress(ConnectionError):
            agent.sendall(encode(message))

    if (first := _receive(agent)) is None:
        return
    os.umask(0o077)
    session = Session(Config(*first[1:]), Disk(folder + b"/root", has_namespace), folder + b"/spare", listener, send)
    poll = select.poll()
    # The agent comes first: it tells of a task before it has that started.
    for source in (agent.fileno(), listener.descriptor, launcher.fileno()):
        poll.register(source, select.POLLIN)
    while True:
        source, events = poll.poll()[0]
        if source == listener.descriptor and events & select.POLLIN:
            if trap := listener.receive():
                session.answer(trap)
        elif source != agent.fileno():
            return
        elif message := _receive(agent):
            session.hear(message)
        else:
            poll.unregister(source)
            session.abandon()


def _receive(agent: socket.socket) -> Plain | None:
    """A whole message, so that no call of a task is answered while its brief is on the way."""
    try:
        size_bytes = int.from_bytes(agent.recv(_LENGTH_BYTES, socket.MSG_WAITALL))
        message: Plain = marshal.loads(agent.recv(size_bytes, socket.MSG_WAITALL))
    except (ConnectionError, EOFError):
        return None
    return message
