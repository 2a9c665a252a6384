"""Runs an agent as this process."""

import contextlib
import gc
import logging
import os
import sys
import time
from pathlib import Path

import uvloop

from bagflow_agent.daemon.agent import Agent, StopReason
from bagflow_agent.daemon.net.emulation import emulated_delay
from bagflow_agent.daemon.process.leaving import Leaving
from bagflow_agent.daemon.process.state_dir import locked_state_dir
from bagflow_agent.daemon.wiring import AgentProcess
from bagflow_agent.execution.allowance import detect_allowance
from bagflow_agent.execution.slurm.job_step import leave_step
from bagflow_common.errors import BadInput
from bagflow_common.security.keys import Identity, configured_key_path, default_key_path, read_key, write_new_key
from bagflow_common.settings import EXIT_BAD_INPUT, EXIT_REFUSED, AgentSettings

log = logging.getLogger(__name__)

# Stored bags are many objects that last, and Python's default of 700 would have them visited again and again.
_OBJECTS_PER_COLLECTION = 5000


def run_agent(settings: AgentSettings, *, client_identity: Identity | None = None) -> int:
    """Returns the exit status. A temporary agent logs only trouble, and ends when its standard input does."""
    if client_identity:
        logging.basicConfig(level=logging.WARNING, format="bagflow: %(message)s")
    else:
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    gc.freeze()  # the imports' objects stay for good, so collections need not visit them
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()
    try:
        return uvloop.run(_run(settings, client_identity))
    except BadInput as error:
        print(f"bagflow: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT


async def _run(settings: AgentSettings, client_identity: Identity | None) -> int:
    started_at = time.monotonic()
    leaving = Leaving(settings.grace_s)
    leaving.watch_signals()
    if client_identity:
        leaving.watch_parent()
    delay_s = emulated_delay(settings)
    key = client_identity or _find_key(settings)
    with locked_state_dir(settings.state_dir, settings.disposable) as state_dir:
        process = AgentProcess(settings, key, state_dir, detect_allowance().share(*settings.share), delay_s)
        agent = Agent(process, leaving, started_at, is_temporary=bool(client_identity))
        if not client_identity:  # a temporary agent's tasks see what its user's shell does
            leave_step(os.environ, state_dir)
        while (reason := await agent.serve()) is StopReason.LEDGER_DAMAGED:
            log.warning("starting again with an empty ledger")
    return EXIT_REFUSED if reason is StopReason.REFUSED else 0


def _find_key(settings: AgentSettings) -> bytes:
    path = Path(settings.key_file) if settings.key_file else default_key_path()
    # Only the default key is made unasked. A named file that is missing is more likely a typo than a new mesh.
    if not settings.join and path == configured_key_path() and not path.exists():
        try:
            write_new_key(path)
            log.info("made the key of a new mesh, %s; copy it to the same place on the other machines", path)
        except BadInput:
            if not path.exists():  # otherwise another agent has just made it
                raise
    key = read_key(path)
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_mode & 0o044:
            log.warning("other users can read the mesh key, and so run commands as you: chmod 600 %s", path)
    return key
