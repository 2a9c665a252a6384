"""Splits a new process into a launcher whose calls are trapped, and the supervisor that answers them."""

import os
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from typing import NoReturn

from bagflow_agent.execution.launching import main as launching
from bagflow_agent.execution.launching.signals import SHUTDOWN_SIGNALS
from bagflow_agent.execution.trapping import seccomp, tracee

_PROBE = b"/"


def fork_launcher(prepare: Callable[[], None]) -> tuple[seccomp.Listener, socket.socket]:
    """Returns in the supervisor, with a socket that ends once the launcher and its shepherds have.

    The launcher calls `prepare` before it is trapped. Raises OSError if this machine does not allow trapping.
    """
    ours, theirs = socket.socketpair()
    if (pid := os.fork()) == 0:
        ours.close()
        _become_launcher(theirs, prepare)
    theirs.close()
    os.close(0)  # the launcher's line to the agent
    for number in SHUTDOWN_SIGNALS:  # tasks need their supervisor to the last
        signal.signal(number, signal.SIG_IGN)
    try:
        refusal, descriptors, _, _ = socket.recv_fds(ours, 4096, 1)
        if not descriptors:
            raise OSError(0, refusal.decode(errors="replace") or "the system killed the process that tried")
        listener = seccomp.Listener(descriptors[0])
        _probe(listener, ours)
    except OSError:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    return listener, ours


def _become_launcher(supervisor: socket.socket, prepare: Callable[[], None]) -> NoReturn:
    try:
        try:
            prepare()
            listener = seccomp.install_filter()
        except OSError as error:
            supervisor.sendall(f"seccomp: {error.strerror}".encode())
        else:
            # Nobody can answer a trapped call yet, and `socket.send_fds` makes some: newer Pythons import in it.
            supervisor.sendmsg([b"+"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener))])
            os.close(listener)
            os.access(_PROBE, os.F_OK)
            launching.main()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _probe(listener: seccomp.Listener, launcher: socket.socket) -> None:
    """Answer the launcher's first call, to learn now whether this machine allows all that answering takes."""
    trap = None
    while trap is None:
        if launcher.fileno() in select.select([listener.descriptor, launcher.fileno()], [], [])[0]:
            raise OSError(0, "the system killed the process that tried")
        trap = listener.receive()
    try:
        tracee.read_path(trap.pid, trap.arguments[1])
        tracee.descriptor_path(trap.pid, trap.arguments[0])
    except OSError as error:
        raise OSError(error.errno, f"inspecting a child process: {error.strerror}") from error
    try:
        listener.resume(trap)
    except OSError as error:
        raise OSError(error.errno, "it takes Linux 5.5") from error
