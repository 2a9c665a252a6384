"""The `bagflow` command: it parses options, calls the public API and prints."""

import contextlib
import gc
import os
import sys

import bagflow


def main() -> None:
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:  # it was closed, and its number must not go to some pipe or socket
            setattr(sys, stream, open(os.devnull, mode))  # noqa: SIM115
    try:
        with bagflow.warm_agents() if _needs_temporary_agent(sys.argv[1:]) else contextlib.nullcontext():
            from bagflow.cli import group

            group.bagflow(prog_name="bagflow")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # the process is ending, and collecting what the imports made would only delay that


def _needs_temporary_agent(arguments: list[str]) -> bool:
    """A guess, before the options are parsed. A wrong guess costs only time."""
    options = {argument.partition("=")[0] for argument in arguments}
    is_local = "--local" in options or not os.environ.get("BAGFLOW_CONNECT")
    return arguments[:1] == ["run"] and is_local and not options & {"--connect", "--name", "--dry-run", "--help", "-h"}
