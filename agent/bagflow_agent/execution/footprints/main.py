"""Starts a launcher whose tasks are traced, and becomes their supervisor."""

import os
import socket
import sys

from bagflow_agent.execution.launching.messages import encode
from bagflow_agent.execution.trapping.forking import fork_launcher


def main() -> None:
    agent = socket.socket(fileno=int(sys.argv[3]))
    try:
        listener, launcher = fork_launcher(agent.close)
    except OSError as error:
        agent.sendall(encode((error.strerror,)))
        return
    # Only now, since the launcher's memory counts as each task's.
    from bagflow_agent.execution.footprints.supervisor import TraceSupervisor

    agent.sendall(encode(("",)))
    TraceSupervisor(agent, listener, os.fsencode(sys.argv[1])).serve(launcher)
