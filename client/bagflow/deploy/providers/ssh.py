"""Agents on hosts that the system's `ssh` can log in to."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence

from bagflow.deploy.launches import LaunchRecord, state_root
from bagflow.deploy.providers import bundle, machine
from bagflow.deploy.providers.base import (
    STOP_PATIENCE_S,
    AgentSpec,
    LaunchState,
    NotStarted,
    Provider,
    ProviderError,
    reraising,
    without_loopback,
)
from bagflow.deploy.providers.helper_process import HelperProcess, request_line
from bagflow.deploy.providers.hosts import ssh_arguments

_LOGINS_AT_ONCE = 9  # from ten on, a jump host with the default MaxStartups drops some
_INSTALL_PATIENCE_S = 1200.0
_TUNNEL_PATIENCE_S = 30.0
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# This very interpreter, where file systems are shared; then its version, which can run this client's functions.
_PYTHONS = (sys.executable, f"python{_VERSION}", "python3", *(f"python3.{minor}" for minor in range(15, 10, -1)))
# One line without `!` or a backslash, so that it passes through csh and fish as well.
_FIND_PYTHON = (
    'for python in "$@"; do '
    '"$python" -c "import sys; sys.exit(sys.version_info < (3, 11))" </dev/null 2>/dev/null && '
    'exec "$python" -P -c "import json, sys; exec(json.loads(sys.stdin.readline()))"; done; '
    'echo "it has no Python 3.11 or later; install one, or give its path with --python" >&2; exit 127'
)
# Prompts from many hosts at once could not be answered. The rest undoes what a config may say for logins.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=10", "RequestTTY=no", "RemoteCommand=none")
# A jump host's `ssh` gets none of those options, so this program takes its questions. Declining to give a password
# would send an empty one, and a few of those can lock an account.
_ASKPASS = """\
#!/bin/sh
[ "$SSH_ASKPASS_PROMPT" = none ] && exit  # only a notice, such as to touch a security key
case $1 in
    "Enter passphrase"*) exit 1 ;;
    "The authenticity of host"*) printf '%s\\n' "$1" | head -n 1 >&2; exit 1 ;;
esac
printf 'a jump host asks "%s"; use a key or a ControlMaster for it\\n' "$(printf '%s\\n' "$1" | tail -n 1)" >&2
kill "$PPID"
"""
# A shared connection would keep the forwarding after the tunnel has been stopped.
_TUNNEL_OPTIONS = ("ExitOnForwardFailure=yes", "ControlPath=none")
_KEEP_TUNNEL = 'until "$@" < "$0" > /dev/null; do sleep 5; done'
_writing_askpass = threading.Lock()


class SshProvider(Provider):
    """Logs in to each host, installs bagflow if need be, and opens a tunnel if the host cannot reach the mesh."""

    def __init__(self) -> None:
        self._logins = threading.Semaphore(_LOGINS_AT_ONCE)
        self._packing = threading.Lock()
        self._first_tunnel = threading.Lock()
        self._behind_tunnel: list[str] | None = None
        self._hosts: set[HelperProcess] = set()
        self._is_closed = False

    def start(self, launch: LaunchRecord, spec: AgentSpec) -> str:
        with contextlib.ExitStack() as stack:
            with reraising(ProviderError, NotStarted):
                host = stack.enter_context(self._connect(launch))
                python, note = self._provide_bagflow(host)
            key = spec.key.hex()

            def reachable(addresses: Sequence[str], patience_s: float = 0) -> list[str]:
                if not addresses:
                    return []
                return list(host.call("reachable", python=python, key=key, addresses=addresses, patience_s=patience_s))

            def start_agent(join: Sequence[str]) -> list[str]:
                options = dataclasses.replace(spec, join=join).agent_options()
                started = host.call("start_agent", launch=launch.id, python=python, key=key, options=options)
                own = without_loopback(host.call("addresses_of", python=python, listening=started["listening"]))
                launch.addresses = [*launch.addresses, *own]
                return own

            def through_tunnel() -> list[str]:
                near_end = _open_tunnel(launch, host.call("free_port"), spec.join[0])
                if not reachable([near_end], _TUNNEL_PATIENCE_S):
                    words = _close_tunnel(launch) or "nothing answers through it"
                    raise ProviderError(f"it reaches no agent of the mesh, and a tunnel failed too: {words}")
                return start_agent([near_end])

            tunnelled = ", ".join(filter(None, [note, "joins through an SSH tunnel"]))
            join = reachable(without_loopback(spec.join))
            # Hosts that cannot reach this machine can often reach each other, and then one tunnel serves them all.
            # An agent that leaves when idle would cut off the busy hosts behind it, so it shares no tunnel.
            if not join and spec.idle_exit_s is None:
                with self._first_tunnel:
                    if self._behind_tunnel is None:
                        self._behind_tunnel = through_tunnel()
                        return tunnelled
                join = reachable(self._behind_tunnel)
            if join:
                start_agent(join)
                return note
            through_tunnel()
            return tunnelled

    def state(self, launch: LaunchRecord) -> LaunchState:
        with self._connect(launch) as host:
            return LaunchState.RUNNING if host.call("is_running", launch=launch.id) else LaunchState.GONE

    def salvage(self, launch: LaunchRecord, held: Sequence[str]) -> str:
        with self._connect(launch) as host:
            return str(host.call("salvage", launch=launch.id, held=held))

    def stop(self, launch: LaunchRecord) -> str:
        try:
            with self._connect(launch) as host:
                return str(host.call("stop", launch=launch.id, patience_s=STOP_PATIENCE_S))
        finally:
            _close_tunnel(launch)

    def close(self) -> None:
        """Ends the calls that are under way, since Ctrl-C does not reach an `ssh` that has no terminal."""
        self._is_closed = True
        for host in list(self._hosts):
            host.interrupt()

    @contextlib.contextmanager
    def _connect(self, launch: LaunchRecord) -> Iterator[HelperProcess]:
        with contextlib.ExitStack() as stack:
            with self._logins:
                host = HelperProcess(_command(launch, ["ClearAllForwardings=yes"]), _preamble(), _without_prompts())
                stack.callback(host.close)
                self._hosts.add(host)
                stack.callback(self._hosts.remove, host)
                if self._is_closed:
                    raise ProviderError("interrupted")
                host.call("binary_interface")
            yield host

    def _provide_bagflow(self, host: HelperProcess) -> tuple[str, str]:
        """The host's Python that has bagflow, and a note if bagflow had to be installed."""
        if python := host.call("find_installed", digest=bundle.digest()):
            return python, ""
        what = bundle.install_arguments()
        try:
            return host.call("install", _INSTALL_PATIENCE_S, **what), "installed bagflow"
        except ProviderError as error:
            if not host.is_open or host.call("binary_interface") != machine.binary_interface():
                raise ProviderError(f"cannot install bagflow: {error}") from None
        with self._packing:
            libraries = bundle.libraries()
        try:
            python = host.call("install", _INSTALL_PATIENCE_S, libraries=libraries, **what)
        except ProviderError as error:
            raise ProviderError(f"cannot install bagflow with pip, nor by copying its libraries: {error}") from None
        return python, "installed bagflow with this machine's libraries, since pip failed there"


def _command(launch: LaunchRecord, options: Sequence[str], *flags: str) -> list[str]:
    # Quoting hides a tilde from the host's shell, but the command starts in the home directory.
    pythons = [re.sub("^~/", "./", launch.python)] if launch.python else dict.fromkeys(_PYTHONS)
    remote = shlex.join(["sh", "-c", _FIND_PYTHON, "sh", *pythons])
    settings = (f"-o{option}" for option in (*_OPTIONS, *options))
    return ["ssh", *settings, *flags, *ssh_arguments(launch.place), remote]


def _without_prompts() -> dict[str, str]:
    """The environment for `ssh`. The program that it names stays, since a tunnel logs in again later."""
    path = state_root() / "ssh-askpass"
    try:
        with _writing_askpass:
            if not path.exists() or path.read_text() != _ASKPASS:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.touch(mode=0o700)
                path.write_text(_ASKPASS)
    except OSError as error:
        raise ProviderError(f"cannot write {path}: {error.strerror}") from None
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "force", "SSH_ASKPASS": str(path)}


def _preamble() -> str:
    return json.dumps(bundle.machine_source()) + "\n"


def _open_tunnel(launch: LaunchRecord, port: int, target: str) -> str:
    """Returns the tunnel's address on the host. The tunnel reconnects after a break, and ends with the agent."""
    near_end, tunnel = f"127.0.0.1:{port}", f"{launch.id}-tunnel"
    request = machine.directory_of(tunnel) / "request"
    request.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    request.write_text(_preamble() + request_line("outlast", launch=launch.id, heartbeat=True))
    ssh = _command(launch, _TUNNEL_OPTIONS, "-R", f"{near_end}:{target}")
    machine.detach(tunnel, ["sh", "-c", _KEEP_TUNNEL, str(request), *ssh], env=_without_prompts())
    return near_end


def _close_tunnel(launch: LaunchRecord) -> str:
    try:
        return machine.stop(f"{launch.id}-tunnel", patience_s=5, whole_group=True)
    except machine.MachineError:
        return ""  # another machine holds it, until its agent ends
