"""A temporary agent, which lives as long as the client that started it.

It takes no arguments. It imports what it needs, then reads `settings.launch_line` from standard input, so a
client can start several at once and the key is on no command line. When standard input closes, it kills its
tasks and exits.
"""

import sys

from bagflow_agent.daemon.settings import parse_launch_line


def main() -> int:
    from bagflow_agent.daemon.main import run_agent

    line = sys.stdin.buffer.readline()
    if not line:
        return 0
    settings, key = parse_launch_line(line)
    return run_agent(settings, temporary_key=key)


if __name__ == "__main__":
    sys.exit(main())
