"""A temporary agent, which lives as long as the client that started it.

It takes no arguments. It imports what it needs, then reads `settings.launch_line` from standard input, so a
client can start several at once and no secret is on a command line. When standard input closes, it kills its
tasks and exits.
"""

import gc
import os
import sys


def main() -> int:
    gc.disable()  # until the imports are done
    from bagflow_agent.daemon.main import run_agent
    from bagflow_common.settings import parse_launch_line

    line = sys.stdin.buffer.readline()
    if not line:
        return 0
    settings, identity = parse_launch_line(line)
    return run_agent(settings, client_identity=identity)


if __name__ == "__main__":
    os._exit(main())  # all is closed, and the client would wait while Python tidies its memory
