"""An agent's state directory: finding one and locking it."""

import contextlib
import fcntl
import functools
import itertools
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from bagflow_common.errors import BadInput
from bagflow_common.files.host_mark import HOLDER_FILE, holder_elsewhere, marking
from bagflow_common.settings import EXIT_BAD_INPUT

log = logging.getLogger(__name__)


def default_state_dirs() -> Iterator[Path]:
    """Named for the host, since machines may share a home directory."""
    import platformdirs

    agents = platformdirs.user_state_path("bagflow") / "agents"
    return (agents / f"{socket.gethostname()}.{number}" for number in itertools.count(1))


@contextlib.contextmanager
def locked_state_dir(wanted: str | None, is_disposable: bool = False) -> Iterator[Path]:
    """The wanted directory, or else the first default one that is free. The lock ends with the process."""
    where = ""
    for directory in [Path(wanted).expanduser().absolute()] if wanted else default_state_dirs():
        with contextlib.ExitStack() as stack:
            try:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError as error:
                cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
                raise BadInput(f"cannot keep state in {directory}: {cause}; choose another --state-dir") from None
            if not is_disposable:  # no other host knows of a disposable directory
                if host := holder_elsewhere(directory / HOLDER_FILE):
                    where = f" on {host}"
                    continue
                stack.enter_context(marking(directory / HOLDER_FILE, functools.partial(_abandon, directory)))
            yield directory
            return
    raise BadInput(f"another agent{where} is using the state directory {wanted}; each agent needs its own")


def _abandon(directory: Path, host: str) -> None:
    """Exits at once, since even an orderly end would write to the directory."""
    log.error("an agent on %s has taken over the state directory %s", host, directory)
    os._exit(EXIT_BAD_INPUT)
