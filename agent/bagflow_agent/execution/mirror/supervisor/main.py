"""Starts a mirror's trapped launcher, and serves it until it has ended."""

import contextlib
import marshal
import os
import select
import socket
import sys
import threading

from bagflow_agent.execution.launching.messages import encode
from bagflow_agent.execution.mirror import messages
from bagflow_agent.execution.mirror.messages import MirrorConfig, Plain
from bagflow_agent.execution.mirror.supervisor.view import namespace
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
    from bagflow_agent.execution.mirror.supervisor.session import MirrorSession
    from bagflow_agent.execution.mirror.supervisor.view.folder import MirrorFolder

    def send(*all_messages: Plain) -> None:
        with contextlib.suppress(ConnectionError):
            agent.sendall(b"".join(map(encode, all_messages)))

    if (first := _receive(agent)) is None:
        return
    os.umask(0o077)
    session = MirrorSession(
        MirrorConfig(*first[1:]), MirrorFolder(folder + b"/root", has_namespace), folder + b"/spare", listener, send
    )
    lock, sources = threading.Lock(), [agent, launcher]

    def hear_agent() -> None:
        while agent in sources and select.select([agent], [], [], 0)[0]:
            if message := _receive(agent):
                session.hear(message)
            else:
                sources.remove(agent)
                session.abandon()

    def listen() -> None:
        try:
            while launcher not in select.select(sources, [], [])[0]:
                with lock:
                    hear_agent()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)

    # With the agent on a thread of its own, a trap takes no `poll`.
    threading.Thread(target=listen, daemon=True).start()
    while True:
        if trap := listener.wait(*session.harmless):
            with lock:
                hear_agent()  # the agent describes a task before starting it, so read that first
                session.answer(trap)


def _receive(agent: socket.socket) -> Plain | None:
    """A whole message, so that no call of a task is answered while its brief is on the way."""
    try:
        size_bytes = int.from_bytes(agent.recv(_LENGTH_BYTES, socket.MSG_WAITALL))
        message: Plain = marshal.loads(agent.recv(size_bytes, socket.MSG_WAITALL))
    except (ConnectionError, EOFError):
        return None
    return message
