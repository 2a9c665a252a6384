"""Temporary agents on this machine, which end with the process that started them.

This module imports nothing heavy, so the agents load gRPC while the client does.
"""

import contextlib
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bagflow.connecting.spawning import AgentSpawner
from bagflow.errors import InputError, UnreachableError
from bagflow_common.security.keys import new_key
from bagflow_common.settings import AgentSettings, launch_line
from bagflow_proto.limits import ANY_RESOURCE

_EXIT_PATIENCE_S = 10.0
_RESTART_PAUSE_S = 0.1
_READY = b"listening on "
# Removes the agents' files when its input ends, which is once the client and every agent have gone, however they
# went. It makes folders writable if it must, since tasks may leave read-only ones.
_SWEEPER = 'read _; rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }'


class MeshShape(NamedTuple):
    """How many temporary agents to start, with how many slots each, and how they link up."""

    agents: int = 1
    slots: int | None = None  # by default they divide the machine's cores
    overlay: str | None = None


class LocalMesh:
    """A mesh of temporary agents. It starts them all at once, and restarts any that dies.

    `state_dir` is a lasting directory for the first agent's ledger. `announce` hears of each address at which that
    agent starts to listen. The agents keep `held_fds` open while they live.
    """

    def __init__(
        self,
        shape: MeshShape,
        *,
        state_dir: str | None = None,
        key: bytes | None = None,
        announce: Callable[[str], None] = lambda address: None,
        held_fds: Sequence[int] = (),
    ) -> None:
        self.count = count = shape.agents
        self.key = key or new_key()
        self._shape = shape
        self._state_dir = state_dir
        self._announce = announce
        self._held_fds = held_fds
        self._changed = threading.Condition()
        self._addresses: dict[int, str] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []
        self._failure = ""
        self._has_started = False
        self._closed = False
        self._pid = os.getpid()
        try:
            self._spawner = AgentSpawner.take()
            self._root = tempfile.mkdtemp(prefix="bagflow-")
            self._sweeper = subprocess.Popen(
                ["/bin/sh", "-c", _SWEEPER, self._root],
                stdin=self._spawner.gone_fd,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
                start_new_session=True,
            )
        except OSError as error:
            raise InputError(f"cannot make a directory for the temporary agents: {error}") from None
        try:
            for _ in range(count):
                self._processes.append(self._spawner.spawn(*self._held_fds))
        except OSError as error:
            self.close()
            raise InputError(f"cannot start {count} temporary agents: {error.strerror}") from None
        for index in range(count):
            self._threads.append(
                threading.Thread(target=self._supervise, args=[index], name="bagflow-agent", daemon=True)
            )
            self._threads[-1].start()

    def addresses(self) -> list[str]:
        """Where the agents listen. Blocks until all have started, and later until at least one is up."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._failure or (self._has_started and self._addresses))
            if self._closed or self._failure:
                raise UnreachableError(self._failure or "the temporary agents have been stopped")
            return [address for _, address in sorted(self._addresses.items())]

    def close(self) -> None:
        """Stop the agents and their tasks, and remove their files."""
        with self._changed:
            if self._closed or self._pid != os.getpid():
                return
            self._closed = True
            self._changed.notify_all()
        for process in self._processes:
            _hang_up(process)
        for thread, process in zip(self._threads, self._processes, strict=False):
            thread.join(_EXIT_PATIENCE_S)
            process.kill()
        for process in self._processes:
            process.wait()
        # The sweeper gets a line, since a forked copy of this process could keep its input from ending.
        os.write(self._spawner.alive_fd, b"\n")
        self._sweeper.wait()
        self._spawner.close()

    def _supervise(self, index: int) -> None:
        while True:
            process = self._processes[index]
            address = self._launch(index, process)
            if address:
                if index == 0:
                    self._announce(address)
                with self._changed:
                    self._addresses[index] = address
                    self._has_started |= len(self._addresses) == self.count
                    self._changed.notify_all()
            status = process.wait()
            _hang_up(process)
            if not self._closed:
                time.sleep(_RESTART_PAUSE_S)
            with self._changed:
                self._addresses.pop(index, None)
                if self._closed:
                    return
                try:
                    if not address and (status >= 0 or not self._has_started):
                        raise ChildProcessError(f"it exited with status {status}")
                    self._processes[index] = self._spawner.spawn(*self._held_fds)
                except OSError as error:
                    self._failure = f"a temporary agent could not start: {error}"
                    self._changed.notify_all()
                    return

    def _launch(self, index: int, process: subprocess.Popen[bytes]) -> str:
        """Tell a fresh process which agent to be. Returns its address, or "" if it did not start."""
        assert process.stdin and process.stdout
        lasting = self._state_dir if index == 0 else None
        with process.stdout:
            with self._changed:
                self._changed.wait_for(lambda: index == 0 or self._addresses or self._closed or self._failure)
                settings = AgentSettings(
                    listen="127.0.0.1:0",
                    join=[address for _, address in sorted(self._addresses.items())][:3],
                    overlay=self._shape.overlay,
                    name=f"local-{index + 1}",
                    slots=self._shape.slots,
                    share=(index + 1, self.count),
                    resources={} if index else {ANY_RESOURCE: 1},
                    state_dir=lasting or os.path.join(self._root, str(index + 1)),
                    disposable=not lasting,
                    alone=not self._addresses,
                )
                if self._closed:
                    return ""
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(launch_line(settings, self.key))
            # A site's start-up files may print something first.
            line = next((line for line in process.stdout if line.startswith(_READY)), b"")
        return line.removeprefix(_READY).decode().strip()


def _hang_up(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    process.stdin.close()
