"""The call that runs a job on an agent. Each of bagflow's workers keeps one fork server for its jobs."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Pipe, wait

from snakemake_executor_plugin_bagflow.invocation import Invocation

_CHUNK_BYTES = 1024**2  # as much as a pipe can hold


def run_job(invocation: Invocation) -> str | None:
    """Returns why the job failed, or None. It raises nothing then, since a failed call could not replace its log."""
    _start_afresh(invocation.fresh_files)
    if _fork_server().has_ended:
        _fork_server.cache_clear()
    if (status := _fork_server().run(invocation)) == 0:
        return None
    ending = f"exited with status {status}" if status > 0 else f"was ended by a signal ({signal.strsignal(-status)})"
    return f"The job {ending} on agent {os.environ['BAGFLOW_AGENT']}."


def _start_afresh(paths: list[str]) -> None:
    """A mirror would otherwise add what a rule writes with `>>` to whatever a dead agent has left in the file."""
    for path in paths:
        with contextlib.suppress(OSError):  # Snakemake will name the cause
            os.makedirs(os.path.dirname(path) or os.curdir, exist_ok=True)
            open(path, "x").close()
            os.remove(path)


class _ForkServer:
    """Jobs print into pipes. The worker's own streams are files, which `> /dev/stderr` in a rule would empty."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.fork_server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
            )
        assert process.stdout and process.stderr
        self._streams = {process.stdout.fileno(): sys.stdout, process.stderr.fileno(): sys.stderr}

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def run(self, invocation: Invocation) -> int:
        """Returns the job's exit status, which is negative for a signal."""
        try:
            self._connection.send((invocation, os.getcwd(), dict(os.environ), sys.path))
            while self._connection not in wait([self._connection, *self._streams]):
                self._pass_on_output()
            return int(self._connection.recv())
        except (EOFError, ConnectionError):
            return self._process.wait() or 1
        finally:
            self._pass_on_output()

    def _pass_on_output(self) -> None:
        for pipe, stream in self._streams.items():
            if wait([pipe], timeout=0):
                stream.buffer.write(os.read(pipe, _CHUNK_BYTES))
                stream.buffer.flush()


_fork_server = functools.cache(_ForkServer)
