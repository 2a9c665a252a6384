"""Calls into a process that runs `machine.serve`: a Python at the far end of `ssh`, or a Ray driver."""

import contextlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from bagflow.deploy.providers.base import ProviderError
from bagflow.deploy.providers.machine import REPLY

_CALL_PATIENCE_S = 180.0
_AFTER_A_JUMP_FAILED = ("kex_exchange_identification: Connection closed", "Connection closed by UNKNOWN")


def request_line(operation: str, **arguments: object) -> str:
    return json.dumps([operation, arguments]) + "\n"


class HelperProcess:
    """A child process that takes one call at a time, as lines of JSON."""

    def __init__(self, argv: Sequence[str], preamble: str = "", env: Mapping[str, str] | None = None) -> None:
        self._preamble = preamble
        self._turn = threading.Lock()
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=env,
                text=True,
                errors="replace",
                start_new_session=True,  # away from the terminal, on which it might prompt
            )
        except OSError as error:
            raise ProviderError(f"cannot run {argv[0]}: {error.strerror}") from None

    @property
    def is_open(self) -> bool:
        return self._process.poll() is None

    def call(self, operation: str, within_s: float = _CALL_PATIENCE_S, **arguments: object) -> Any:
        """Raises ProviderError. A call that takes too long ends the process."""
        process = self._process
        assert process.stdin and process.stdout
        with self._turn:
            watchdog = threading.Timer(within_s, process.kill)
            watchdog.daemon = True
            watchdog.start()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(self._preamble + request_line(operation, **arguments))
                process.stdin.flush()
            self._preamble = ""
            reply = next((line for line in process.stdout if line.startswith(REPLY)), "")
            status = None if reply else process.wait()
            watchdog.cancel()
        if status is not None:
            raise ProviderError(f"no answer within {within_s:g} s" if status == -9 else self._cause_of_exit(status))
        trouble, value = json.loads(reply.removeprefix(REPLY))
        if trouble:
            raise ProviderError(trouble)
        return value

    def interrupt(self) -> None:
        """Makes a call in another thread fail."""
        self._process.kill()

    def close(self) -> None:
        self.interrupt()
        with contextlib.suppress(BrokenPipeError), self._errors, self._process:
            pass

    def _cause_of_exit(self, status: int) -> str:
        self._errors.seek(0)
        # ssh often gives the cause on one line and the effect on the next.
        lines = [line.strip() for line in self._errors if line.strip() and not line.startswith("Warning: Perm")]
        causes = [line for line in lines if not line.startswith(_AFTER_A_JUMP_FAILED)] or lines
        return " ".join(causes[-2:]) or f"it ended with status {status}"
